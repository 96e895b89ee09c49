"""The memory of a key cache: the keys and values of one group of heads in one layer."""

from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor

from perceive_graph.runtime.cache.slots import Move, Slots, Step
from perceive_graph.runtime.dispatch.heads import HeadGroup, of_heads


class Written(NamedTuple):
    """A step, with all the keys and values that it attends to."""

    step: Step
    keys: Tensor
    values: Tensor


class Store:
    """A step writes into unused slots, and so changes nothing until `commit` counts them as used.

    Autograd needs the keys of earlier steps as they were, and so no writing `in_place`. Buffers are
    made outside inference mode, so that a later step may write to them in whichever mode it runs.
    """

    def __init__(self, groups: list[HeadGroup], k: Tensor, v: Tensor, in_place: bool) -> None:
        self.heads = groups[0].key_heads  # None: all
        self.groups = [group._replace(key_heads=None) for group in groups]  # each reads all of them
        # [B, H, capacity, D]. Unused slots hold zeros in a step, since a hidden NaN would spread.
        self.keys, self.values = (of_heads(_zeros(each, 0), self.heads) for each in (k, v))
        self.slots: Slots | None = None
        self._in_place = in_place
        self._leftover: Move | None = None  # what a step without a commit has put in unused slots

    def write(self, step: Step, k: Tensor, v: Tensor) -> Written:
        k, v = of_heads(k, self.heads), of_heads(v, self.heads)
        if step.write is None:
            return Written(step, k, v)
        keys, values = (_grown(each, step.write.capacity) for each in (self.keys, self.values))
        if self._in_place:
            self.keys, self.values = keys, values
            self._wipe()
            self._leftover = step.write
        else:
            keys, values = keys.clone(), values.clone()
        width = step.columns.shape[1]
        keys, values = _moved(step.write, k, keys), _moved(step.write, v, values)
        return Written(step, keys.narrow(2, 0, width), values.narrow(2, 0, width))

    def commit(self, written: Written) -> None:
        step, keys, values = written
        if step.keep:
            self.keys, self.values = (
                _moved(step.keep, each, _zeros(each, step.keep.capacity)) for each in (keys, values)
            )
        elif not self._in_place:
            self.keys, self.values = keys, values
        self.slots, self._leftover = step.slots, None

    def reorder(self, items: Tensor, slots: Slots) -> None:
        self._wipe()
        with torch.inference_mode(False):
            self.keys, self.values, self.slots = self.keys[items], self.values[items], slots

    def copy(self) -> "Store":
        store = copy(self)
        if self._in_place:
            with torch.inference_mode(False):
                store.keys, store.values = self.keys.clone(), self.values.clone()
        return store

    def _wipe(self) -> None:
        if self._leftover:
            self.keys[self._leftover.target] = self.values[self._leftover.target] = 0
            self._leftover = None


def _zeros(like: Tensor, capacity: int) -> Tensor:
    size, heads, _, width = like.shape
    with torch.inference_mode(False):
        return like.new_zeros(size, heads, capacity, width)


def _grown(buffer: Tensor, capacity: int) -> Tensor:
    if buffer.shape[2] >= capacity:
        return buffer
    larger = _zeros(buffer, capacity)
    larger[:, :, : buffer.shape[2]] = buffer
    return larger


def _moved(move: Move, source: Tensor, buffer: Tensor) -> Tensor:
    buffer[move.target] = source[move.source]
    return buffer
