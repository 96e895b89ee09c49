"""Moves several arrays to a device in one transfer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from perceive_graph.plugins import Array

_ALIGNMENT = 16  # in bytes; Triton compiles again for a pointer that is not a multiple of it


def upload(arrays: Sequence[Array], device: torch.device) -> list[Tensor]:
    """Contiguous arrays of one dtype, as tensors. On the CPU they keep their memory."""
    if device.type == "cpu":
        return [torch.from_numpy(array) for array in arrays]
    unit = _ALIGNMENT // arrays[0].itemsize
    *starts, total = np.cumsum([0, *(each.size + -each.size % unit for each in arrays)])
    packed = np.zeros(total, arrays[0].dtype)
    for start, array in zip(starts, arrays, strict=True):
        packed[start : start + array.size] = array.ravel()
    moved = torch.from_numpy(packed).to(device)
    return [
        moved[start : start + array.size].view(array.shape)
        for start, array in zip(starts, arrays, strict=True)
    ]
