"""What the LOOK/THINK specs give on their smallest sequences, for `perceive` to stretch.

Their rules are causal and treat all valid tokens of a span alike, but for the tag `visual`. So a
small table serves every layout, where binding anew would cost more than the result does.
"""

from functools import cache, lru_cache

import numpy as np

from perceive_graph.binding.decoding import decode_mask
from perceive_graph.binding.positions import position_ids
from perceive_graph.masks.tokens import Array
from perceive_graph.spec import Spec, load
from perceive_graph.targets import dense


@lru_cache(maxsize=256)
def spec_for(name: str, pairs: int, **params: int) -> Spec:
    return _proved(name).with_params(pairs=int(pairs), **params)


@cache
def _proved(name: str) -> Spec:
    spec = load(name)
    spec.check(warnings=False)  # once for all params, so that no new flags or pairs need a proof
    return spec


@lru_cache(maxsize=64)
def seen_by_span(spec: Spec) -> tuple[Array, Array]:
    """What each span sees of the earlier tokens: [spans, spans] if untagged, [spans] if visual."""
    visual = np.array([[True, False, False]])
    mask = dense(spec.bind(prompt=3, question=2, answer=2, visual=visual)).numpy()[0, 0]
    latents = range(5, len(mask) - 2)
    rows = mask[[2, 4, *latents, -1]]
    return rows[:, [1, 3, *latents, -2]], rows[:, 0]


@lru_cache(maxsize=256)
def seen_by_answer(spec: Spec) -> Array:
    """What an answer token sees of each span, and last of itself."""
    batch = spec.bind(prompt=1, question=1, answer=2, visual=np.ones((1, 1), bool))
    row: Array = decode_mask(batch).numpy()[0, 0, 0]
    return row


@lru_cache(maxsize=256)
def ids_after_question(pairs: int, answer: int) -> Array:
    batch = spec_for("perceive_base", pairs).bind(prompt=0, question=0, answer=answer)
    ids: Array = position_ids(batch, {})[0]
    return ids
