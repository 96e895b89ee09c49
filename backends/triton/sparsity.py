"""The mask as compressed block lists, for kernels. This module does not need Triton."""

from typing import NamedTuple

import numpy as np
import torch

from perceive_graph.backends.blocks import block_counts, block_shape, classify
from perceive_graph.backends.columns import pack
from perceive_graph.backends.stacking import stacked
from perceive_graph.backends.triton.upload import upload
from perceive_graph.plugins import Array, Batch, Lane, Visibility


class BlockLists(NamedTuple):
    """Two increasing lists for each line of blocks; line r of item b is number `b * lines + r`.

    Line n has the full blocks `indices[offsets[2n] : offsets[2n + 1]]`, and the partial blocks
    `indices[offsets[2n + 1] : offsets[2n + 2]]`. All are int32.
    """

    offsets: torch.Tensor
    indices: torch.Tensor
    order: torch.Tensor  # the lines' numbers, from the most blocks to the fewest


class SparsityMap(NamedTuple):
    """The mask as attention applies it: a padding query sees nothing, and so gives zeros."""

    shape: tuple[int, int, int]  # items, queries, keys
    block_size: tuple[int, int]  # queries, keys
    forward: BlockLists  # the key blocks of each query block
    backward: BlockLists  # the query blocks of each key block
    query_columns: torch.Tensor  # int32 [slots, B or 1, queries]; slot 0 is the self edge's key
    key_columns: torch.Tensor  # int32 [slots, B, keys]
    lanes: tuple[Lane, ...]  # with a slot number in the place of each column
    valid_keys: torch.Tensor | None = None  # int32 [B, keys], 0 for padding; older files lack it
    heads: int = 1  # if they have masks of their own, head h of item b is item `b * heads + h`


def sparsity_map(
    batch: Batch, *, block_size: int | tuple[int, int] = 128, heads: int | None = None
) -> SparsityMap:
    masks = [each.visibility for each in batch.heads(heads)]
    sparsity = map_of(stacked(masks), block_shape(block_size), batch.device)
    return sparsity._replace(heads=len(masks))


def map_of(visibility: Visibility, block: tuple[int, int], device: torch.device) -> SparsityMap:
    size = visibility.shape[0]
    height, width = block_counts(visibility.shape, block)
    columns = pack(visibility, blind_padding=True)

    # Count first, so that the lists are written in place. Until then, keep a bit for each block.
    forward, backward = _Builder(size, height), _Builder(size, width)
    strips = []
    for rows, key_blocks, kinds in classify(columns, block):
        forward.count(rows, kinds)
        backward.count(key_blocks, kinds.swapaxes(2, 3))
        strips.append((rows, key_blocks, np.packbits(kinds, axis=-1)))
    forward.allocate()
    backward.allocate()
    for rows, key_blocks, packed in strips:
        kinds = np.unpackbits(packed, axis=-1, count=len(key_blocks)).view(bool)
        forward.append(rows, kinds, key_blocks)
        query_blocks = np.arange(rows.start, rows.stop, dtype=np.int32)
        backward.append(key_blocks, kinds.swapaxes(2, 3), query_blocks)

    of_tokens = columns.queries, columns.keys, visibility.valid_keys.astype(np.int32, order="C")
    *lists, query_columns, key_columns, valid_keys = upload(
        [*forward.arrays(), *backward.arrays(), *of_tokens], device
    )
    return SparsityMap(
        visibility.shape,
        block,
        BlockLists(*lists[:3]),
        BlockLists(*lists[3:]),
        query_columns,
        key_columns,
        columns.lanes,
        valid_keys,
    )


class _Builder:
    """Fills one direction's lists from strips, given as bool [2, B, lines, blocks]."""

    def __init__(self, size: int, lines: int) -> None:
        self._counts = np.zeros((size, lines, 2), np.int32)

    def count(self, lines: slice | Array, kinds: Array) -> None:
        self._counts.transpose(2, 0, 1)[..., lines] += kinds.sum(axis=-1, dtype=np.int32)

    def allocate(self) -> None:
        self._offsets = np.zeros(self._counts.size + 1, np.int32)
        np.cumsum(self._counts, out=self._offsets[1:])
        self._indices = np.empty(self._offsets[-1], np.int32)
        self._ends = self._offsets[:-1].reshape(self._counts.shape).transpose(2, 0, 1).copy()

    def append(self, lines: slice | Array, kinds: Array, numbers: Array) -> None:
        counts = kinds.sum(axis=-1, dtype=np.int32)
        self._ends[..., lines] += counts
        blocks = np.broadcast_to(numbers, kinds.shape)[kinds]
        shifts = self._ends[..., lines].ravel() - counts.cumsum()
        self._indices[shifts.repeat(counts.ravel()) + np.arange(len(blocks))] = blocks

    def arrays(self) -> tuple[Array, Array, Array]:
        order = np.argsort(self._offsets[:-1:2] - self._offsets[2::2], kind="stable")
        return self._offsets, self._indices, order.astype(np.int32)
