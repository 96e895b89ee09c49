"""Checks the tensors and options of one attention call."""

import math
from numbers import Real

import torch
from torch import Tensor

from perceive_graph.backends.attention.run import Settings
from perceive_graph.plugins import BindError
from perceive_graph.runtime.attention import autocast_dtype

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


def needs_gradients(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)


def signature(q: Tensor, k: Tensor, v: Tensor, backend: str, scale: float | None) -> object:
    """All that checking a call and choosing its path depend on, or None if it is out of the way."""
    is_plain = type(q) is type(k) is type(v) is Tensor and type(backend) is str
    if not is_plain or not (scale is None or type(scale) is float) or autocast_dtype(q):
        return None
    shapes, dtypes = (q.shape, k.shape, v.shape), (q.dtype, k.dtype, v.dtype)
    return shapes, dtypes, q.device, k.device, v.device, backend, scale, needs_gradients(q, k, v)


def require_fit(q: Tensor, k: Tensor, v: Tensor, shape: tuple[int, int, int]) -> None:
    for name, tensor, length in ("q", q, shape[1]), ("k", k, shape[2]), ("v", v, shape[2]):
        if not isinstance(tensor, Tensor):
            raise BindError(f"'{name}' must be a tensor, not {type(tensor).__name__}")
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


def require_one_dtype(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not q.dtype == k.dtype == v.dtype or q.dtype not in _DTYPES:
        raise BindError(
            f"q, k and v must share one floating dtype, not {q.dtype}, {k.dtype} and {v.dtype}"
        )


def read_settings(q: Tensor, scale: float | None, dropout_p: float, seed: int | None) -> Settings:
    if scale is None:
        scale = q.shape[3] ** -0.5
    elif not isinstance(scale, float | Real) or not math.isfinite(scale):
        raise BindError(f"'scale' must be a finite number, not {scale!r}")
    if not isinstance(dropout_p, float | Real) or not 0 <= dropout_p < 1:
        raise BindError(f"'dropout_p' must be at least 0 and below 1, not {dropout_p!r}")
    if dropout_p and seed is None:
        seed = int(torch.randint(2**62, (), device="cpu"))
    return Settings(float(scale), float(dropout_p), seed or 0)
