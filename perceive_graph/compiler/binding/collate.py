"""Validity masks and document labels, from what a collator yields."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
import torch

from perceive_graph.compiler.binding.inputs import Inputs, as_integers, require_batch_fits, to_host
from perceive_graph.compiler.support.arrays import Array, first_true
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.compiler.support.untraced import untraced

Integers: TypeAlias = torch.Tensor | Sequence[int]


@untraced
def from_lengths(
    lengths: Integers, width: int | None = None, *, padding: Literal["left", "right"] = "right"
) -> torch.Tensor:
    """A bool [B, width] validity mask.

    Args:
        lengths: The number of valid tokens in each item.
        width: The number of columns; by default the longest length.
        padding: The side on which the padding stands.

    >>> pg.from_lengths([3, 1], padding="left").int().tolist()
    [[1, 1, 1], [0, 0, 1]]
    """
    if padding not in ("left", "right"):
        raise BindError(f"padding is 'left' or 'right', not {padding!r}")
    counts = _vector("lengths", lengths)
    width = int(counts.max(initial=0)) if width is None else width
    if width < 0:
        raise BindError(f"width cannot be negative, but is {width}")
    if at := first_true((counts < 0) | (counts > width)):
        raise BindError(
            f"lengths must lie between 0 and {width}, but item {at[0]} has {counts[at]}"
        )
    require_batch_fits(len(counts), width)
    columns = np.arange(width)
    return like(lengths, (columns if padding == "right" else columns[::-1]) < counts[:, None])


@untraced
def documents(
    *,
    cu_seqlens: Integers | None = None,
    position_ids: torch.Tensor | None = None,
    shape: Sequence[int] | None = None,
    valid: torch.Tensor | None = None,
) -> torch.Tensor:
    """A [B, L] document label per token, from one of the two ways to describe packing.

    Args:
        cu_seqlens: The documents' boundaries, from 0, counting the valid tokens of all rows.
        position_ids: In [B, L] ids, a document starts where the id does not rise, and in
            [axes, B, L] ids, where all axes are 0.
        shape: With `cu_seqlens`, the result's shape; by default that of `valid`, or one row.
        valid: [B, L], False for padding, which neither form counts.

    >>> pg.documents(cu_seqlens=[0, 2, 5]).tolist()
    [[0, 0, 1, 1, 1]]
    """
    if (cu_seqlens is None) == (position_ids is None):
        raise BindError("give either cu_seqlens or position_ids")
    mask = None if valid is None else Inputs().mask("valid", valid)
    if cu_seqlens is not None:
        return like(cu_seqlens, _from_boundaries(_vector("cu_seqlens", cu_seqlens), shape, mask))
    if not isinstance(position_ids, torch.Tensor) or position_ids.ndim not in (2, 3):
        raise BindError("position_ids must be a tensor of shape [B, L] or [axes, B, L]")
    ids = as_integers("position_ids", to_host("position_ids", position_ids))
    mask = same_shape("valid", mask, ids.shape[-2:])
    starts = np.zeros(mask.shape, bool)
    if ids.ndim == 3:
        starts = mask & ~ids.any(axis=0)
    else:
        kept = ids[mask]
        starts[mask] = np.append(True, kept[1:] <= kept[:-1])[: len(kept)]
    starts &= mask.cumsum(axis=1) > 1
    return like(position_ids, starts.cumsum(axis=1))


def _from_boundaries(bounds: Array, shape: Sequence[int] | None, valid: Array | None) -> Array:
    if not len(bounds) or bounds[0] != 0 or (bounds[1:] < bounds[:-1]).any():
        raise BindError("cu_seqlens must start at 0 and never decrease")
    total = int(bounds[-1])
    shape = shape or ((1, total) if valid is None else valid.shape)
    if len(shape) != 2 or min(shape) < 0:
        raise BindError(f"shape must be [B, L], not {list(shape)}")
    require_batch_fits(*shape)
    (at,) = same_shape("valid", valid, tuple(shape)).ravel().nonzero()
    if total > len(at):
        raise BindError(f"cu_seqlens ends at {total}, but there are only {len(at)} tokens")
    lengths = np.diff(bounds)
    first, last = at[bounds[:-1][lengths > 0]], at[bounds[1:][lengths > 0] - 1]
    if crosses := first_true(first // max(1, shape[1]) != last // max(1, shape[1])):
        item, token = divmod(first[crosses], shape[1])
        raise BindError(f"item {item}, token {token}: this document runs past the end of its row")
    labels = np.full(shape[0] * shape[1], len(lengths))
    labels[at[:total]] = np.arange(len(lengths)).repeat(lengths)
    return labels.reshape(shape)


def _vector(name: str, values: Integers) -> Array:
    array = to_host(name, values) if isinstance(values, torch.Tensor) else np.asarray(values)
    if array.ndim != 1:
        raise BindError(f"'{name}' must have one dimension, not shape {list(array.shape)}")
    return as_integers(name, array) if len(array) else np.zeros(0, np.int64)


def same_shape(name: str, array: Array | None, shape: tuple[int, ...]) -> Array:
    if array is not None and array.shape != shape:
        raise BindError(f"'{name}' must have shape {list(shape)}, not {list(array.shape)}")
    return np.ones(shape, bool) if array is None else array


def like(source: object, array: Array) -> torch.Tensor:
    return torch.from_numpy(array).to(source.device if isinstance(source, torch.Tensor) else "cpu")
