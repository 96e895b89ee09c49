"""Autocast, applied once to a call's inputs and then kept out of the arithmetic."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    device = "cpu" if like.is_cpu else like.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    if autocast_dtype(like) is None:
        return nullcontext()
    return torch.autocast(like.device.type, enabled=False)


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast would hand it to SDPA."""
    dtype = autocast_dtype(tensor)
    if dtype is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(dtype)
