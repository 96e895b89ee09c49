"""One unknown document of a spec, with unknown params, about which the solver is questioned."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from perceive_graph.compiler.ir.definition import COLUMN, Check, Clause, Definition, Selection
from perceive_graph.compiler.ir.expr import Expr, Var
from perceive_graph.compiler.proof.geometry import TOTAL, declare_layout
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
    index: Term
    offset: Term

    def __iter__(self) -> Iterator[Term]:
        return iter((self.segment, self.index, self.offset))

    @property
    def span(self) -> Term:
        return f"{self.segment} {self.index}"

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
    """Each solution of its solver is a sequence that the layout admits, and the reverse."""

    def __init__(self, definition: Definition, fixed: Mapping[str, int]) -> None:
        self.definition = definition
        self.fixed = fixed
        self.solver = solver = Solver()
        self.tokens: list[SymbolicToken] = []
        self.params = declare_params(solver, definition.params, fixed)
        self.check_index = solver.fresh()
        solver.assume(f"(>= {self.check_index} 0)")
        self.counts = declare_layout(solver, definition, self.number)
        solver.state("(declare-fun tag (Int Int Int Int) Bool)")
        solver.state("(declare-fun attr (Int Int Int Int) Int)")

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
        self.tokens.append(token)
        return token

    def some_token(self, among: Collection[str] | None = None) -> SymbolicToken:
        """An unknown token that exists, in one of the given segments."""
        ids = [self.definition.segment_ids[name] for name in among or ()]
        segment = str(ids[0]) if len(ids) == 1 else self.solver.fresh()
        token = self.mention(SymbolicToken(segment, self.solver.fresh(), self.solver.fresh()))
        self.solver.assume(token.exists)
        if among is not None:
            self.solver.assume(self.within(among, token))
        return token

    def token_at(self, pos: Term) -> SymbolicToken:
        """The token at a position; it exists exactly if the sequence reaches that far."""
        token = self.mention(SymbolicToken(*(self.solver.fresh() for _ in range(3))))
        there = f"(and (<= 0 {pos}) (< {pos} {TOTAL}))"
        self.solver.assume(f"(= {there} {token.exists})", f"(=> {there} (= {token.pos} {pos}))")
        return token

    def field(self, name: str, token: SymbolicToken) -> Term:
        if name == COLUMN:
            return token.pos
        if name in ("segment", "index", "pos", "offset"):
            built_in: Term = getattr(token, name)
            return built_in
        if name in self.definition.tags:
            return f"(ite (tag {self.definition.tags.index(name)} {' '.join(token)}) 1 0)"
        if name in self.definition.attrs:
            return f"(attr {self.definition.attrs.index(name)} {' '.join(token)})"
        return "0"  # another spec's field, met when two specs are compared

    def _term(self, var: Var, query: SymbolicToken | None, key: SymbolicToken | None) -> Term:
        if var.scope == "param":
            return self.params[var.name]
        if var.scope == "check":
            return self.check_index
        if var.scope == "last":
            return f"(- {self.counts[var.name]} 1)"
        token = query if var.scope == "query" else key
        assert token is not None, var
        return self.field(var.name, token)

    def number(
        self, expr: Expr, query: SymbolicToken | None = None, key: SymbolicToken | None = None
    ) -> Term:
        return render(expr, lambda var: self._term(var, query, key))

    def test(
        self, test: Expr, query: SymbolicToken | None = None, key: SymbolicToken | None = None
    ) -> Term:
        return render_test(test, lambda var: self._term(var, query, key))

    def within(self, segments: Iterable[str], token: SymbolicToken) -> Term:
        ids = self.definition.segment_ids
        numbers = [str(ids[name]) for name in segments if name in ids]
        if token.segment.isdigit():
            return "true" if token.segment in numbers else "false"
        return any_of(f"(= {token.segment} {number})" for number in numbers)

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

        return any_of(
            allows(clause)
            for clause in clauses
            if "false" not in (self.within(clause.queries, query), self.within(clause.keys, key))
        )

    def generated(self, token: SymbolicToken) -> Term:
        segments = self.definition.segments.values()
        return self.within((segment.name for segment in segments if segment.generated), token)

    def sampled_from(self, query: SymbolicToken, key: SymbolicToken) -> Term:
        return f"(and {self.generated(query)} (= (+ {key.pos} 1) {query.pos}))"

    def hop(
        self, clauses: Iterable[Clause], query: SymbolicToken, key: SymbolicToken, sampling: bool
    ) -> Term:
        sees = self.sees(clauses, query, key)
        return any_of([sees, self.sampled_from(query, key)]) if sampling else sees

    def starts(self, check: Check, source: SymbolicToken) -> Term:
        """The check is in force, and speaks of chains from this token."""
        return f"(and {self.test(check.condition)} {self.selects(check.sources, source)})"

    def ends(self, check: Check, source: SymbolicToken, target: SymbolicToken) -> Term:
        """The check speaks of chains from the source to this target."""
        related = self.test(check.where, source, target)
        return all_of([self.selects(check.targets, target), related, negated(source.same(target))])
