"""Keeps NaN, infinity and overflow in hidden tokens out of the result.

A kernel hides a key by giving it no weight, but zero times NaN is NaN. Padding can simply be
zeroed. A valid key is hidden from only some rows, which takes a look at the values; that is cheap
on the CPU, but would stall an accelerator in every layer.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from perceive_graph.backends.attention.memo import kept, plan_for
from perceive_graph.backends.attention.run import Settings, forward
from perceive_graph.plugins import Array, Batch

Attend: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]

_WILD = 2.0**56  # dot products of smaller numbers stay within float32


def with_zero_padding(attend: Attend, batch: Batch, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    rows, keys = padding_of(batch)
    if keys is not None:
        k, v = k.masked_fill(keys, 0), v.masked_fill(keys, 0)
    if rows is None:
        return attend(q, k, v)
    return attend(q.masked_fill(rows, 0), k, v).masked_fill(rows, 0)


def on_cpu(attend: Attend, batch: Batch, q: Tensor, k: Tensor, v: Tensor, training: bool) -> Tensor:
    """`attend` as it is while the values are tame, which spares copying them."""
    if not training:
        out = attend(q, k, v)
        if not math.isnan(out.sum()):
            return out
    elif tame(q, k, v):
        return attend(q, k, v)
    wild = ~((k.abs() < _WILD).all(dim=(1, 3)) & (v.abs() < _WILD).all(dim=(1, 3)))[
        :, None, :, None
    ]
    out = with_zero_padding(attend, batch, q, k.masked_fill(wild, 0), v.masked_fill(wild, 0))
    # With equal scores, a row's mean of the flags is positive just where it sees a wild key.
    flags = wild.float()
    level = flags.new_zeros(len(q), 1, q.shape[2], 1)
    affected = forward(plan_for(batch, q), level, flags * 0, flags, Settings(1.0)) > 0
    if not affected.any():
        return out
    return with_zero_padding(attend, batch, q.where(affected, 0), k, v).where(affected, out)


def tame(*tensors: Tensor) -> bool:
    return all(_largest(each.detach()) < _WILD for each in tensors if each.numel())


def _largest(tensor: Tensor) -> float:
    """A bound on the magnitudes, or NaN. It takes one pass where the memory is in one piece."""
    stored = tensor if tensor.is_contiguous() else tensor.transpose(1, 2)
    if stored.dtype == torch.float32 and stored.is_contiguous():
        flat = stored.view(-1)
        return math.sqrt(flat.dot(flat).item())
    return max(tensor.amax().item(), -tensor.amin().item())


def without_gradient(out: Tensor, rows: Tensor) -> Tensor:
    """Padding rows are constant, so whatever gradient they are given must go no further."""
    if out.requires_grad:
        out.register_hook(  # type: ignore[no-untyped-call]
            lambda grad: grad if grad is None or tame(grad) else grad.masked_fill(rows, 0)
        )
    return out


def padding_of(batch: Batch) -> tuple[Tensor | None, Tensor | None]:
    """Which rows and which keys are padding, as [B, 1, n, 1], or None if none are."""

    def absent(valid: Array) -> Tensor | None:
        return None if valid.all() else torch.from_numpy(~valid[:, None, :, None]).to(batch.device)

    def make() -> tuple[Tensor | None, Tensor | None]:
        keys, columns = batch.tokens.valid, batch.key_columns
        if columns is not None:
            keys = np.take_along_axis(keys, columns, axis=1) & (columns >= 0)
        return absent(batch.visibility.valid), absent(keys)

    return kept(batch, ("attention padding",), make)
