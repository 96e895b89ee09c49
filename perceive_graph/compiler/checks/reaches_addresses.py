"""Guesses how a chain found in one document carries over to others.

A bad guess costs time and never soundness: the solver checks each address and each hop.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from perceive_graph.compiler.ir.definition import INDEX_FIELDS, Check
from perceive_graph.compiler.ir.expr import Expr, Var, atoms, scopes, variables
from perceive_graph.compiler.proof.document import Document
from perceive_graph.compiler.proof.places import TokenAt, at_depth, value_between
from perceive_graph.compiler.proof.solution import Solution
from perceive_graph.compiler.proof.symbolic import SymbolicSequence, SymbolicToken
from perceive_graph.compiler.solver.solver import Term, all_of, integer

_Guesses = Iterable[tuple[Term, int]]  # terms, each with its value in the document at hand
_LONGEST_TURN = 8


class Addresses:
    def __init__(
        self,
        sequence: SymbolicSequence,
        check: Check,
        found: Solution,
        source: SymbolicToken,
        target: SymbolicToken,
    ) -> None:
        self.sequence, self.check, self.document = sequence, check, found.document
        self.values = {**self.document.constants, **found.indices}
        self.source = source, found.tokens[source].pos
        self.anchors = [(target, found.tokens[target].pos), self.source]

    def after(self, query: SymbolicToken, query_pos: int, pos: int) -> SymbolicToken:
        """An address for a token, in the terms of the hop that leads to it."""
        clause = self.document.clause_between(query_pos, pos)
        segment = self.document.at(pos).segment
        tests = [clause.relation, clause.keys[segment]] if clause else []
        return self._address(
            pos, [(test, query, query_pos) for test in tests], [(query, query_pos)]
        )

    def anchored(self, pos: int, rest: Sequence[int]) -> SymbolicToken:
        """An address for the token where a loop ends, in the terms of the hop that leaves it."""
        clause = self.document.clause_between(pos, rest[0]) if rest else None
        tests = [clause.queries[self.document.at(pos).segment]] if clause else []
        return self._address(
            pos, [(test, *self.source) for test in tests], [], sides=("query", "key")
        )

    def _address(
        self,
        pos: int,
        tests: list[tuple[Expr, SymbolicToken, int]],
        nearby: list[tuple[SymbolicToken, int]],
        sides: tuple[str, ...] = ("key",),
    ) -> SymbolicToken:
        sequence, wanted = self.sequence, self.document.at(pos)
        claimed = [self.check.targets.get(wanted.segment, True), self.check.where]

        def bounds(name: str, exact: bool) -> _Guesses:
            for test, token, at in tests:
                yield from self._bounds(test, [Var(side, name) for side in sides], token, at, exact)
            for test in claimed:
                yield from self._bounds(test, [Var("key", name)], *self.source, exact)

        def like(name: str) -> _Guesses:
            for shift in 0, -1, 1:
                for token, at in [*self.anchors, *nearby]:
                    value = self.document.at(at).read(name)
                    yield _shifted(sequence.field(name, token), shift), value + shift

        def first_with(value: int, *guesses: _Guesses) -> Term | None:
            return next((term for each in guesses for term, v in each if v == value), None)

        if by_rule := first_with(pos, bounds("pos", exact=True), bounds("pos", exact=False)):
            return sequence.token_at(by_rule)
        number = sequence.definition.segment_ids[wanted.segment]
        indices = ["0"] * sequence.nesting.depth
        for depth, value in enumerate(wanted.indices):
            name = INDEX_FIELDS[depth]
            count = sequence.geometry.count(sequence.nesting.paths[number][depth], indices)
            guess = first_with(
                value,
                bounds(name, exact=True),
                [("0", 0)],
                bounds(name, exact=False),
                [(f"(- {count} 1)", wanted.lasts[depth])],
                like(name),
            )
            indices[depth] = guess or str(value)
        length = next(span.length for span in self.document.spans if span.name == wanted.span)
        edges = [("0", 0), (f"(- (len {number} {' '.join(indices)}) 1)", length - 1)]
        offset = first_with(
            wanted.offset,
            bounds("offset", exact=True),
            edges,
            bounds("offset", exact=False),
            like("offset"),
        )
        return sequence.mention(sequence.address(number, indices, offset or str(wanted.offset)))

    def _bounds(
        self, test: Expr, fields: list[Var], query: SymbolicToken, at: int, exact: bool
    ) -> _Guesses:
        """The values at which a field of the wanted token just meets a comparison."""
        for atom in atoms(test):
            for mine, other in atom.args, atom.args[::-1]:
                if (
                    mine in fields
                    and mine.scope not in scopes(other)
                    and (atom.op == "==") == exact
                ):
                    term = self.sequence.number(other, query)
                    token = self.document.at(at)
                    value = value_between(other, self.values, token, token)
                    for shift in (0,) if exact else (0, -1, 1):
                        yield _shifted(term, shift), value + shift


def _shifted(term: Term, shift: int) -> Term:
    return f"(+ {term} {integer(shift)})" if shift else term


class _Step(NamedTuple):
    """A token as a loop sees it: how far along it is, and the rest of its address."""

    along: int
    segment: int = 0
    outer: tuple[int, ...] = ()  # the indices outside the one that the loop moves
    inner: tuple[int, ...] = ()
    offset: int = 0


class Loop(NamedTuple):
    """Hops that repeat, each turn moving on by a fixed stride of one index or of positions."""

    field: str  # that moves
    body: tuple[_Step, ...]  # the tokens of one turn, up to the start of the next
    turns: int  # in the chain at hand

    @property
    def hops(self) -> int:
        return (len(self.body) - 1) * self.turns

    @property
    def shape(self) -> "Loop":
        """The same wherever it starts, and however many turns it makes."""
        origin = self.body[0].along
        return Loop(self.field, tuple(s._replace(along=s.along - origin) for s in self.body), 0)

    @property
    def stride(self) -> Term:
        return integer(self.body[-1].along - self.body[0].along)

    def between(
        self, sequence: SymbolicSequence, first: SymbolicToken, last: SymbolicToken
    ) -> tuple[Term, Term]:
        """The number of turns from one token to another, and whether whole turns join them."""
        start, stop = (sequence.field(self.field, token) for token in (first, last))
        turns = sequence.solver.name(f"(floor-div (- {stop} {start}) {self.stride})", "Int")
        aligned = [f"(> {turns} 0)", f"(= {stop} (+ {start} (* {turns} {self.stride})))"]
        if self.field != "pos":
            aligned.append(first.same(self._address(sequence, self.body[0], first, start)))
            aligned.append(last.same(self._address(sequence, self.body[0], first, stop)))
        return turns, all_of(aligned)

    def turn(
        self, sequence: SymbolicSequence, first: SymbolicToken, number: Term
    ) -> list[SymbolicToken]:
        """The tokens of one turn, from its start to the start of the next."""
        origin = sequence.field(self.field, first)
        tokens = []
        for step in self.body:
            shift = integer(step.along - self.body[0].along)
            at = f"(+ {origin} (* {number} {self.stride}) {shift})"
            if self.field == "pos":
                tokens.append(sequence.token_at(at))
            else:
                tokens.append(sequence.mention(self._address(sequence, step, first, at)))
        return tokens

    def _address(
        self, sequence: SymbolicSequence, step: _Step, first: SymbolicToken, along: Term
    ) -> SymbolicToken:
        """Outer indices are taken as shifts from the first token's, and inner ones as they are."""
        shifts = (own - origin for own, origin in zip(step.outer, self.body[0].outer, strict=True))
        indices = *map(_shifted, first.indices, shifts), along, *map(str, step.inner)
        return sequence.address(step.segment, indices, str(step.offset))


def find_loop(document: Document, chain: Sequence[int]) -> Loop | None:
    """The loop that covers most of the chain's beginning."""
    tokens = [document.at(pos) for pos in chain]
    ids, nesting = document.definition.segment_ids, document.definition.nesting

    def step_of(token: TokenAt, field: str) -> _Step:
        if field == "pos":
            return _Step(token.pos)
        indices = tuple(at_depth(token.indices, depth) for depth in range(nesting))
        depth = INDEX_FIELDS.index(field)
        outer, inner = indices[:depth], indices[depth + 1 :]
        return _Step(indices[depth], ids[token.segment], outer, inner, token.offset)

    clause = document.clause_between(chain[0], chain[1])
    reads = {var.name for var in variables(*clause.exprs)} if clause else set()
    fields = list(INDEX_FIELDS[:nesting])
    if reads & {"pos", "offset"}:
        fields.insert(0, "pos")
    loops = []
    for field in fields:
        steps = [step_of(token, field) for token in tokens]
        for period in range(1, min(_LONGEST_TURN + 1, len(steps))):
            stride = steps[period].along - steps[0].along
            matched = 0
            for step, later in zip(steps, steps[period:], strict=False):
                if later != step._replace(along=step.along + stride):
                    break
                matched += 1
            if matched and stride:
                loops.append(Loop(field, tuple(steps[: period + 1]), (matched - 1) // period + 1))

    def merit(loop: Loop) -> tuple[int, int]:
        """The hops that it covers if it really repeats, and then a short body."""
        return (loop.hops if loop.turns > 1 else 0), -len(loop.body)

    return max(loops, key=merit, default=None)
