"""Proves a `never` check with an invariant: classes of tokens that no chain can leave."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from perceive_graph.compiler.checks.never_routes import Routes
from perceive_graph.compiler.ir.definition import IN_ORDER, Check
from perceive_graph.compiler.ir.expr import (
    CHECK_INDEX,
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
from perceive_graph.compiler.proof.symbolic import SymbolicToken
from perceive_graph.compiler.solver.solver import Term, Undecided, all_of, any_of, negated

_STEPS_PER_SEARCH = 5_000_000
_STARTS = [make("-", Var(side, "pos"), Var(side, "offset")) for side in ("key", "query")]
NO_LATER_SPAN = make("<=", *_STARTS)


class Vocabulary(NamedTuple):
    """Comparisons that read a chain's source as `query`, and a token on the chain as `key`."""

    splitting: list[Expr]  # tokens that differ in one of these are in different classes
    describing: list[Expr]  # a class keeps those that all of its tokens agree on


class Induction:
    """One hop of an unknown chain: from its source, or from a token inside it, to the next."""

    def __init__(self, flow: Flow, check: Check, routes: Routes) -> None:
        self.sequence = sequence = flow.symbolic_sequence()
        self.check = check
        ends = [*routes.sources, *routes.inner], [*routes.inner, *routes.targets]
        self.source = sequence.some_token(routes.sources)
        self.here, self.next = (sequence.some_token(dict.fromkeys(names)) for names in ends)
        sequence.solver.assume(
            sequence.starts(check, self.source),
            sequence.ends(check, self.source, sequence.some_token(routes.targets)),
            sequence.hop(flow.joining(*ends), self.here, self.next, check.sampling),
        )
        self._arrives = sequence.ends(check, self.source, self.next)
        # A shortest chain neither returns to its source nor passes a target.
        self._goes_on, self._came_through = (
            all_of(
                [
                    sequence.within(routes.inner, token),
                    negated(sequence.selects(check.via or {}, token)),
                    negated(token.same(self.source)),
                    negated(sequence.ends(check, self.source, token)),
                ]
            )
            for token in (self.next, self.here)
        )

    def _on_chain(self, inside: Callable[[SymbolicToken], Term]) -> Term:
        return f"(or {self.here.same(self.source)} (and {self._came_through} {inside(self.here)}))"

    def leak(self, inside: Callable[[SymbolicToken], Term]) -> list[Term]:
        """Facts that hold of a hop from the invariant to a target."""
        return [self._on_chain(inside), self._arrives]

    def escape(self, inside: Callable[[SymbolicToken], Term]) -> list[Term]:
        """Facts that hold of a hop out of the invariant, after which the chain may go on."""
        return [self._on_chain(inside), self._goes_on, negated(inside(self.next))]

    def proves(self, inside: Callable[[SymbolicToken], Term]) -> bool:
        """The whole proof: however the invariant was found, only these two answers are trusted."""
        solver = self.sequence.solver
        return not (solver.possible(*self.leak(inside)) or solver.possible(*self.escape(inside)))

    def stating(self, test: Expr) -> Callable[[SymbolicToken], Term]:
        return lambda token: self.sequence.test(test, self.source, token)

    def strongest(self, vocabulary: Vocabulary) -> Callable[[SymbolicToken], Term]:
        """Grow classes of tokens from nothing, until no hop leaves them."""
        sequence, solver = self.sequence, self.sequence.solver
        tests = [*vocabulary.splitting, *vocabulary.describing]
        facts = {
            token: [solver.name(sequence.test(test, self.source, token)) for test in tests]
            for token in (self.here, self.next)
        }
        split = len(vocabulary.splitting)
        # By segment and the answers to the splitting tests: each agreed test's number and answer.
        classes: dict[tuple[int, ...], set[tuple[int, int]]] = {}

        def inside(token: SymbolicToken) -> Term:
            def member(segment: int, literals: set[tuple[int, int]]) -> Term:
                own = facts[token]
                held = (own[n] if holds else negated(own[n]) for n, holds in sorted(literals))
                return all_of([f"(= {token.segment} {segment})", *held])

            return any_of(member(key[0], literals) for key, literals in classes.items())

        deadline = solver.steps_taken + _STEPS_PER_SEARCH
        while solver.steps_taken < deadline:
            found = solver.example(self.escape(inside), [self.next.segment, *facts[self.next]])
            if found is None:
                return inside
            key, literals = tuple(found[: split + 1]), set(enumerate(found[1:]))
            classes[key] = classes.get(key, literals) & literals
        raise Undecided


def vocabularies(flow: Flow, check: Check, routes: Routes) -> list[Vocabulary]:
    """From coarse and cheap to fine."""
    live = {*routes.sources, *routes.inner}
    clauses = [clause for clause in flow.clauses if not live.isdisjoint(clause.queries)]
    key_pos, key_index = Var("key", "pos"), Var("key", "index")
    query_pos, query_index = Var("query", "pos"), Var("query", "index")
    order = [IN_ORDER, NO_LATER_SPAN]
    near = [make("<=", key_index, make("+", query_index, shift)) for shift in (-1, 0)]
    far = [make("<=", key_index, make("+", query_index, shift)) for shift in (-3, -2, 1, 2)]
    far += [make("<=", key_pos, make("+", query_pos, shift)) for shift in (-3, -2, 1, 2)]
    far += [make("==", make("%", make("-", key_index, query_index), n), 0) for n in (2, 3)]
    far += [make("<=", Var("key", "offset"), make("+", Var("query", "offset"), n)) for n in (-1, 0)]
    if check.uses_index:
        near += [make("<=", key_index, make("+", CHECK_INDEX, shift)) for shift in (-1, 0)]
    claimed = _comparisons(check.tests)
    ruled = _comparisons(test for clause in clauses for test in clause.exprs)
    on_params = [test for test in claimed + ruled if scopes(test) == {"param"}]
    single = [test for test in claimed + ruled if len(scopes(test) & {"query", "key"}) == 1]
    either_end = [_reading(test, side) for test in single for side in ("key", "query")]
    everything = _as_inequalities([*order, *near, *far, *claimed, *ruled, *either_end])
    which_source = [
        make("==", Var("query", "segment"), flow.definition.segment_ids[name])
        for name in routes.sources[1:]
    ]
    coarse = list(dict.fromkeys([*which_source, *order, *on_params]))
    return [
        Vocabulary([], _as_inequalities([*order, *near, *claimed, *on_params])),
        Vocabulary([], everything + which_source),
        Vocabulary(coarse, everything),
        Vocabulary(list(dict.fromkeys([*coarse, *near, *claimed, *either_end])), everything),
    ]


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
