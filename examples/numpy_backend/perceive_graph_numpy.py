"""An example plug-in: masks and attention in NumPy, and an attention path for `pg.attend`."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from perceive_graph.plugins import Batch, BindError, Scores


def mask(batch: Batch) -> NDArray[np.bool]:
    """Bool [B, queries, keys], True where visible."""
    visibility = batch.visibility
    key = np.arange(visibility.shape[2])
    seen = np.zeros(visibility.shape, bool)
    seen |= visibility.own[:, :, None] == key
    for lane in visibility.lanes:
        seen |= lane.allows(lambda column: column[:, :, None], lambda column: column[:, None], key)
    return seen


def attention(batch: Batch, *, scale: float | None = None) -> Callable[..., NDArray[np.floating]]:
    """A function of q, k and v as [B, H, L, D]. Padding rows and empty rows give zeros."""
    seen = (mask(batch) & batch.visibility.valid[:, :, None])[:, None]

    def attend(q: ArrayLike, k: ArrayLike, v: ArrayLike) -> NDArray[np.floating]:
        q, k, v = np.asarray(q), np.asarray(k), np.asarray(v)
        scores = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
        peak = scores.max(axis=3, where=seen, initial=-np.inf, keepdims=True)
        weights = np.exp(scores - peak, where=seen, out=np.zeros_like(scores))
        # The peak's own weight is 1, so only an empty row has a smaller sum.
        return weights / weights.sum(axis=3, keepdims=True).clip(min=1) @ v

    return attend


def path(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    """The textbook formula under `mask`. It is written in torch, so autograd can follow it."""
    for field in "softcap", "bias", "sinks":
        if getattr(scores, field) is not None:
            raise BindError(f"the 'textbook' path takes no {field}")
    if scores.dropout_p:
        raise BindError("the 'textbook' path has no dropout")

    def upload() -> list[Tensor]:
        visibility = batch.visibility
        seen = mask(batch) & visibility.valid[:, :, None]
        arrays = seen, seen.any(axis=2, keepdims=True), visibility.valid_keys[:, :, None]
        return [torch.tensor(array[:, None], device=batch.device) for array in arrays]

    seen, rows, keys = batch.kept("textbook masks", upload)  # once for all the layers
    group = q.shape[1] // k.shape[1]
    # Padding may hold NaN, which a weight of zero would not hide.
    k, v = (each.where(keys, 0).repeat_interleave(group, dim=1) for each in (k, v))
    logits = (q.where(rows, 0) @ k.mT * scores.scale).masked_fill(rows & ~seen, -torch.inf)
    # So may a valid key's value, which must spoil only the rows that see it.
    finite = v.isfinite()
    spoilt = seen.to(v.dtype) @ (~finite).to(v.dtype) > 0
    out = logits.softmax(dim=3) @ v.where(finite, 0)
    return out.where(rows, 0).masked_fill(spoilt, torch.nan)
