"""Context parallelism: each rank holds some rows of every item, and gathers all the keys."""

import heapq
import math
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.lowering.visibility import Lane, Visibility
from perceive_graph.compiler.support.arguments import require_batch
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.runtime.attention import attend

_TOLERANCE = 1.02  # the busiest rank's work, over the mean, that is good enough
_MOST_RUNS = 256  # per rank
_SAMPLED_KEYS = 64  # per row


class Shard:
    """This rank's rows of a batch. Every rank of the group must make one, from the same batch.

    `columns` are the rows' places in the sequence, with -1 for fillers that make all shards equally
    long, and `batch` is the batch cut to them.

    Args:
        batch: The whole batch, the same on every rank.
        group: The ranks that share it; all by default. The examples make a group of one process.

    >>> import torch.distributed as dist
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> shard = pg.Shard(pg.load("causal").bind(text=4))
    >>> shard.ranks, shard.columns.tolist()
    (1, [0, 1, 2, 3])
    >>> dist.destroy_process_group()
    """

    def __init__(self, batch: Batch, group: "dist.ProcessGroup | None" = None) -> None:
        require_batch(batch)
        if not dist.is_initialized():
            raise BindError("call torch.distributed.init_process_group before making a Shard")
        self.group, self.ranks = group, dist.get_world_size(group)
        self.length = batch.shape[1]
        self.require_same("batch", *_mask_arrays(batch))
        rows = split_rows(batch, self.ranks)
        self.columns = rows[dist.get_rank(group)]
        self.batch = batch.select(queries=self.columns)
        self._count = int((self.columns >= 0).sum())
        # Where each token lies once all shards are laid end to end. Fillers sort first.
        self._places = rows.flatten().argsort()[rows.numel() - self.length :]

    def take(self, tensor: Tensor, dim: int = 1, fill: float = 0) -> Tensor:
        """This rank's rows of a tensor.

        Args:
            tensor: Values for the whole sequence, such as token ids.
            dim: The dimension that holds the sequence.
            fill: The value of fillers, such as -100 for labels.

        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> shard = pg.Shard(pg.load("causal").bind(text=4))
        >>> shard.take(torch.tensor([[5, 6, 7, 8]]), fill=-100).tolist()
        [[5, 6, 7, 8]]
        >>> dist.destroy_process_group()
        """
        _require_length(tensor, dim, self.length, "the whole sequence")
        rows = tensor.index_select(dim, self.columns[: self._count].to(tensor.device))
        shape = list(rows.shape)
        shape[dim] = len(self.columns) - self._count
        return torch.cat([rows, rows.new_full(shape, fill)], dim)

    def gather(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """The whole sequence, from each rank's rows. Gradients return to their rank, summed.

        Args:
            tensor: Values for this rank's rows, fillers included.
            dim: The dimension that holds the rows.

        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> shard = pg.Shard(pg.load("causal").bind(text=4))
        >>> shard.gather(shard.take(torch.tensor([[5, 6, 7, 8]]))).tolist()
        [[5, 6, 7, 8]]
        >>> dist.destroy_process_group()
        """
        _require_length(tensor, dim, len(self.columns), "this rank's rows")
        joined: Tensor = _Gather.apply(tensor.movedim(dim, 0), self.group)
        return joined.index_select(0, self._places.to(tensor.device)).movedim(0, dim)

    def gather_keys(self, k: Tensor, v: Tensor) -> list[Tensor]:
        """All keys and values, as [B, H, L, D], in one exchange.

        Args:
            k: This rank's keys, as [B, H, rows, D].
            v: Its values, whose D may differ.

        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> shard = pg.Shard(pg.load("causal").bind(text=4))
        >>> k, v = shard.gather_keys(torch.ones(1, 2, 4, 8), torch.ones(1, 2, 4, 16))
        >>> k.shape, v.shape
        (torch.Size([1, 2, 4, 8]), torch.Size([1, 2, 4, 16]))
        >>> dist.destroy_process_group()
        """
        if k.ndim != 4 or k.shape[:3] != v.shape[:3]:
            shapes = f"{list(k.shape)} and {list(v.shape)}"
            raise BindError(f"k and v must be [B, H, rows, D] with equal B, H and rows: {shapes}")
        both = self.gather(torch.cat([k, v], dim=3), dim=2)
        return list(both.split_with_sizes([k.shape[3], v.shape[3]], dim=3))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, backend: str = "auto", **options: Any
    ) -> Tensor:
        """As `pg.attend`, on this rank's rows. It gathers the keys and values of the others.

        Args:
            q: This rank's queries, as [B, H, rows, D].
            k: Its keys, likewise.
            v: Its values, likewise.
            backend: The path, as in `pg.attend`, which also gets the other `options`.

        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> shard = pg.Shard(pg.load("causal").bind(text=4))
        >>> q = k = v = shard.take(torch.randn(1, 2, 4, 8), dim=2)
        >>> shard.attend(q, k, v).shape
        torch.Size([1, 2, 4, 8])
        >>> dist.destroy_process_group()
        """
        k, v = self.gather_keys(k, v)
        return attend(q, k, v, self.batch, backend, **options)

    def require_same(self, what: str, *arrays: Array) -> None:
        """Ranks with different data would attend to each other's keys, and nothing would fail."""
        digest = 0
        for array in arrays:
            digest = zlib.crc32(array.tobytes(), digest)
        digests: list[Any] = [None] * self.ranks
        dist.all_gather_object(digests, digest, self.group)
        if others := [rank for rank, own in enumerate(digests) if own != digests[0]]:
            raise BindError(
                f"rank {others[0]} and rank 0 differ in their {what}; the ranks that share a "
                "sequence must load the same data"
            )


def split_rows(batch: Batch, ranks: int) -> Tensor:
    """[ranks, n]: the columns of each rank, balanced by visible pairs, and then -1 for fillers.

    Rows go in runs, as long as the balance allows, since attention is fastest on rectangles.

    Args:
        batch: The whole batch.
        ranks: How many ranks share it. No process group is needed.

    >>> from perceive_graph.distributed import split_rows
    >>> split_rows(pg.load("causal").bind(text=8), 2).tolist()
    [[0, 1, 6, 7], [2, 3, 4, 5]]
    """
    batch.require_whole("splitting over ranks")
    if not isinstance(ranks, int) or ranks < 1:
        raise BindError(f"the number of ranks must be at least 1, not {ranks!r}")
    work = sum(share * _visible_keys(each) for each, share in _by_kind(batch))
    length = batch.shape[1]
    width = math.ceil(length / ranks)
    work = np.pad(work, (0, ranks * width - length))  # fillers are last rows that cost nothing
    work_before = np.append(0, work.cumsum())
    good_enough = _TOLERANCE * work.sum() / ranks

    busiest, rows = _deal_runs(work_before, ranks, runs=1)
    runs = 2
    while busiest > good_enough and runs <= min(_MOST_RUNS, 2 * width):
        finer_busiest, finer_rows = _deal_runs(work_before, ranks, runs)
        if finer_busiest < busiest:
            busiest, rows = finer_busiest, finer_rows
        runs *= 2
    return torch.from_numpy(np.where(rows < length, rows, -1))


def _deal_runs(work_before: Array, ranks: int, runs: int) -> tuple[int, Array]:
    """The busiest rank's work and all ranks' rows, if each gets this many runs.

    The costliest run left goes to the least busy rank that has room for it.
    """
    width = (len(work_before) - 1) // ranks
    # Runs come in two lengths, and every rank gets as many of each.
    short, long_runs = divmod(width, runs)
    lengths = np.full(runs * ranks, short)
    lengths[: long_runs * ranks] += 1
    starts = lengths.cumsum() - lengths
    costs = work_before[starts + lengths] - work_before[starts]
    loads = np.zeros(ranks, np.int64)
    owner = np.zeros(len(lengths), np.int64)
    for length in np.unique(lengths):
        alike = np.flatnonzero(lengths == length)
        waiting = sorted((load, rank, len(alike) // ranks) for rank, load in enumerate(loads))
        for run in alike[np.argsort(-costs[alike], kind="stable")]:
            _, rank, room = heapq.heappop(waiting)
            owner[run] = rank
            loads[rank] += costs[run]
            if room > 1:
                heapq.heappush(waiting, (loads[rank], rank, room - 1))
    return int(loads.max()), np.argsort(owner.repeat(lengths), kind="stable").reshape(ranks, width)


def _by_kind(batch: Batch) -> list[tuple[Visibility, int]]:
    """The mask of each kind of layer and head, and how often the spec's patterns have it."""
    counts = batch.instance.definition.kind_counts
    return [
        (batch.layer(kind.layer).head(kind.head).visibility, counts[kind]) for kind in batch.kinds
    ]


def _visible_keys(visibility: Visibility) -> Array:
    """[L]: about how many keys each valid row sees, over all items, without forming the mask.

    A key that two lanes allow counts twice.
    """
    counts = np.zeros(visibility.valid.shape, np.int64)
    for lane in visibility.lanes:
        count = _sampled_keys if lane.bands else _counted_keys
        counts += count(lane, visibility.shape)
    self_edges = np.where(visibility.own >= 0, 1, 0)
    total: Array = np.maximum(counts, self_edges).sum(axis=0, where=visibility.valid)
    return total


def _counted_keys(lane: Lane, shape: tuple[int, int, int]) -> Array:
    size, queries, keys = shape
    counts, before = np.zeros((size, queries), np.int64), np.zeros((size, keys + 1), np.int64)
    start, stop, wants = (
        np.broadcast_to(column, counts.shape) for column in (lane.start, lane.stop, lane.wants)
    )
    for want in np.unique(lane.wants[lane.wants != 0]):
        np.cumsum((lane.bits & want) != 0, axis=1, out=before[:, 1:])
        at = np.nonzero((wants == want) & (start < stop))
        items = at[0]
        counts[at] = before[items, stop[at]] - before[items, start[at]]
    return counts


def _sampled_keys(lane: Lane, shape: tuple[int, int, int]) -> Array:
    """No running sum counts what a band allows, so each row tries a few keys of its interval."""
    size, queries, keys = shape
    width = (lane.stop - lane.start).clip(min=0).astype(np.int64)
    random, seen = np.random.default_rng(0), np.zeros((size, queries), np.int64)
    for part in range(_SAMPLED_KEYS):
        place = (part + random.random(queries)) / _SAMPLED_KEYS
        key = (lane.start + (place * width).astype(np.int64)).clip(max=keys - 1)
        seen += lane.allows(np.asarray, partial(np.take_along_axis, indices=key, axis=1), key)
    return np.asarray(seen * width // _SAMPLED_KEYS)


def _mask_arrays(batch: Batch) -> Iterator[Array]:
    for visibility, share in _by_kind(batch):
        yield from (np.array([*visibility.shape, share]), visibility.valid, visibility.own)
        for lane in visibility.lanes:
            yield from (lane.start, lane.stop, lane.wants, lane.bits)
            for band in lane.bands:
                yield from band


def _require_length(tensor: Tensor, dim: int, length: int, what: str) -> None:
    if not -tensor.ndim <= dim < tensor.ndim or tensor.shape[dim] != length:
        raise BindError(
            f"dimension {dim} must hold {what}, {length} tokens, but the shape is "
            f"{list(tensor.shape)}"
        )


class _Gather(torch.autograd.Function):
    """Joins the ranks' tensors along their first dimension."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, group: Any) -> Tensor:
        ctx.group = group
        joined = own.new_empty(dist.get_world_size(group), *own.shape)
        dist.all_gather(list(joined), own.contiguous(), group)
        return joined.flatten(0, 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        parts = grad.contiguous().tensor_split(dist.get_world_size(ctx.group))
        own = torch.empty_like(parts[0])
        dist.reduce_scatter(own, list(parts), group=ctx.group)
        return own, None
