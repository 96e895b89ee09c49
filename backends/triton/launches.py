"""Chooses each kernel's tiles, and lays out its arguments."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import triton

from perceive_graph.backends.triton import kernels

_AMPLE_SHARED_MEMORY = 160 * 1024  # sm_80 and sm_90 have more; consumer cards have 99 KiB


class Tiling(NamedTuple):
    held: int  # tokens that a program owns
    streamed: int  # tokens that it reads at each step
    warps: int
    stages: int


# Forward and backward, by the most bytes in one token's padded head.
_TILINGS = {
    128: (Tiling(128, 64, 4, 3), Tiling(128, 32, 8, 3)),
    256: (Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3)),
    512: (Tiling(64, 32, 8, 2), Tiling(32, 32, 4, 2)),
    1024: (Tiling(16, 16, 8, 2), Tiling(16, 16, 8, 1)),
}
# float32 is multiplied without tensor cores, in registers, so it takes small tiles at any size.
_FLOAT32_TILINGS = Tiling(32, 32, 8, 2), Tiling(32, 16, 4, 2)


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def run(self, device: torch.device) -> None:
        if self.programs:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                self.kernel[(self.programs,)](*self.arguments, **self.options)


def tilings(head_size: int, dtype: torch.dtype, cramped: bool = False) -> tuple[Tiling, Tiling]:
    row_bytes = _features(head_size) * dtype.itemsize * (2 if cramped else 1)
    if dtype == torch.float32 and row_bytes < 1024:
        return _FLOAT32_TILINGS
    return _TILINGS[min(max(row_bytes, 128), 1024)]


def launch(
    kernel: Any,
    tensors: list[torch.Tensor],
    mask: list[torch.Tensor],
    form: list[int],
    scale: float,
) -> Launch:
    """`tensors` are the kernel's leading arguments; `mask` and `form` are a flattened map."""
    q, k = tensors[:2]
    _, heads, queries, head_size = q.shape
    by_keys = kernel is kernels.backward_keys
    lists, (query_columns, key_columns) = mask[3:6] if by_keys else mask[:3], mask[6:]
    query_block, key_block, lane_count, *slots = form
    records = tuple(tuple(slots[at : at + 4]) for at in range(0, len(slots), 4))

    tiling = tilings(head_size, q.dtype, _is_cramped(q.device))[kernel is not kernels.forward]
    held_block, streamed_block = (key_block, query_block) if by_keys else (query_block, key_block)
    held, streamed = _tile(held_block, tiling.held), _tile(streamed_block, tiling.streamed)
    programs = len(lists[2]) * -(-held_block // held) * (k.shape[1] if by_keys else heads)
    arguments = (
        *((tensor, *tensor.stride()) if tensor.ndim == 4 else tensor for tensor in tensors),
        *lists,
        query_columns.contiguous(),
        query_columns.shape[1] * queries,
        queries if query_columns.shape[1] > 1 else 0,
        key_columns.contiguous(),
        key_columns.shape[1] * k.shape[2],
        queries,
        k.shape[2],
        heads,
        scale,
    )
    options = {
        "GROUP": heads // k.shape[1],
        "HEAD_SIZE": head_size,
        "FEATURES": _features(head_size),
        "LANES": records[:lane_count],
        "BANDS": records[lane_count:],
        "QUERY_BLOCK": query_block,
        "KEY_BLOCK": key_block,
        "QUERY_TILE": streamed if by_keys else held,
        "KEY_TILE": held if by_keys else streamed,
        "num_warps": tiling.warps if held == tiling.held else 4,
        "num_stages": tiling.stages,
    }
    return Launch(kernel, programs, arguments, options)


def _features(head_size: int) -> int:
    return max(16, int(triton.next_power_of_2(head_size)))


def _tile(block: int, best: int) -> int:
    """The largest tile that divides the block; `tl.dot` takes none below 16."""
    dividing = block & -block
    return min(best, dividing if dividing >= 16 else _features(block))


def _is_cramped(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    properties = torch.cuda.get_device_properties(device)
    return getattr(properties, "shared_memory_per_block_optin", 0) < _AMPLE_SHARED_MEMORY
