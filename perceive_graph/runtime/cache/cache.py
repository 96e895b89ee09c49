"""A key and value cache for any model, which drops the keys that no later token can see."""

from typing import NamedTuple

import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.arguments import require_batch
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.runtime.attention import attend
from perceive_graph.runtime.cache.slots import Move, Slots, Step, plan_step


class _Layer(NamedTuple):
    slots: Slots
    keys: Tensor  # [B, H, capacity, D]; unused slots hold zeros, since a hidden NaN would spread
    values: Tensor


class KeyCache:
    """For inference: no gradient flows through it. Use one for each batch of sequences."""

    def __init__(self, drop_dead: bool = True) -> None:
        self.drop_dead = drop_dead
        self._layers: dict[int, _Layer] = {}
        self._latest: dict[object, tuple[object, Step]] = {}  # for each mask: a step, and its name

    @property
    def nbytes(self) -> int:
        """All the memory that it holds, spare room included."""
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self._layers.values())

    def columns(self, layer: int) -> list[list[int]]:
        """For each item, the columns whose keys a layer holds."""
        return [row[row >= 0].tolist() for row in self._layers[layer].slots.columns]

    @torch.no_grad()
    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        batch: Batch,
        backend: str = "auto",
        *,
        layer: int,
        scale: float | None = None,
        queries: Tensor | slice | None = None,
    ) -> Tensor:
        """As `attend`, where q, k and v hold only the tokens that the cache has not had yet.

        They are the batch's last columns, or else `queries`: a slice, or [B, n] with -1 for a
        filler. A batch that already holds the tokens of later steps makes those steps cheaper.
        """
        require_batch(batch)
        if not q.ndim == k.ndim == v.ndim == 4 or not (
            (q.shape[0], q.shape[2]) == (k.shape[0], k.shape[2]) == (v.shape[0], v.shape[2])
        ):
            raise BindError("q, k and v must be [B, heads, n, head size], for the same n tokens")
        held = self._layers.get(layer)
        step = self._step(batch.layer(layer), held.slots if held else None, queries, q.shape)
        if held and step.write:
            keys, values = _moved(step.write, k, held.keys), _moved(step.write, v, held.values)
            k, v = keys[:, :, : step.width], values[:, :, : step.width]
        out = attend(q, k, v, step.view, backend, scale=scale)
        if step.keep:
            keys, values = _moved(step.keep, k), _moved(step.keep, v)
        self._layers[layer] = _Layer(step.slots, keys, values)
        return out

    def reorder(self, items: Tensor) -> None:
        """Go on with these items, in this order. One may be named several times."""
        rows = items.numpy(force=True)
        shared = {layer.slots for layer in self._layers.values()}
        picked = {slots: Slots(slots.columns[rows], slots.taken[rows]) for slots in shared}
        for number, (slots, keys, values) in self._layers.items():
            self._layers[number] = _Layer(picked[slots], keys[rows], values[rows])

    def _step(
        self, batch: Batch, before: Slots | None, queries: Tensor | slice | None, shape: torch.Size
    ) -> Step:
        named = queries.numpy(force=True).tobytes() if isinstance(queries, Tensor) else queries
        name, mask = (batch, before, shape, named), (batch.instance, batch.layer_kind)
        if mask not in self._latest or self._latest[mask][0] != name:
            new = _columns(batch, queries, shape)
            self._latest[mask] = name, plan_step(batch, before, new, self.drop_dead)
        return self._latest[mask][1]


def _columns(batch: Batch, queries: Tensor | slice | None, shape: torch.Size) -> Array:
    size, length = batch.shape
    if shape[0] != size or not size or not 0 < shape[2] <= length:
        raise BindError(f"'q' of shape {list(shape)} is no step of a [{size}, {length}] batch")
    new = batch.column_numbers(slice(-shape[2], None) if queries is None else queries, ordered=True)
    if new.shape[1] != shape[2]:
        raise BindError(f"'queries' must name the {shape[2]} tokens that 'q' holds")
    return new.repeat(size // len(new), axis=0)


def _moved(move: Move, source: Tensor, buffer: Tensor | None = None) -> Tensor:
    if buffer is None or buffer.shape[2] < move.capacity:
        size, heads, _, width = source.shape
        held, buffer = buffer, source.new_zeros(size, heads, move.capacity, width)
        if held is not None:
            buffer[:, :, : held.shape[2]] = held
    buffer[move.target] = source[move.origin]
    return buffer
