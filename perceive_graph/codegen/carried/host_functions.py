"""As many of NumPy's functions as this module needs, over `HostArray`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from perceive_graph.codegen.carried.host_array import HostArray, as_host, elementwise, held
from perceive_graph.codegen.carried.host_dtypes import HostDtype, promoted


def _count_to(*bounds: Any) -> Tensor:
    numbers = range(*bounds)
    return torch.arange(len(numbers), device="cpu") * numbers.step + numbers.start


class HostUfunc:
    """An operation on pairs. Where torch has no `fold` or `scan` for it, those take log n steps."""

    def __init__(self, function: Callable[..., Tensor], fold: Any = None, scan: Any = None) -> None:
        self._function, self._fold, self._scan = function, fold, scan

    def __call__(
        self,
        one: Any,
        other: Any,
        out: Any = None,
        where: Any = True,
        dtype: Any = None,
        casting: str = "",
    ) -> HostArray:
        operands = [
            each if dtype is None else as_host(held(each)).astype(dtype) for each in (one, other)
        ]
        return elementwise(self._function, *operands).into(out, where)

    def reduce(
        self, array: HostArray, axis: Any = 0, dtype: Any = None, out: Any = None
    ) -> HostArray:
        if self._fold:
            folded: HostArray = self._fold(array, axis)
        elif not array.shape[axis]:
            zeros = array.sum(axis, array.dtype)
            folded = ~zeros if self._function is torch.bitwise_and else zeros
        else:
            folded = as_host(self.accumulate(array, axis).tensor.select(axis, -1))
        return (folded if dtype is None else folded.astype(dtype)).into(out)

    def accumulate(
        self, array: HostArray, axis: int = 0, dtype: Any = None, out: Any = None
    ) -> HostArray:
        if self._scan:
            scanned = as_host(self._scan(array.tensor, axis))
        else:
            scanned = as_host(self._runs(array.tensor, axis, _count_to(array.shape[axis])))
        return (scanned if dtype is None else scanned.astype(dtype)).into(out)

    def at(self, out: HostArray, places: HostArray, values: HostArray) -> None:
        assert self._function is torch.add
        out.tensor.index_add_(0, places.tensor, values.tensor)

    def reduceat(self, array: HostArray, cuts: Any, axis: int = 0, out: Any = None) -> HostArray:
        """`cuts` must not decrease."""
        heads, length = held(cuts).long(), array.shape[axis]
        stops = torch.cat([heads[1:], held([length])])[: len(heads)]
        is_head = torch.zeros(length, dtype=torch.bool, device="cpu").index_fill(0, heads, True)
        ranks = _count_to(length) - (_count_to(length) * is_head).cummax(0).values
        lasts = torch.maximum(stops - 1, heads)
        return as_host(self._runs(array.tensor, axis, ranks).index_select(axis, lasts)).into(out)

    def _runs(self, tensor: Tensor, axis: int, ranks: Tensor) -> Tensor:
        """Each entry combined with the `ranks` entries before it."""
        lines, reach = tensor.movedim(axis, -1).clone(), 1
        while (ranks >= reach).any():
            later = lines[..., reach:]
            later.copy_(
                self._function(lines[..., :-reach], later).where(ranks[reach:] >= reach, later)
            )
            reach *= 2
        return lines.movedim(-1, axis)


class _Subscript:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, index: Any) -> Any:
        return self._function(index)


class HostFunctions:
    """An instance takes the place of the module `numpy`."""

    ndarray, ufunc, integer = HostArray, HostUfunc, type("integer", (), {})
    int8, int16 = HostDtype(torch.int8), HostDtype(torch.int16)
    int32, int64 = HostDtype(torch.int32), HostDtype(torch.int64)
    uint8, uint16 = HostDtype(torch.uint8), HostDtype(torch.int32, 2**16 - 1)
    uint32, uint64 = HostDtype(torch.int64, 2**32 - 1), HostDtype(torch.int64)
    float32, float64 = HostDtype(torch.float32), HostDtype(torch.float64)

    add = HostUfunc(torch.add, HostArray.sum, torch.cumsum)
    subtract = HostUfunc(torch.sub)
    maximum = HostUfunc(torch.maximum, HostArray.max, lambda *both: torch.cummax(*both).values)
    minimum = HostUfunc(torch.minimum, HostArray.min, lambda *both: torch.cummin(*both).values)
    bitwise_or, bitwise_and = HostUfunc(torch.bitwise_or), HostUfunc(torch.bitwise_and)
    logical_or = HostUfunc(torch.logical_or, HostArray.any)
    logical_and = HostUfunc(torch.logical_and, HostArray.all)
    less, less_equal = HostUfunc(torch.lt), HostUfunc(torch.le)

    s_ = _Subscript(lambda index: index)
    r_ = _Subscript(lambda parts: HostFunctions().concatenate(parts, axis=None))

    def asarray(self, value: Any, dtype: Any = None) -> HostArray:
        array = as_host(held(value))
        return array if dtype is None else array.astype(dtype, copy=False)

    def array(self, value: Any, dtype: Any = None) -> HostArray:
        return self.asarray(value, dtype).copy()

    def empty(self, shape: Any, dtype: Any = float) -> HostArray:
        return HostArray(shape if isinstance(shape, tuple | list) else (shape,), dtype)

    def empty_like(self, array: HostArray) -> HostArray:
        return self.empty(array.shape, array.dtype)

    def full(self, shape: Any, value: Any, dtype: Any = None) -> HostArray:
        array = self.empty(shape, self.asarray(value, dtype).dtype)
        array.fill(value)
        return array

    def zeros(self, shape: Any, dtype: Any = float) -> HostArray:
        return self.full(shape, 0, dtype)

    def ones(self, shape: Any, dtype: Any = float) -> HostArray:
        return self.full(shape, 1, dtype)

    def arange(self, *bounds: Any, dtype: Any = int) -> HostArray:
        return as_host(_count_to(*bounds)).astype(dtype, copy=False)

    def min_scalar_type(self, count: int) -> HostDtype:
        return self.uint8 if count < 2**8 else self.uint16 if count < 2**16 else self.uint32

    def ndim(self, value: Any) -> int:
        return held(value).ndim

    def atleast_2d(self, value: Any) -> HostArray:
        array = self.asarray(value)
        return array if array.ndim >= 2 else array.reshape(1, array.size)

    def broadcast_to(self, value: Any, shape: Any) -> HostArray:
        return as_host(held(value).expand(shape))

    def concatenate(
        self, arrays: Any, axis: int | None = 0, dtype: Any = None, casting: str = ""
    ) -> HostArray:
        tensors = [held(each).reshape(-1) if axis is None else held(each) for each in arrays]
        return self.asarray(as_host(torch.cat(promoted(tensors), axis or 0)), dtype)

    def append(self, one: Any, other: Any) -> HostArray:
        return self.concatenate([one, other], axis=None)

    def delete(self, array: HostArray, at: Any) -> HostArray:
        kept = self.ones(len(array), bool)
        kept[at] = False
        return array[kept]

    def copyto(self, out: HostArray, value: Any, where: Any = True) -> None:
        self.asarray(value).into(out, where)

    def putmask(self, out: HostArray, where: HostArray, value: int) -> None:
        self.copyto(out, value, where)

    def where(self, test: Any, *choices: Any) -> Any:
        if not choices:
            return test.nonzero()
        return elementwise(lambda yes, no: torch.where(held(test).bool(), yes, no), *choices)

    def clip(self, value: Any, least: Any, most: Any) -> HostArray:
        return self.asarray(value).clip(least, most)

    def flatnonzero(self, array: HostArray) -> HostArray:
        return array.ravel().nonzero()[0]

    def argwhere(self, array: HostArray) -> HostArray:
        return as_host(array.tensor.nonzero())

    def count_nonzero(self, array: HostArray) -> int:
        return int(array.tensor.count_nonzero())

    def take_along_axis(self, array: HostArray, at: HostArray, axis: int) -> HostArray:
        places = at.tensor.long() % max(1, array.shape[axis])
        return as_host(array.tensor.take_along_dim(places, axis))

    def put_along_axis(self, array: HostArray, at: HostArray, value: int, axis: int) -> None:
        array.tensor.scatter_(axis, at.tensor.long() % max(1, array.shape[axis]), value)

    def cumsum(self, array: HostArray, **options: Any) -> HostArray:
        return array.cumsum(**options)

    def diff(self, array: HostArray, prepend: Any = (), append: Any = ()) -> HostArray:
        whole = self.concatenate([prepend, array, append], axis=None)
        return as_host(whole.tensor.diff())

    def bincount(self, array: HostArray, minlength: int = 0) -> HostArray:
        return as_host(array.tensor.bincount(minlength=minlength))

    def searchsorted(self, array: HostArray, wanted: Any, side: str = "left") -> HostArray:
        return array.searchsorted(wanted, side)

    def argsort(self, array: HostArray, **options: Any) -> HostArray:
        return array.argsort(**options)

    def sort(self, array: HostArray, kind: str = "stable") -> HostArray:
        return as_host(array.tensor.sort().values)

    def lexsort(self, keys: Any) -> HostArray:
        order = self.arange(len(keys[0]))
        for key in keys:
            order = order[key[order].argsort()]
        return order

    def unique(self, array: HostArray) -> HostArray:
        return as_host(torch.unique(array.tensor))

    def median(self, array: HostArray) -> Any:
        ordered = self.sort(array.ravel())
        return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2

    def divmod(self, one: Any, other: Any) -> tuple[Any, Any]:
        return one // other, one % other

    def frexp(self, array: HostArray) -> tuple[HostArray, ...]:
        return tuple(map(as_host, torch.frexp(array.tensor)))

    def packbits(self, array: HostArray, axis: int) -> HostArray:
        lines = array.tensor.movedim(axis, -1).to(torch.uint8)
        lines = torch.nn.functional.pad(lines, (0, -lines.shape[-1] % 8))
        shifted = lines.unfold(-1, 8, 8) << _count_to(7, -1, -1).byte()
        return as_host(shifted.sum(-1, dtype=torch.uint8).movedim(-1, axis))

    def unpackbits(self, array: HostArray, axis: int, count: int) -> HostArray:
        bits = array.tensor.movedim(axis, -1)[..., None] >> _count_to(7, -1, -1).byte() & 1
        return as_host(bits.flatten(-2)[..., :count].movedim(-1, axis).contiguous())
