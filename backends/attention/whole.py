"""The paths that hand the whole rectangle to one kernel: dense SDPA, FlexAttention and Triton."""

import math
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from perceive_graph.backends.attention.plan import additive
from perceive_graph.backends.attention.run import Settings, sdpa, seeded
from perceive_graph.binding.batch import Batch
from perceive_graph.errors import BindError
from perceive_graph.masks.tokens import Array
from perceive_graph.registry import lower

T = TypeVar("T")

_SMALL_TILE = 2**15  # cells that are compared sooner than `pg.dense` has found its rectangles


def kept(batch: Batch, key: tuple[Any, ...], make: Callable[[], T]) -> T:
    """What all the layers share. It may be made during inference and used in training."""
    if key not in batch.memo:
        with torch.inference_mode(False):
            batch.memo[key] = make()
    made: T = batch.memo[key]
    return made


def dense(batch: Batch, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
    bias, blind = kept(batch, ("attention bias", q.dtype), lambda: _bias(batch, q.dtype))
    with seeded(settings, q.device):
        out = sdpa(q, k, v, bias, settings)
    return out if blind is None else out.masked_fill(blind, 0)


def flex(batch: Batch, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
    mask = kept(batch, ("attention blocks",), partial(lower, batch, "flex"))
    grouped = q.shape[1] != k.shape[1]
    return _compiled_flex()(q, k, v, block_mask=mask, scale=settings.scale, enable_gqa=grouped)


def triton(batch: Batch, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
    try:
        kernels = import_module("perceive_graph.backends.triton.attention")
    except ImportError as error:
        raise BindError(f"the 'triton' path needs perceive-graph[triton]: {error}") from error
    blocks = kernels.block_sizes(q.shape[3], q.dtype)
    make = partial(lower, batch, "triton", block_size=blocks)
    sparsity = kept(batch, ("attention sparsity", blocks), make)
    out: Tensor = kernels.attention(q, k, v, sparsity, scale=settings.scale)
    return out


def with_zero_padding(
    path: Callable[..., Tensor], batch: Batch, q: Tensor, k: Tensor, v: Tensor, settings: Settings
) -> Tensor:
    """A kernel multiplies what padding holds by zero, and NaN survives that."""
    rows, keys = kept(batch, ("attention padding",), lambda: _padding(batch))
    if keys is not None:
        k, v = k.masked_fill(keys, 0), v.masked_fill(keys, 0)
    if rows is None:
        return path(batch, q, k, v, settings)
    return path(batch, q.masked_fill(rows, 0), k, v, settings).masked_fill(rows, 0)


def _bias(batch: Batch, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The additive mask, and the rows that must be zeroed because it does not hide them."""
    visibility = batch.visibility
    valid = visibility.valid[:, None, :, None]
    if math.prod(visibility.shape) <= _SMALL_TILE:
        seen = torch.from_numpy(visibility.tile(slice(None), slice(None))[:, None] & valid)
        seen = seen.to(batch.device)
    else:
        seen = lower(batch, "dense") & torch.from_numpy(valid).to(batch.device)
    if seen.is_cpu or (valid.all() and (visibility.own >= 0).all()):
        return additive(seen, dtype), None
    # The CPU kernels give zeros for a row that sees nothing; not all the others do.
    blind = ~seen.any(dim=-1, keepdim=True)
    return additive(seen | blind, dtype), blind


def _padding(batch: Batch) -> tuple[Tensor | None, Tensor | None]:
    def absent(valid: Array) -> Tensor | None:
        return None if valid.all() else torch.from_numpy(~valid[:, None, :, None]).to(batch.device)

    keys, columns = batch.tokens.valid, batch.key_columns
    if columns is not None:
        keys = np.take_along_axis(keys, columns, axis=1) & (columns >= 0)
    return absent(batch.visibility.valid), absent(keys)


@cache
def _compiled_flex() -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention)  # type: ignore[return-value]
