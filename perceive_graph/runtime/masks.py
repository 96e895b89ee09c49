"""Typed names for the built-in back ends."""

from typing import TYPE_CHECKING

from perceive_graph.compiler.binding.lower import lower

if TYPE_CHECKING:
    import torch
    from torch.nn.attention.flex_attention import BlockMask

    from perceive_graph.backends.triton.sparsity import SparsityMap
    from perceive_graph.compiler.binding.batch import Batch, Columns


def dense(
    batch: "Batch",
    *,
    dtype: "torch.dtype | None" = None,
    layer: int | str | None = None,
    queries: "Columns | None" = None,
    keys: "Columns | None" = None,
) -> "torch.Tensor":
    """The mask as [B, 1, L, L]: True where visible, or additive with a floating `dtype`."""
    mask: torch.Tensor = lower(batch, "dense", dtype=dtype, layer=layer, queries=queries, keys=keys)
    return mask


def block_mask(
    batch: "Batch",
    block_size: int | tuple[int, int] = 128,
    *,
    layer: int | str | None = None,
    queries: "Columns | None" = None,
    keys: "Columns | None" = None,
) -> "BlockMask":
    """The mask for FlexAttention. `block_size` may be a pair, for queries and keys."""
    mask: BlockMask = lower(
        batch, "flex", block_size=block_size, layer=layer, queries=queries, keys=keys
    )
    return mask


def sparsity_map(
    batch: "Batch",
    block_size: int | tuple[int, int] = 128,
    *,
    layer: int | str | None = None,
    queries: "Columns | None" = None,
    keys: "Columns | None" = None,
) -> "SparsityMap":
    """Compressed lists of full and partial blocks in both directions, for Triton kernels."""
    mask: SparsityMap = lower(
        batch, "triton", block_size=block_size, layer=layer, queries=queries, keys=keys
    )
    return mask
