"""Proofs follow sampling only into `generated` segments, so any other needs proofs of its own."""

from dataclasses import replace
from functools import lru_cache

from perceive_graph.compiler.checks.decide import first_refuted
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.proof.decoding import require_decodable
from perceive_graph.compiler.support.errors import BindError


@lru_cache(maxsize=256)
def require_safe_to_sample(instance: Instance, segments: frozenset[str]) -> None:
    unmarked = [s for s in instance.definition.segments.values() if s.name in segments]
    marked = {s.name: replace(s, generated=True) for s in unmarked if not s.generated}
    if not marked:
        return
    sampled = instance.with_segments(marked)
    require_decodable(sampled)
    refuted = first_refuted(sampled, [c for c in sampled.definition.checks if c.sampling])
    if refuted is not None:
        names = ", ".join(map(repr, marked))
        raise BindError(
            f"the spec does not mark {names} as generated, and sampling into it would break a "
            f"check:\n{refuted}"
        )
