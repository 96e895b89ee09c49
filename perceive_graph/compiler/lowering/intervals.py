"""Turns comparisons into intervals of keys, where the keys' values are in order."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from perceive_graph.compiler.ir.definition import Comparison
from perceive_graph.compiler.ir.expr import Expr
from perceive_graph.compiler.lowering.tokens import UNBOUNDED
from perceive_graph.compiler.support.arrays import Array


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
        self._values = int(value.max(initial=0)) - self._least + 1
        self._documents = int(document.max(initial=0)) + 1
        # One number orders by both. It means nothing if it overflows, which `in_order` tests first.
        self._rank = document * self._values + (value - self._least)

    @property
    def in_order(self) -> bool:
        fits = self._values * (self._documents + 1) < UNBOUNDED
        return fits and not (self._rank[1:] < self._rank[:-1]).any()

    def count_before(self, document: Array, bound: Any) -> Array:
        """How many keys lie in earlier documents, or in the same one with a value below `bound`."""
        within = np.minimum(np.maximum(bound, self._least), self._least + self._values)
        wanted = np.minimum(document, self._documents) * self._values + (within - self._least)
        return np.asarray(self._rank.searchsorted(wanted))
