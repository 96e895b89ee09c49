"""How a chain fits a stack of limited depth.

A chain starts at the top. A token's *level* is the number of layers below it that are still
free. An attention hop takes any one of those, and leaves the ones below it. A sampled token comes
from the top of the stack, so after that hop all layers are free again.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

from perceive_graph.compiler.checks.verdicts import Hop
from perceive_graph.compiler.ir.definition import Check, Definition
from perceive_graph.compiler.ir.expr import Expr, Var, evaluate, make
from perceive_graph.compiler.proof.flow import Flow
from perceive_graph.compiler.proof.places import TokenAt, clause_between
from perceive_graph.compiler.proof.symbolic import SymbolicSequence, SymbolicToken
from perceive_graph.compiler.solver.solver import Term, all_of, any_of, render_test

LEVEL = Var("chain", "level")


def depth_of(definition: Definition, check: Check) -> Expr | None:
    """How many layers the chains of a check have, or None if any number."""
    if check.claim == "never sees":
        return None
    if definition.depth is None:
        return check.within
    return definition.depth if check.within is None else make("min", check.within, definition.depth)


def depth_at(definition: Definition, check: Check, values: Mapping[Var, Expr]) -> int | None:
    """`depth_of`, at these values of the params and the check's index names."""
    depth = depth_of(definition, check)
    return None if depth is None else int(evaluate(depth, values.__getitem__))


def runs_of(definition: Definition, kind: str | None) -> list[range]:
    """The stretches of the pattern of layers that are of one kind."""
    runs: list[range] = []
    for layer, own in enumerate(definition.layers or (None,)):
        if own == kind:
            first = runs.pop().start if runs and runs[-1].stop == layer else layer
            runs.append(range(first, layer + 1))
    return runs


class Stop(NamedTuple):
    """A token on an unknown chain."""

    token: SymbolicToken
    level: Term


class SymbolicStack:
    """The hops of an unknown chain. Where the depth has no limit, every level is 0."""

    def __init__(self, flow: Flow, check: Check, sequence: SymbolicSequence) -> None:
        self.flow, self.check, self.sequence = flow, check, sequence
        depth = depth_of(flow.definition, check)
        self.is_limited = depth is not None
        self.top = sequence.number(depth or 0)

    def first_stop(self, among: Sequence[str]) -> Stop:
        return Stop(self.sequence.some_token(among), self.top)

    def some_stop(self, among: Sequence[str]) -> Stop:
        if not self.is_limited:
            return self.first_stop(among)
        level = self.sequence.solver.fresh()
        self.sequence.solver.assume(f"(<= 0 {level} {self.top})")
        return Stop(self.sequence.some_token(among), level)

    def test(self, test: Expr, source: Stop, stop: Stop) -> Term:
        """A test that reads the source as `query`, and the stop as `key` and `LEVEL`."""

        def term_of(var: Var) -> Term:
            return stop.level if var == LEVEL else self.sequence.term(var, source.token, stop.token)

        return render_test(test, term_of)

    def hop(self, query: Stop, key: Stop) -> Term:
        """One stop follows the other."""
        sequence, ends = self.sequence, (query.token, key.token)
        ways = []
        for kind, clauses in self.flow.clauses_by_layer(self.is_limited).items():
            ways.append(
                all_of([sequence.sees(clauses, *ends), self._takes_layer(query, key, kind)])
            )
        if self.check.sampling:
            ways.append(all_of([sequence.sampled_from(*ends), f"(= {key.level} {self.top})"]))
        return any_of(ways)

    def _takes_layer(self, query: Stop, key: Stop, kind: str | None) -> Term:
        if not self.is_limited:
            return "true"
        definition = self.flow.definition
        place = f"(mod {key.level} {len(definition.layers) or 1})"
        of_kind = any_of(f"(<= {run[0]} {place} {run[-1]})" for run in runs_of(definition, kind))
        return f"(and (< {key.level} {query.level}) {of_kind})"

    @property
    def may_return(self) -> bool:
        """Whether even a shortest chain may come to a token again, with more layers free."""
        return self.is_limited and self.check.sampling

    def has_no_detour(self, chain: Sequence[Stop]) -> Term:
        if not self.may_return:
            return f"(distinct {' '.join(stop.token.pos for stop in chain)})"
        return all_of(
            f"(=> (= {earlier.token.pos} {later.token.pos}) (< {earlier.level} {later.level}))"
            for earlier, later in combinations(chain, 2)
        )


def fitted_hops(
    definition: Definition,
    check: Check,
    values: Mapping[Var, Expr],
    chain: Sequence[TokenAt],
    sees: Callable[[TokenAt, TokenAt, str | None], object],
) -> tuple[Hop, ...] | None:
    """The hops along concrete tokens, each in the highest layer that has it, if they all fit."""
    depth = depth_at(definition, check, values)
    pattern = definition.layers or (None,)
    hops = []
    level = depth or 0
    for query, key in pairwise(chain):
        is_generated = definition.segments[query.segment].generated
        is_sampled = check.sampling and is_generated and query.pos == key.pos + 1
        ways: list[tuple[int | None, str | None]] = [(None, None)]
        if depth is not None:
            # Sampling frees the most layers, so attention is tried only where there is none.
            layers = [] if is_sampled else range(level)[::-1][: len(pattern)]
            ways = [(layer, pattern[layer % len(pattern)]) for layer in layers]
        if way := next((way for way in ways if sees(query, key, way[1])), None):
            layer, kind = way
            clause = clause_between(definition, values, query, key, kind)
            hops.append(Hop(query, key, "attention", clause.rule if clause else None, layer))
            level = layer or 0
        elif is_sampled:
            hops.append(Hop(query, key, "sampling", None))
            level = depth or 0
        else:
            return None
    return tuple(hops)
