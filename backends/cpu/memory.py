"""Allocates what the kernel writes."""

import ctypes
import mmap

import torch
from torch import Tensor

HUGE_BYTES = 2**22


def empty(shape: tuple[int, ...], dtype: torch.dtype, heads_inside: bool) -> Tensor:
    """A tensor [B, H, L, D], which with `heads_inside` is stored as [B, L, H, D].

    Like NumPy, it asks Linux for huge pages. Faults on small ones take up to half of a sparse call.
    """
    order = (0, 2, 1, 3) if heads_inside else (0, 1, 2, 3)
    tensor = torch.empty_permuted(shape, order, dtype=dtype, device="cpu")
    if tensor.nbytes >= HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + skipped)
        length = ctypes.c_size_t(tensor.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor
