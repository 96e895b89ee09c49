"""A check's index names range over all integers. This finds the few that matter in a document."""

from functools import lru_cache
from itertools import product
from math import prod

from perceive_graph.compiler.ir.definition import Check
from perceive_graph.compiler.ir.expr import Expr, Op, Var, atoms, scopes, substitute, variables
from perceive_graph.compiler.proof.document import Document
from perceive_graph.compiler.solver.solver import Solver, Undecided, any_of, render, render_test

MOST_INDICES = 2**14


def check_indices(document: Document, check: Check) -> list[dict[Var, int]]:
    """Values for the names such that any others select no source, or what some of these do."""
    if not check.indices:
        return [{}]
    values = document.constants
    sources = tuple(substitute(test, values) for test in check.sources.values())
    parts: list[Expr] = [atom for test in check.tests for atom in atoms(substitute(test, values))]
    parts.append(substitute(check.within or 0, values))
    varying = tuple(part for part in parts if "check" in scopes(part))
    fields = [var for var in variables(*sources, *varying) if var.scope != "check"]
    # Rounded up, so that documents of like size share an answer.
    bounds = tuple((var, 2 ** document.largest(var.name).bit_length()) for var in fields)
    counts = [_enough(name, check.indices, sources, varying, bounds) for name in check.indices]
    if prod(counts) > MOST_INDICES:
        names = " and ".join(f"'{name.name}'" for name in check.indices)
        raise Undecided(f"its {names} may have more than {MOST_INDICES:,} values that matter")
    return [dict(zip(check.indices, each, strict=True)) for each in product(*map(range, counts))]


@lru_cache(maxsize=256)
def _enough(
    name: Var,
    names: tuple[Var, ...],
    sources: tuple[Expr, ...],
    varying: tuple[Expr, ...],
    bounds: tuple[tuple[Var, int], ...],
) -> int:
    """A count from which on each value of a name with a source repeats the one a period before it.

    That holds whatever the other names are. If there is none, the count is past `MOST_INDICES`.
    """
    solver = Solver()
    values = {each: solver.fresh() for each in names}
    solver.assume(*(f"(>= {term} 0)" for term in values.values()))
    i, period = values[name], prod(set().union(*(_divisors(name, part) for part in varying)))
    source, now = ({var: solver.fresh() for var, _ in bounds} | values for _ in range(2))
    for var, bound in bounds:
        solver.assume(*(f"(< (- {bound}) {terms[var]} {bound})" for terms in (source, now)))
    before = now | {name: f"(- {i} {period})"}
    changes = [
        f"(distinct {render(part, now.__getitem__)} {render(part, before.__getitem__)})"
        for part in varying
    ]
    solver.assume(
        any_of(render_test(test, source.__getitem__) for test in sources),
        any_of([f"(< {i} {period})", *changes]),
    )
    counts = (2**power for power in range(MOST_INDICES.bit_length()))
    enough = (count for count in counts if not solver.maybe(f"(>= {i} {count})"))
    return next(enough, MOST_INDICES + 1)


def _divisors(name: Var, expr: Expr) -> set[int]:
    """They suggest a period. The solver checks it, so a wrong one does no harm."""
    if not isinstance(expr, Op) or name not in variables(expr):
        return set()
    found: set[int] = set().union(*(_divisors(name, arg) for arg in expr.args))
    if expr.op in ("//", "%") and isinstance(expr.args[1], int):
        found.add(abs(expr.args[1]))
    return found
