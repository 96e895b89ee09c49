"""Whether a spec can be decoded: each step's mask must be a corner of the final one."""

from functools import lru_cache

from perceive_graph.compiler.ir.definition import Rule
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.proof.symbolic import SymbolicSequence
from perceive_graph.compiler.support.errors import BindError


def require_decodable(instance: Instance) -> None:
    if rule := forward_rule(instance):
        hint = ""
        if not instance.definition.generated:
            hint = "; no segment is marked `generated`, so all count as generated"
        raise BindError(
            f"{instance.definition.name} cannot be decoded step by step: under '{rule.text}' "
            f"({rule.place}) a row may see a token that is generated after it{hint}"
        )


@lru_cache(maxsize=256)
def forward_rule(instance: Instance) -> Rule | None:
    """A rule whose edges may point forward across a step. With no `generated`, any token is one."""
    definition = instance.definition
    clauses = [c for c in definition.clauses_in_any_layer(instance.params) if not c.causal]
    sequence = SymbolicSequence(definition, instance.params)
    query, key, step = (
        sequence.some_token(),
        sequence.some_token(),
        sequence.some_token(definition.generated or None),
    )
    sequence.solver.assume(f"(< {query.pos} {key.pos})", f"(<= {query.pos} {step.pos} {key.pos})")
    for clause in clauses:
        if sequence.solver.maybe(sequence.sees([clause], query, key)):
            return clause.rule
    return None
