"""A tensor that stands for a Python object, so that a compiled graph can take the object as data.

The tensor holds 128 random bits, so a copy of it that outlives the object, or that reaches another
process, stands for nothing.
"""

import secrets
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from perceive_graph.compiler.support.errors import BindError

HANDLE_BYTES = 16


class _Memory(np.ndarray):
    """The handle's memory, which keeps the object for as long as a graph keeps the handle."""

    value: Any


_live: WeakValueDictionary[bytes, _Memory] = WeakValueDictionary()


def handle_to(value: Any) -> torch.Tensor:
    """`value` must not hold the handle: a cycle through a tensor's memory is never collected."""
    name = secrets.token_bytes(HANDLE_BYTES)
    memory = _Memory(HANDLE_BYTES, np.uint8, bytearray(name))
    memory.value = value
    _live[name] = memory
    return torch.from_numpy(memory)


def value_of(handle: torch.Tensor) -> Any:
    memory = _live.get(bytes(handle.tolist()))
    if memory is None:
        raise BindError(
            "this graph refers to a batch or a forward pass that is gone, or that belongs to "
            "another process; a graph with attend in it cannot be saved, nor its state offloaded"
        )
    return memory.value
