"""Asks the solver for a sequence: any, a small one, or the smallest."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress

from perceive_graph.compiler.ir.expr import Var
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.proof.document import Document
from perceive_graph.compiler.proof.filling import sample
from perceive_graph.compiler.proof.geometry import TOTAL, mixed_before
from perceive_graph.compiler.proof.places import Span, TokenAt, typed_fields
from perceive_graph.compiler.proof.solution import Pin, Solution
from perceive_graph.compiler.proof.symbolic import SymbolicSequence, SymbolicToken
from perceive_graph.compiler.proof.trees import in_one_path, numbered_as_usual
from perceive_graph.compiler.solver.solver import Term, Undecided, all_of, integer, negated, sum_of
from perceive_graph.compiler.support import limits

_BEYOND_ATTRS = 2**61
_MOST_SHOWN_ROUNDS = 4
_MOST_SOLVED_TOKENS = 12  # in a sequence whose every tag and attr the solver is asked for


def solve(sequence: SymbolicSequence, facts: Sequence[Term] = ()) -> Solution | None:
    """A sequence of which the facts hold, with params and attrs that a caller could give."""
    params_in_range = [f"(<= {term} {limits.INTEGER})" for term in sequence.params.values()]
    attrs_in_range = [
        f"(< (- {_BEYOND_ATTRS}) {sequence.field(name, token)} {_BEYOND_ATTRS})"
        for token in sequence.tokens
        for name in sequence.definition.attrs
    ]
    in_range = all_of([*params_in_range, *attrs_in_range])
    reading = _Reading(sequence)
    wanted = list(dict.fromkeys([in_range, *reading.wanted()]))
    answer = sequence.solver.example(facts, wanted)
    # The range is stated only where it must be, since z3 likes to pick values at its very edge.
    if answer is not None and not answer[0]:
        answer = sequence.solver.example([*facts, in_range], wanted)
    return None if answer is None else reading.solution(dict(zip(wanted, answer, strict=True)))


class _Reading:
    """The terms whose values describe a sequence, and the `Solution` that those values make."""

    def __init__(self, sequence: SymbolicSequence) -> None:
        self.sequence = sequence
        definition, geometry, units = sequence.definition, sequence.geometry, sequence.nesting.units
        spans = list(dict.fromkeys(token.span for token in sequence.tokens))
        self._totals = TOTAL, sum_of(geometry.spans.values()), geometry.size
        lasts = (Var("last", name) for name in definition.segments)
        self._lasts = {var: sequence.number(var) for var in lasts}
        self._rounds = {
            unit: {each: geometry.rounds(unit, each) for each in geometry.known_visits(unit, spans)}
            for unit in units
            if unit.count is None
        }
        self._mixed = [unit for unit in units if unit.is_mixed]
        self._fields = *definition.tags, *definition.attrs

    def wanted(self) -> Iterator[Term]:
        sequence = self.sequence
        yield from (*self._totals, *self._lasts.values())
        yield from (*sequence.params.values(), *sequence.indices.values())
        for known in self._rounds.values():
            yield from (*known, *known.values())
        for token in sequence.tokens:
            yield from (*token, *self._of_span(token))
            yield from (mixed_before(unit, token.span) for unit in self._mixed)
            yield from (sequence.field(name, token) for name in self._fields)

    def _of_span(self, token: SymbolicToken) -> list[Term]:
        lasts = (f"last-{depth}" for depth in range(len(token.indices)))
        return [f"({name} {token.span})" for name in ("is-span", "start", "len", *lasts)]

    def solution(self, value: Mapping[Term, int]) -> Solution:
        sequence, definition = self.sequence, self.sequence.definition
        pins: dict[str, Pin] = {}
        tokens: dict[SymbolicToken, TokenAt] = {}
        for token in sequence.tokens:
            number, *indices, offset = (value[term] for term in token)
            is_span, start, length, *lasts = (value[term] for term in self._of_span(token))
            if not is_span:
                continue
            segment = sequence.nesting.segments[number]
            span = Span.of(definition, segment.name, indices, length)
            around = (unit for unit in self._mixed if number in unit.block_segments)
            mixed = {unit: value[mixed_before(unit, token.span)] for unit in around}
            pins[span.name] = Pin(span, start, mixed)
            if 0 <= offset < length:
                own = {name: value[sequence.field(name, token)] for name in segment.fields}
                place = span.name, span.segment, span.indices, offset, start + offset
                tokens[token] = TokenAt(*place, typed_fields(segment, own), tuple(lasts))
        params = {
            name: bool(value[term]) if definition.params[name].is_flag else value[term]
            for name, term in sequence.params.items()
        }
        length, span_count, size = (value[term] for term in self._totals)
        rounds = {
            unit: {value[visits]: value[rounds] for visits, rounds in known.items()}
            for unit, known in self._rounds.items()
        }
        return Solution(
            Instance(definition, params),
            sequence.nesting,
            {var: value[term] for var, term in sequence.indices.items()},
            {var: value[term] for var, term in self._lasts.items()},
            length,
            span_count,
            size,
            rounds,
            pins,
            tokens,
        )


def smallest(sequence: SymbolicSequence, facts: Sequence[Term] = ()) -> Solution | None:
    """Like `solve`, with the fewest tokens and spans, and then the plainest params and fields."""
    found = solve(sequence, facts)
    if found is None:
        return None
    with suppress(Undecided):
        found = solve(sequence, _tightened(sequence, facts)) or found
    return _repaired(sequence, facts, found)


def small(sequence: SymbolicSequence) -> Solution | None:
    """Like `solve`, and not needlessly large, for far less work than `smallest` takes."""
    if not sequence.solver.possible():
        return None
    for most in (4**power for power in range(2, 8)):
        if found := solve(sequence, [f"(<= (+ {TOTAL} {sequence.geometry.size}) {most})"]):
            if found.breaks_facts or found.hidden_rounds:
                break
            return found
    return smallest(sequence)


def _repaired(sequence: SymbolicSequence, facts: Sequence[Term], found: Solution) -> Solution:
    """Asks again, for more, where the document would not bear the solution out."""
    with suppress(Undecided), sequence.assuming():
        for _ in range(_MOST_SHOWN_ROUNDS):
            if not found.hidden_rounds:
                break
            sequence.show_last_round(*found.hidden_rounds[0])
            if not sequence.solver.possible(*facts):
                return found
            found = solve(sequence, _tightened(sequence, facts)) or found
        if found.breaks_facts:
            return _with_all_fields(sequence, facts) or found
    return found


def _with_all_fields(sequence: SymbolicSequence, facts: Sequence[Term]) -> Solution | None:
    """A short sequence in which the solver chooses the tags and attrs of every token."""
    tokens = []
    for length in range(1, _MOST_SOLVED_TOKENS + 1):
        tokens.append(sequence.token_at(str(length - 1)))
        sequence.solver.assume(*in_one_path(sequence, tokens))
        short = [*facts, f"(<= {TOTAL} {length})"]
        if sequence.solver.possible(*short):
            return solve(sequence, _tightened(sequence, short))
    return None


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
    wishes += numbered_as_usual(sequence)
    names = *definition.tags, *definition.attrs
    wishes += [f"(= {sequence.field(n, token)} 0)" for token in sequence.tokens for n in names]
    with suppress(Undecided):
        for size in TOTAL, sequence.geometry.size, sum_of(sequence.indices.values()):
            for value in solver.ever_lower(size, tightened):
                tightened.append(f"(<= {size} {value})")
        if solver.possible(*tightened, *wishes):
            return tightened + wishes
        for wish in wishes:
            if solver.possible(*tightened, wish):
                tightened.append(wish)
    return tightened


def padded_out(document: Document, tag_value: bool) -> Document:
    """The document with a token in each empty span that may have one, for chains to run through.

    With `tag_value`, every token has all of its segment's tags. Where that would break a fact,
    the document stays as it is.
    """
    instance = document.instance
    spans: list[Span] = []
    fields: dict[str, dict[int, int]] = {}
    old = new = 0
    for span in document.spans:
        length = 0 if instance.lengths[span.segment][1] == 0 else max(1, span.length)
        segment = instance.segments[span.segment]
        for name in segment.fields:
            before, after = document.fields.get(name, {}), fields.setdefault(name, {})
            if tag_value and name in segment.tags:
                after.update(dict.fromkeys(range(new, new + length), 1))
            else:
                after.update({new + at: before.get(old + at, 0) for at in range(span.length)})
        spans.append(span._replace(length=length))
        old, new = old + span.length, new + length
    try:
        return sample(instance, spans, fields)
    except Undecided:
        return document
