"""The mask as FlexAttention's `BlockMask`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from perceive_graph.backends.blocks import block_counts, block_shape, classify, require_lists_fit
from perceive_graph.backends.columns import HEADER, OWN, Columns, pack
from perceive_graph.plugins import Array, Batch, Lane

# The buffer starts with its last index. Then come three numbers for the query columns and three
# for the key columns: where they start, and the steps to the next slot and to the next item.
# Sizes travel as data, so that one compiled kernel serves every batch of a spec.
LAST_INDEX, QUERY_STEPS, KEY_STEPS = 0, 1, 4


class MovableBlockMask(BlockMask):
    """A `BlockMask` whose `to` also moves the tensor that its `mask_mod` reads."""

    def to(self, device: torch.device | str) -> "MovableBlockMask":
        moved = MovableBlockMask(**vars(super().to(device)))
        if columns := columns_behind(self.mask_mod):
            buffer, lanes = columns
            moved.mask_mod = mask_mod_over(buffer.to(device), lanes)
        return moved


def block_mask(batch: Batch, *, block_size: int | tuple[int, int] = 128) -> BlockMask:
    block = block_shape(block_size)
    size, queries, keys = shape = batch.visibility.shape
    height, width = block_counts(shape, block)
    require_lists_fit(16 * size * height * width, "use larger blocks, or sparsity_map")
    columns = pack(batch.visibility)

    # Which blocks are full, and which partial: a line for each query block, and for each key block.
    # One head stands for all.
    by_query = np.zeros((2, size, 1, height, width), bool)
    by_key = np.zeros((2, size, 1, width, height), bool)
    for rows, key_blocks, kinds in classify(columns, block):
        at = slice(None) if len(key_blocks) == width else key_blocks  # a slice copies faster
        by_query[..., rows, at] = kinds[:, :, None]
        by_key[..., at, rows] = kinds.swapaxes(2, 3)[:, :, None]

    def on_device(array: Array) -> Tensor:
        return torch.from_numpy(array).to(batch.device)

    # Allocated apart, long lists go back to the system after each call, which doubles its time.
    storage = np.zeros((2, by_query.size), np.int32)
    lists: dict[str, Any] = {}
    for side, grids, room in ("kv", by_query, storage[0]), ("q", by_key, storage[1]):
        indices = room.reshape(grids.shape)
        counts = _list_blocks(grids, indices)
        for kind, name in enumerate((f"full_{side}", side)):
            lists[f"{name}_num_blocks"] = on_device(counts[kind])
            lists[f"{name}_indices"] = on_device(indices[kind])
    mask_mod = mask_mod_over(on_device(_with_header(columns)), columns.lanes)
    return MovableBlockMask((queries, keys), BLOCK_SIZE=block, mask_mod=mask_mod, **lists)


def mask_mod_over(buffer: Tensor, lanes: tuple[Lane, ...]) -> Callable[..., Tensor]:
    return partial(_sees, buffer, lanes)


def columns_behind(mask_mod: object) -> tuple[Tensor, tuple[Lane, ...]] | None:
    """What `mask_mod_over` was given, or None for a function from elsewhere."""
    if isinstance(mask_mod, partial) and mask_mod.func is _sees:
        buffer, lanes = mask_mod.args
        return buffer, lanes
    return None


def _list_blocks(grids: Array, indices: Array) -> Array:
    """Writes each line's block numbers at the start of its `indices`, and gives their counts."""
    width = grids.shape[-1]
    numbers = np.arange(width, dtype=np.min_scalar_type(width))  # narrow integers are faster
    counts = grids.view(np.uint8).sum(axis=-1, dtype=numbers.dtype)
    indices[numbers < counts[..., None]] = np.broadcast_to(numbers, grids.shape)[grids]
    return np.asarray(counts, np.int32)


def _with_header(columns: Columns) -> Array:
    """All of these numbers fit in int32, since `pack` refuses a longer buffer."""
    buffer = columns.buffer
    buffer[LAST_INDEX] = len(buffer) - 1
    origin = HEADER
    for at, table in (QUERY_STEPS, columns.queries), (KEY_STEPS, columns.keys):
        _, items, length = table.shape
        buffer[at : at + 3] = origin, items * length, length if items > 1 else 0
        origin += table.size
    return buffer


def _sees(
    buffer: Tensor, lanes: tuple[Lane, ...], item: Tensor, head: Tensor, query: Tensor, key: Tensor
) -> Tensor:
    """The `mask_mod`. Kernels also call it past the last token, and discard what it says there."""

    def read(index: Tensor) -> Tensor:
        # Indices are clamped, not checked: a check would name the buffer's size in the kernel,
        # and torch's CPU template can fail to compile once such a size is dynamic.
        entry: Tensor = torch.ops.aten._unsafe_index(buffer, [index.clamp(min=0)])
        return entry

    zero = torch.zeros_like(item)
    last = read(zero + LAST_INDEX)

    def read_slots(steps: int, slots: int, token: Tensor) -> list[Tensor]:
        origin, per_slot, per_item = (read(zero + steps + n) for n in range(3))
        base = origin + item * per_item
        return [read(torch.minimum(base + slot * per_slot + token, last)) for slot in range(slots)]

    # Indexing these lists makes the lanes' slot numbers constants of the kernel. In arithmetic they
    # would be symbols under dynamic=True, which torch's CPU template confuses with its own sizes.
    # Slots that no lane reads drop out of the kernel.
    bands = sum(len(lane.bands) for lane in lanes)
    at_query = read_slots(QUERY_STEPS, 1 + 3 * len(lanes) + 2 * bands, query)
    at_key = read_slots(KEY_STEPS, len(lanes) + bands, key)
    seen = at_query[OWN] == key
    for lane in lanes:
        seen = seen | lane.allows(lambda slot: at_query[slot], lambda slot: at_key[slot], key)
    return seen
