"""Attention that also gives its weights, for figures. No path forms them by itself."""

from typing import Any

import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.runtime.attention import attend


def attend_with_weights(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, **options: Any
) -> tuple[Tensor, Tensor]:
    """The [B, H, queries, keys] weights are the result of attending to values that are one-hot."""
    one_hot = torch.eye(k.shape[2], dtype=v.dtype, device=v.device).expand(*v.shape[:2], -1, -1)
    both = attend(q, k, torch.cat([v, one_hot], dim=3), batch, "dense", **options)
    return both[..., : v.shape[3]].contiguous(), both[..., v.shape[3] :]
