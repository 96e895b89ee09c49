"""NumPy's element types, and its rules for mixing them, in the terms of torch."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

_PYTHON_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class HostDtype:
    """torch can do little with wide unsigned types, so they are held signed, under `bits`."""

    def __init__(self, held: torch.dtype, bits: int = 0) -> None:
        self.held, self.bits, self.itemsize = held, bits, held.itemsize
        is_integer = not (held.is_floating_point or held.is_complex)
        self.kind = "b" if held == torch.bool else "i" if is_integer else "f"

    @classmethod
    def of(cls, dtype: Any) -> "HostDtype":
        return dtype if isinstance(dtype, HostDtype) else cls(_PYTHON_TYPES[dtype])

    def convert(self, tensor: Tensor, copy: bool = False) -> Tensor:
        converted = tensor.to(self.held, copy=copy, memory_format=torch.preserve_format)
        return converted & self.bits if self.bits else converted

    def __eq__(self, other: object) -> bool:
        return self.held == self.of(other).held

    def __hash__(self) -> int:
        return hash(self.held)

    def __str__(self) -> str:
        return str(self.held).removeprefix("torch.")


def promoted(values: Sequence[Any]) -> list[Tensor]:
    """Tensors and Python numbers in one type. A number widens it only if it must."""
    dtypes = [each.dtype for each in values if isinstance(each, Tensor)]
    dtype = reduce(torch.promote_types, dtypes, torch.bool)
    if dtype.is_floating_point and {torch.int32, torch.int64} & {*dtypes}:
        dtype = torch.float64
    for value in values:
        if isinstance(value, Tensor | bool) or dtype.is_floating_point:
            continue
        if isinstance(value, float):
            dtype = torch.float64
        elif dtype == torch.bool or not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
            dtype = torch.int64
    return [torch.as_tensor(each, dtype=dtype, device="cpu") for each in values]
