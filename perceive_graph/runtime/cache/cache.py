"""A key and value cache for any model, which drops the keys that no later token can see."""

from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perceive_graph.backends.autocast import autocast
from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.arguments import require_batch
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.runtime.cache.slots import Move, Slots, Step, plan_step
from perceive_graph.runtime.dispatch.choice import Attention
from perceive_graph.runtime.dispatch.inputs import read_bias, require_tensors
from perceive_graph.runtime.dispatch.rectangles import name_of
from perceive_graph.runtime.dispatch.tracing import outside_graphs, require_untraced


class _Layer(NamedTuple):
    slots: Slots
    keys: Tensor  # [B, H, capacity, D]; unused slots hold zeros, since a hidden NaN would spread
    values: Tensor


class KeyCache:
    """Keys and values for inference. Use one for each batch of sequences, in one thread at a time.

    Args:
        drop_dead: Whether to drop the keys that no later token can see.

    >>> spec, cache = pg.load("sliding_window", window=3), pg.KeyCache()
    >>> q, k, v = torch.randn(3, 1, 2, 8, 16)
    >>> out = cache.attend(q, k, v, spec.bind(text=8), layer=0)
    >>> cache.columns(layer=0)
    [[6, 7]]
    """

    def __init__(self, drop_dead: bool = True) -> None:
        self.drop_dead = drop_dead
        self._layers: dict[int, _Layer] = {}
        # For each kind of layer, the latest step and all that its plan depends on.
        self._latest: dict[str | None, tuple[object, Step]] = {}

    @property
    def nbytes(self) -> int:
        """All the memory that it holds, spare room included.

        >>> pg.KeyCache().nbytes
        0
        """
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self._layers.values())

    def columns(self, layer: int) -> list[list[int]]:
        """For each item, the columns whose keys the layer of this number holds.

        >>> cache, x = pg.KeyCache(), torch.randn(1, 1, 3, 8)
        >>> out = cache.attend(x, x, x, pg.load("causal").bind(text=3), layer=0)
        >>> cache.columns(0)
        [[0, 1, 2]]
        """
        if layer not in self._layers:
            raise BindError(f"the cache has had no step in layer {layer!r}")
        return [row[row >= 0].tolist() for row in self._layers[layer].slots.columns]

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
        softcap: float | None = None,
        bias: Tensor | None = None,
        sinks: Tensor | None = None,
        queries: Tensor | slice | None = None,
    ) -> Tensor:
        """One layer's attention in one step, without gradients. A refused step changes nothing.

        Args:
            q, k, v: [B, H, n, D], of the tokens that this layer of the cache has not had yet.
            batch: The sequence at least that far. It must agree with the batches before it.
            layer: The layer's number.
            queries: The step's columns: a slice, or [B, n] with -1 for a filler. By default they
                are the batch's last.
            bias: It broadcasts to [B, H, n, L], over all the batch's columns, held or not.
            backend, scale, softcap, sinks: As in `pg.attend`.

        >>> spec, cache = pg.load("causal"), pg.KeyCache()
        >>> prompt, token = torch.randn(1, 2, 5, 8), torch.randn(1, 2, 1, 8)
        >>> out = cache.attend(prompt, prompt, prompt, spec.bind(text=5), layer=0)
        >>> cache.attend(token, token, token, spec.bind(text=6), layer=0).shape
        torch.Size([1, 2, 1, 8])
        """
        options = {"backend": backend, "scale": scale, "softcap": softcap, "sinks": sinks}
        with torch.no_grad():
            return outside_graphs(self._attend)(q, k, v, batch, layer, queries, bias, options)

    def reorder(self, items: Tensor) -> None:
        """Go on with the [n] numbered items, in this order. One may be named several times.

        Later batches must hold the items in that order.

        >>> cache, x = pg.KeyCache(), torch.randn(2, 1, 2, 8)
        >>> batch = pg.load("causal").bind(text=pg.from_lengths([2, 1]))
        >>> out = cache.attend(x, x, x, batch, layer=0)
        >>> cache.reorder(torch.tensor([1, 1, 0]))
        >>> cache.columns(0)
        [[0], [0], [0, 1]]
        """
        is_numbers = isinstance(items, Tensor) and items.dtype in (torch.int32, torch.int64)
        if not is_numbers or items.ndim != 1 or not len(items):
            raise BindError("'items' must be a tensor of one or more item numbers")
        rows = items.numpy(force=True)
        picked = {}
        for slots in {layer.slots for layer in self._layers.values()}:
            size = len(slots.columns)
            if rows.min() < -size or rows.max() >= size:
                raise BindError(f"the cache has {size} item(s), but 'items' is {rows.tolist()}")
            picked[slots] = Slots(slots.columns[rows], slots.history.reordered(rows))
        with torch.inference_mode(False):
            devices = {layer.keys.device for layer in self._layers.values()}
            index = {device: items.to(device) for device in devices}
            for number, (slots, keys, values) in self._layers.items():
                at = index[keys.device]
                self._layers[number] = _Layer(picked[slots], keys[at], values[at])

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        batch: Batch,
        layer: int,
        queries: Tensor | slice | None,
        bias: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor:
        require_batch(batch)
        batch.require_whole("the cache")
        if not isinstance(layer, int | Integral):
            raise BindError(f"'layer' must be the layer's number, not {layer!r}")
        require_tensors(q, k, v)
        require_untraced(q)
        k, v = autocast(k), autocast(v)  # or else each step would cast all that is held
        held = self._layers.get(layer)
        _require_step(q, k, v, held)
        step = self._step(batch.layer(layer), held.slots if held else None, queries, q)
        if bias is not None:
            bias = _bias_at_slots(read_bias(bias, q, batch.shape[1]), step)

        if held and step.write:
            keys, values = _moved(step.write, k, held.keys), _moved(step.write, v, held.values)
            k, v = keys[:, :, : step.columns.shape[1]], values[:, :, : step.columns.shape[1]]
        try:
            out = Attention(step.view)(q, k, v, bias=bias, **options)
            if step.keep:
                keys, values = _moved(step.keep, k), _moved(step.keep, v)
        except BaseException:
            if step.write:
                items, _, slots = step.write.on_device
                k[items, :, slots] = v[items, :, slots] = 0
            raise
        self._layers[layer] = _Layer(step.slots, keys, values)
        return out

    def _step(
        self, batch: Batch, before: Slots | None, queries: Tensor | slice | None, q: Tensor
    ) -> Step:
        name = batch, before, name_of(queries), len(q), q.shape[2], q.device, self.drop_dead
        latest = self._latest.get(batch.layer_kind)
        if latest is None or latest[0] != name:
            step = plan_step(batch, before, _columns(batch, queries, q), q.device, self.drop_dead)
            latest = self._latest[batch.layer_kind] = name, step
        return latest[1]


def _require_step(q: Tensor, k: Tensor, v: Tensor, held: _Layer | None) -> None:
    if not q.ndim == k.ndim == v.ndim == 4 or not q.shape[::2] == k.shape[::2] == v.shape[::2]:
        raise BindError("q, k and v must be [B, heads, n, head size], for the same n tokens")
    if held is None:
        return
    for name, new, old in ("k", k, held.keys), ("v", v, held.values):
        if new.shape[1::2] != old.shape[1::2] or new.dtype != old.dtype or new.device != old.device:
            raise BindError(f"'{name}' has {_heads(new)}, but the cache holds {_heads(old)}")


def _heads(tensor: Tensor) -> str:
    return f"{tensor.shape[1]} head(s) of size {tensor.shape[3]}, {tensor.dtype} on {tensor.device}"


def _columns(batch: Batch, queries: Tensor | slice | None, q: Tensor) -> Array:
    size, length = batch.shape
    count = q.shape[2]
    if len(q) != size or not size or not 0 < count <= length:
        raise BindError(f"'q' of shape {list(q.shape)} is no step of a [{size}, {length}] batch")
    new = batch.column_numbers(slice(-count, None) if queries is None else queries, ordered=True)
    if new.shape[1] != count:
        raise BindError(f"'queries' must name the {count} tokens that 'q' holds")
    return new.repeat(size // len(new), axis=0)


def _bias_at_slots(bias: Tensor, step: Step) -> Tensor:
    if bias.shape[3] == 1:
        return bias
    columns = step.view.kept(
        ("slot columns", bias.device),
        lambda: torch.from_numpy(step.columns.clip(min=0)).to(bias.device),
    )
    return bias.take_along_dim(columns[:, None, None], dim=3)


def _moved(move: Move, source: Tensor, buffer: Tensor | None = None) -> Tensor:
    if buffer is None or buffer.shape[2] < move.capacity:
        size, heads, _, width = source.shape
        with torch.inference_mode(False):  # so that a step outside that mode may write to it
            held, buffer = buffer, source.new_zeros(size, heads, move.capacity, width)
        if held is not None:
            buffer[:, :, : held.shape[2]] = held
    items, origins, slots = move.on_device
    buffer[items, :, slots] = source[items, :, origins]
    return buffer
