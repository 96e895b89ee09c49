"""A tensor that stands for a batch, so that a compiled graph can take the batch as data.

A graph that read the batch's own fields would be compiled anew for each batch.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np
import torch

from perceive_graph.compiler.support.errors import BindError

if TYPE_CHECKING:
    from perceive_graph.compiler.binding.batch import Batch


class _Holder(np.ndarray):
    """The handle's memory. It keeps the batch's data for as long as a graph keeps the handle."""

    rebuild: Callable[[], "Batch"]

    @cached_property
    def batch(self) -> "Batch":
        return self.rebuild()


_holders: WeakValueDictionary[int, _Holder] = WeakValueDictionary()
_numbers = count()


def handle_of(batch: "Batch") -> torch.Tensor:
    # The holder gets a twin: a cycle through a tensor's memory would never be collected.
    kind, state = type(batch), vars(batch)
    fields = {name: state[name] for name in batch.__dataclass_fields__}
    holder = _Holder((), np.int64)
    holder[()] = number = next(_numbers)
    holder.rebuild = lambda: kind(**fields)
    _holders[number] = holder
    return torch.from_numpy(holder)


def batch_of(handle: torch.Tensor) -> "Batch":
    holder = _holders.get(int(handle))
    if holder is None:
        raise BindError("the batch of this compiled call is gone; keep it until backward has run")
    return holder.batch
