"""Decides `reaches`: every source token has a chain to some target, or to every one.

It keeps a pool of addresses, such as "the first token of the span before the source's", and asks
for a sequence in which no chain through the pool arrives. If there is none, the check is proved.
If there is one, the real mask either has no chain there, which refutes the check, or it has one,
whose tokens join the pool. A chain that repeats itself joins as a loop of any number of turns.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from perceive_graph.compiler.checks.reaches_addresses import Addresses, Loop, find_loop
from perceive_graph.compiler.checks.search import Search
from perceive_graph.compiler.checks.stack import depth_of
from perceive_graph.compiler.checks.verdicts import Result, Witness
from perceive_graph.compiler.ir.definition import Check
from perceive_graph.compiler.proof.flow import Flow
from perceive_graph.compiler.proof.geometry import TOTAL
from perceive_graph.compiler.proof.samples import small, smallest
from perceive_graph.compiler.proof.solution import Solution
from perceive_graph.compiler.proof.symbolic import SymbolicSequence, SymbolicToken
from perceive_graph.compiler.solver.solver import Term, Undecided, all_of, by_case, negated
from perceive_graph.compiler.support.errors import BindError

_ROUNDS = 40
_POOL_SIZE = 64
_SEARCHED_TOKENS = 50_000


class _Arrival(NamedTuple):
    reached: Term
    layers: Term  # how many it takes at most, counted from the top of the stack


class Reaches:
    def __init__(self, flow: Flow, check: Check) -> None:
        self.flow, self.check = flow, check
        self.sequence = sequence = flow.symbolic_sequence()
        depth = depth_of(flow.definition, check)
        self.depth = None if depth is None else sequence.number(depth)
        self.clauses = flow.clauses_by_layer(kinds_matter=depth is not None)
        self.source = sequence.some_token(check.sources)
        self.target = sequence.some_token(check.targets)
        sequence.solver.assume(
            sequence.starts(check, self.source), sequence.ends(check, self.source, self.target)
        )
        self.pool: dict[SymbolicToken, _Arrival] = {}
        self._loops: set[tuple[Loop, SymbolicToken, SymbolicToken]] = set()
        self._admit(self.source)
        self._admit(self.target)
        sequence.solver.assume(
            self.pool[self.source].reached, f"(= {self.pool[self.source].layers} 0)"
        )

    def decide(self) -> Result:
        with suppress(Undecided, BindError):  # the latter: an example overflows a mask
            witness = self._failure(small)
            if witness is None:
                return Result(self.check, "proved")
            with suppress(Undecided, BindError):
                witness = self._failure(smallest) or witness
            return Result(self.check, "refuted", witness)
        solver, cleared = self.sequence.solver, 1
        # Short sequences are mostly settled even where the solver gives up on the least.
        while cleared < 64 and not solver.maybe(f"(<= {TOTAL} {2 * cleared})"):
            cleared *= 2
        with suppress(Undecided):
            fewest = min(solver.ever_lower(TOTAL), default=None)
            if fewest is None:
                return Result(self.check, "proved")
            cleared = fewest - 1
        return Result(self.check, "bounded", holds_up_to=cleared)

    def _failure(self, find: Callable[[SymbolicSequence], Solution | None]) -> Witness | None:
        """Learns the chain of each sequence found, until one has none. None if no more are left."""
        for _ in range(_ROUNDS):
            found = find(self.sequence)
            if found is None:
                return None
            if found.length > _SEARCHED_TOKENS:
                break
            search = Search(found.document, self.check, found.indices)
            if witness := search.failure_at(found.tokens[self.source].pos):
                return witness
            if len(self.pool) > _POOL_SIZE or not self._learn(found, search):
                break
        raise Undecided

    def _admit(self, token: SymbolicToken) -> None:
        """Add a token to the pool: a hop from a reached token reaches it, and no target is."""
        if token in self.pool:
            return
        sequence, solver = self.sequence, self.sequence.solver
        state = self.pool[token] = _Arrival(solver.fresh("Bool"), solver.fresh())
        in_time = f"(<= {state.layers} {self.depth})" if self.depth else "true"
        if self.check.every:
            is_wanted = token.same(self.target)
        else:
            is_wanted = sequence.ends(self.check, self.source, token)
        solver.assume(negated(all_of([state.reached, in_time, is_wanted])))
        for other in list(self.pool)[:-1]:
            for query, key in (token, other), (other, token):
                self._implies(query, key, query.same(key), "0")
                for kind, clauses in self.clauses.items():
                    self._implies(
                        query, key, sequence.sees(clauses, query, key), self._wait(query, kind)
                    )

    def _implies(self, query: SymbolicToken, key: SymbolicToken, link: Term, layers: Term) -> None:
        before, after = self.pool[query], self.pool[key]
        in_time = f"(<= {after.layers} (+ {before.layers} {layers}))" if self.depth else "true"
        premise = all_of([before.reached, key.exists, link])
        self.sequence.solver.assume(f"(=> {premise} (and {after.reached} {in_time}))")

    def _wait(self, query: SymbolicToken, kind: str | None) -> Term:
        """How many layers a hop takes, if it must wait for the next layer of its kind."""
        if kind is None:
            return "1"
        pattern = self.flow.definition.layers
        period = len(pattern)
        waits = [
            str(next(n for n in range(1, period + 1) if pattern[(left - n) % period] == kind))
            for left in range(period)
        ]
        return by_case(f"(mod (- {self.depth} {self.pool[query].layers}) {period})", waits)

    def _learn(self, found: Solution, search: Search) -> bool:
        """Add the tokens of a real chain to the pool. False if there is none."""
        source, target = (found.tokens[token].pos for token in (self.source, self.target))
        chain = search.chain(source, 1 << target if self.check.every else search.targets(source))
        addresses = Addresses(self.sequence, self.check, found, self.source, self.target)
        known = {found.tokens[t].pos: t for t in reversed(self.pool) if t in found.tokens}
        at, token = 0, self.source
        while at < len(chain) - 1:
            loop = find_loop(found.document, chain[at:])
            if loop:
                end = at + loop.hops
                last = known.get(chain[end]) or addresses.anchored(chain[end], chain[end + 1 :])
                is_new = (loop.shape, token, last) not in self._loops
                if is_new:
                    self._loops.add((loop.shape, token, last))
                    self._admit(last)
                    self._admit_loop(loop, token, last)
                # One turn may only look like a loop, and a known loop has not helped: learn the
                # single steps of those too.
                if is_new and loop.turns > 1:
                    at, token = end, last
                    continue
            token = known.get(chain[at + 1]) or addresses.after(token, chain[at], chain[at + 1])
            self._admit(token)
            at += 1
        return bool(chain)

    def _admit_loop(self, loop: Loop, first: SymbolicToken, last: SymbolicToken) -> None:
        """By induction: either all turns from `first` to `last` are chains, or one is not."""
        sequence, solver = self.sequence, self.sequence.solver
        turns, aligned = loop.between(sequence, first, last)
        broken = solver.fresh()
        body = loop.turn(sequence, first, broken)
        holds = all_of(
            f"(and {key.exists} {sequence.sees(clauses, query, key)})"
            for query, key in pairwise(body)
            for clauses in self.clauses.values()
        )
        unbroken = f"(=> (and (<= 0 {broken}) (< {broken} {turns})) {holds})"
        self._implies(first, last, all_of([aligned, unbroken]), f"(* {len(body) - 1} {turns})")
