"""Narrows a batch to a model's own window. That only removes edges, so `never` claims hold."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.binding.positions import position_ids
from perceive_graph.compiler.ir.definition import Comparison, Segment
from perceive_graph.compiler.ir.expr import Var, make
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.support.errors import BindError

# Where a token would stand if its branch were run alone. No spec can name this field.
_PLACE = "<place>"


class Window(NamedTuple):
    """How many tokens back and ahead a row may look, or the size of the chunk that it stays in."""

    back: int | None = None
    ahead: int | None = None
    chunk: int | None = None


def window_of(mask_function: Any, size: int | None, length: int, device: Any) -> Window | None:
    """Reads the window off the function from which transformers would have built a mask."""
    zero = torch.zeros((), dtype=torch.int64, device=device)

    def sees(query: Any, key: Any) -> bool:
        return bool(mask_function(zero, zero, zero + query, zero + key).all())

    if size is None:
        if length > 1 and not sees(length - 1, 0):
            raise BindError("the model narrows its own mask in a way that is no window")
        return None
    keys = torch.arange(size, device=device)
    if not sees(keys + 1, keys):
        return Window(chunk=size)
    # A causal window says nothing of what lies ahead, so the spec decides that.
    ahead = None
    if sees(0, 1):
        ahead = size if sees(0, size) else size - 1
    return Window(size if sees(size, 0) else size - 1, ahead)


def forks(segment: Segment) -> bool:
    """Whether its position ids may go back, as those of branches and trees do."""
    has_formula = not isinstance(segment.positions, str) and len(segment.positions) == 1
    return has_formula or not segment.advances or segment.together


def within(batch: Batch, window: Window | None) -> Batch:
    if window is None:
        return batch
    return batch.kept(("window", window), lambda: _narrowed_batch(batch, window))


def _narrowed_batch(batch: Batch, window: Window) -> Batch:
    instance, tokens, field = batch.instance, batch.tokens, "pos"
    if any(map(forks, instance.segments.values())):
        places = position_ids(_in_tokens(instance), tokens, {})
        tokens, field = replace(tokens, fields={**tokens.fields, _PLACE: places}), _PLACE
    return Batch(_narrowed(instance, window, field), tokens, batch.device)


@lru_cache(maxsize=256)
def _in_tokens(instance: Instance) -> Instance:
    """A window counts tokens, whatever ids a picture or the caller gives them."""
    counted = {
        name: replace(segment, positions="count")
        for name, segment in instance.definition.segments.items()
        if isinstance(segment.positions, str) or len(segment.positions) > 1
    }
    return instance.with_segments(counted)


@lru_cache(maxsize=256)
def _narrowed(instance: Instance, window: Window, field: str) -> Instance:
    key, query = Var("key", field), Var("query", field)
    near = []
    if window.back is not None:
        near.append(Comparison(key, ">=", make("-", query, window.back)))
    if window.ahead is not None:
        near.append(Comparison(key, "<=", make("+", query, window.ahead)))
    if window.chunk is not None:
        near.append(
            Comparison(make("//", key, window.chunk), "==", make("//", query, window.chunk))
        )
    definition = instance.definition
    clauses = tuple(replace(c, comparisons=(*c.comparisons, *near)) for c in definition.clauses)
    return Instance(replace(definition, clauses=clauses), instance.params)
