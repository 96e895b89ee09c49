"""From a solution of the solver's to a concrete document that the layout admits."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from perceive_graph.compiler.ir.definition import Block
from perceive_graph.compiler.ir.expr import CHECK_INDEX, Expr, Var
from perceive_graph.compiler.ir.instance import Instance, instantiate
from perceive_graph.compiler.layout.automaton import Automaton
from perceive_graph.compiler.proof.document import Document
from perceive_graph.compiler.proof.geometry import TOTAL, mixed_before
from perceive_graph.compiler.proof.places import Span, TokenAt, typed_fields
from perceive_graph.compiler.proof.symbolic import SymbolicSequence, SymbolicToken
from perceive_graph.compiler.solver.solver import Term, Undecided, all_of, integer, negated, sum_of
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import SpecError

_BEYOND_ATTRS = 2**61


class _PinnedSpan(NamedTuple):
    """A span that the solution speaks of."""

    start: int
    length: int
    mixed: Mapping[str, int]  # how many spans of each segment of its mix stand before it


@dataclass(frozen=True)
class Solution:
    """A sequence of any size, told by its totals and by the tokens that a question mentioned."""

    instance: Instance
    i: int
    length: int
    counts: Mapping[str, int]  # of each segment's spans
    pins: Mapping[tuple[str, int], _PinnedSpan]
    tokens: Mapping[SymbolicToken, TokenAt]  # those that exist

    @property
    def span_count(self) -> int:
        return sum(self.counts.values())

    @property
    def values(self) -> dict[Var, Expr]:
        lasts = {Var("last", name): count - 1 for name, count in self.counts.items()}
        return {**self.instance.values, **lasts, CHECK_INDEX: self.i}

    @property
    def fields(self) -> dict[str, dict[int, int]]:
        """The tags and attrs that are not 0, by position."""
        fields: dict[str, dict[int, int]] = {}
        for token in self.tokens.values():
            for name, value in token.fields.items():
                if value:
                    fields.setdefault(name, {})[token.pos] = int(value)
        return fields

    def spans(self) -> list[Span]:
        order = _order(self.instance, self.counts, self.pins)
        return _fill(self.instance, order, self.pins, self.length)

    def pinned_spans(self) -> list[Span]:
        definition = self.instance.definition
        in_order = sorted(self.pins, key=lambda span: self.pins[span].start)
        return [Span.of(definition, *span, self.pins[span].length) for span in in_order]

    @cached_property
    def document(self) -> Document:
        """`Undecided` if it is too large to build."""
        if max(self.length, self.span_count) > limits.WITNESS_TOKENS:
            raise Undecided
        try:
            instance = instantiate(self.instance.definition, self.instance.params)
        except SpecError:
            raise Undecided from None
        return Document(instance, self.spans(), self.fields)


def solve(sequence: SymbolicSequence, facts: Sequence[Term] = ()) -> Solution | None:
    """A sequence of which the facts hold, with params and attrs that a caller could give."""
    definition = sequence.definition
    ids = definition.segment_ids
    mixes = [s.name for block in definition.layout if len(block.units) > 1 for s in block.segments]
    names = *definition.tags, *definition.attrs
    params_in_range = [f"(<= {term} {limits.INTEGER})" for term in sequence.params.values()]
    attrs_in_range = [
        f"(< (- {_BEYOND_ATTRS}) {sequence.field(name, token)} {_BEYOND_ATTRS})"
        for token in sequence.tokens
        for name in definition.attrs
    ]
    in_range = all_of([*params_in_range, *attrs_in_range])
    wanted = [in_range, TOTAL, sequence.check_index]
    wanted += [*sequence.params.values(), *sequence.counts.values()]
    for token in sequence.tokens:
        span = token.span
        wanted += [f"(is-span {span})", *token, f"(start {span})", f"(len {span})"]
        wanted += [mixed_before(ids[name], token.segment, token.index) for name in mixes]
        wanted += [sequence.field(name, token) for name in names]
    answer = sequence.solver.example(facts, wanted)
    # The range is stated only where it must be, since z3 likes to pick values at its very edge.
    if answer is not None and not answer[0]:
        answer = sequence.solver.example([*facts, in_range], wanted)
    if answer is None:
        return None

    values = iter(answer[1:])

    def take(keys: Iterable[str]) -> dict[str, int]:
        return {key: next(values) for key in keys}

    total, i, params, counts = next(values), next(values), take(sequence.params), take(ids)
    pins: dict[tuple[str, int], _PinnedSpan] = {}
    tokens: dict[SymbolicToken, TokenAt] = {}
    for token in sequence.tokens:
        is_span, number, index, offset, start, length = (next(values) for _ in range(6))
        mixed, own = take(mixes), take(names)
        if not is_span:
            continue
        segment = list(definition.segments.values())[number]
        pins[segment.name, index] = _PinnedSpan(start, length, mixed)
        if 0 <= offset < length:
            span = definition.span_name(segment.name, index)
            fields = typed_fields(segment, own)
            tokens[token] = TokenAt(span, segment.name, index, offset, start + offset, fields)
    flags = {name: bool(params[name]) for name in params if definition.params[name].is_flag}
    return Solution(Instance(definition, params | flags), i, total, counts, pins, tokens)


def smallest(sequence: SymbolicSequence, facts: Sequence[Term] = ()) -> Solution | None:
    """Like `solve`, with the fewest tokens and spans, and then the plainest params and fields."""
    found = solve(sequence, facts)
    if found is not None:
        with suppress(Undecided):
            return solve(sequence, _tightened(sequence, facts)) or found
    return found


def small(sequence: SymbolicSequence) -> Solution | None:
    """Like `solve`, and not needlessly large, for far less work than `smallest` takes."""
    size = f"(+ {TOTAL} {sum_of(sequence.counts.values())})"
    if not sequence.solver.possible():
        return None
    for most in 16, 64, 512, 2**14:
        if found := solve(sequence, [f"(<= {size} {most})"]):
            return found
    return smallest(sequence)


def by_segments(
    sequence: SymbolicSequence, query: SymbolicToken, key: SymbolicToken
) -> Generator[Solution, None, None]:
    """A solution for each pair of segments that the two tokens may lie in.

    While one is yielded, the solver assumes its pair.
    """
    with sequence.assuming():
        while found := solve(sequence):
            # Row by row, since a long list of the pairs ruled out slows every question.
            in_row = sequence.within([found.tokens[query].segment], query)
            with sequence.assuming(in_row):
                while found:
                    in_column = sequence.within([found.tokens[key].segment], key)
                    with sequence.assuming(in_column):
                        yield found
                    sequence.solver.assume(negated(in_column))
                    found = solve(sequence)
            sequence.solver.assume(negated(in_row))


def _tightened(sequence: SymbolicSequence, facts: Sequence[Term]) -> list[Term]:
    solver, definition = sequence.solver, sequence.definition
    tightened = list(facts)
    wishes = [
        f"(= {term} {integer(definition.params[name].default)})"
        for name, term in sequence.params.items()
        if name not in sequence.fixed
    ]
    names = *definition.tags, *definition.attrs
    wishes += [f"(= {sequence.field(n, token)} 0)" for token in sequence.tokens for n in names]
    with suppress(Undecided):
        for size in TOTAL, sum_of(sequence.counts.values()), sequence.check_index:
            tightened.append(f"(<= {size} {solver.least(size, tightened) or 0})")
        if solver.possible(*tightened, *wishes):
            return tightened + wishes
        for wish in wishes:
            if solver.possible(*tightened, wish):
                tightened.append(wish)
    return tightened


def padded_out(document: Document, tag_value: bool) -> Document:
    """The document with a token in each empty span that may have one, for chains to run through.

    With `tag_value`, every token has all of its segment's tags.
    """
    instance = document.instance
    spans: list[Span] = []
    fields: dict[str, dict[int, int]] = {}
    old = new = 0
    for span in document.spans:
        length = 0 if instance.lengths[span.segment][1] == 0 else max(1, span.length)
        segment = instance.segments[span.segment]
        for name in segment.fields:
            for offset in range(length):
                value = document.fields.get(name, {}).get(old + offset, 0) if span.length else 0
                if tag_value and name in segment.tags:
                    value = 1
                if value:
                    fields.setdefault(name, {})[new + offset] = value
        spans.append(span._replace(length=length))
        old, new = old + span.length, new + length
    return Document(instance, spans, fields)


def _order(
    instance: Instance, counts: Mapping[str, int], pins: Mapping[tuple[str, int], _PinnedSpan]
) -> list[tuple[str, int]]:
    """The spans in an order that puts as many rounds before each pin as the solution has."""

    def rounds(block: Block, _: object) -> list[int]:
        units: list[int] = []
        names = {unit[0].name: at for at, unit in enumerate(block.units)}  # type: ignore[union-attr]
        in_mix = [(name, pin.mixed) for (name, _), pin in pins.items() if name in pin.mixed]
        pinned = [(name, before) for name, before in in_mix if name in names]
        pinned.sort(key=lambda entry: sum(entry[1][name] for name in names))
        placed = dict.fromkeys(names, 0)
        for own, before in [*pinned, (None, counts)]:  # after the last pin come all that are left
            for name, unit in names.items():
                units += [unit] * (before[name] - placed[name])
                placed[name] = before[name]
            if own:
                units.append(names[own])
                placed[own] += 1
        return units

    return [(name, indices[0]) for name, indices in Automaton(instance).spans(rounds)]


def _fill(
    instance: Instance,
    order: Sequence[tuple[str, int]],
    pins: Mapping[tuple[str, int], _PinnedSpan],
    total: int,
) -> list[Span]:
    """Give the spans between two pins the tokens that must stand there."""
    lengths = [
        pins[span].length if span in pins else instance.lengths[span[0]][0] for span in order
    ]
    stops = [(at, pins[span].start) for at, span in enumerate(order) if span in pins]
    begin = reached = 0
    for end, start in [*stops, (len(order), total)]:
        missing = start - reached - sum(lengths[begin:end])
        for at in range(begin, end):
            longest = instance.lengths[order[at][0]][1]
            added = max(0, missing if longest is None else min(missing, longest - lengths[at]))
            lengths[at], missing = lengths[at] + added, missing - added
        if missing:
            raise Undecided
        if end < len(order):
            begin, reached = end + 1, start + lengths[end]
    spans = []
    for (name, index), length in zip(order, lengths, strict=True):
        shortest, longest = instance.lengths[name]
        if length < shortest or (longest is not None and length > longest):
            raise Undecided
        spans.append(Span.of(instance.definition, name, index, length))
    return spans
