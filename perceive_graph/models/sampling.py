"""Proofs follow sampling only into `generated` segments, so any other needs proofs of its own."""

from dataclasses import replace
from functools import lru_cache

from perceive_graph.compiler.checks.decide import decide
from perceive_graph.compiler.ir.definition import Check, Definition
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.proof.flow import Flow
from perceive_graph.compiler.proof.symbolic import SymbolicSequence
from perceive_graph.compiler.solver.solver import negated
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.windows import forks


def checks_on_sampling(definition: Definition) -> list[Check]:
    return [check for check in definition.checks if check.sampling and not check.broken_on_purpose]


@lru_cache(maxsize=256)
def as_generated(instance: Instance, segments: frozenset[str]) -> Instance:
    marked = {
        name: replace(segment, generated=True)
        for name, segment in instance.definition.segments.items()
        if name in segments and not segment.generated
    }
    return instance.with_segments(marked) if marked else instance


@lru_cache(maxsize=256)
def require_safe_to_sample(instance: Instance, segments: frozenset[str], deed: str) -> None:
    """Each token of these segments will depend on the row that predicts it."""
    unmarked = frozenset(
        name
        for name in segments
        if not instance.segments[name].generated and not _sees_its_predictor(instance, name)
    )
    if not unmarked:
        return
    sampled = as_generated(instance, unmarked)
    flow = Flow(sampled.definition, sampled.params)
    for check in checks_on_sampling(sampled.definition):
        result = decide(flow, check)
        if result.fails():
            names = ", ".join(map(repr, sorted(unmarked)))
            harm = "break a check" if result.verdict == "refuted" else "leave a check unproved"
            raise BindError(
                f"the spec does not mark {names} as generated, and {deed} it would {harm}:"
                f"\n{result}"
            )


def _sees_its_predictor(instance: Instance, name: str) -> bool:
    """Whether sampling into a branch only follows edges that attention has too.

    A branch's first token is predicted by a row that it sees, unless that depends on its own tags
    and attrs. In a stack that comes once, sampling reaches further than the same edge of attention.
    """
    definition, segment = instance.definition, instance.segments[name]
    if not forks(segment) or segment.fields or definition.depth is not None:
        return False
    sequence = SymbolicSequence(definition, instance.params)
    query, key = sequence.some_token([name]), sequence.some_token([name])
    sequence.solver.assume(f"(< 0 {query.offset})", f"(= (+ {key.pos} 1) {query.pos})")
    clauses = definition.clauses_in_any_layer(instance.params)
    return not sequence.solver.maybe(negated(sequence.sees(clauses, query, key)))
