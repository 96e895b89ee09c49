"""z3, spoken to in SMT-LIB text, which is many times faster than building its Python terms."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from math import inf
from typing import TypeAlias

import z3

from perceive_graph.compiler.ir.definition import Param
from perceive_graph.compiler.ir.expr import Expr, Op, Var
from perceive_graph.compiler.solver.threads import in_worker, run_script

Term: TypeAlias = str

# Work is counted in z3's own steps, never in time, so that every machine gives the same verdict.
# Its solver of Diophantine equations is off, since it can work for long without counting a step.
_STEPS_PER_QUESTION = 2_000_000
_PRELUDE = f"""
(set-option :rlimit {_STEPS_PER_QUESTION})
(set-option :lp.dio false)
(define-fun floor-div ((a Int) (b Int)) Int (ite (> b 0) (div a b) (div (- a) (- b))))
(define-fun floor-mod ((a Int) (b Int)) Int (ite (> b 0) (mod a b) (- (mod (- a) (- b)))))
(define-fun lesser ((a Int) (b Int)) Int (ite (< b a) b a))
(define-fun greater ((a Int) (b Int)) Int (ite (> b a) b a))
"""
_SPELLING = {
    "//": "floor-div",
    "%": "floor-mod",
    "min": "lesser",
    "max": "greater",
    "if": "ite",
    "==": "=",
    "!=": "distinct",
    "all": "and",
    "any": "or",
}


class Undecided(Exception):
    """The solver or a search gave up. It is raised, so that nothing takes it for "impossible"."""


class Solver:
    questions_asked = 0  # by all solvers; it serves only to show progress

    def __init__(self, most_steps: float = inf) -> None:
        """Once its questions have taken `most_steps` together, each further one is `Undecided`."""
        self._most_steps, self.steps_taken = most_steps, 0
        self._pending = [_PRELUDE]
        self._names = count()

    def state(self, command: str) -> None:
        self._pending.append(command)

    def assume(self, *facts: Term) -> None:
        self.state(f"(assert {all_of(facts)})")

    def fresh(self, sort: str = "Int") -> Term:
        name = f"v{next(self._names)}"
        self.state(f"(declare-const {name} {sort})")
        return name

    def declare(self, name: str, arguments: int, sort: str = "Int") -> None:
        """An unknown function of integers."""
        self.state(f"(declare-fun {name} ({' '.join(['Int'] * arguments)}) {sort})")

    def name(self, term: Term, sort: str = "Bool") -> Term:
        """A short name for a term that is used often."""
        name = f"v{next(self._names)}"
        self.state(f"(define-fun {name} () {sort} {term})")
        return name

    @contextmanager
    def assuming(self, *facts: Term) -> Iterator[None]:
        self.state("(push)")
        self.assume(*facts)
        try:
            yield
        finally:
            self.state("(pop)")

    def example(self, facts: Sequence[Term], wanted: Sequence[Term] = ()) -> list[int] | None:
        """The values of `wanted` in some case where the facts hold, or None if there is none."""
        if self.steps_taken >= self._most_steps:
            raise Undecided
        Solver.questions_asked += 1
        with self.assuming(*facts):
            answer, _, steps = self._ask("(check-sat)(get-info :rlimit)").partition("\n(:rlimit ")
            self.steps_taken = int(steps.rstrip(")"))
            if answer == "unsat":
                return None
            if answer != "sat":
                raise Undecided
            if not wanted:
                return []
            lines = self._ask("".join(f"(eval {term} :completion true)" for term in wanted))
        try:
            return [_value(line) for line in lines.splitlines()]
        except ValueError:
            raise Undecided from None

    def possible(self, *facts: Term) -> bool:
        return self.example(facts) is not None

    def maybe(self, *facts: Term) -> bool:
        """False only if the facts are certainly impossible."""
        try:
            return self.possible(*facts)
        except Undecided:
            return True

    def ever_lower(self, term: Term, facts: Sequence[Term] = ()) -> Iterator[int]:
        """Values that a term can take, down to its least. The term is never negative."""
        found = self.example(facts, [term])
        if found is None:
            return
        low, (high,) = 0, found
        yield high
        guess = high - 1  # the first value is often the least
        while low < high:
            if found := self.example([*facts, f"(<= {term} {guess})"], [term]):
                (high,) = found
                yield high
            else:
                low = guess + 1
            # Least values are mostly small, so look there before halving.
            guess = min(2 * low + 3, (low + high) // 2)

    def _ask(self, command: str) -> str:
        script, self._pending = "\n".join([*self._pending, command]), []
        return in_worker(lambda: run_script(self._context, script)).strip()

    @cached_property
    def _context(self) -> z3.Context:
        return z3.Context()


def declare_params(
    solver: Solver, params: Mapping[str, Param], fixed: Mapping[str, int]
) -> dict[str, Term]:
    """A term for each param: its value if it is fixed, or else an unknown within its bounds."""
    terms = {name: integer(fixed[name]) if name in fixed else solver.fresh() for name in params}

    def term_of(var: Var) -> Term:
        return terms[var.name]

    for name, param in params.items():
        solver.assume(f"(<= {render(param.minimum, term_of)} {terms[name]})")
        if param.maximum is not None:
            solver.assume(f"(<= {terms[name]} {render(param.maximum, term_of)})")
    return terms


def _value(line: str) -> int:
    if line in ("true", "false"):
        return int(line == "true")
    return -int(line[3:-1]) if line.startswith("(- ") else int(line)


def integer(value: int) -> Term:
    return str(int(value)) if value >= 0 else f"(- {-value})"


def render(expr: Expr, term_of: Callable[[Var], Term]) -> Term:
    """An integer expression as a term."""
    if isinstance(expr, Op):
        return (
            f"({_SPELLING.get(expr.op, expr.op)} {' '.join(render(a, term_of) for a in expr.args)})"
        )
    return term_of(expr) if isinstance(expr, Var) else integer(expr)


def render_test(test: Expr, term_of: Callable[[Var], Term]) -> Term:
    """A condition as a term."""
    return str(bool(test)).lower() if isinstance(test, int) else render(test, term_of)


def all_of(terms: Iterable[Term]) -> Term:
    return f"(and true {' '.join(terms)})"


def any_of(terms: Iterable[Term]) -> Term:
    return f"(or false {' '.join(terms)})"


def sum_of(terms: Iterable[Term]) -> Term:
    return f"(+ 0 {' '.join(terms)})"


def negated(term: Term) -> Term:
    return f"(not {term})"


def by_case(subject: Term, cases: Sequence[Term]) -> Term:
    """`cases[subject]`, as a balanced tree of tests."""

    def among(low: int, high: int) -> Term:
        if len(set(cases[low:high])) == 1:
            return cases[low]
        middle = (low + high) // 2
        return f"(ite (< {subject} {middle}) {among(low, middle)} {among(middle, high)})"

    return among(0, len(cases))
