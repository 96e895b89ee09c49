"""The mask as a [B, heads or 1, queries, keys] tensor, boolean or additive."""

import math

import numpy as np
import torch

from perceive_graph.backends.dense.bits import write_bits
from perceive_graph.backends.dense.runs import count_runs, write_runs
from perceive_graph.plugins import Array, Batch, BindError, Visibility, chunks, limits

_CELLS_AT_ONCE = 2**27  # enough to keep an accelerator busy
_FEW_CELLS = 2**17  # the formula writes so many within a millisecond
_FEW_ROWS = 8  # the other writers gain only where rows share their work
_CELLS_PER_RUN = 40_000  # so many are unpacked from bits in the time that one run takes


def dense(
    batch: Batch, *, dtype: torch.dtype | None = None, heads: int | None = None
) -> torch.Tensor:
    dtype = dtype or torch.bool
    if not isinstance(dtype, torch.dtype) or not (dtype == torch.bool or dtype.is_floating_point):
        raise BindError(f"a dense mask is torch.bool or floating, not {dtype!r}")
    if dtype != torch.bool and dtype.itemsize == 1 and not dtype.is_signed:
        raise BindError(f"{dtype} has no negative values, so it cannot hide a key")
    by_head = batch.heads(heads)
    size, queries, keys = by_head[0].visibility.shape
    shape = size, len(by_head), queries, keys
    if (needed := math.prod(shape) * dtype.itemsize) > limits.DENSE_BYTES:
        shown = shape if len(by_head) > 1 else (size, queries, keys)
        sides = " x ".join(f"{side:,}" for side in shown)
        raise BindError(
            f"a dense mask of {sides} takes {needed / 2**30:,.0f} GiB, "
            f"past the limit of {limits.DENSE_BYTES // 2**30}; use block_mask or sparsity_map"
        )
    masks = {each: _of_one_kind(each, dtype) for each in dict.fromkeys(by_head)}
    if len(by_head) == 1:
        return masks[by_head[0]]
    return torch.cat([masks[each] for each in by_head], dim=1)


def _of_one_kind(batch: Batch, dtype: torch.dtype) -> torch.Tensor:
    visibility = batch.visibility
    size, queries, keys = visibility.shape
    is_small = size * queries * keys <= _FEW_CELLS or queries <= _FEW_ROWS
    if batch.device.type == "cpu" and not is_small:
        mask = torch.from_numpy(write_on_host(visibility))[:, None]
    else:
        mask = write_by_formula(visibility, batch.device)[:, None]
    if dtype == torch.bool:
        return mask
    _refuse_blind_rows(mask, batch)
    levels = torch.tensor([0, torch.finfo(dtype).min], dtype=dtype, device=mask.device)
    return torch.where(mask, levels[0], levels[1])


def write_by_formula(visibility: Visibility, device: torch.device) -> torch.Tensor:
    """Only the columns travel; the device compares them, a few rows at a time."""
    size, queries, keys = visibility.shape

    def move(column: Array) -> torch.Tensor:
        return torch.from_numpy(column).to(device)

    own, lanes = move(visibility.own), [lane.map(move, move) for lane in visibility.lanes]
    key = torch.arange(keys, dtype=torch.int32, device=device)
    mask = torch.empty(visibility.shape, dtype=torch.bool, device=device)

    def write(rows: slice) -> None:
        tile = mask[:, rows].copy_(own[:, rows, None] == key)
        for lane in lanes:
            tile |= lane.allows(lambda each: each[:, rows, None], lambda each: each[:, None], key)

    for rows in chunks(0, queries, _CELLS_AT_ONCE // max(1, size * keys)):
        write(rows)
    return mask


def write_on_host(visibility: Visibility) -> Array:
    size, queries, keys = visibility.shape
    has_bands = any(lane.bands for lane in visibility.lanes)
    if has_bands or count_runs(visibility) * _CELLS_PER_RUN > math.prod(visibility.shape):
        mask = write_bits(visibility)
    else:
        mask = write_runs(visibility)
    first_cells = np.arange(size * queries).reshape(size, queries) * keys
    has_own = np.broadcast_to(visibility.own >= 0, (size, queries))
    mask.ravel()[(first_cells + visibility.own)[has_own]] = True
    return mask


def _refuse_blind_rows(mask: torch.Tensor, batch: Batch) -> None:
    unsure = batch.visibility.own < 0
    if batch.query_columns is not None:
        unsure = unsure & (batch.query_columns >= 0)
    if not unsure.any():
        return
    blind = np.argwhere(unsure & ~mask[:, 0].any(dim=-1).numpy(force=True))
    if len(blind):
        item, row = blind[0]
        raise BindError(
            f"row {row} of item {item} sees nothing, and no finite value hides a whole row; "
            "use a boolean mask"
        )
