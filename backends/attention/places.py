"""Moves the rows of a call out of and into [B, H, L, D] tensors: as views where it can."""

import math

import numpy as np
import torch
from torch import Tensor

from perceive_graph.plugins import Array

_HUGE_PAGES_FROM = 2**22


class Places:
    """`columns[g]` of item `items[g]`, for each group g of a call.

    Groups are filled up to one length by repeating a column; `real` is False for those repeats.
    """

    def __init__(self, items: Array, columns: Array, real: Array, device: torch.device) -> None:
        self.items, self.columns, self.real, self.device = items, columns, real, device
        self.filled = not real.all()
        self.view: tuple[slice, slice, slice] | None = None
        item, column = items.item(0), columns.item(0)
        count, length = columns.shape
        in_a_row = (items == np.arange(item, item + count)).all()
        if in_a_row and not self.filled and (columns == np.arange(column, column + length)).all():
            self.view = slice(item, item + count), slice(None), slice(column, column + length)
        self._numbers: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}
        self._real: tuple[Tensor, ...] = ()

    def take(self, tensor: Tensor) -> Tensor:
        if self.view:
            return tensor[self.view]
        lines, numbers = self._locate(tensor)
        return lines.index_select(0, numbers.view(-1)).view(*numbers.shape, tensor.shape[3])

    def put(self, tensor: Tensor, part: Tensor) -> None:
        lines, numbers = self._locate(tensor)
        if self.filled:
            group, place = self._where_real()
            numbers, part = numbers[group, :, place], part[group, :, place]
        lines.index_put_((numbers,), part)

    def add(self, tensor: Tensor, part: Tensor) -> None:
        lines, numbers = self._locate(tensor)
        lines.index_add_(0, numbers.view(-1), part.flatten(0, 2))

    def without_repeats(self, part: Tensor) -> Tensor:
        """Zero the repeats in what `take` gave."""
        if self.filled:
            group, place = (torch.from_numpy(each).to(self.device) for each in np.where(~self.real))
            part[group, :, place] = 0
        return part

    def _where_real(self) -> tuple[Tensor, ...]:
        if not self._real:
            self._real = tuple(torch.from_numpy(at).to(self.device) for at in self.real.nonzero())
        return self._real

    def _locate(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """The tensor's memory as lines of D numbers, and which line each [G, H, n] place is."""
        size, heads, length, width = tensor.shape
        by_item, by_head, by_column = steps = [step // width for step in tensor.stride()[:3]]
        if (layout := (heads, *steps)) not in self._numbers:
            firsts = self.items[:, None, None] * by_item + self.columns[:, None] * by_column
            offsets = torch.arange(heads, device=self.device)[:, None] * by_head
            self._numbers[layout] = torch.from_numpy(firsts).to(self.device), offsets
        count = 1 + (size - 1) * by_item + (heads - 1) * by_head + (length - 1) * by_column
        return tensor.as_strided((count, width), (width, 1)), torch.add(*self._numbers[layout])


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGES_FROM:
        return torch.zeros(shape, dtype=dtype, device=device)
    # NumPy asks for huge pages that are zero already, which saves most of the page faults.
    memory = np.zeros(size + 64, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][:size]
    return torch.from_numpy(aligned).view(dtype).view(shape)


def in_lines(tensor: Tensor) -> Tensor:
    """The tensor, copied only if its memory is not whole lines of D numbers, as `Places` needs."""
    *steps, last = tensor.stride()
    if last == 1 and math.gcd(*steps) % tensor.shape[3] == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
