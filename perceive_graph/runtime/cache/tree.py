"""A step whose tokens form a tree. Each path from a root is another way to fill the same columns.

So a node has the labels and the mask of the column at its depth, less the nodes off its own path.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.binding.inputs import as_integers, to_host
from perceive_graph.compiler.spec import Spec, loads
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError


class DraftTree(NamedTuple):
    parents: Array  # [B, n]
    depth: Array  # [B, n], from 0 at the roots
    on_path: Array  # bool [B, n, n]: for each node, itself and its ancestors


def read_tree(parents: Any, size: int, count: int) -> DraftTree:
    """`parents` is [n] or [B, n]: the number of each node's parent, or -1 for a root."""
    numbers = read_numbers("parents", parents)
    if numbers.shape not in ((count,), (1, count), (size, count)):
        raise BindError(
            f"'parents' must have shape [{count}] or [{size}, {count}], not {list(numbers.shape)}"
        )
    if (numbers < -1).any() or (numbers >= np.arange(count)).any():
        raise BindError("each of 'parents' must be the number of an earlier token, or -1")
    on_path = np.zeros((size, count + 1, count), bool)  # a -1 finds the spare, empty path
    numbers = np.broadcast_to(numbers, (size, count)).copy()
    for node, parent in enumerate(numbers.T):
        on_path[:, node] = on_path[np.arange(size), parent]
        on_path[:, node, node] = True
    return DraftTree(numbers, on_path[:, :-1].sum(axis=2) - 1, on_path[:, :-1])


def kept_tokens(last: Any, columns: Array, tree: DraftTree | None) -> Array:
    """Bool [B, n]: each item's tokens on the way to its `last`."""
    size, count = columns.shape if tree is None else tree.depth.shape
    present = (columns >= 0).sum(axis=1) if tree is None else count
    numbers = read_numbers("last", last)
    if numbers.shape not in ((), (size,)):
        raise BindError(f"'last' must be one number or {size}, not of shape {list(numbers.shape)}")
    numbers = np.broadcast_to(numbers, size)
    if (numbers < -1).any() or (numbers >= present).any():
        raise BindError(f"'last' must name a token of the draft or be -1, not {numbers.tolist()}")
    if tree is None:
        return np.arange(count) <= numbers[:, None]
    kept: Array = tree.on_path[np.arange(size), numbers] & (numbers >= 0)[:, None]
    return kept


def read_numbers(name: str, value: Any) -> Array:
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise BindError(f"'{name}' must hold integers, not {value!r}") from None
    return as_integers(name, to_host(name, tensor))


def tree_mask(batch: Batch, tree: DraftTree, columns: Array, firsts: Array) -> tuple[Batch, Tensor]:
    """A batch that hides nothing, and a [B, 1, n, slots] bias that hides what nodes must not see.

    `columns` has the column in each slot, and each item's nodes fill its slots from `firsts` on.
    """
    size, count = tree.depth.shape
    slots = firsts[:, None] + np.arange(count)
    rows = batch.visibility.of_queries(np.take_along_axis(columns, slots, axis=1))
    seen = np.take_along_axis(rows.tile(slice(None), slice(None)), columns[:, None], axis=2)
    seen &= columns[:, None] >= 0
    among_nodes = np.take_along_axis(seen, slots[:, None], axis=2)
    if (among_nodes & (tree.depth[:, :, None] < tree.depth[:, None])).any():
        raise BindError("a tree cannot be drafted here, since a token sees one that follows it")
    np.put_along_axis(seen, slots[:, None], among_nodes & tree.on_path, axis=2)
    bias = np.where(seen[:, None], np.float32(0), np.float32(-np.inf))
    whole = _unmasked().bind(keys=torch.ones(size, columns.shape[1]), device=batch.device)
    return whole.select(slice(count)), torch.from_numpy(bias).to(batch.device)


@cache
def _unmasked() -> Spec:
    return loads("{layout: [keys], rules: [keys sees keys]}")
