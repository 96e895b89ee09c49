"""Refuses text in which a divisor can be 0."""

from collections.abc import Mapping, Sequence

from perceive_graph.compiler.ir.definition import LAST_FIELDS, Block, Param, is_built_in
from perceive_graph.compiler.ir.expr import Expr, Var
from perceive_graph.compiler.solver.solver import Solver, Term, declare_params, render, render_test
from perceive_graph.compiler.support.errors import Place, Problem, raise_problems


def require_nonzero(
    divisors: Sequence[tuple[Expr, Place]],
    params: Mapping[str, Param],
    layout: Sequence[Block],
    fixed: Mapping[str, int],
) -> None:
    """For any token, any index, and all values of the open params that fit the layout."""
    if not divisors:
        return
    solver = Solver()
    declared = declare_params(solver, params, fixed)
    terms = {Var("param", name): term for name, term in declared.items()}

    def term_of(var: Var) -> Term:
        if var not in terms:
            terms[var] = solver.fresh()
            if var.scope == "check" or is_built_in(var.name) or var.name in LAST_FIELDS:
                solver.assume(f"(>= {terms[var]} 0)")
        return terms[var]

    solver.assume(*(render_test(test, term_of) for block in layout for test in block.conditions))
    distinct = dict.fromkeys(divisor for divisor, _ in divisors)
    can_be_zero = {each for each in distinct if solver.maybe(f"(= 0 {render(each, term_of)})")}
    raise_problems(
        Problem("this divisor can be 0; give its param a 'min', or write max(1, ...)", place)
        for divisor, place in divisors
        if divisor in can_be_zero
    )
