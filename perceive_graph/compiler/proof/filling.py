"""Gives the tokens of a sample the tags and attrs that the spec's facts ask for."""

from collections.abc import Mapping, Sequence

import numpy as np

from perceive_graph.compiler.ir.definition import Definition, Segment, Tree
from perceive_graph.compiler.ir.facts import forests
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.lowering.facts import require_facts
from perceive_graph.compiler.lowering.tokens import UNBOUNDED, Tokens
from perceive_graph.compiler.proof.document import Document, by_position
from perceive_graph.compiler.proof.places import Span
from perceive_graph.compiler.solver.solver import Undecided
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError

Fields = Mapping[str, Mapping[int, int]]  # values of tags and attrs, by position


def has_facts(definition: Definition) -> bool:
    return any(segment.facts or segment.tree for segment in definition.segments.values())


def sample(instance: Instance, spans: Sequence[Span], given: Fields) -> Document:
    """A document with the given values, and elsewhere the plainest that meet the facts.

    `Undecided` if those that it tries do not: it goes through the test that binding makes.
    """
    if not has_facts(instance.definition):
        return Document(instance, spans, without_zeros(given))
    filler = _Filler(instance, Document(instance, spans, {}).tokens, given)
    fields = {name: by_position(column) for name, column in filler.columns().items()}
    document = Document(instance, spans, without_zeros(fields))
    try:
        require_facts(instance, document.tokens)
    except BindError:
        raise Undecided("no values were found for its tags and attrs that meet the facts") from None
    return document


def without_zeros(fields: Fields) -> dict[str, dict[int, int]]:
    kept = {name: {pos: v for pos, v in values.items() if v} for name, values in fields.items()}
    return {name: values for name, values in kept.items() if values}


class _Filler:
    def __init__(self, instance: Instance, tokens: Tokens, given: Fields) -> None:
        self.instance, self.tokens, self.given = instance, tokens, given

    def columns(self) -> dict[str, Array]:
        definition = self.instance.definition
        wishes = {
            name: np.zeros(self.tokens.shape[1], np.int64)
            for name in (*definition.tags, *definition.attrs)
        }
        for tree, names in forests(self.instance.segments.values()).items():
            nodes = np.any([self._in(self.instance.segments[name]) for name in names], axis=0)
            for name, column in self._leaves(tree, names).items():
                wishes[name][nodes] = column[nodes]
        return {name: np.clip(wish, *self._range(name)) for name, wish in wishes.items()}

    def _in(self, segment: Segment) -> Array:
        members: Array = (
            self.tokens.segment[0] == self.instance.definition.segment_ids[segment.name]
        )
        return members

    def _range(self, name: str) -> tuple[Array, Array]:
        """The least and the greatest value that the facts and the given values leave each token."""
        low, high = np.zeros((2, self.tokens.shape[1]), np.int64)
        is_rising, is_per_span = np.zeros((2, len(low)), bool)
        for segment in self.instance.segments.values():
            own = self._in(segment)
            if name in segment.fields:
                low[own], high[own] = (0, 1) if name in segment.tags else (-UNBOUNDED, UNBOUNDED)
            for fact in (fact for fact in segment.facts if fact.field == name):
                for column, bound in (low, fact.minimum), (high, fact.maximum):
                    if bound is not None:
                        column[own] = min(max(self.instance.value(bound), -UNBOUNDED), UNBOUNDED)
                is_rising[own], is_per_span[own] = fact.rising, fact.per_span
        for pos, value in self.given.get(name, {}).items():
            low[pos] = high[pos] = value
        widths = self.tokens.widths[self.tokens.widths > 0]
        for column, tightest in (low, np.maximum), (high, np.minimum):
            of_span = tightest.reduceat(column, widths.cumsum() - widths).repeat(widths)
            column[is_per_span] = of_span[is_per_span]
        low[is_rising] = np.maximum.accumulate(low[is_rising])
        high[is_rising] = np.minimum.accumulate(high[is_rising][::-1])[::-1]
        return low, high

    def _leaves(self, tree: Tree, names: Sequence[str]) -> dict[str, Array]:
        """Values that make each token a leaf, or each span a branch, apart from the given nodes."""

        def beyond(name: str) -> int:
            return 1 + max(self.given.get(name, {}).values(), default=-1)

        pos, offset = self.tokens.pos[0], self.tokens.offset[0]
        facts = [fact for name in names for fact in self.instance.segments[name].facts]
        if any(fact.per_span and fact.field in (tree.enter, tree.exit) for fact in facts):
            first, last = pos - offset, self.tokens.spread(self.tokens.stops)[0] - 1
        else:
            first = last = pos
        if tree.enter == "pos":
            values = {tree.exit: last}
        elif tree.enter == "index":
            values = {tree.exit: self.tokens.index[0]}
        else:
            numbers = max(beyond(tree.enter), beyond(tree.exit)) + first
            values = {tree.enter: numbers, tree.exit: numbers}
        if tree.depth:
            values[tree.depth] = beyond(tree.depth) + (
                offset if tree.enter == "index" else pos - first
            )
        return values
