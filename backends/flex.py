"""The mask as FlexAttention's `BlockMask`.

Its `mask_mod` reads each query's bounds where rows have few intervals, and otherwise the lanes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from perceive_graph.backends.blocks import block_counts, block_shape, classify, require_lists_fit
from perceive_graph.backends.bounds import query_bounds
from perceive_graph.backends.columns import HEADER, OWN, Columns, pack
from perceive_graph.backends.stacking import stacked
from perceive_graph.plugins import Array, Batch, Lane

# The lanes' buffer starts with its last index. Then come three numbers for the query columns and
# three for the key columns: where they start, and the steps to the next slot and to the next item.
# Sizes travel as data, so that one compiled kernel serves every batch of a spec.
LAST_INDEX, QUERY_STEPS, KEY_STEPS = 0, 1, 4
# Where heads differ, the columns hold each item once for each kind of head, and the buffer ends
# with each head's kind. These say how many kinds there are, where that table starts, and which
# item is the last.
KINDS, HEAD_TABLE, LAST_ITEM = 7, 8, 9


class MovableBlockMask(BlockMask):
    """A `BlockMask` whose `to` also moves the tensor that its `mask_mod` reads."""

    def to(self, device: torch.device | str) -> "MovableBlockMask":
        moved = MovableBlockMask(**vars(super().to(device)))
        if columns := columns_behind(self.mask_mod):
            buffer, lanes = columns
            moved.mask_mod = mask_mod_over(buffer.to(device), lanes, self.kv_indices.shape[1])
        elif tensors := bounds_behind(self.mask_mod):
            moved.mask_mod = mask_mod_within(*(each.to(device) for each in tensors))
        return moved


def block_mask(
    batch: Batch, *, block_size: int | tuple[int, int] = 128, heads: int | None = None
) -> BlockMask:
    block, by_head = block_shape(block_size), batch.heads(heads)
    kinds = list(dict.fromkeys(by_head))
    kind_of_head = [kinds.index(each) for each in by_head]
    size, queries, keys = shape = kinds[0].visibility.shape
    height, width = block_counts(shape, block)
    needed_bytes = 16 * size * len(by_head) * height * width
    require_lists_fit(needed_bytes, "use larger blocks, or sparsity_map")
    columns = pack(stacked([kind.visibility for kind in kinds]))

    # Which blocks are full, and which partial: a line for each query block, and for each key block.
    by_query = np.zeros((2, size * len(kinds), height, width), bool)
    by_key = np.zeros((2, size * len(kinds), width, height), bool)
    for rows, key_blocks, found in classify(columns, block):
        at = slice(None) if len(key_blocks) == width else key_blocks  # a slice copies faster
        by_query[..., rows, at] = found
        by_key[..., at, rows] = found.swapaxes(2, 3)

    def on_device(array: Array) -> Tensor:
        return torch.from_numpy(array).to(batch.device)

    def with_head_axis(array: Array) -> Tensor:
        by_kind = on_device(array.reshape(size, len(kinds), *array.shape[1:]))
        return by_kind if len(kinds) == len(by_head) else by_kind[:, kind_of_head]

    # Allocated apart, long lists go back to the system after each call, which doubles its time.
    storage = np.zeros((2, by_query.size), np.int32)
    lists: dict[str, Any] = {}
    for side, grids, room in ("kv", by_query, storage[0]), ("q", by_key, storage[1]):
        indices = room.reshape(grids.shape)
        counts = _list_blocks(grids, indices)
        for number, name in enumerate((f"full_{side}", side)):
            lists[f"{name}_num_blocks"] = with_head_axis(counts[number])
            lists[f"{name}_indices"] = with_head_axis(indices[number])
    if (bounds := query_bounds(columns)) is not None:
        by_kind = on_device(bounds.reshape(-1, size, len(kinds), queries))
        mask_mod = mask_mod_within(by_kind, on_device(np.array(kind_of_head, np.int32)))
    else:
        buffer = on_device(_with_header(columns, kind_of_head))
        mask_mod = mask_mod_over(buffer, columns.lanes, len(by_head))
    return MovableBlockMask((queries, keys), BLOCK_SIZE=block, mask_mod=mask_mod, **lists)


def mask_mod_over(buffer: Tensor, lanes: tuple[Lane, ...], heads: int) -> Callable[..., Tensor]:
    return partial(_sees if heads == 1 else _head_sees, buffer, lanes)


def columns_behind(mask_mod: object) -> tuple[Tensor, tuple[Lane, ...]] | None:
    """The buffer and lanes that `mask_mod_over` was given, or None for another function."""
    if isinstance(mask_mod, partial) and mask_mod.func in (_sees, _head_sees):
        buffer, lanes = mask_mod.args
        return buffer, lanes
    return None


def mask_mod_within(bounds: Tensor, kind_of_head: Tensor) -> Callable[..., Tensor]:
    """`bounds` holds the lines of `query_bounds`, as [lines, B, kinds of head, queries]."""
    return partial(_within, bounds, kind_of_head, torch.from_numpy(np.array(bounds.shape)))


def bounds_behind(mask_mod: object) -> tuple[Tensor, Tensor] | None:
    """What `mask_mod_within` was given, or None for another function."""
    if isinstance(mask_mod, partial) and mask_mod.func is _within:
        bounds, kind_of_head, _ = mask_mod.args
        return bounds, kind_of_head
    return None


def _list_blocks(grids: Array, indices: Array) -> Array:
    """Writes each line's block numbers at the start of its `indices`, and gives their counts."""
    width = grids.shape[-1]
    numbers = np.arange(width, dtype=np.min_scalar_type(width))  # narrow integers are faster
    counts = grids.view(np.uint8).sum(axis=-1, dtype=numbers.dtype)
    indices[numbers < counts[..., None]] = np.broadcast_to(numbers, grids.shape)[grids]
    return np.asarray(counts, np.int32)


def _with_header(columns: Columns, kind_of_head: list[int]) -> Array:
    """All of these numbers fit in int32, since `pack` refuses a longer buffer."""
    buffer = columns.buffer
    if len(kind_of_head) > 1:
        buffer[KINDS], buffer[HEAD_TABLE] = max(kind_of_head) + 1, len(buffer)
        buffer[LAST_ITEM] = columns.keys.shape[1] // buffer[KINDS] - 1
        buffer = np.concatenate([buffer, kind_of_head], dtype=np.int32)
    buffer[LAST_INDEX] = len(buffer) - 1
    origin = HEADER
    for at, table in (QUERY_STEPS, columns.queries), (KEY_STEPS, columns.keys):
        _, items, length = table.shape
        buffer[at : at + 3] = origin, items * length, length if items > 1 else 0
        origin += table.size
    return buffer


def _read(buffer: Tensor, index: Tensor) -> Tensor:
    """An entry of a flat tensor, unchecked. The index must not lie past its end."""
    index = index.clamp(min=0)
    if not buffer.is_cpu:
        return cast(Tensor, torch.ops.aten._unsafe_index(buffer, [index]))
    # torch's CPU template renames its own sizes by replacing text, which can mangle the name of a
    # dynamic size of ours. Only this way to index names none: it neither checks nor wraps.
    everywhere = torch.ones_like(index, dtype=torch.bool)
    return cast(Tensor, torch.ops.aten._unsafe_masked_index(buffer, everywhere, [index], 0))


def _head_sees(
    buffer: Tensor, lanes: tuple[Lane, ...], item: Tensor, head: Tensor, query: Tensor, key: Tensor
) -> Tensor:
    """The `mask_mod` where heads differ."""
    zero = torch.zeros_like(item)
    last, kinds, table = (_read(buffer, zero + at) for at in (LAST_INDEX, KINDS, HEAD_TABLE))
    kind = _read(buffer, torch.minimum(table + head, last))
    item = torch.minimum(item, _read(buffer, zero + LAST_ITEM))  # one item may serve a whole batch
    return _sees(buffer, lanes, item * kinds + kind, head, query, key)


def _sees(
    buffer: Tensor, lanes: tuple[Lane, ...], item: Tensor, head: Tensor, query: Tensor, key: Tensor
) -> Tensor:
    """The `mask_mod` of any lanes. Kernels also call it past the last token, and ignore that."""
    read = partial(_read, buffer)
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


def _within(
    bounds: Tensor,
    kind_of_head: Tensor,
    sizes: Tensor,
    item: Tensor,
    head: Tensor,
    query: Tensor,
    key: Tensor,
) -> Tensor:
    """The `mask_mod` that only compares the key with the query's bounds."""
    if torch.compiler.is_dynamo_compiling():  # only the items and the queries may be dynamic
        for tensor, axis in (bounds, 0), (bounds, 2), (kind_of_head, 0), (sizes, 0):
            torch._dynamo.mark_static(tensor, axis)
    # `head * 0` would be folded into a constant tensor, which torch does not pack as an index.
    kind = kind_of_head[head] if len(kind_of_head) > 1 else head % 1
    if bounds.is_cpu:
        own, *ends = _read_bounds(bounds, sizes, item, kind, query)
    else:
        own, *ends = _index_bounds(bounds, item, kind, query)
    seen = own == key
    for start, stop in zip(ends[::2], ends[1::2], strict=True):
        seen = seen | (start <= key) & (key < stop)
    return seen


def _index_bounds(bounds: Tensor, item: Tensor, kind: Tensor, query: Tensor) -> list[Tensor]:
    """As torch packs it for FlashAttention 4: plain indices, computed only on constant axes."""
    zero = item % 1
    item = item if bounds.shape[1] > 1 else zero
    return [bounds[zero + line, item, kind, query] for line in range(len(bounds))]


def _read_bounds(
    bounds: Tensor, sizes: Tensor, item: Tensor, kind: Tensor, query: Tensor
) -> list[Tensor]:
    """With the sizes as data, since on the CPU a kernel must name no dynamic one. See `_read`."""
    items, kinds, queries = (sizes[torch.zeros_like(item) + axis] for axis in (1, 2, 3))
    item, query = torch.minimum(item, items - 1), torch.minimum(query, queries - 1)
    flat, at = bounds.flatten(), (item * kinds + kind) * queries + query
    return [_read(flat, line * items * kinds * queries + at) for line in range(len(bounds))]
