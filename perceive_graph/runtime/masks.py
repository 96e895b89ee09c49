"""Typed names for the built-in back ends."""

from typing import TYPE_CHECKING

import torch

from perceive_graph.compiler.binding.lower import lower

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

    from perceive_graph.backends.triton.sparsity import SparsityMap
    from perceive_graph.compiler.binding.batch import Batch, Columns


def dense(
    batch: "Batch",
    *,
    dtype: torch.dtype | None = None,
    layer: int | str | None = None,
    heads: int | None = None,
    queries: "Columns | None" = None,
    keys: "Columns | None" = None,
) -> torch.Tensor:
    """The mask as a [B, 1, queries, keys] tensor on the batch's device, True where visible.

    Where kinds of head differ, it is [B, heads, queries, keys].

    Args:
        batch: What `bind` or `bind_tokens` gave.
        dtype: With a floating one, the mask is additive: 0 where visible, else its minimum.
        layer: A layer's number or kind, if the spec has several kinds.
        heads: The number of query heads, if the spec has several kinds of head.
        queries: The rows to keep: a selector, a slice, or column numbers as [n] or [B, n].
        keys: The columns to keep, likewise. Numbers must increase, and -1 is a filler.

    >>> batch = pg.load("causal").bind(text=3)
    >>> pg.dense(batch)[0, 0].int().tolist()
    [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    >>> pg.dense(batch, dtype=torch.float16, queries=slice(1, 2)).flatten().tolist()
    [0.0, 0.0, -65504.0]
    """
    mask: torch.Tensor = lower(
        batch, "dense", dtype=dtype, layer=layer, heads=heads, queries=queries, keys=keys
    )
    return mask


def block_mask(
    batch: "Batch",
    block_size: int | tuple[int, int] = 128,
    *,
    layer: int | str | None = None,
    heads: int | None = None,
    queries: "Columns | None" = None,
    keys: "Columns | None" = None,
) -> "BlockMask":
    """The mask as FlexAttention's `BlockMask`, on the batch's device.

    It serves any number of heads, or just `heads` where kinds of head differ.

    Args:
        batch: What `bind` or `bind_tokens` gave.
        block_size: Tokens along a block's side, or a pair of those for queries and keys.
        layer: A layer's number or kind, if the spec has several kinds.
        heads: The number of query heads, if the spec has several kinds of head.
        queries: The rows to keep: a selector, a slice, or column numbers as [n] or [B, n].
        keys: The columns to keep, likewise. Numbers must increase, and -1 is a filler.

    >>> mask = pg.block_mask(pg.load("causal").bind(text=384))
    >>> mask.full_kv_num_blocks.flatten().tolist(), mask.kv_num_blocks.flatten().tolist()
    ([0, 1, 2], [1, 1, 1])
    """
    mask: BlockMask = lower(
        batch, "flex", block_size=block_size, layer=layer, heads=heads, queries=queries, keys=keys
    )
    return mask


def sparsity_map(
    batch: "Batch",
    block_size: int | tuple[int, int] = 128,
    *,
    layer: int | str | None = None,
    heads: int | None = None,
    queries: "Columns | None" = None,
    keys: "Columns | None" = None,
) -> "SparsityMap":
    """Compressed lists of full and partial blocks in both directions, for Triton kernels.

    It is the mask as attention applies it: a padding query sees nothing. Where kinds of head
    differ, head h of item b is the map's item `b * heads + h`.

    Args:
        batch: What `bind` or `bind_tokens` gave.
        block_size: Tokens along a block's side, or a pair of those for queries and keys.
        layer: A layer's number or kind, if the spec has several kinds.
        heads: The number of query heads, if the spec has several kinds of head.
        queries: The rows to keep: a selector, a slice, or column numbers as [n] or [B, n].
        keys: The columns to keep, likewise. Numbers must increase, and -1 is a filler.

    >>> sparsity = pg.sparsity_map(pg.load("causal").bind(text=384))
    >>> offsets, indices, _ = sparsity.forward
    >>> full, partial, end = offsets[4:7]  # of the third block of queries
    >>> indices[full:partial].tolist(), indices[partial:end].tolist()
    ([0, 1], [2])
    """
    mask: SparsityMap = lower(
        batch, "triton", block_size=block_size, layer=layer, heads=heads, queries=queries, keys=keys
    )
    return mask
