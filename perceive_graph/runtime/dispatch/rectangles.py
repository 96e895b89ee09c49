"""Gives layers that name the same rectangle the same batch, so that they share its plans."""

import torch

from perceive_graph.compiler.binding.batch import Batch, Columns

_MOST_KEPT = 8  # a decoding loop names a new rectangle in each step


def rectangle(
    batch: Batch, layer: int | str | None, queries: Columns | None, keys: Columns | None
) -> Batch:
    batch = batch.layer(layer)
    if queries is None and keys is None:
        return batch
    recent: dict[object, Batch] = batch.kept("rectangles", dict)
    name = name_of(queries), name_of(keys)
    found = recent.get(name)  # in one step, since another thread may clear them
    if found is None:
        if len(recent) >= _MOST_KEPT:
            recent.clear()
        found = recent[name] = batch.select(queries, keys)
    return found


def name_of(columns: Columns | None) -> object:
    """A key that follows the columns' values, since a tensor may be changed in place."""
    if isinstance(columns, torch.Tensor) and columns.dtype in (torch.int32, torch.int64):
        return columns.dtype, columns.shape, columns.numpy(force=True).tobytes()
    return type(columns), repr(columns)
