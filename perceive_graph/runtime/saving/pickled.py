"""Reads files in which masks are pickled objects, as `build` wrote them before it wrote records.

Each class or function that a file names is replaced by an inert stand-in, which only notes what it
was given. The notes become records, and are checked like any other.
"""

import threading
from typing import IO, Any, Self

import numpy as np
import torch

from perceive_graph.backends.triton.sparsity import SparsityMap
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.runtime.saving.records import array_record, record

# Each `mask_mod`, and the fields that its arguments fill.
_MASK_MODS = {
    "_sees": ("columns", "lanes"),
    "_head_sees": ("columns", "lanes"),
    "_within": ("bounds", "kind_of_head", "sizes"),
}
_ALLOW_LIST_LOCK = threading.Lock()  # torch has one list of allowed classes for all threads


class _StandIn:
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> Self:
        stand_in = super().__new__(cls)
        stand_in.arguments = arguments
        return stand_in

    def __setstate__(self, state: Any) -> None:
        self.state = state


def load_inert(file: IO[bytes]) -> Any:
    """The file's content as plain data, with a record in the place of each pickled mask."""
    with _ALLOW_LIST_LOCK:
        file.seek(0)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        stand_ins = [(type(name.rpartition(".")[2], (_StandIn,), {}), name) for name in names]
        file.seek(0)
        with torch.serialization.safe_globals([*stand_ins]):
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    return _as_data(content)


def _as_data(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_data, value))
    if isinstance(value, dict):
        return {name: _as_data(each) for name, each in value.items()}
    if not isinstance(value, _StandIn):
        return value
    match type(value).__name__:
        case "Lane" | "Band" | "BlockLists":
            return _as_data(value.arguments)
        case "SparsityMap":
            # Older files lack the last fields.
            fields = zip(SparsityMap._fields, _as_data(value.arguments), strict=False)
            return record("SparsityMap", **dict(fields))
        case "BlockMask" | "MovableBlockMask":
            return _block_mask(value.state)
        case "_reconstruct":  # NumPy's
            return _array(*value.state[1:])
        case other:
            raise BindError(
                f"it holds a pickled {other}, which is not data; bind the batch and make it anew "
                "with pg.lower, and save the other masks without it"
            )


def _block_mask(attributes: dict[str, Any]) -> Any:
    mask_mod = attributes["mask_mod"]
    if type(mask_mod).__name__ != "partial" or mask_mod.state[0].__name__ not in _MASK_MODS:
        raise BindError("it holds a BlockMask whose mask_mod is code from elsewhere")
    function, arguments = mask_mod.state[:2]
    read = dict(zip(_MASK_MODS[function.__name__], _as_data(arguments), strict=True))
    return record("BlockMask", **attributes, block_size=attributes["BLOCK_SIZE"], **read)


def _array(shape: tuple[int, ...], dtype: _StandIn, fortran_order: bool, content: bytes) -> Any:
    code, byte_order = dtype.arguments[0], dtype.state[1]
    flat = np.frombuffer(content, np.dtype(byte_order + code))
    return array_record(flat.reshape(shape, order="F" if fortran_order else "C"))
