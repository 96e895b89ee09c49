"""As much of NumPy's array as this module needs, over a tensor on the CPU."""

from collections.abc import Callable, Iterator
from types import GenericAlias, SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor

from perceive_graph.codegen.carried.host_dtypes import HostDtype, promoted


def elementwise(function: Callable[..., Tensor], *operands: Any) -> "HostArray":
    values = [each if isinstance(each, int | float) else held(each) for each in operands]
    return as_host(function(*promoted(values)))


def _operators(function: Callable[..., Tensor]) -> tuple[Any, Any, Any]:
    """An operator, its reflected form and its form in place."""

    def plain(self: Any, other: Any) -> Any:
        return elementwise(function, self, other)

    def in_place(self: Any, other: Any) -> Any:
        return plain(self, other).into(self if self.ndim else None)  # a scalar never changes

    return plain, lambda self, other: plain(other, self), in_place


def _true_divide(one: Tensor, other: Tensor) -> Tensor:
    return one / other if one.is_floating_point() else one.double() / other


class HostArray:
    """An array of no dimensions serves as NumPy's scalar."""

    tensor: Tensor

    def __new__(
        cls, shape: Any, dtype: Any, buffer: Any = None, offset: int = 0, strides: Any = None
    ) -> Self:
        array, kind = object.__new__(cls), HostDtype.of(dtype)
        if buffer is None:
            array.tensor = torch.empty(shape, dtype=kind.held, device="cpu")
            return array
        steps = [stride // kind.itemsize for stride in strides]
        first = buffer.tensor.storage_offset() + offset // kind.itemsize
        if steps[0] < 0:
            array.__class__ = _UpsideDown  # type: ignore[assignment]
            first, steps[0] = first + steps[0] * (shape[0] - 1), -steps[0]
        vars(array)["tensor"] = buffer.tensor.as_strided(shape, steps, first)
        return array

    def __class_getitem__(cls, item: Any) -> GenericAlias:
        return GenericAlias(cls, item)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_host, (self.tensor,)

    __add__, __radd__, __iadd__ = _operators(torch.add)
    __sub__, __rsub__, __isub__ = _operators(torch.sub)
    __mul__, __rmul__, __imul__ = _operators(torch.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(_true_divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(torch.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(torch.remainder)
    __pow__, __rpow__, __ipow__ = _operators(torch.pow)
    __and__, __rand__, __iand__ = _operators(torch.bitwise_and)
    __or__, __ror__, __ior__ = _operators(torch.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(torch.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(torch.bitwise_left_shift)
    __rshift__, __rrshift__, __irshift__ = _operators(torch.bitwise_right_shift)
    __lt__, __gt__ = _operators(torch.lt)[:2]
    __le__, __ge__ = _operators(torch.le)[:2]
    __eq__, __ne__ = _operators(torch.eq)[0], _operators(torch.ne)[0]

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __neg__(self) -> "HostArray":
        return as_host(-self.tensor)

    def __invert__(self) -> "HostArray":
        return as_host(~self.tensor)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __index__(self) -> int:
        return int(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)

    def __hash__(self) -> int:
        return hash(self.tensor.item())

    def __format__(self, form: str) -> str:
        return format(self.tolist(), form)

    def __repr__(self) -> str:
        return repr(self.tolist())

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["HostArray"]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> "HostArray":
        """A slice with a negative step gives a copy, since torch has no such view."""
        parts, backwards = _read_index(index, self.shape)
        picked = (self.tensor.flip(backwards) if backwards else self.tensor)[parts]
        return as_host(picked if picked.ndim else picked.clone())

    def __setitem__(self, index: Any, value: Any) -> None:
        parts, backwards = _read_index(index, self.shape)
        assert not backwards
        self.tensor[parts] = held(value).to(self.tensor.dtype, copy=True)

    def into(self, out: "HostArray | None", where: Any = True) -> "HostArray":
        if out is None:
            return self
        out.tensor.copy_(
            self.tensor if where is True else self.tensor.where(held(where), out.tensor)
        )
        return out

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(vars(self)["tensor"].shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.tensor.numel()

    @property
    def dtype(self) -> HostDtype:
        return HostDtype(self.tensor.dtype)

    @property
    def itemsize(self) -> int:
        return self.tensor.itemsize

    @property
    def ctypes(self) -> SimpleNamespace:
        return SimpleNamespace(data=self.tensor.data_ptr())

    @property
    def T(self) -> "HostArray":
        return self.transpose(*reversed(range(self.ndim)))

    def item(self, at: int = 0) -> Any:
        return self.tensor.reshape(-1)[at].item()

    def tolist(self) -> Any:
        return self.tensor.tolist()

    def tobytes(self) -> bytes:
        return bytes(self.ravel().tensor.view(torch.uint8).tolist())

    def copy(self) -> "HostArray":
        return as_host(self.tensor.clone(memory_format=torch.contiguous_format))

    def fill(self, value: Any) -> None:
        self[...] = value

    def astype(self, dtype: Any, copy: bool = True) -> "HostArray":
        return as_host(HostDtype.of(dtype).convert(self.tensor, copy))

    def view(self, dtype: Any) -> "HostArray":
        kind = HostDtype.of(dtype)
        if kind.bits:
            return self.astype(kind)
        if kind.itemsize == self.itemsize:
            return as_host(self.tensor.view(kind.held))
        return as_host(self.ravel().tensor.view(kind.held).view(*self.shape[:-1], -1))

    def reshape(self, *shape: Any) -> "HostArray":
        return as_host(self.tensor.reshape(*shape))

    def ravel(self) -> "HostArray":
        return as_host(self.tensor.contiguous().view(-1))

    def transpose(self, *axes: int) -> "HostArray":
        return as_host(self.tensor.permute(axes))

    def swapaxes(self, one: int, other: int) -> "HostArray":
        return as_host(self.tensor.transpose(one, other))

    def repeat(self, counts: Any, axis: int | None = None) -> "HostArray":
        tensor, axis = self._along(axis)
        if not tensor.shape[axis]:
            return self
        return as_host(tensor.repeat_interleave(held(counts).long(), axis))

    def take(self, at: Any, axis: int | None = None, mode: str = "raise") -> "HostArray":
        tensor, axis = self._along(axis)
        places = held(at).long()
        if mode == "clip":
            places = places.clamp(0, tensor.shape[axis] - 1)
        index: list[Any] = [slice(None)] * (axis % tensor.ndim)
        return as_host(tensor[(*index, places)].contiguous())

    def clip(self, min: Any = None, max: Any = None) -> "HostArray":
        raised = self if min is None else elementwise(torch.maximum, self, min)
        return raised if max is None else elementwise(torch.minimum, raised, max)

    def nonzero(self) -> tuple["HostArray", ...]:
        return tuple(as_host(each.contiguous()) for each in self.tensor.nonzero(as_tuple=True))

    def searchsorted(self, wanted: Any, side: str = "left") -> "HostArray":
        ordered, values = (each.contiguous() for each in promoted([self.tensor, held(wanted)]))
        return as_host(torch.searchsorted(ordered, values, side=side))

    def argsort(self, axis: int = -1, kind: str = "stable") -> "HostArray":
        return as_host(self.tensor.argsort(dim=axis, stable=True))

    def argmax(self, axis: int | None = None) -> "HostArray":
        return as_host((self + 0).tensor.argmax(axis))

    def argmin(self, axis: int | None = None) -> "HostArray":
        return as_host((self + 0).tensor.argmin(axis))

    def any(self, axis: Any = None, keepdims: bool = False) -> "HostArray":
        return as_host(self.tensor.bool().any(axis, keepdims))

    def all(self, axis: Any = None, keepdims: bool = False) -> "HostArray":
        return as_host(self.tensor.bool().all(axis, keepdims))

    def sum(self, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> "HostArray":
        total = as_host(self.tensor.sum(axis, keepdims))
        return total if dtype is None else total.astype(dtype)

    def cumsum(self, axis: int | None = None, dtype: Any = None, out: Any = None) -> "HostArray":
        totals = as_host(torch.cumsum(*self._along(axis)))
        return (totals if dtype is None else totals.astype(dtype)).into(out)

    def max(self, axis: Any = None, initial: Any = None) -> "HostArray":
        return self._extreme(torch.amax, axis, initial).clip(min=initial)

    def min(self, axis: Any = None, initial: Any = None) -> "HostArray":
        return self._extreme(torch.amin, axis, initial).clip(max=initial)

    def _extreme(self, function: Callable[..., Tensor], axis: Any, initial: Any) -> "HostArray":
        if initial is not None and not self.size:
            return elementwise(torch.add, self.sum(axis), initial)
        return as_host(function(self.tensor, () if axis is None else axis))

    def _along(self, axis: int | None) -> tuple[Tensor, int]:
        return (self.tensor.reshape(-1), 0) if axis is None else (self.tensor, axis)


class _UpsideDown(HostArray):
    """A view whose first stride is negative. Only the rows that are picked get copied."""

    @property
    def tensor(self) -> Tensor:  # type: ignore[override]
        return self[:].tensor

    def __getitem__(self, index: Any) -> HostArray:
        rows, *rest = index if isinstance(index, tuple) else (index,)
        numbers = as_host(torch.arange(len(self) - 1, -1, -1, device="cpu"))
        return as_host(vars(self)["tensor"])[(numbers[rows], *rest)]


def as_host(tensor: Tensor) -> HostArray:
    array = object.__new__(HostArray)
    array.tensor = tensor
    return array


def held(value: Any) -> Tensor:
    """An array, a number or a nested list of those as a tensor."""
    if isinstance(value, HostArray):
        return value.tensor
    if isinstance(value, int | float):
        return promoted([value])[0]
    if all(type(each) is int for each in value):
        return torch.tensor(value, dtype=torch.int64, device="cpu")
    return torch.stack(promoted([held(each) for each in value]))


def _read_index(index: Any, shape: tuple[int, ...]) -> tuple[tuple[Any, ...], list[int]]:
    """An index as torch takes it, and the axes to reverse before it applies."""
    parts = [_index_part(each) for each in (index if isinstance(index, tuple) else (index,))]
    if any(isinstance(each, Tensor) for each in parts):  # NumPy then takes integers for arrays
        parts = [held([each]) if isinstance(each, int) else each for each in parts]
    axes = [each.ndim if _is_mask(each) else int(each is not None) for each in parts]
    backwards = []
    for at, part in enumerate(parts):
        if isinstance(part, slice) and (part.step or 1) < 0:
            is_late = any(each is ... for each in parts[:at])
            axis = len(shape) - sum(axes[at:]) if is_late else sum(axes[:at])
            start, stop, step = part.indices(shape[axis])
            parts[at] = slice(shape[axis] - 1 - start, shape[axis] - 1 - stop, -step)
            backwards.append(axis)
    return tuple(parts), backwards


def _index_part(part: Any) -> Any:
    if not isinstance(part, HostArray | list | range):
        return part
    tensor = held(part)
    return tensor if _is_mask(tensor) else tensor.long() if tensor.ndim else int(tensor)


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype == torch.bool
