"""Chooses each kernel's tiles, and lays out its arguments."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from perceive_graph.backends.triton import kernels
from perceive_graph.backends.triton.arguments import Form, Inputs, Side, Strided, Varying
from perceive_graph.backends.triton.sparsity import BlockLists, SparsityMap
from perceive_graph.plugins import BindError, Scores

KEYS_PER_SPLIT = 512  # the fewest that are worth a program of their own
_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor of a large GPU
_MOST_COUNTED = 2**31 - 1  # programs and steps are counted in 32 bits; addresses take 64
_SEED_MARK = 2**62  # so that Triton takes every seed for a 64-bit integer


class Tiling(NamedTuple):
    held: int  # tokens that a program owns
    streamed: int  # tokens that it reads at each step
    warps: int
    stages: int  # a tile's address is itself loaded, so it takes five to fetch two tiles ahead

    def smaller(self) -> "Tiling | None":
        """The next one to try, if this one needs more shared memory than the chip has."""
        if self.stages > 3:
            return self._replace(stages=3)
        if self.streamed > 32:
            return self._replace(streamed=32)
        if self.stages > 1:
            return self._replace(stages=1)
        if self.held > 16:
            return self._replace(held=self.held // 2, streamed=16)
        return None


# Forward and backward, by the most bytes in one token's padded head.
_TILINGS = {
    128: (Tiling(128, 64, 4, 5), Tiling(128, 64, 8, 5)),
    256: (Tiling(128, 64, 8, 5), Tiling(128, 64, 8, 5)),
    512: (Tiling(64, 32, 8, 2), Tiling(32, 32, 4, 2)),
    1024: (Tiling(16, 16, 8, 2), Tiling(16, 16, 8, 1)),
}
# float32 is multiplied without tensor cores, in registers, so it takes small tiles at any size.
_FLOAT32_TILINGS = Tiling(32, 32, 8, 2), Tiling(32, 16, 4, 2)
# Shared memory also depends on the rules and the scores, so only compiling tells what fits.
_fitted: dict[tuple[Any, ...], Tiling] = {}


def tilings(head_size: int, dtype: torch.dtype) -> tuple[Tiling, Tiling]:
    row_bytes = _padded(head_size) * dtype.itemsize
    if dtype == torch.float32 and row_bytes < 1024:
        return _FLOAT32_TILINGS
    return _TILINGS[max(row_bytes, 128)]


def flatten(sparsity: SparsityMap) -> tuple[list[Tensor], list[int]]:
    """The map as the tensors and the integers that an operator can take."""
    lanes, valid_keys = sparsity.lanes, sparsity.valid_keys
    slots = [*sparsity.block_size, len(lanes)]
    slots += [slot for lane in lanes for slot in (lane.start, lane.stop, lane.wants, lane.bits)]
    slots += [slot for n, lane in enumerate(lanes) for band in lane.bands for slot in (n, *band)]
    if valid_keys is None:
        valid_keys = sparsity.key_columns.new_ones(sparsity.key_columns.shape[1:])
    columns = sparsity.query_columns, sparsity.key_columns, valid_keys
    return [*sparsity.forward, *sparsity.backward, *columns], slots


class Launcher:
    """Launches the kernels of one attention call. `mask` and `slots` are a flattened map."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: list[Tensor], slots: list[int], scores: Scores
    ) -> None:
        self.q, self.k, self.v, self.scores = q, k, v, scores
        self.by_queries, self.by_keys = BlockLists(*mask[:3]), BlockLists(*mask[3:6])
        self.columns = [column.contiguous() for column in mask[6:]]
        self.query_block, self.key_block, lane_count, *rest = slots
        records = tuple(tuple(rest[at : at + 4]) for at in range(0, len(rest), 4))
        heads, head_size, value_size = q.shape[1], q.shape[3], v.shape[3]
        sizes = head_size, _padded(head_size), value_size, _padded(value_size)
        lanes, bands = records[:lane_count], records[lane_count:]
        self.form = Form(heads, heads // k.shape[1], *sizes, lanes, bands)

    def splits(self) -> int:
        """Among how many programs to split each line's keys, so that few rows still fill a GPU."""
        if self.q.shape[2] > self.query_block:
            return 1
        programs = max(1, len(self.by_queries.order) * self.q.shape[1])
        return max(1, min(_ENOUGH_PROGRAMS // programs, self.k.shape[2] // KEYS_PER_SPLIT))

    def launch(self, kernel: Any, *own: Tensor | int | None, splits: int = 1) -> None:
        """`own` are the arguments that only this kernel takes."""
        forward, backward = tilings(max(self.q.shape[3], self.v.shape[3]), self.q.dtype)
        best = forward if kernel is kernels.forward or kernel is kernels.merge_splits else backward
        has_bias, blocks = self.scores.bias is not None, (self.query_block, self.key_block)
        case = kernel.__name__, self.form, blocks, has_bias, self.q.dtype, self.q.device
        # Where the keys are split, a sink must count once, and `merge_splits` sees to that.
        inputs = self._inputs(with_sinks=splits == 1)
        while True:
            tiling = _fitted.get(case, best)
            try:
                return self._launch_tiled(kernel, tiling, inputs, own, splits)
            except OutOfResources:
                if (smaller := tiling.smaller()) is None:
                    raise
                _fitted[case] = smaller

    def _launch_tiled(
        self, kernel: Any, tiling: Tiling, inputs: Inputs, own: tuple[Any, ...], splits: int
    ) -> None:
        if kernel is kernels.backward_keys:
            lists, heads = self.by_keys, self.k.shape[1]
            held = keys = _side(self.key_block, tiling.held)
            streamed = queries = _side(self.query_block, tiling.streamed)
            steps = len(self.by_queries.order) * streamed.tiles * self.q.shape[1] // heads
        else:
            lists, heads = self.by_queries, self.q.shape[1]
            held = queries = _side(self.query_block, tiling.held)
            streamed = keys = _side(self.key_block, tiling.streamed)
            steps = len(self.by_keys.order) * streamed.tiles
        programs = len(lists.order) * held.tiles * heads
        if max(programs, steps) > _MOST_COUNTED:
            raise BindError("the Triton kernel cannot count so many tiles; use larger blocks")
        if programs:
            arguments = inputs, lists, *map(_argument, own), *self._varying()
            options = {
                "FORM": self.form,
                "ROWS": queries,
                "COLS": keys,
                "num_warps": tiling.warps if held.tile == tiling.held else 4,
                "num_stages": tiling.stages,
            }
            run(kernel, (programs, splits), arguments, options, self.q.device)

    def _inputs(self, with_sinks: bool) -> Inputs:
        scale, softcap, bias, sinks, dropout_p, _ = self.scores
        query_columns, key_columns, valid_keys = self.columns
        return Inputs(
            q=_argument(self.q),
            k=_argument(self.k),
            v=_argument(self.v),
            query_columns=query_columns,
            key_columns=key_columns,
            valid_keys=valid_keys,
            scale=scale,
            softcap=softcap,
            bias=_argument(bias),
            sinks=sinks.contiguous() if sinks is not None and with_sinks else None,
            dropout_p=dropout_p or None,
        )

    def _varying(self) -> Varying:
        items, _, queries, _ = self.q.shape
        seed = self.scores.seed | _SEED_MARK
        return Varying(items, self.columns[0].shape[1], queries, self.k.shape[2], seed)


def run(
    kernel: Any,
    grid: tuple[int, int],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    device: torch.device,
) -> None:
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[grid](*arguments, **options)


def _argument(value: Any) -> Any:
    """A 4-D tensor goes with its strides. An axis of length 1 gets none, so that it broadcasts."""
    if not isinstance(value, Tensor) or value.ndim != 4:
        return value
    steps = zip(value.shape, value.stride(), strict=True)
    return Strided(value, *(0 if length == 1 else stride for length, stride in steps))


def _padded(size: int) -> int:
    """`tl.dot` takes powers of two from 16 up."""
    return max(16, 1 << (size - 1).bit_length())


def _side(block: int, best_tile: int) -> Side:
    """Takes the largest tile that divides the block, if there is one."""
    dividing = block & -block
    tile = min(best_tile, dividing if dividing >= 16 else _padded(block))
    return Side(block, tile, -(-block // tile))
