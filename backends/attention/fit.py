"""Checks that q, k and v fit each other and a mask."""

import torch
from torch import Tensor

from perceive_graph.plugins import BindError

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


def require_fit(q: Tensor, k: Tensor, v: Tensor, shape: tuple[int, int, int]) -> None:
    """`shape` is the mask's: items, queries and keys."""
    for name, tensor, length in ("q", q, shape[1]), ("k", k, shape[2]), ("v", v, shape[2]):
        found = tensor.shape
        if len(found) != 4 or found[2] != length or not found[1] or not found[3]:
            side = "queries" if name == "q" else "keys"
            raise BindError(
                f"'{name}' must have shape [{shape[0]}, heads, {length}, head size], "
                f"not {list(found)}; if it holds only some tokens, name them with {side}="
            )
        if found[0] != shape[0]:
            raise BindError(f"the batch has {shape[0]} item(s), but '{name}' has {found[0]}")
    if k.shape[1] != v.shape[1] or q.shape[1] % k.shape[1]:
        raise BindError(
            "k and v must have one number of heads that divides that of q, but q, k and v have "
            f"{q.shape[1]}, {k.shape[1]} and {v.shape[1]}"
        )
    if q.shape[3] != k.shape[3]:
        raise BindError(f"head sizes differ: 'q' has {q.shape[3]}, 'k' has {k.shape[3]}")
    if not q.device == k.device == v.device:
        raise BindError(f"devices differ: q, k and v are on {q.device}, {k.device} and {v.device}")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in _DTYPES:
        raise BindError(
            f"q, k and v must share one floating dtype, not {q.dtype}, {k.dtype} and {v.dtype}"
        )
