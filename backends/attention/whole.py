"""The paths that hand the whole rectangle to one kernel: dense SDPA, FlexAttention and Triton."""

import math
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

from perceive_graph.backends.attention.guard import Attend, padding_of, without_gradient
from perceive_graph.backends.attention.memo import kept, plan_for
from perceive_graph.backends.attention.plan import additive
from perceive_graph.backends.attention.run import Settings, sdpa, seeded, with_planned_backward
from perceive_graph.plugins import Batch, BindError, lower

_SMALL_TILE = 2**16  # cells that are compared sooner than `pg.dense` has found its rectangles


def dense(batch: Batch, settings: Settings, q: Tensor, k: Tensor) -> Attend:
    """The result holds no reference to the batch, so that the batch can keep it."""
    bias, blind, keys = kept(batch, ("attention bias", q.dtype), lambda: _bias(batch, q.dtype))
    size, heads, rows, width = q.shape
    # As rows of one head, the queries that share keys read them once.
    folded = (size, k.shape[1], -1, width) if rows == 1 and heads != k.shape[1] else None
    padding = None if blind is not None or batch.visibility.valid.all() else padding_of(batch)[0]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if keys is not None:
            k, v = k[:, :, keys], v[:, :, keys]
        with seeded(settings, q):
            out = sdpa(q.reshape(folded) if folded else q, k, v, bias, settings)
        if folded:
            out = out.reshape(size, heads, rows, -1)
        if blind is not None:
            return out.masked_fill(blind, 0)
        return out if padding is None else without_gradient(out, padding)

    return attend


def flex(batch: Batch, settings: Settings, q: Tensor, k: Tensor) -> Attend:
    if q.dtype == torch.float64:
        raise BindError("the 'flex' path takes no float64; use 'auto', 'sdpa' or 'dense'")
    mask = kept(batch, ("attention blocks",), partial(lower, batch, "flex"))
    options = {"scale": settings.scale, "enable_gqa": q.shape[1] != k.shape[1]}
    attend = partial(_compiled_flex(), block_mask=mask, **options)
    if q.is_cpu:  # where FlexAttention has no backward pass, so it borrows the planner's
        return partial(with_planned_backward, attend, partial(plan_for, batch), settings)
    return attend


def triton(batch: Batch, settings: Settings, q: Tensor, k: Tensor) -> Attend:
    try:
        kernels = import_module("perceive_graph.backends.triton.attention")
    except ImportError as error:
        raise BindError(f"the 'triton' path needs the extra 'triton': {error}") from error
    blocks = kernels.block_sizes(q.shape[3], q.dtype)
    make = partial(lower, batch, "triton", block_size=blocks)
    sparsity = kept(batch, ("attention sparsity", blocks), make)
    return partial(kernels.attention, sparsity=sparsity, scale=settings.scale)


KERNELS = {"dense": dense, "flex": flex, "triton": triton}


def _bias(batch: Batch, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None, slice | None]:
    """The additive mask, the rows to zero since it does not hide them, and the keys it covers."""
    visibility, keys = batch.visibility, None
    valid = visibility.valid[:, None, :, None]
    if math.prod(visibility.shape) <= _SMALL_TILE:
        tile = visibility.tile(slice(None), slice(None))[:, None] & valid
        used = np.flatnonzero(tile.any(axis=(0, 1, 2)))
        if len(used) and used[-1] - used[0] < visibility.shape[2] * 3 // 4:
            keys = slice(used[0], used[-1] + 1)
            tile = tile[..., keys]
        if tile.all():
            return None, None, keys
        seen = torch.from_numpy(tile).to(batch.device)
    else:
        seen = lower(batch, "dense") & torch.tensor(valid, device=batch.device)
    if seen.is_cpu or (valid.all() and (visibility.own >= 0).all()):
        return additive(seen, dtype), None, keys
    # The CPU kernels give zeros for a row that sees nothing; not all the others do.
    blind = ~seen.any(dim=-1, keepdim=True)
    return additive(seen | blind, dtype), blind, keys


@cache
def _compiled_flex() -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention)
