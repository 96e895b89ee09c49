"""The mask as a [B, 1, queries, keys] tensor, boolean or additive."""

import numpy as np
import torch

from perceive_graph.backends.dense.bits import write_bits
from perceive_graph.backends.dense.runs import write_runs
from perceive_graph.plugins import Array, Batch, BindError, Visibility, chunks, limits

_DEVICE_TILE = 2**27  # cells compared at once: enough to keep an accelerator busy


def dense(batch: Batch, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    dtype = dtype or torch.bool
    if not isinstance(dtype, torch.dtype) or not (dtype == torch.bool or dtype.is_floating_point):
        raise BindError(f"a dense mask is torch.bool or floating, not {dtype!r}")
    visibility = batch.visibility
    size, queries, keys = visibility.shape
    if (needed := size * queries * keys * dtype.itemsize) > limits.DENSE_BYTES:
        raise BindError(
            f"a dense mask of {size:,} x {queries:,} x {keys:,} takes {needed / 2**30:,.0f} GiB, "
            f"past the limit of {limits.DENSE_BYTES // 2**30}; use block_mask or sparsity_map"
        )
    if batch.device.type == "cpu":
        mask = torch.from_numpy(write_on_host(visibility)[:, None])
    else:
        mask = compare_on_device(visibility, batch.device)[:, None]
    if dtype == torch.bool:
        return mask
    _refuse_blind_rows(mask, batch)
    levels = torch.tensor([0, torch.finfo(dtype).min], dtype=dtype, device=mask.device)
    return torch.where(mask, levels[0], levels[1])


def write_on_host(visibility: Visibility) -> Array:
    size, queries, keys = visibility.shape
    if not size * queries * keys:
        return np.zeros(visibility.shape, bool)
    mask = write_runs(visibility)
    if mask is None:
        mask = write_bits(visibility)
    for item, own in enumerate(visibility.own):
        cells = (own + np.arange(0, queries * keys, keys))[own >= 0]
        mask.reshape(size, -1)[item if len(visibility.own) > 1 else slice(None), cells] = True
    return mask


def compare_on_device(visibility: Visibility, device: torch.device) -> torch.Tensor:
    """Only the columns travel; the device compares them, a few rows at a time."""
    size, queries, keys = visibility.shape

    def move(column: Array) -> torch.Tensor:
        return torch.from_numpy(column).to(device)

    own, lanes = move(visibility.own), [lane.map(move, move) for lane in visibility.lanes]
    key = torch.arange(keys, dtype=torch.int32, device=device)
    mask = torch.empty(visibility.shape, dtype=torch.bool, device=device)
    for rows in chunks(0, queries, _DEVICE_TILE // max(1, size * keys)):
        tile = mask[:, rows].copy_(own[:, rows, None] == key)
        for lane in lanes:
            tile |= lane.allows(lambda c, rows=rows: c[:, rows, None], lambda c: c[:, None], key)  # type: ignore[misc]
    return mask


def _refuse_blind_rows(mask: torch.Tensor, batch: Batch) -> None:
    unsure = batch.visibility.own < 0
    if batch.query_columns is not None:
        unsure = unsure & (batch.query_columns >= 0)
    if unsure.any():
        blind = unsure & ~mask[:, 0].any(dim=-1).numpy(force=True)
        for item, row in np.argwhere(blind)[:1]:
            raise BindError(
                f"row {row} of item {item} sees nothing, and no finite value hides a whole row; "
                "use a boolean mask"
            )
