"""Plans the path "sdpa": each call takes some rows of one item, and the key blocks they see."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from perceive_graph.backends.triton.sparsity import BlockLists, map_of
from perceive_graph.backends.triton.upload import upload
from perceive_graph.plugins import Array, Batch

BLOCK = 128, 32  # rows and keys
MOST_PAIRS = 2**22  # in a call that joins blocks of rows, which keeps its memory linear
_SPARE_WORK = 1.2  # rows join a call while it computes at most this many times the pairs they need


class SdpaCall(NamedTuple):
    item: int
    rows: slice
    blocks: Tensor  # of keys: first those that all the rows see in full
    key_count: int  # which leaves out the part of a last block that is past the end
    shared: int  # the number of keys that need no mask

    @property
    def shape(self) -> tuple[int, int, int]:
        """Items, rows and keys."""
        return 1, self.rows.stop - self.rows.start, self.key_count

    @property
    def masked(self) -> bool:
        return self.shared < self.key_count


class SdpaPlan:
    """Masks are worked out on the device for each use, so a plan holds only block numbers."""

    def __init__(self, batch: Batch) -> None:
        size, queries, keys = batch.visibility.shape
        sparsity = map_of(batch.visibility, BLOCK, torch.device("cpu"))
        (height, self._width), self._lanes = BLOCK, sparsity.lanes
        lines = -(-queries // height)
        runs = [run for item in range(size) for run in _runs(sparsity.forward, item, lines)]
        self._query_columns, self._key_columns, *listed = upload(
            [
                sparsity.query_columns.numpy(),
                sparsity.key_columns.numpy(),
                *(np.concatenate([run.full, np.setdiff1d(run.seen, run.full)]) for run in runs),
            ],
            batch.device,
        )
        self.calls: list[SdpaCall] = []
        for run, blocks in zip(runs, listed, strict=True):
            rows = slice(run.first * height, min(run.stop * height, queries))
            past_the_end = max(0, (int(run.seen[-1]) + 1) * self._width - keys)
            key_count, shared = len(blocks) * self._width, len(run.full) * self._width
            self.calls.append(SdpaCall(run.item, rows, blocks, key_count - past_the_end, shared))

    def keys_of(self, call: SdpaCall) -> Tensor:
        within = torch.arange(self._width, device=call.blocks.device)
        return (call.blocks[:, None] * self._width + within).flatten()[: call.key_count]

    def mask_of(self, call: SdpaCall, keys: Tensor) -> Tensor:
        """Bool [1, 1, rows, keys]."""
        keys = keys[call.shared :]
        item = call.item % self._query_columns.shape[1]
        of_rows = self._query_columns[:, item, call.rows, None]
        of_keys = self._key_columns[:, call.item].index_select(1, keys)
        seen = of_rows[0] == keys
        for lane in self._lanes:
            seen |= lane.allows(lambda slot: of_rows[slot], lambda slot: of_keys[slot], keys)
        return pad(seen, (call.shared, 0), value=True)[None, None]


def plan_of(batch: Batch) -> SdpaPlan:
    return batch.kept("sdpa plan", lambda: SdpaPlan(batch))


class _Run(NamedTuple):
    """Consecutive lines of blocks."""

    item: int
    first: int
    stop: int
    seen: Array  # the key blocks that any of the lines sees, in order
    full: Array  # those that all of them see in full
    needed: int  # blocks that the lines would compute apart

    def joined(self, other: "_Run") -> "_Run":
        seen, full = np.union1d(self.seen, other.seen), np.intersect1d(self.full, other.full)
        return _Run(self.item, self.first, other.stop, seen, full, self.needed + other.needed)

    def is_worth_one_call(self) -> bool:
        blocks = (self.stop - self.first) * len(self.seen)
        return blocks <= _SPARE_WORK * self.needed and blocks * BLOCK[0] * BLOCK[1] <= MOST_PAIRS


def _runs(lists: BlockLists, item: int, lines: int) -> Iterator[_Run]:
    """An item's lines, joined while little work is wasted, and less those that see nothing."""
    offsets, indices = lists.offsets[2 * item * lines :].numpy(), lists.indices.numpy()
    run = None
    for line in range(lines):
        begin, border, end = offsets[2 * line : 2 * line + 3].tolist()
        if begin == end:
            continue
        seen, full = np.sort(indices[begin:end]), indices[begin:border]
        alone = _Run(item, line, line + 1, seen, full, len(seen))
        if run is None:
            run = alone
        elif run.stop == line and (both := run.joined(alone)).is_worth_one_call():
            run = both
        else:
            yield run
            run = alone
    if run is not None:
        yield run
