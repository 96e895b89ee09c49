"""Proofs follow sampling only into `generated` segments, so any other needs proofs of its own."""

from dataclasses import replace
from functools import lru_cache

from perceive_graph.compiler.checks.decide import decide
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.proof.decoding import require_decodable
from perceive_graph.compiler.proof.flow import Flow
from perceive_graph.compiler.support.errors import BindError


@lru_cache(maxsize=256)
def require_safe_to_sample(instance: Instance, segments: frozenset[str]) -> None:
    unmarked = [s for s in instance.definition.segments.values() if s.name in segments]
    marked = {s.name: replace(s, generated=True) for s in unmarked if not s.generated}
    if not marked:
        return
    sampled = instance.with_segments(marked)
    require_decodable(sampled)
    flow = Flow(sampled.definition, sampled.params)
    for check in (check for check in sampled.definition.checks if check.sampling):
        result = decide(flow, check)
        if result.fails():
            names = ", ".join(map(repr, marked))
            harm = "break a check" if result.verdict == "refuted" else "leave a check unproved"
            raise BindError(
                f"the spec does not mark {names} as generated, and sampling into it would "
                f"{harm}:\n{result}"
            )
