"""Guesses how a chain found in one document carries over to others.

A bad guess costs time and never soundness: the solver checks each address and each hop.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from perceive_graph.compiler.ir.definition import Check
from perceive_graph.compiler.ir.expr import Expr, Var, atoms, scopes, variables
from perceive_graph.compiler.proof.document import Document
from perceive_graph.compiler.proof.samples import Solution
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
        self.sequence, self.check, self.document, self.i = sequence, check, found.document, found.i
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
                    value = getattr(self.document.at(at), name)
                    yield _shifted(getattr(token, name), shift), value + shift

        def first_with(value: int, *guesses: _Guesses) -> Term | None:
            return next((term for each in guesses for term, v in each if v == value), None)

        if by_rule := first_with(pos, bounds("pos", exact=True), bounds("pos", exact=False)):
            return sequence.token_at(by_rule)
        segment = str(sequence.definition.segment_ids[wanted.segment])
        last = self.document.value(Var("last", wanted.segment))
        index = "0"
        if not sequence.definition.block_of[wanted.segment].is_lone:
            guess = first_with(
                wanted.index,
                bounds("index", exact=True),
                [("0", 0)],
                bounds("index", exact=False),
                [(f"(- {sequence.counts[wanted.segment]} 1)", last)],
                like("index"),
            )
            index = str(wanted.index) if guess is None else guess
        length = next(span.length for span in self.document.spans if span.name == wanted.span)
        edges = [("0", 0), (f"(- (len {segment} {index}) 1)", length - 1)]
        offset = first_with(
            wanted.offset,
            bounds("offset", exact=True),
            edges,
            bounds("offset", exact=False),
            like("offset"),
        )
        return sequence.mention(SymbolicToken(segment, index, offset or str(wanted.offset)))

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
                    value = self.document.value(other, at, i=self.i)
                    for shift in (0,) if exact else (0, -1, 1):
                        yield _shifted(term, shift), value + shift


def _shifted(term: Term, shift: int) -> Term:
    return f"(+ {term} {integer(shift)})" if shift else term


class Loop(NamedTuple):
    """Hops that repeat, each turn moving on by a fixed stride of indices or of positions."""

    by_position: bool
    body: tuple[tuple[int, int, int], ...]  # (segment, shift, offset) of each token in one turn
    turns: int  # in the chain at hand

    @property
    def hops(self) -> int:
        return (len(self.body) - 1) * self.turns

    @property
    def stride(self) -> int:
        return self.body[-1][1]

    def between(
        self, sequence: SymbolicSequence, first: SymbolicToken, last: SymbolicToken
    ) -> tuple[Term, Term]:
        """The number of turns from one token to another, and whether whole turns join them."""
        start, stop = (token.pos if self.by_position else token.index for token in (first, last))
        stride = integer(self.stride)
        turns = sequence.solver.name(f"(floor-div (- {stop} {start}) {stride})", "Int")
        aligned = [f"(> {turns} 0)", f"(= {stop} (+ {start} (* {turns} {stride})))"]
        if not self.by_position:
            segment, _, offset = self.body[0]
            aligned += [f"(= {first.segment} {last.segment} {segment})"]
            aligned += [f"(= {first.offset} {last.offset} {offset})"]
        return turns, all_of(aligned)

    def turn(
        self, sequence: SymbolicSequence, first: SymbolicToken, number: Term
    ) -> list[SymbolicToken]:
        """The tokens of one turn, from its start to the start of the next."""
        origin = first.pos if self.by_position else first.index
        tokens = []
        for segment, shift, offset in self.body:
            at = f"(+ {origin} (* {number} {integer(self.stride)}) {integer(shift)})"
            address = SymbolicToken(str(segment), at, str(offset))
            tokens.append(sequence.token_at(at) if self.by_position else sequence.mention(address))
        return tokens


def find_loop(document: Document, chain: Sequence[int]) -> Loop | None:
    """The loop that covers most of the chain's beginning."""
    tokens = [document.at(pos) for pos in chain]
    ids = document.definition.segment_ids
    clause = document.clause_between(chain[0], chain[1])
    reads = {var.name for var in variables(*clause.exprs)} if clause else set()
    loops = []
    for by_position in [True, False] if reads & {"pos", "offset"} else [False]:
        steps = [
            (0, token.pos, 0) if by_position else (ids[token.segment], token.index, token.offset)
            for token in tokens
        ]
        for period in range(1, min(_LONGEST_TURN + 1, len(steps))):
            stride = steps[period][1] - steps[0][1]
            matched = 0
            for (segment, at, offset), later in zip(steps, steps[period:], strict=False):
                if later != (segment, at + stride, offset):
                    break
                matched += 1
            if matched and stride:
                body = tuple((s, at - steps[0][1], offset) for s, at, offset in steps[: period + 1])
                loops.append(Loop(by_position, body, (matched - 1) // period + 1))

    def merit(loop: Loop) -> tuple[int, int]:
        """The hops that it covers if it really repeats, and then a short body."""
        return (loop.hops if loop.turns > 1 else 0), -len(loop.body)

    return max(loops, key=merit, default=None)
