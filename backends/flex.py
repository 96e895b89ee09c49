"""The mask as FlexAttention's `BlockMask`."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from perceive_graph.backends.blocks import block_counts, block_shape, classify, require_lists_fit
from perceive_graph.backends.columns import HEADER, OWN, Columns, pack
from perceive_graph.compiler.binding.inputs import as_tensor
from perceive_graph.plugins import Array, Batch, Lane

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_CELLS_AT_ONCE = 2**20  # keeps temporaries small beside the result


def block_mask(batch: Batch, *, block_size: int | tuple[int, int] = 128) -> "BlockMask":
    from torch.nn.attention.flex_attention import BlockMask  # slow to import

    block = block_shape(block_size)
    size, queries, keys = shape = batch.visibility.shape
    height, width = block_counts(shape, block)
    require_lists_fit(16 * size * height * width, "use larger blocks, or sparsity_map")
    columns = pack(batch.visibility)
    grids = np.zeros((4, size, 1, height, width), bool)
    ahead, back = grids[:2], grids[2:].reshape(2, size, 1, width, height)
    for rows, key_blocks, kinds in classify(columns, block, batch.visibility.by_shape):
        at = slice(None) if len(key_blocks) == width else key_blocks
        ahead[..., rows, at] = kinds[:, :, None]
        back[..., at, rows] = kinds.swapaxes(2, 3)[:, :, None]

    counts: list[torch.Tensor] = []
    indices: list[torch.Tensor] = []
    for alike in [grids] if height == width else [ahead, back]:
        for tensors, arrays in zip((counts, indices), _lists(alike), strict=True):
            tensors += [as_tensor(arrays[n], batch.device) for n in range(len(alike))]
    buffer = as_tensor(_with_header(columns), batch.device)
    return BlockMask(
        seq_lengths=(queries, keys),
        full_kv_num_blocks=counts[0],
        full_kv_indices=indices[0],
        kv_num_blocks=counts[1],
        kv_indices=indices[1],
        full_q_num_blocks=counts[2],
        full_q_indices=indices[2],
        q_num_blocks=counts[3],
        q_indices=indices[3],
        BLOCK_SIZE=block,
        mask_mod=partial(_sees, buffer, columns.lanes),
    )


def _lists(grids: Array) -> tuple[Array, Array]:
    """How many blocks each line holds, and their numbers followed by zeros."""
    width = grids.shape[-1]
    numbers = np.arange(width, dtype=np.min_scalar_type(width))
    counts = np.add.reduce(grids.view(np.uint8), axis=-1, dtype=numbers.dtype)
    indices = np.zeros(grids.shape, np.int32)
    step = 1 + _CELLS_AT_ONCE * grids.shape[-2] // max(1, grids.size)
    for top in range(0, grids.shape[-2], step):
        lines = np.s_[..., top : top + step, :]
        listed = grids[lines]
        strides = 0, 0, 0, 0, numbers.itemsize
        in_every_line = np.ndarray(listed.shape, numbers.dtype, numbers, strides=strides)
        indices[lines][numbers < counts[..., None][lines]] = in_every_line[listed]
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
    """The `mask_mod`. Slots that no lane reads drop out of the compiled kernel."""

    def read(at: torch.Tensor) -> torch.Tensor:
        # Indices are clamped, not checked: a check would name the buffer's size in the kernel,
        # and torch's CPU template can fail to compile once such a size is dynamic.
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
