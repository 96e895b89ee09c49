"""The errors in a spec that only the solver can find."""

from collections.abc import Iterable

from perceive_graph.compiler.ir.definition import BUILT_IN_FIELDS, Check, Definition
from perceive_graph.compiler.ir.expr import Var, variables
from perceive_graph.compiler.proof.solver import render
from perceive_graph.compiler.proof.world import World
from perceive_graph.compiler.support.errors import Problem, raise_problems


def require_nonzero_divisors(definition: Definition) -> None:
    if not definition.divisors:
        return
    world = World(definition, {})
    terms = {Var("param", name): term for name, term in world.params.items()}
    for var in variables(*(divisor for divisor, _ in definition.divisors)):
        if var not in terms:
            terms[var] = world.solver.fresh()
            if var.scope == "check" or var.name in BUILT_IN_FIELDS:
                world.solver.assume(f"(>= {terms[var]} 0)")
    raise_problems(
        Problem("this divisor can be 0; give its param a 'min', or write max(1, ...)", place)
        for divisor, place in definition.divisors
        if world.solver.maybe(f"(= 0 {render(divisor, terms.__getitem__)})")
    )


def require_subjects(definition: Definition, checks: Iterable[Check]) -> None:
    """A check that speaks of no pair of tokens would hold whatever the rules say."""
    world = World(definition, {})
    source, target = world.some_token(), world.some_token()
    raise_problems(
        Problem(
            f"the check '{check.name}' has nothing to speak of: no params and no sequence give "
            "two different tokens that fit it",
            check.place,
        )
        for check in checks
        if not world.solver.maybe(world.starts(check, source), world.ends(check, source, target))
    )
