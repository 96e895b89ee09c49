"""A batch that frameworks can split, join and send like the tensors beside it.

`DataParallel`, accelerate and the Trainer walk through dicts of tensors, and make each anew by
`type(data)(items)`. So this batch is a dict of its labels per token, and its class knows the spec.
"""

from dataclasses import fields
from functools import cached_property, lru_cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.binding.inputs import Inputs
from perceive_graph.compiler.binding.labelled import bind_labelled
from perceive_graph.compiler.ir.instance import Instance


class SplittableBatch(Batch, dict[str, Tensor]):
    """One that was made anew binds at its first use, as its labels may still be on their way."""

    instance: ClassVar[Instance]  # type: ignore[misc]
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    def __new__(cls, items: Any = (), /, **members: Any) -> Any:
        # `dataclasses.replace` calls the class with members, as for one layer's view.
        return Batch(**members) if members else dict.__new__(cls)

    def __init__(self, items: Any = (), /) -> None:
        dict.__init__(self, items)

    @cached_property
    def bound(self) -> Batch:
        """The plain batch. Each item has been admitted already, and no check joins two items."""
        inputs = Inputs()
        tokens = bind_labelled(self.instance, self, inputs, unfinished=True)
        return Batch(self.instance, tokens, inputs.device)

    @property
    def memo(self) -> dict[Any, Any]:
        return self.bound.memo

    def __getattr__(self, name: str) -> Any:
        if name not in (each.name for each in fields(Batch)):
            raise AttributeError(f"'Batch' object has no attribute '{name}'")
        return getattr(self.bound, name)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Batch:
        """The batch and its labels on another device."""
        labels = {name: each.to(device, non_blocking=non_blocking) for name, each in self.items()}
        if "bound" in vars(self):
            return _made(self.bound.to(device), labels)
        return _unbound(self.instance, labels)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if "bound" in vars(self):
            return _made, (self.bound, dict(self))
        return _unbound, (self.instance, dict(self))


def splittable(batch: Batch) -> SplittableBatch:
    tokens = batch.tokens
    per_token = {"segment": tokens.segment, "valid": tokens.valid, **tokens.fields}
    arrays = {name: np.broadcast_to(each, batch.shape) for name, each in per_token.items()}
    indices = np.moveaxis(tokens.indices, 0, -1)
    arrays["index"] = np.broadcast_to(indices, (*batch.shape, indices.shape[-1]))
    return _made(batch, {k: torch.tensor(each, device=batch.device) for k, each in arrays.items()})


def _made(batch: Batch, labels: dict[str, Tensor]) -> SplittableBatch:
    made = _unbound(batch.instance, labels)
    vars(made)["bound"] = batch
    return made


def _unbound(instance: Instance, labels: dict[str, Any]) -> SplittableBatch:
    return _class_for(instance)(labels)


@lru_cache(maxsize=256)
def _class_for(instance: Instance) -> type[SplittableBatch]:
    return type("Batch", (SplittableBatch,), {"instance": instance})
