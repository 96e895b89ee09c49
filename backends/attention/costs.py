"""What the planner believes that work costs, in units of one query-key pair."""

from functools import cache
from typing import Any, Literal, NamedTuple

import torch


class Costs(NamedTuple):
    per_key: int  # loading a key and adding up its gradient, however few rows see it
    per_gather: int  # further, for a key that is copied; 0 where a view must not hold padding
    per_row: int
    per_call: int
    causal_rows: int  # the fewest rows that are worth a causal call of their own
    masked_rows: int  # the most rows under one mask, which keeps memory linear
    call_work: int  # past this cost, adding further groups to a call gains nothing

    def of_group(self, rows: Any, keys: Any, gathered: float = 0) -> Any:
        return (rows + self.per_key + gathered * self.per_gather) * keys + self.per_row * rows


@cache
def costs_for(device_type: str, width: int) -> Costs:
    """`width` is heads times head size: the wider a pair, the less a call counts beside it."""
    width = 1 << max(width, 32).bit_length() - 1
    if device_type == "cpu":
        return Costs(24, 40, 32, 2**22 // width, 192, 1024, 2**17)
    # Estimated from the arithmetic, bandwidth and launch rates of data-centre GPUs; not measured.
    return Costs(512, 0, 256, 2**32 // width, 128, 4096, 2**27)


@cache
def cpu_support(dtype: torch.dtype) -> Literal["full", "emulated", "vector", "matrix"]:
    """Which kind of instructions this CPU has for products in a 16-bit type."""
    if dtype.itemsize > 2:
        return "full"
    has = torch.cpu.get_capabilities().get
    if dtype == torch.float16:
        return "matrix" if has("amx_fp16") else "emulated"
    if has("amx_bf16") or has("bf16"):
        return "matrix"
    return "vector" if has("avx512_bf16") else "emulated"
