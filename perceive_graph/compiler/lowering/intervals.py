"""Turns comparisons into intervals of keys, where the keys' values are in order."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from perceive_graph.compiler.ir.definition import Comparison
from perceive_graph.compiler.ir.expr import Expr
from perceive_graph.compiler.lowering.tokens import Array

UNBOUNDED = 2**62


def value_range(
    comparisons: Iterable[Comparison], evaluate: Callable[[Expr], Any]
) -> tuple[Any, Any]:
    """Comparisons on one key value, as `low <= value < high`. None is an open end."""
    low = high = None
    for _, op, query in comparisons:
        bound = evaluate(query)
        if op in (">", ">=", "=="):
            least = bound + 1 if op == ">" else bound
            low = least if low is None else np.maximum(low, least)
        if op in ("<", "<=", "=="):
            beyond = bound if op == "<" else bound + 1
            high = beyond if high is None else np.minimum(high, beyond)
    return low, high


class OrderedKeys:
    """Keys sorted by document and then by value, so that a range of values is a run of keys."""

    def __init__(self, document: Array, value: Array) -> None:
        self._least = int(value.min(initial=0))
        self._span = int(value.max(initial=0)) - self._least + 1
        self._rank = document * self._span + (value - self._least)
        self._fits = self._span * (int(document.max(initial=0)) + 2) < UNBOUNDED

    @property
    def in_order(self) -> bool:
        return self._fits and not (self._rank[1:] < self._rank[:-1]).any()

    def count_before(self, document: Array, bound: Any) -> Array:
        """How many keys lie in earlier documents, or in the same one with a value below `bound`."""
        within = np.minimum(np.maximum(bound - self._least, 0), self._span)
        wanted = document * self._span + within
        size = int(self._rank[-1]) + 1 if len(self._rank) else 0
        if size > 4 * wanted.size or wanted.size < 512:
            return np.asarray(self._rank.searchsorted(wanted))
        # With values this dense, a table of counts beats a search for each query.
        table = np.zeros(size + 1, np.int64)
        np.cumsum(np.bincount(self._rank), out=table[1:])
        return np.asarray(table.take(wanted, mode="clip"))
