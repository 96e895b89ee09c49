"""The mask as a [B, 1, queries, keys] tensor, boolean or additive."""

from collections.abc import Iterator

import numpy as np
import torch

from perceive_graph import limits
from perceive_graph.binding.batch import Batch
from perceive_graph.errors import BindError
from perceive_graph.masks.tokens import Array
from perceive_graph.masks.visibility import Lane, Visibility

_HOST_TILE = 2**18  # cells compared at once: few enough to stay in cache
_DEVICE_TILE = 2**27  # enough to keep an accelerator busy
_CELLS_PER_RUN = 4_000  # how many cells can be compared in the time it takes to write one run
_RUN_ROWS = 256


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
        mask = torch.from_numpy(_on_host(visibility)[:, None])
    else:
        mask = compare_on_device(visibility, batch.device)[:, None]
    if dtype == torch.bool:
        return mask
    _refuse_blind_rows(mask, batch)
    levels = torch.tensor([0, torch.finfo(dtype).min], dtype=dtype, device=mask.device)
    return torch.where(mask, levels[0], levels[1])


def compare_on_device(visibility: Visibility, device: torch.device) -> torch.Tensor:
    """Only the columns travel; the device compares them, a few rows at a time."""
    size, queries, keys = visibility.shape

    def move(column: Array) -> torch.Tensor:
        return torch.from_numpy(column).to(device)

    own, lanes = move(visibility.own), [lane.map(move, move) for lane in visibility.lanes]
    key = torch.arange(keys, dtype=torch.int32, device=device)
    mask = torch.empty(visibility.shape, dtype=torch.bool, device=device)
    for rows in _chunks(0, queries, _DEVICE_TILE // max(1, size * keys)):
        tile = mask[:, rows].copy_(own[:, rows, None] == key)
        for lane in lanes:
            tile |= lane.allows(lambda c, rows=rows: c[:, rows, None], lambda c: c[:, None], key)  # type: ignore[misc]
    return mask


def _on_host(visibility: Visibility) -> Array:
    size, _, keys = visibility.shape
    # Zeroed pages cost nothing until they are written, and most of a mask never is.
    mask = np.zeros(visibility.shape, bool)
    if not mask.size:
        return mask
    # Row t is True before column t: a view of one line serves every triangle.
    line = np.arange(2 * keys) < keys
    stairs = np.ndarray((keys + 1, keys), bool, line, offset=keys, strides=(-1, 1))
    for number, lane in enumerate(visibility.lanes):
        shared = len(lane.start) == len(lane.stop) == len(lane.wants) == 1
        for items in [slice(None)] if shared else _chunks(0, size, 1):
            part = lane if shared else _of_items(lane, items)
            _write_lane(mask[items], part, stairs, blank=number == 0)
    for item, own in enumerate(visibility.own):
        rows = (own >= 0).nonzero()[0]
        mask[item if len(visibility.own) > 1 else slice(None), rows, own[rows]] = True
    return mask


def _of_items(lane: Lane, items: slice) -> Lane:
    def rows(column: Array) -> Array:
        return column[items] if len(column) > 1 else column

    return lane.map(rows, rows)


def _write_lane(mask: Array, lane: Lane, stairs: Array, blank: bool) -> None:
    """Write runs of rows that want the same keys, and whose intervals move by 0 or 1 a row."""
    start, stop, wants = lane.start[0], lane.stop[0], lane.wants[0]
    steps = (start[1:] - start[:-1]) | (stop[1:] - stop[:-1])
    breaks = ((steps >> 1) | (wants[1:] ^ wants[:-1])).nonzero()[0].tolist()
    if lane.bands or len(breaks) * _CELLS_PER_RUN > max(mask.size, _HOST_TILE):
        _compare_lane(mask, lane)
        return
    wanted: dict[int, Array] = {}
    for before, last in zip([-1, *breaks], [*breaks, len(start) - 1], strict=True):
        want = wants.item(last)
        if not want or stop.item(last) <= start.item(before + 1):
            continue
        if want not in wanted:
            wanted[want] = (lane.bits[:, None] & want) != 0
        for top in range(before + 1, last + 1, _RUN_ROWS):
            rows = slice(top, min(top + _RUN_ROWS, last + 1))
            _write_run(mask[:, rows], start[rows], stop[rows], wanted[want], stairs, blank)


def _write_run(
    mask: Array, start: Array, stop: Array, keys: Array, stairs: Array, blank: bool
) -> None:
    """A rectangle that all the rows see, and a slanted edge on either side of it."""
    left, right = start.item(0), stop.item(-1)
    inner_left = min(start.item(-1), right)
    inner_right = max(stop.item(0), inner_left)
    for begin, end in (left, inner_left), (inner_left, inner_right), (inner_right, right):
        if begin >= end:
            continue
        seen = keys[:, :, begin:end]
        if begin < start.item(-1):
            seen = seen > stairs[start, begin:end]
        if end > stop.item(0):
            seen = seen & stairs[stop, begin:end]
        if blank:
            mask[:, :, begin:end] = seen
        else:
            mask[:, :, begin:end] |= seen


def _compare_lane(mask: Array, lane: Lane) -> None:
    size, queries, keys = mask.shape
    for rows in _chunks(0, queries, _HOST_TILE // (size * keys)):
        active = (lane.wants[:, rows] != 0) & (lane.start[:, rows] < lane.stop[:, rows])
        if active.any():
            hull = slice(lane.start[:, rows][active].min(), lane.stop[:, rows][active].max())
            key = np.arange(hull.start, hull.stop, dtype=np.int32)
            mask[:, rows, hull] |= _allowed(lane, rows, hull, key)


def _allowed(lane: Lane, rows: slice, hull: slice, key: Array) -> Array:
    allowed: Array = lane.allows(lambda c: c[:, rows, None], lambda c: c[:, None, hull], key)
    return allowed


def _chunks(begin: int, end: int, step: int) -> Iterator[slice]:
    step = max(1, step)
    return (slice(at, min(at + step, end)) for at in range(begin, end, step))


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
