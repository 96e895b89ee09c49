"""The mask and the positions of the newest tokens, in time linear in the length."""

from numbers import Integral
from typing import Any

import torch

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.binding.positions import position_ids
from perceive_graph.compiler.proof.decoding import require_decodable
from perceive_graph.compiler.support.arguments import require_batch
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.compiler.support.untraced import untraced
from perceive_graph.runtime.masks import dense


@untraced
def decode_mask(
    batch: Batch,
    steps: int = 1,
    dtype: torch.dtype | None = None,
    layer: int | str | None = None,
    heads: int | None = None,
) -> torch.Tensor:
    """[B, 1, steps, L]: the last rows of the sequence so far, as the final mask will have them.

    Args:
        batch: The sequence so far, newest tokens included.
        steps: How many of its last tokens are new.
        dtype: A floating dtype gives the additive form, as in `dense`.
        layer: A layer's number or kind, for a spec with `layers`.
        heads: The number of query heads, for a spec with `heads`. They then take the place of 1.

    >>> pg.decode_mask(pg.load("sliding_window", window=2).bind(text=4)).int().tolist()
    [[[[0, 0, 1, 1]]]]
    """
    return dense(batch, dtype=dtype, layer=layer, heads=heads, queries=_newest(batch, steps))


@untraced
def decode_positions(batch: Batch, /, steps: int = 1, **given: Any) -> torch.Tensor:
    """[B, steps] or [axes, B, steps]: the position ids of the last tokens of the sequence.

    Args:
        batch: The sequence so far, newest tokens included.
        steps: How many of its last tokens are new.
        **given: The ids of `given` segments, as in `positions`.

    >>> pg.decode_positions(pg.load("causal").bind(text=4), steps=2).tolist()
    [[2, 3]]
    """
    newest = _newest(batch, steps)
    return torch.tensor(
        position_ids(batch.instance, batch.tokens, given)[..., newest], device=batch.device
    )


def _newest(batch: Batch, steps: int) -> slice:
    require_batch(batch)
    require_decodable(batch.instance)
    length = batch.shape[1]
    if isinstance(steps, bool) or not isinstance(steps, Integral) or not 1 <= steps <= length:
        raise BindError(f"steps must lie between 1 and the {length} tokens so far, not {steps!r}")
    return slice(length - steps, length)
