"""Reads the position ids that a caller passes for a segment."""

from typing import Any

import numpy as np
import torch

from perceive_graph.compiler.binding.inputs import as_integers, to_host
from perceive_graph.compiler.binding.strip import Part, Strip
from perceive_graph.compiler.lowering.tokens import Array
from perceive_graph.compiler.support.errors import BindError


def read_given(name: str, value: Any, strip: Strip, part: Part) -> Array:
    """The ids of the part's columns, as [items, n] or [axes, items, n]."""
    size, length = strip.tokens.shape
    if value is None:
        if part.width:
            raise BindError(f"missing position ids: '{name}' has `positions: given`")
        return np.zeros((len(strip.valid), 0), np.int64)
    if isinstance(value, list | tuple) and value:
        pieces = [_read(f"{name}[{index}]", each) for index, each in enumerate(value)]
        if len({piece.shape[:-1] for piece in pieces}) > 1:
            raise BindError(f"the position ids of the spans of '{name}' differ in axes or items")
        ids = np.concatenate(pieces, axis=-1)
    else:
        ids = _read(name, value)
    if ids.shape[-2:] == (size, length):
        return _restarted(strip.fold(ids), strip)[..., part.columns]
    packed = strip.joined or bool(strip.spans.document[-1:].any())
    if not packed and ids.shape[-2:] == (size, part.width):
        return ids
    shapes = dict.fromkeys(f"[{size}, {n}]" for n in [part.width] * (not packed) + [length])
    raise BindError(
        f"the position ids of '{name}' must have shape {' or '.join(shapes)}, with or without "
        f"axes in front, not {list(ids.shape)}"
    )


def _read(name: str, value: Any) -> Array:
    if not isinstance(value, torch.Tensor | np.ndarray):
        raise BindError(
            f"the position ids of '{name}' must be a tensor, not {type(value).__name__}"
        )
    if value.ndim != 2 and not (value.ndim == 3 and value.shape[0]):
        raise BindError(
            f"the position ids of '{name}' must have shape [B, n] or [axes, B, n], "
            f"not {list(value.shape)}"
        )
    return as_integers(name, to_host(name, value))


def _restarted(ids: Array, strip: Strip) -> Array:
    """Where ids run on through a packed row, each document is moved back to the row's first id."""
    spans = strip.spans
    if not len(spans.document) or spans.document[-1] < spans.rows:
        return ids
    (valid,) = strip.valid[0].nonzero()
    document = strip.spread(spans.document)
    firsts = valid[np.diff(document[valid], prepend=-1) != 0]
    first_ids = ids[..., 0, firsts].reshape(ids.size // ids.shape[-1], -1).min(axis=0)
    rows = firsts // strip.tokens.shape[1]
    excess = np.zeros(spans.document[-1] + 1, np.int64)
    excess[document[firsts]] = np.maximum(first_ids - first_ids[rows.searchsorted(rows)], 0)
    restarted: Array = ids - excess[document]
    return restarted
