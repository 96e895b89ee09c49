"""Decides `never sees` and `never reaches`, by turns looking for a chain and for an invariant."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from math import isqrt
from typing import NamedTuple

from perceive_graph.compiler.checks.never_invariants import (
    NO_LATER_SPAN,
    Induction,
    Invariant,
    Vocabulary,
    vocabularies,
)
from perceive_graph.compiler.checks.never_routes import Routes
from perceive_graph.compiler.checks.never_strides import on_strides
from perceive_graph.compiler.checks.replay import confirm
from perceive_graph.compiler.checks.search import Search
from perceive_graph.compiler.checks.stack import SymbolicStack, depth_of
from perceive_graph.compiler.checks.verdicts import Result, Verdict, Witness
from perceive_graph.compiler.ir.definition import LATER, Check
from perceive_graph.compiler.ir.expr import operands
from perceive_graph.compiler.proof.flow import Flow
from perceive_graph.compiler.proof.geometry import TOTAL
from perceive_graph.compiler.proof.samples import padded_out, smallest, solve
from perceive_graph.compiler.proof.symbolic import SymbolicToken
from perceive_graph.compiler.solver.solver import Undecided, negated
from perceive_graph.compiler.support.errors import BindError

_SEARCHED_SIZE = 20_000  # tokens and spans, in a document where every chain is followed
_LONG_CHAIN = 12  # hops; the solver must relate each two tokens of a chain that it is asked for
_STRIDES_TRIED_ALONE = 4


class _Found(NamedTuple):
    """What settles a check. A `Result` would not do here, since a refuted one is false."""

    verdict: Verdict
    witness: Witness | None = None


PROVED = _Found("proved")


class Never:
    def __init__(self, flow: Flow, check: Check, wants_witness: bool = True) -> None:
        self.flow, self.check, self.wants_witness = flow, check, wants_witness
        self.routes = Routes(flow, check)
        self.depth = depth_of(flow.definition, check)
        self.fewest = self.routes.fewest_hops or 0  # 0 if no route leads to a target
        self.cleared = self.fewest - 1  # no chain has this many hops or fewer
        self._tried = self.cleared

    def decide(self) -> Result:
        is_of_the_future = LATER in operands("all", self.check.where)
        if self.fewest == 0 or (is_of_the_future and self.flow.looks_only_back):
            return Result(self.check, "proved")
        for attempt in self._attempts():
            with suppress(Undecided, BindError):  # the latter: an example overflows a mask
                if found := attempt():
                    return Result(self.check, *found)
        # Among n tokens, a chain needs under n hops between two samplings, and under n of those.
        tokens = isqrt(self.cleared + 1) if self._stack.may_return else self.cleared + 1
        return Result(self.check, "bounded", holds_up_to=tokens)

    def _attempts(self) -> Iterator[Callable[[], _Found | None]]:
        if self.check.claim == "never sees" or not self.routes.inner:
            yield partial(self._by_exhaustion, 1)
            return
        anywhere = self._induction.stating(True)
        yield partial(self._by_invariant, anywhere)
        yield partial(self._by_invariant, self._induction.stating(NO_LATER_SPAN))
        if self.fewest > _LONG_CHAIN:
            yield partial(self._search_examples, anywhere)
        yield partial(self._search, self.fewest + 1)
        if self.depth is not None:
            for stride in on_strides(self.flow, self.depth)[:_STRIDES_TRIED_ALONE]:
                yield partial(self._by_invariant, self._induction.stating(stride))
        coarsest, *finer = vocabularies(self.flow, self.check, self.routes)
        yield partial(self._by_classes, coarsest)
        yield partial(self._by_exhaustion, self.fewest + 3)
        yield from (partial(self._by_classes, vocabulary) for vocabulary in finer)
        yield partial(self._by_exhaustion, self.fewest + 8)

    @cached_property
    def _stack(self) -> SymbolicStack:
        return SymbolicStack(self.flow, self.check, self.flow.symbolic_sequence())

    @cached_property
    def _induction(self) -> Induction:
        return Induction(self.flow, self.check, self.routes)

    def _by_invariant(self, inside: Invariant) -> _Found | None:
        return PROVED if self._induction.proves(inside) else None

    def _by_classes(self, vocabulary: Vocabulary) -> _Found | None:
        inside = self._induction.strongest(vocabulary)
        proof = self._by_invariant(inside)
        if proof or self._tried < self.fewest + 3:
            return proof
        return self._search_examples(inside)

    def _unroll(self, stages: list[list[str]]) -> list[SymbolicToken]:
        """A chain with no shortcut to a target, and each token in its stage's segments."""
        stack, sequence = self._stack, self._stack.sequence
        stops = [stack.first_stop(stages[0]), *map(stack.some_stop, stages[1:])]
        chain = [stop.token for stop in stops]
        sequence.solver.assume(
            sequence.starts(self.check, chain[0]),
            stack.has_no_detour(stops),
            *(negated(sequence.selects(self.check.via or {}, token)) for token in chain[1:-1]),
            *(negated(sequence.ends(self.check, chain[0], token)) for token in chain[1:-1]),
            *(stack.hop(query, key) for query, key in pairwise(stops)),
        )
        return chain

    def _search(self, most_hops: int) -> _Found | None:
        """Ask for a chain of each length in turn. The answer covers every sequence."""
        sequence = self._stack.sequence
        while self._tried < most_hops:
            self._tried = hops = self._tried + 1
            inner = [self.routes.inner_at(hop, hops) for hop in range(1, hops)]
            with sequence.assuming():
                chain = self._unroll([self.routes.sources, *inner, self.routes.targets])
                sequence.solver.assume(sequence.ends(self.check, chain[0], chain[-1]))
                if not self.wants_witness:
                    if solve(sequence):
                        return _Found("refuted")
                elif found := smallest(sequence):
                    witness = confirm(self.check, found, [found.tokens[each] for each in chain])
                    return self._refuted(witness) if witness else None
            if self.cleared == hops - 1:
                self.cleared = hops
            is_out_of_layers = isinstance(self.depth, int) and self.depth <= self.cleared
            if is_out_of_layers and not self.check.sampling:
                return PROVED
        return None

    def _by_exhaustion(self, most_hops: int) -> _Found | None:
        """A chain of up to `most_hops`, or else a proof if chains get no longer than that."""
        if found := self._search(most_hops):
            return found
        if self.cleared < self._tried:
            return None
        if self.routes.inner:
            stages = [self.routes.sources, *[self.routes.inner] * self.cleared]
            with self._stack.sequence.assuming():
                self._unroll(stages)
                if self._stack.sequence.solver.maybe():
                    return None
        return PROVED

    def _refuted(self, witness: Witness) -> _Found:
        is_shortest = len(witness.hops) == self.cleared + 1
        return _Found("refuted", replace(witness, is_shortest=is_shortest))

    def _search_examples(self, inside: Invariant) -> _Found | None:
        """A chain too long to unroll: the invariant's way out says which documents to try."""
        sequence = self._induction.sequence
        is_small = f"(<= (+ {TOTAL} {sequence.geometry.size}) {_SEARCHED_SIZE})"
        with sequence.assuming(*self._induction.leak(inside), is_small):
            for _ in range(6):
                found = smallest(sequence)
                if found is None:
                    break
                plain = found.document
                for document in plain, padded_out(plain, False), padded_out(plain, True):
                    if witness := Search(document, self.check, found.indices).first_failure():
                        return self._refuted(witness)
                sequence.solver.assume(f"(> {TOTAL} {plain.length * 3 // 2})")
        return None
