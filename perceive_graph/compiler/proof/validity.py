"""Refuses a check that speaks of nothing."""

from collections.abc import Sequence

from perceive_graph.compiler.ir.definition import Check, Definition
from perceive_graph.compiler.proof.symbolic import SymbolicSequence
from perceive_graph.compiler.support.errors import Problem, raise_problems


def require_subjects(definition: Definition, checks: Sequence[Check]) -> None:
    """A check that speaks of no pair of tokens would hold whatever the rules say."""
    if not checks:
        return
    sequence = SymbolicSequence(definition, {})
    source, target = sequence.some_token(), sequence.some_token()
    raise_problems(
        Problem(
            f"the check '{check.name}' has nothing to speak of: no params and no sequence give "
            "two different tokens that fit it",
            check.place,
        )
        for check in checks
        if not sequence.solver.maybe(
            sequence.starts(check, source), sequence.ends(check, source, target)
        )
    )
