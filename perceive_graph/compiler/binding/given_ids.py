"""Reads the position ids that a caller passes for a segment."""

from typing import Any

import numpy as np
import torch

from perceive_graph.compiler.binding.inputs import as_integers, to_host
from perceive_graph.compiler.lowering.tokens import Tokens
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError


def read_given(name: str, value: Any, tokens: Tokens, columns: Array) -> Array:
    """The ids of the segment's `columns` in `tokens.end_to_end`, as [n] or [axes, n]."""
    size, length = tokens.shape
    if value is None:
        if len(columns):
            raise BindError(f"missing position ids: '{name}' has `positions: given`")
        return np.zeros(0, np.int64)
    if isinstance(value, list | tuple) and value:
        pieces = [_read(f"{name}[{index}]", each) for index, each in enumerate(value)]
        if len({piece.shape[:-1] for piece in pieces}) > 1:
            raise BindError(f"the position ids of the spans of '{name}' differ in axes or items")
        ids = np.concatenate(pieces, axis=-1)
    else:
        ids = _read(name, value)
    flat = ids.reshape(*ids.shape[:-2], ids.shape[-2] * ids.shape[-1])
    if ids.shape[-2:] == (size, length):
        return _restarted(flat, tokens).take(columns, axis=-1)
    widths = [length]
    if tokens.spans.rows == 1 and not tokens.spans.document.any():  # side by side
        widths.insert(0, len(columns) // max(1, size))
        if ids.shape[-2:] == (size, widths[0]) or not size:
            return flat
    shapes = " or ".join(f"[{size}, {width}]" for width in dict.fromkeys(widths))
    raise BindError(
        f"the position ids of '{name}' must have shape {shapes}, with or without axes in front, "
        f"not {list(ids.shape)}"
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


def _restarted(ids: Array, tokens: Tokens) -> Array:
    """Where ids run on through a packed row, each document is moved back to the row's first id."""
    documents = tokens.spans.document.max(initial=-1) + 1
    if documents <= tokens.spans.rows:
        return ids
    valid, document = np.flatnonzero(tokens.valid), tokens.document.ravel()
    firsts = valid[np.diff(document[valid], prepend=-1) != 0]
    first_ids = np.atleast_2d(ids)[:, firsts].min(axis=0)
    rows = firsts // tokens.shape[1]
    excess = np.zeros(documents, np.int64)
    excess[document[firsts]] = np.maximum(first_ids - first_ids[rows.searchsorted(rows)], 0)
    restarted: Array = ids - excess[document]
    return restarted
