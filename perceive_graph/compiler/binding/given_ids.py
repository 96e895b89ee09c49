"""Reads the position ids that a caller passes for a segment."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from perceive_graph.compiler.binding.inputs import as_integers, by_span, to_host
from perceive_graph.compiler.lowering.tokens import Tokens
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError


def read_given(name: str, value: Any, tokens: Tokens, number: int, columns: Array) -> Array:
    """The ids given for the segment `number` at `columns` of `end_to_end`, as [n] or [axes, n]."""
    size, length = tokens.shape
    if value is None:
        if len(columns):
            raise BindError(f"missing position ids: '{name}' has `positions: given`")
        return np.zeros(0, np.int64)
    indices = tokens.spans.indices[:, tokens.spans.segment == number]
    if isinstance(value, list | tuple) and (tensors := by_span(name, value, indices)):
        pieces = [_read(f"{name}[{index}]", each) for index, each in enumerate(tensors)]
        if len({piece.shape[:-1] for piece in pieces}) > 1:
            raise BindError(f"the position ids of the spans of '{name}' differ in axes or items")
        ids = np.concatenate(pieces, axis=-1)
    else:
        ids = _read(name, value)
    flat = ids.reshape(*ids.shape[:-2], ids.shape[-2] * ids.shape[-1])
    if ids.shape[-2:] == (size, length):
        return flat.take(columns, axis=-1)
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


def restarted(given: Mapping[int, Array], others: Array, tokens: Tokens) -> Mapping[int, Array]:
    """The ids by segment number, lowered in each document that runs on from its row's first.

    A document's origin is its first valid given id, less the valid tokens before that one.
    `others` has an id for every column. Outside given segments it may be filler, so it moves no
    document, and only has to confirm a move.
    """
    size, length = tokens.shape
    segment, document = tokens.end_to_end.segment[0], tokens.end_to_end.document[0]
    least = np.atleast_2d(others).min(axis=0)
    for number, ids in given.items():
        least[segment == number] = np.atleast_2d(ids).min(axis=0)
    taken = np.flatnonzero(np.isin(segment, list(given)) & tokens.valid.ravel())
    heads = taken[np.diff(document[taken], prepend=-1) != 0]
    items, columns = np.divmod(heads, length)
    first_id, in_document = least[heads], tokens.pos[items, columns]
    in_row, origin = tokens.valid_before[items, columns], first_id - in_document

    # Where the row's first document has no given id, its ids are taken to begin at 0.
    opens_row = in_row == in_document
    row_id, row_origin = np.zeros((2, size), np.int64)
    row_id[items[opens_row]], row_origin[items[opens_row]] = first_id[opens_row], origin[opens_row]
    lowered_by = np.where(origin > row_id[items], origin - row_origin[items], 0)

    of_valid = least[tokens.valid.ravel()]
    place = tokens.valid.cumsum()[heads] - 1
    rise = of_valid[place - in_document] - of_valid[place - in_row]
    if len(unclear := np.flatnonzero((lowered_by > 0) & (lowered_by != rise))):
        at = unclear[0]
        raise BindError(
            f"cannot tell whether the position id {first_id[at]} of item {items[at]} at token "
            f"{columns[at]} runs on through the row; number each document from 0, or give "
            "every token its id in the row"
        )
    excess = np.zeros(document.max(initial=0) + 1, np.int64)
    excess[document[heads]] = lowered_by
    return {number: ids - excess[document[segment == number]] for number, ids in given.items()}
