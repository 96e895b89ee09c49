"""Typed names for the built-in back ends."""

from typing import TYPE_CHECKING

from perceive_graph.registry import lower

if TYPE_CHECKING:
    import torch

    from perceive_graph.binding.batch import Batch, Columns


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
