"""One unknown document of a spec, with unknown params, about which the solver is questioned."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import inf

from perceive_graph.compiler.ir.definition import (
    COLUMN,
    INDEX_FIELDS,
    LAST_FIELDS,
    Check,
    Clause,
    Definition,
    Selection,
)
from perceive_graph.compiler.ir.expr import Expr, Var
from perceive_graph.compiler.ir.facts import pair_facts, token_facts
from perceive_graph.compiler.proof.geometry import TOTAL, Geometry
from perceive_graph.compiler.proof.nesting import Nesting
from perceive_graph.compiler.solver.solver import (
    Solver,
    Term,
    all_of,
    any_of,
    declare_params,
    negated,
    render,
    render_test,
)


@dataclass(frozen=True)
class SymbolicToken:
    """The address of a valid token. Padding is never a key, so proofs can leave it out."""

    segment: Term
    indices: tuple[Term, ...]  # one for each depth of the layout
    offset: Term
    among: frozenset[str]  # the segments that it may lie in, so that questions leave out the rest

    def __iter__(self) -> Iterator[Term]:
        return iter((self.segment, *self.indices, self.offset))

    @property
    def span(self) -> Term:
        return " ".join([self.segment, *self.indices])

    @property
    def pos(self) -> Term:
        return f"(+ (start {self.span}) {self.offset})"

    @property
    def exists(self) -> Term:
        return (
            f"(and (is-span {self.span}) (<= 0 {self.offset}) (< {self.offset} (len {self.span})))"
        )

    def same(self, other: "SymbolicToken") -> Term:
        return all_of(f"(= {mine} {theirs})" for mine, theirs in zip(self, other, strict=True))


class SymbolicSequence:
    """Each sequence that the spec admits is a solution of its solver.

    Each solution fits the layout. It meets the spec's facts on the tokens that were mentioned.
    """

    def __init__(
        self, definition: Definition, fixed: Mapping[str, int], most_steps: float = inf
    ) -> None:
        self.definition = definition
        self.fixed = fixed
        self.solver = solver = Solver(most_steps)
        self.tokens: list[SymbolicToken] = []
        self.params = declare_params(solver, definition.params, fixed)
        self.indices: dict[Var, Term] = {}  # the index names of checks, as they are met
        self.nesting = Nesting(definition, fixed)
        solver.assume(*map(self.test, self.nesting.conditions))
        # A reference back to `self` would keep z3's memory until Python next looks for cycles.
        params = self.params
        of_params = partial(render, term_of=lambda var: params[var.name])
        self.geometry = Geometry(solver, self.nesting, of_params)
        solver.declare("check-index", 1)
        solver.declare("tag", definition.nesting + 3, "Bool")
        solver.declare("attr", definition.nesting + 3)
        segments = self.nesting.segments
        self._token_facts = {s.name: test for s in segments if (test := token_facts(s)) is not True}
        self._pair_facts = pair_facts(segments)

    @contextmanager
    def assuming(self, *facts: Term) -> Iterator[None]:
        """Forgets, on leaving, all that was stated inside."""
        known = len(self.tokens)
        try:
            with self.solver.assuming(*facts):
                yield
        finally:
            del self.tokens[known:]

    def mention(self, token: SymbolicToken) -> SymbolicToken:
        """Tie an address, which need not exist, to the layout and to all others mentioned."""
        spans = dict.fromkeys(other.span for other in self.tokens)
        if token.span not in spans:
            pairs = (f"(pair-facts {token.span} {span})" for span in spans)
            self.solver.assume(f"(span-facts {token.span})", *pairs)
        if token not in self.tokens:
            self.solver.assume(*self._facts_about(token))
            self.tokens.append(token)
        return token

    def _facts_about(self, token: SymbolicToken) -> Iterator[Term]:
        for name, test in self._token_facts.items():
            if name in token.among:
                applies = all_of([token.exists, self.within([name], token)])
                yield f"(=> {applies} {self.test(test, key=token)})"
        own = [fact for fact in self._pair_facts if not token.among.isdisjoint(fact.segments)]
        for other, (segments, test) in product(self.tokens, own):
            if other.among.isdisjoint(segments):
                continue
            members = [f"{each.exists} {self.within(segments, each)}" for each in (token, other)]
            for key, query in (token, other), (other, token):
                applies = all_of([*members, f"(< {key.pos} {query.pos})"])
                yield f"(=> {applies} {self.test(test, query, key)})"

    def _unknown_token(self, among: Collection[str] | None = None) -> SymbolicToken:
        """An address, which need not exist, in one of the given segments or in any."""
        ids = self.definition.segment_ids
        names = frozenset(ids if among is None else among)
        segment = str(ids[min(names)]) if len(names) == 1 else self.solver.fresh()
        self.solver.assume(self._is_one_of(segment, names))
        indices = tuple(self.solver.fresh() for _ in range(self.nesting.depth))
        return self.mention(SymbolicToken(segment, indices, self.solver.fresh(), names))

    def address(self, segment: int, indices: Iterable[Term], offset: Term) -> SymbolicToken:
        """An address in one segment. The solver knows nothing of it until it is mentioned."""
        among = frozenset([self.nesting.segments[segment].name])
        return SymbolicToken(str(segment), tuple(indices), offset, among)

    def some_token(self, among: Collection[str] | None = None) -> SymbolicToken:
        """An unknown token that exists, in one of the given segments or in any."""
        token = self._unknown_token(among)
        self.solver.assume(token.exists)
        return token

    def show_last_round(self, token: SymbolicToken, depth: int) -> None:
        """Assume that there is a span in the last round of the token's unit at some depth."""
        other = self._unknown_token()
        indices = *token.indices[:depth], f"(last-{depth} {token.span})"
        self.solver.assume(
            f"(is-span {other.span})",
            f"(= (unit-{depth} {other.segment}) (unit-{depth} {token.segment}))",
            *(f"(= {own} {index})" for own, index in zip(other.indices, indices, strict=False)),
        )

    def token_at(self, pos: Term) -> SymbolicToken:
        """The token at a position; it exists exactly if the sequence reaches that far."""
        token = self._unknown_token()
        there = f"(and (<= 0 {pos}) (< {pos} {TOTAL}))"
        self.solver.assume(f"(= {there} {token.exists})", f"(=> {there} (= {token.pos} {pos}))")
        return token

    def field(self, name: str, token: SymbolicToken) -> Term:
        if name == COLUMN:
            return token.pos
        if name in ("segment", "pos", "offset"):
            built_in: Term = getattr(token, name)
            return built_in
        if name in INDEX_FIELDS[: self.nesting.depth]:
            return token.indices[INDEX_FIELDS.index(name)]
        if name in LAST_FIELDS[: self.nesting.depth - 1]:
            return f"(last-{LAST_FIELDS.index(name) + 1} {token.span})"
        if name in self.definition.tags:
            return f"(ite (tag {self.definition.tags.index(name)} {' '.join(token)}) 1 0)"
        if name in self.definition.attrs:
            return f"(attr {self.definition.attrs.index(name)} {' '.join(token)})"
        return "0"  # another spec's field, met when two specs are compared

    def term(self, var: Var, query: SymbolicToken | None, key: SymbolicToken | None) -> Term:
        if var.scope == "param":
            return self.params[var.name]
        if var.scope == "check":
            return self.indices.setdefault(var, f"(check-index {len(self.indices)})")
        if var.scope == "last":
            outermost = self.nesting.paths[self.definition.segment_ids[var.name]][0]
            return f"(- {self.geometry.count(outermost, ())} 1)"
        token = query if var.scope == "query" else key
        assert token is not None, var
        return self.field(var.name, token)

    def number(
        self, expr: Expr, query: SymbolicToken | None = None, key: SymbolicToken | None = None
    ) -> Term:
        return render(expr, lambda var: self.term(var, query, key))

    def test(
        self, test: Expr, query: SymbolicToken | None = None, key: SymbolicToken | None = None
    ) -> Term:
        return render_test(test, lambda var: self.term(var, query, key))

    def _is_one_of(self, segment: Term, names: Iterable[str]) -> Term:
        numbers = sorted(self.definition.segment_ids[name] for name in names)
        return any_of(f"(= {segment} {number})" for number in numbers)

    def within(self, segments: Iterable[str], token: SymbolicToken) -> Term:
        names = token.among.intersection(segments)
        return "true" if names == token.among else self._is_one_of(token.segment, names)

    def selects(self, selection: Selection, token: SymbolicToken) -> Term:
        by_test: dict[Expr, list[str]] = {}
        for name, test in selection.items():
            by_test.setdefault(test, []).append(name)
        return any_of(
            f"(and {self.within(names, token)} {self.test(test, token, token)})"
            for test, names in by_test.items()
        )

    def sees(self, clauses: Iterable[Clause], query: SymbolicToken, key: SymbolicToken) -> Term:
        """One of the clauses gives an edge between two tokens that exist."""

        def allows(clause: Clause) -> Term:
            ends = self.selects(clause.queries, query), self.selects(clause.keys, key)
            return all_of([*ends, self.test(clause.relation, query, key)])

        return any_of(allows(clause) for clause in clauses if clause.joins(query.among, key.among))

    def generated(self, token: SymbolicToken) -> Term:
        return self.within(self.definition.generated, token)

    def sampled_from(self, query: SymbolicToken, key: SymbolicToken) -> Term:
        return f"(and {self.generated(query)} (= (+ {key.pos} 1) {query.pos}))"

    def starts(self, check: Check, source: SymbolicToken) -> Term:
        """The check is in force, and speaks of chains from this token."""
        in_range = (f"(>= {self.number(index)} 0)" for index in check.indices)
        return all_of([*in_range, self.test(check.condition), self.selects(check.sources, source)])

    def ends(self, check: Check, source: SymbolicToken, target: SymbolicToken) -> Term:
        """The check speaks of chains from the source to this target."""
        related = self.test(check.where, source, target)
        return all_of([self.selects(check.targets, target), related, negated(source.same(target))])
