"""Checks the tensors that a caller passes, and brings them to the host."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.arrays import Array, first_true
from perceive_graph.compiler.support.errors import BindError, unknown

_LARGEST_FIELD = 2**61
_CPU = torch.device("cpu")


class Inputs:
    """Reads [B, n] inputs, and holds them to one batch size and one device."""

    def __init__(self, device: torch.device | str | None = None) -> None:
        self._target = None if device is None else as_device(device)
        self._device: tuple[str, torch.device] | None = None
        self._size: tuple[str, int] | None = None

    @property
    def device(self) -> torch.device:
        return self._target or (self._device[1] if self._device else _CPU)

    @property
    def size(self) -> int:
        return self._size[1] if self._size else 1

    def mask(self, name: str, value: Any) -> Array:
        """A mask of any dtype as bool. It may share memory with the caller's tensor."""
        array = self.array(name, value, ", or make a mask of lengths with from_lengths")
        if array.dtype == bool:
            return array
        mask: Array = array == 1
        if at := first_true(array != mask):
            item, token = at
            raise BindError(
                f"'{name}' must hold only 0 and 1, but item {item} has {array[item, token]} "
                f"at token {token}"
            )
        return mask

    def integers(self, name: str, value: Any) -> Array:
        """Integers as int64. They may share memory with the caller's tensor."""
        return as_integers(name, self.array(name, value))

    def labels(self, name: str, value: Any) -> Array:
        """As `integers`, for values whose range the caller tests once per span."""
        return _as_int64(name, self.array(name, value))

    def indices(self, name: str, value: Any, depth: int) -> Array:
        """[B, L, depth] integers, whose last axis may be left out for a depth of 1."""
        shape = getattr(value, "shape", None)
        if shape is None or (depth == 1 and len(shape) != 3):
            return self.labels(name, value)[..., None]
        if len(shape) != 3 or shape[2] != depth:
            raise BindError(
                f"'{name}' must have shape [B, L, {depth}], with an index for each depth of the "
                f"layout from the outermost, not {list(shape)}"
            )
        flat = self.labels(name, value.reshape(shape[0], shape[1] * depth))
        return flat.reshape(shape)

    def array(self, name: str, value: Any, advice: str = "") -> Array:
        if not isinstance(value, torch.Tensor | np.ndarray):
            hint = "; unpack it, as in bind_tokens(*labels)" if hasattr(value, "segment") else ""
            raise BindError(f"'{name}' must be a [B, n] tensor, not {type(value).__name__}{hint}")
        if value.ndim != 2:
            hint = f"; add an axis for one item{advice}" if value.ndim == 1 else ""
            raise BindError(f"'{name}' must have shape [B, n], not {list(value.shape)}{hint}")
        if isinstance(value, torch.Tensor):
            self._require_same_device(name, value)
        array = to_host(name, value)
        self._size = self._size or (name, len(array))
        if len(array) != self._size[1]:
            other, size = self._size
            raise BindError(f"batch sizes differ: '{other}' has {size}, '{name}' has {len(array)}")
        return array

    def _require_same_device(self, name: str, tensor: torch.Tensor) -> None:
        self._device = self._device or (name, tensor.device)
        if tensor.device != self._device[1]:
            other, device = self._device
            raise BindError(
                f"devices differ: '{other}' is on {device}, '{name}' on {tensor.device}"
            )


def by_span(name: str, lists: Any, indices: Array) -> list[Any]:
    """The entries of flat or nested lists, for spans with these [depth, spans] indices.

    An inner list stands for one outer round, so its entries must be for that round's spans.
    """
    entries = list(_with_places(lists, ()))
    for (place, _), own in zip(entries, indices.T.tolist(), strict=False):
        outer = list(place[:-1])
        if outer != own[: len(outer)]:
            entry = name + "".join(f"[{index}]" for index in place)
            raise BindError(
                f"'{entry}' would go to a span with the indices {own}; nest the lists as the "
                "spans are nested, or give one flat list"
            )
    return [entry for _, entry in entries]


def _with_places(value: Any, place: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(value, list | tuple):
        for index, each in enumerate(value):
            yield from _with_places(each, (*place, index))
    else:
        yield place, value


def as_device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise BindError(f"{device!r} is no device: {error}") from None


def to_host(name: str, value: torch.Tensor | Array) -> Array:
    if isinstance(value, np.ndarray):
        return value
    if value.is_meta:
        raise BindError(f"'{name}' is on the meta device, where it has no values to check")
    if value.layout != torch.strided or value.is_nested:
        raise BindError(f"'{name}' must be a dense tensor, not a sparse or nested one")
    try:
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    except TypeError:
        raise BindError(f"'{name}' has the dtype {value.dtype}, which is not supported") from None


def as_tensor(array: Array, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(array).to(device)


def as_integers(name: str, array: Array) -> Array:
    integers = _as_int64(name, array)
    if array.itemsize == 8 and array.size:
        least, most = int(array.min()), int(array.max())
        if not -_LARGEST_FIELD < least <= most < _LARGEST_FIELD:
            raise BindError(f"'{name}' must hold integers between -2**61 and 2**61")
    return integers


def _as_int64(name: str, array: Array) -> Array:
    if array.dtype.kind not in "biu":
        raise BindError(f"'{name}' must hold integers, not {array.dtype}")
    return array.astype(np.int64, copy=False)


def require_known(instance: Instance, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            if name in instance.params:
                raise BindError(f"'{name}' is a param; set params with pg.load(..., {name}=...)")
            raise BindError(unknown("input", name, known))


def require_batch_fits(size: int, length: int) -> None:
    if max(1, size) * length > limits.BATCH_TOKENS:
        raise BindError(
            f"a batch may hold at most {limits.BATCH_TOKENS:,} tokens, not {size:,} x {length:,}"
        )
