"""A solution of the solver's, and the concrete document that it describes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from perceive_graph.compiler.ir.definition import Block, Definition
from perceive_graph.compiler.ir.expr import Expr, Var
from perceive_graph.compiler.ir.instance import Instance, instantiate
from perceive_graph.compiler.layout.automaton import Automaton
from perceive_graph.compiler.proof.document import Document
from perceive_graph.compiler.proof.filling import has_facts, sample
from perceive_graph.compiler.proof.nesting import Nesting, Unit
from perceive_graph.compiler.proof.places import Span, TokenAt
from perceive_graph.compiler.proof.symbolic import SymbolicToken
from perceive_graph.compiler.solver.solver import Undecided
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import SpecError


@lru_cache(maxsize=32)
def _shared_instance(definition: Definition, *params: tuple[str, int]) -> Instance:
    """Masks are planned once for each instance, so the documents at the same params share one."""
    return instantiate(definition, dict(params))


class Pin(NamedTuple):
    """A span that the solution speaks of."""

    span: Span
    start: int
    mixed: Mapping[Unit, int]  # for each unit of a mix around it, the rounds before its own


@dataclass(frozen=True)
class Solution:
    """A sequence of any size, told by its totals and by the tokens that a question mentioned."""

    instance: Instance
    nesting: Nesting
    indices: Mapping[Var, int]  # a check's index names
    lasts: Mapping[Var, int]
    length: int
    span_count: int
    size: int  # its spans, and its rounds that may have none
    rounds: Mapping[Unit, Mapping[int, int]]  # of each open unit, after some numbers of visits
    pins: Mapping[str, Pin]  # by the span's name
    tokens: Mapping[SymbolicToken, TokenAt]  # those that exist

    @property
    def values(self) -> dict[Var, Expr]:
        return {**self.instance.values, **self.lasts, **self.indices}

    @property
    def fields(self) -> dict[str, dict[int, int]]:
        """The tags and attrs of the tokens that were mentioned, by position."""
        fields: dict[str, dict[int, int]] = {}
        for token in self.tokens.values():
            for name, value in token.fields.items():
                fields.setdefault(name, {})[token.pos] = int(value)
        return fields

    @property
    def document(self) -> Document:
        """`Undecided` if it is too large to build, or if its other tokens cannot meet the facts."""
        if self._built is None:
            raise Undecided
        return self._built

    @cached_property
    def _built(self) -> Document | None:
        if self.length <= limits.WITNESS_TOKENS and self.size <= limits.WITNESS_SPANS:
            with suppress(SpecError, Undecided):
                instance = _shared_instance(self.instance.definition, *self.instance.params.items())
                return sample(instance, self.spans(), self.fields)
        return None

    @property
    def breaks_facts(self) -> bool:
        """Whether the spec has facts, and no document shows that all tokens can meet them."""
        return has_facts(self.instance.definition) and self._built is None

    @cached_property
    def hidden_rounds(self) -> list[tuple[SymbolicToken, int]]:
        """Each token and depth whose `last` is a round with no span, which no document shows."""
        if all(unit.own_segments for unit in self.nesting.units):
            return []
        if self._built is None:
            return []
        return [
            (token, depth)
            for token, place in self.tokens.items()
            for depth, last in enumerate(self._built.at(place.pos).lasts)
            if last != place.lasts[depth]
        ]

    def pinned_spans(self) -> list[Span]:
        return [pin.span for pin in sorted(self.pins.values(), key=lambda pin: pin.start)]

    def spans(self) -> list[Span]:
        """All spans, with as many rounds and tokens before each pin as the solution has."""
        definition = self.instance.definition
        visits: Counter[Unit] = Counter()

        def rounds(block: Block, outer: Sequence[int]) -> list[int]:
            first = definition.segment_ids[block.segments[0].name]
            units = self.nesting.block_at(first, len(outer))
            counts = [self._rounds_in(unit, visits[unit]) for unit in units]
            visits.update(units)
            return self._in_order(units, counts, tuple(outer))

        lengths = self.instance.lengths
        order = Automaton(self.instance).spans(rounds)
        return self._filled([Span.of(definition, s, at, lengths[s][0]) for s, at in order])

    def _rounds_in(self, unit: Unit, visit: int) -> int:
        """The rounds between two visits that the solution speaks of all go to the first."""
        known = self.rounds[unit]
        if visit not in known:
            return 0
        return known[min(later for later in known if later > visit)] - known[visit]

    def _in_order(self, units: list[Unit], counts: list[int], outer: tuple[int, ...]) -> list[int]:
        """The unit of each round in one visit to a block."""
        pinned = set()
        for span, _, mixed in self.pins.values():
            if units[0] in mixed and span.indices[: len(outer)] == outer:
                path = self.nesting.paths[self.instance.definition.segment_ids[span.segment]]
                pinned.add((tuple(mixed[unit] for unit in units), units.index(path[len(outer)])))
        order: list[int] = []
        placed = [0] * len(units)
        for before, own in [*sorted(pinned), (counts, None)]:  # the rest comes after the last pin
            for place, count in enumerate(before):
                order += [place] * (count - placed[place])
            placed = list(before)
            if own is not None:
                order.append(own)
                placed[own] += 1
        return order

    def _filled(self, spans: list[Span]) -> list[Span]:
        """Give the spans between two pins the tokens that must stand there."""
        pins, ranges = self.pins, self.instance.lengths
        lengths = [pins[s.name].span.length if s.name in pins else s.length for s in spans]
        stops = [(at, pins[span.name].start) for at, span in enumerate(spans) if span.name in pins]
        if len(stops) < len(pins):
            raise Undecided
        begin = reached = 0
        for end, start in [*stops, (len(spans), self.length)]:
            missing = start - reached - sum(lengths[begin:end])
            for at in range(begin, end):
                longest = ranges[spans[at].segment][1]
                added = max(0, missing if longest is None else min(missing, longest - lengths[at]))
                lengths[at], missing = lengths[at] + added, missing - added
            if missing:
                raise Undecided
            if end < len(spans):
                begin, reached = end + 1, start + lengths[end]
        for span, length in zip(spans, lengths, strict=True):
            shortest, longest = ranges[span.segment]
            if length < shortest or (longest is not None and length > longest):
                raise Undecided
        return [span._replace(length=length) for span, length in zip(spans, lengths, strict=True)]
