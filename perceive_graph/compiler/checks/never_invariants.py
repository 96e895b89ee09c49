"""Proves a `never` check with an invariant: classes of tokens that no chain can leave."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from perceive_graph.compiler.checks.never_routes import Routes
from perceive_graph.compiler.checks.never_strides import on_levels, on_strides
from perceive_graph.compiler.checks.stack import Stop, SymbolicStack, depth_of
from perceive_graph.compiler.ir.definition import IN_ORDER, INDEX_FIELDS, Check
from perceive_graph.compiler.ir.expr import (
    Expr,
    Op,
    Var,
    atoms,
    make,
    scopes,
    substitute,
    variables,
)
from perceive_graph.compiler.proof.flow import Flow
from perceive_graph.compiler.solver.solver import Term, Undecided, all_of, any_of, negated

_STEPS_PER_SEARCH = 5_000_000
_STARTS = [make("-", Var(side, "pos"), Var(side, "offset")) for side in ("key", "query")]
NO_LATER_SPAN = make("<=", *_STARTS)

Invariant: TypeAlias = Callable[[Stop], Term]


class Vocabulary(NamedTuple):
    """Comparisons that read a chain's source as `query`, and a token on the chain as `key`."""

    splitting: list[Expr]  # tokens that differ in one of these are in different classes
    describing: list[Expr]  # a class keeps those that all of its tokens agree on


class Induction:
    """One hop of an unknown chain: from its source, or from a token inside it, to the next."""

    def __init__(self, flow: Flow, check: Check, routes: Routes) -> None:
        self.sequence = sequence = flow.symbolic_sequence()
        self.stack = stack = SymbolicStack(flow, check, sequence)
        self.source = stack.first_stop(routes.sources)
        self.here = stack.some_stop([*routes.sources, *routes.inner])
        self.next = stack.some_stop([*routes.inner, *routes.targets])
        source = self.source.token
        sequence.solver.assume(
            sequence.starts(check, source),
            sequence.ends(check, source, sequence.some_token(routes.targets)),
            stack.hop(self.here, self.next),
        )
        self._arrives = sequence.ends(check, source, self.next.token)
        # A shortest chain neither returns to its source nor passes a target.
        self._goes_on, self._came_through = (
            all_of(
                [
                    sequence.within(routes.inner, token),
                    negated(sequence.selects(check.via or {}, token)),
                    negated(token.same(source)),
                    negated(sequence.ends(check, source, token)),
                ]
            )
            for token in (self.next.token, self.here.token)
        )

    def _on_chain(self, inside: Invariant) -> Term:
        here, source = self.here, self.source
        at_start = f"(and {here.token.same(source.token)} (= {here.level} {source.level}))"
        return f"(or {at_start} (and {self._came_through} {inside(here)}))"

    def leak(self, inside: Invariant) -> list[Term]:
        """Facts that hold of a hop from the invariant to a target."""
        return [self._on_chain(inside), self._arrives]

    def escape(self, inside: Invariant) -> list[Term]:
        """Facts that hold of a hop out of the invariant, after which the chain may go on."""
        return [self._on_chain(inside), self._goes_on, negated(inside(self.next))]

    def proves(self, inside: Invariant) -> bool:
        """The whole proof: however the invariant was found, only these two answers are trusted."""
        solver = self.sequence.solver
        return not (solver.maybe(*self.leak(inside)) or solver.maybe(*self.escape(inside)))

    def stating(self, test: Expr) -> Invariant:
        return lambda stop: self.stack.test(test, self.source, stop)

    def strongest(self, vocabulary: Vocabulary) -> Invariant:
        """Grow classes of tokens from nothing, until no hop leaves them."""
        solver = self.sequence.solver
        tests = [*vocabulary.splitting, *vocabulary.describing]
        facts = {
            stop: [solver.name(self.stack.test(test, self.source, stop)) for test in tests]
            for stop in (self.here, self.next)
        }
        split = len(vocabulary.splitting)
        # By segment and the answers to the splitting tests: each agreed test's number and answer.
        classes: dict[tuple[int, ...], set[tuple[int, int]]] = {}

        def inside(stop: Stop) -> Term:
            def member(segment: int, literals: set[tuple[int, int]]) -> Term:
                own = facts[stop]
                held = (own[n] if holds else negated(own[n]) for n, holds in sorted(literals))
                return all_of([f"(= {stop.token.segment} {segment})", *held])

            return any_of(member(key[0], literals) for key, literals in classes.items())

        wanted = [self.next.token.segment, *facts[self.next]]
        deadline = solver.steps_taken + _STEPS_PER_SEARCH
        while solver.steps_taken < deadline:
            found = solver.example(self.escape(inside), wanted)
            if found is None:
                return inside
            key, literals = tuple(found[: split + 1]), set(enumerate(found[1:]))
            classes[key] = classes.get(key, literals) & literals
        raise Undecided


def vocabularies(flow: Flow, check: Check, routes: Routes) -> list[Vocabulary]:
    """From coarse and cheap to fine."""
    live = {*routes.sources, *routes.inner}
    clauses = [clause for clause in flow.clauses if not live.isdisjoint(clause.queries)]
    order = [IN_ORDER, NO_LATER_SPAN]
    near: list[Expr] = []
    far = [*_up_to("pos", Var("query", "pos"), (-3, -2, 1, 2))]
    far += _up_to("offset", Var("query", "offset"), (-1, 0))
    for index in INDEX_FIELDS[: flow.definition.nesting]:
        near += _up_to(index, Var("query", index), (-1, 0))
        far += _up_to(index, Var("query", index), (-3, -2, 1, 2))
        distance = make("-", Var("key", index), Var("query", index))
        far += [make("==", make("%", distance, n), 0) for n in (2, 3)]
    for name in check.indices:
        near += _up_to("index", name, (-1, 0))
    strides: list[Expr] = []
    if (depth := depth_of(flow.definition, check)) is not None:
        near += on_levels(flow.definition, depth)
        strides = on_strides(flow, depth)
    claimed = _comparisons(check.tests)
    ruled = _comparisons(test for clause in clauses for test in clause.exprs)
    on_params = [test for test in claimed + ruled if scopes(test) == {"param"}]
    single = [test for test in claimed + ruled if len(scopes(test) & {"query", "key"}) == 1]
    either_end = [_reading(test, side) for test in single for side in ("key", "query")]
    everything = _as_inequalities([*order, *near, *far, *claimed, *ruled, *either_end, *strides])
    which_source = [
        make("==", Var("query", "segment"), flow.definition.segment_ids[name])
        for name in routes.sources[1:]
    ]
    coarse = list(dict.fromkeys([*which_source, *order, *on_params]))
    return [
        Vocabulary([], _as_inequalities([*order, *near, *claimed, *on_params, *strides])),
        Vocabulary([], everything + which_source),
        Vocabulary(coarse, everything),
        Vocabulary(list(dict.fromkeys([*coarse, *near, *claimed, *either_end])), everything),
    ]


def _up_to(field: str, bound: Expr, shifts: Iterable[int]) -> list[Expr]:
    return [make("<=", Var("key", field), make("+", bound, shift)) for shift in shifts]


def _comparisons(tests: Iterable[Expr]) -> list[Expr]:
    return list(dict.fromkeys(atom for test in tests for atom in atoms(test)))


def _reading(test: Expr, side: str) -> Expr:
    fields = [var for var in variables(test) if var.scope in ("query", "key")]
    return substitute(test, {var: Var(side, var.name) for var in fields})


def _as_inequalities(tests: Iterable[Expr]) -> list[Expr]:
    """For each test, `<` and `<=` on its sides, which survive more hops. Equalities stay too."""
    found: dict[Expr, None] = {}
    for test in tests:
        if isinstance(test, Op):
            ops = ("<", "<=", "==") if test.op in ("==", "!=") else ("<", "<=")
            found.update(dict.fromkeys(make(op, *test.args) for op in ops))
    return list(found)
