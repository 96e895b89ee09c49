"""An example back end: masks and attention in NumPy, read straight from a batch's lanes."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from perceive_graph import Batch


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
