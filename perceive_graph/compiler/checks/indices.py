"""A check's `i` ranges over all integers. This finds the few that matter in one document."""

from functools import lru_cache
from math import prod

from perceive_graph.compiler.ir.definition import Check
from perceive_graph.compiler.ir.expr import CHECK_INDEX, Expr, Op, Var, atoms, substitute, variables
from perceive_graph.compiler.proof.document import Document
from perceive_graph.compiler.solver.solver import Solver, Undecided, any_of, render, render_test

MOST_INDICES = 2**14


def check_indices(document: Document, check: Check) -> range:
    """Values of `i` such that each other one selects no source, or just what one of these does."""
    if not check.uses_index:
        return range(1)
    values = document.constants
    sources = tuple(substitute(test, values) for test in check.sources.values())
    parts: list[Expr] = [atom for test in check.tests for atom in atoms(substitute(test, values))]
    parts.append(substitute(check.within or 0, values))
    varying = tuple(part for part in parts if CHECK_INDEX in variables(part))
    fields = [var for var in variables(*sources, *varying) if var != CHECK_INDEX]
    # Rounded up, so that documents of like size share an answer.
    bounds = tuple((var, 2 ** document.largest(var.name).bit_length()) for var in fields)
    count = _enough(sources, varying, bounds)
    if count is None:
        raise Undecided(f"its 'i' may have more than {MOST_INDICES:,} values that matter")
    return range(count)


@lru_cache(maxsize=256)
def _enough(
    sources: tuple[Expr, ...], varying: tuple[Expr, ...], bounds: tuple[tuple[Var, int], ...]
) -> int | None:
    """A count from which on every `i` with a source repeats the one that is a period before it."""
    solver = Solver()
    i, period = solver.fresh(), prod(set().union(*map(_divisors_of_index, varying)))
    source, pair = ({var: solver.fresh() for var, _ in bounds} for _ in range(2))
    for var, bound in bounds:
        solver.assume(*(f"(< (- {bound}) {terms[var]} {bound})" for terms in (source, pair)))
    now, before = pair | {CHECK_INDEX: i}, pair | {CHECK_INDEX: f"(- {i} {period})"}
    changes = [
        f"(distinct {render(part, now.__getitem__)} {render(part, before.__getitem__)})"
        for part in varying
    ]
    source[CHECK_INDEX] = i
    solver.assume(
        any_of(render_test(test, source.__getitem__) for test in sources),
        any_of([f"(< {i} {period})", *changes]),
    )
    counts = (2**power for power in range(MOST_INDICES.bit_length()))
    return next((count for count in counts if not solver.maybe(f"(>= {i} {count})")), None)


def _divisors_of_index(expr: Expr) -> set[int]:
    """They suggest a period. The solver checks it, so a wrong one does no harm."""
    if not isinstance(expr, Op) or CHECK_INDEX not in variables(expr):
        return set()
    found: set[int] = set().union(*map(_divisors_of_index, expr.args))
    if expr.op in ("//", "%") and isinstance(expr.args[1], int):
        found.add(abs(expr.args[1]))
    return found
