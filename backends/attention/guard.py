"""Keeps NaN, infinity and overflow in hidden tokens out of the result.

A kernel hides a key by giving it no weight, but zero times NaN is NaN. Padding can simply be
zeroed. A valid key is hidden from only some rows, which takes a look at the values; that is cheap
on the CPU, but would stall an accelerator in every layer.
"""

import math

import numpy as np
import torch
from torch import Tensor

from perceive_graph.plugins import Array, AttentionPath, Batch, Scores, Visibility, chunks

_HUGE = 2.0**56  # dot products of smaller numbers stay within float32
_CELLS_AT_ONCE = 2**22


def guarded(
    path: AttentionPath, q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores
) -> Tensor:
    """Runs a path that is right for ordinary numbers, so that what is hidden stays hidden."""
    if not q.is_cpu:
        return with_zero_padding(path, q, k, v, batch, scores)
    q, k, v = _rows_apart(q), _rows_apart(k), _rows_apart(v)
    if not needs_gradients(q, k, v, scores.bias, scores.sinks):
        out = _with_zero_rows(path, q, k, v, batch, scores)
        if not math.isnan(out.sum()):
            return out
    elif _is_ordinary(k) and _is_ordinary(v):
        return _with_zero_rows(path, q, k, v, batch, scores)

    # Rows that see no huge key get their result with those keys zeroed, and the others without.
    is_ordinary = (k.abs() < _HUGE).all(dim=(1, 3)) & (v.abs() < _HUGE).all(dim=(1, 3))
    kept = is_ordinary[:, None, :, None]
    out = _with_zero_rows(path, q, k.where(kept, 0), v.where(kept, 0), batch, scores)
    affected = _rows_that_see(batch.visibility, ~is_ordinary.numpy())
    if not affected.any():
        return out
    rows = torch.from_numpy(affected)[:, None, :, None]
    return with_zero_padding(path, q.where(rows, 0), k, v, batch, scores).where(rows, out)


def with_zero_padding(
    path: AttentionPath, q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores
) -> Tensor:
    """Runs a path with zeros in all padding, on the way in and on the way out."""
    keys = batch.kept("padding keys", lambda: _padding(batch.visibility.valid_keys, batch))
    if keys is not None:
        k, v = k.masked_fill(keys, 0), v.masked_fill(keys, 0)
    return _with_zero_rows(path, q, k, v, batch, scores)


def promise_zero_padding(batch: Batch) -> None:
    """Says that k and v will hold zeros in this batch's padding keys, which spares copying them."""
    batch.kept("padding keys", lambda: None)


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def padding_rows(batch: Batch) -> Tensor | None:
    return batch.kept("padding rows", lambda: _padding(batch.visibility.valid, batch))


def _with_zero_rows(
    path: AttentionPath, q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores
) -> Tensor:
    rows = padding_rows(batch)
    if rows is None:
        return path(q, k, v, batch, scores)
    if needs_gradients(q, k, v, scores.bias, scores.sinks):  # only they mix rows
        q = q.masked_fill(rows, 0)
    return path(q, k, v, batch, scores).masked_fill(rows, 0)


def _padding(valid: Array, batch: Batch) -> Tensor | None:
    """Bool [B, 1, n, 1], or None if there is no padding."""
    return None if valid.all() else torch.from_numpy(~valid[:, None, :, None]).to(batch.device)


def _rows_apart(tensor: Tensor) -> Tensor:
    """SDPA's kernel for the CPU misreads rows that overlap in memory, as those of `unfold` do."""
    (item, head, row, _), width = tensor.stride(), tensor.shape[3]
    return tensor.contiguous() if 0 < item < width or 0 < head < width or row < width else tensor


def _is_ordinary(tensor: Tensor) -> bool:
    values = tensor.detach()
    return values.amin().item() > -_HUGE and values.amax().item() < _HUGE


def _rows_that_see(visibility: Visibility, keys: Array) -> Array:
    """Bool [B, queries]: the valid rows that see any of the bool [B, keys]."""
    size, queries, length = visibility.shape
    found = np.zeros((size, queries), bool)
    if (keys & visibility.valid_keys).any():
        for rows in chunks(0, queries, _CELLS_AT_ONCE // (size * length)):
            found[:, rows] = (visibility.tile(slice(None), rows) & keys[:, None]).any(axis=2)
    seeing: Array = found & visibility.valid
    return seeing
