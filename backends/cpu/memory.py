"""Allocates what the kernel writes."""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

HUGE_BYTES = 2**22


def empty(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int]) -> Tensor:
    """`order` lists the dimensions as they are stored, the outermost first.

    Like NumPy, it asks Linux for huge pages. Faults on small ones take up to half of a sparse call.
    """
    tensor = torch.empty_permuted(shape, order, dtype=dtype, device="cpu")
    if tensor.nbytes >= HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + skipped)
        length = ctypes.c_size_t(tensor.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor
