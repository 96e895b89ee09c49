"""The mask as FlexAttention's `BlockMask`."""

from functools import partial

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask

from perceive_graph.backends.blocks import block_counts, block_shape, classify, require_lists_fit
from perceive_graph.backends.columns import HEADER, OWN, Columns, pack
from perceive_graph.binding.batch import Batch
from perceive_graph.masks.tokens import Array
from perceive_graph.masks.visibility import Lane


def block_mask(batch: Batch, *, block_size: int | tuple[int, int] = 128) -> BlockMask:
    block = block_shape(block_size)
    size, queries, keys = shape = batch.visibility.shape
    height, width = block_counts(shape, block)
    require_lists_fit(16 * size * height * width, "use larger blocks, or sparsity_map")
    columns = pack(batch.visibility)
    kinds = np.zeros((2, size, 1, height, width), bool)
    for rows, key_blocks, part in classify(columns, block):
        kinds[:, :, 0][..., rows, slice(None) if len(key_blocks) == width else key_blocks] = part

    def move(array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(batch.device)

    by_query, of_query = _lists(kinds)
    by_key, of_key = _lists(np.ascontiguousarray(kinds.swapaxes(3, 4)))
    return BlockMask(
        seq_lengths=(queries, keys),
        kv_num_blocks=move(by_query[1]),
        kv_indices=move(of_query[1]),
        full_kv_num_blocks=move(by_query[0]),
        full_kv_indices=move(of_query[0]),
        q_num_blocks=move(by_key[1]),
        q_indices=move(of_key[1]),
        full_q_num_blocks=move(by_key[0]),
        full_q_indices=move(of_key[0]),
        BLOCK_SIZE=block,
        mask_mod=partial(_sees, move(_with_header(columns)), columns.lanes),
    )


def _lists(kinds: Array) -> tuple[Array, Array]:
    """How many blocks each row holds, and their numbers followed by zeros."""
    width = kinds.shape[-1]
    narrow = np.min_scalar_type(width)
    numbers = np.arange(width, dtype=narrow)
    counts = np.add.reduce(kinds.view(np.uint8), axis=-1, dtype=narrow)
    indices = np.zeros(kinds.shape, np.int32)
    indices[numbers < counts[..., None]] = np.broadcast_to(numbers, kinds.shape)[kinds]
    return counts.astype(np.int32), indices


def _with_header(columns: Columns) -> Array:
    """Sizes travel as data, so that one compiled kernel serves every batch of a spec."""
    buffer, queries, keys, _ = columns
    buffer[:7] = (
        len(buffer) - 1,
        *_addressing(HEADER, queries),
        *_addressing(HEADER + queries.size, keys),
    )
    return buffer


def _addressing(origin: int, table: Array) -> tuple[int, int, int]:
    _, rows, length = table.shape
    return origin, rows * length, length if rows > 1 else 0


def _sees(
    buffer: torch.Tensor,
    lanes: tuple[Lane, ...],
    item: torch.Tensor,
    head: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
) -> torch.Tensor:
    def read(at: torch.Tensor) -> torch.Tensor:
        entry: torch.Tensor = torch.ops.aten._unsafe_index(buffer, [at.clamp(min=0)])
        return entry

    zero = torch.zeros_like(item)
    last = read(zero)

    def column(header: int, slots: int, token: torch.Tensor) -> list[torch.Tensor]:
        origin, per_slot, per_item = (read(zero + header + n) for n in range(3))
        base = origin + item * per_item
        return [read(torch.minimum(base + slot * per_slot + token, last)) for slot in range(slots)]

    bands = sum(len(lane.bands) for lane in lanes)
    at_query = column(1, 1 + 3 * len(lanes) + 2 * bands, query)
    at_key = column(4, len(lanes) + bands, key)
    seen = at_query[OWN] == key
    for lane in lanes:
        seen = seen | lane.allows(lambda n: at_query[n], lambda n: at_key[n], key)
    return seen
