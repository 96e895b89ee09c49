"""Checks the tensors and options of one attention call."""

from numbers import Real

import torch
from torch import Tensor

from perceive_graph.plugins import BindError, Scores

_FLOAT32 = torch.finfo(torch.float32)  # in which kernels hold their options


def require_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in ("q", q), ("k", k), ("v", v):
        if not isinstance(tensor, Tensor):
            raise BindError(f"'{name}' must be a tensor, not {type(tensor).__name__}")


def require_result(path: str, out: Tensor, q: Tensor, v: Tensor) -> None:
    """A path may be a plug-in's."""
    shape = [*q.shape[:3], v.shape[3]]
    is_tensor = isinstance(out, Tensor)
    if not is_tensor or list(out.shape) != shape or out.dtype != q.dtype:
        found = f"{out.dtype} {list(out.shape)}" if is_tensor else type(out).__name__
        raise BindError(f"the attention path '{path}' must return {q.dtype} {shape}, not {found}")


def read_scores(
    q: Tensor,
    k: Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: int | None = None,
) -> Scores:
    """Fills in the defaults. A `seed` that is needed and not given is drawn from torch."""
    if scale is None:
        scale = q.shape[3] ** -0.5
    elif not _is_finite(scale):
        raise BindError(f"'scale' must be a finite number in float32, not {scale!r}")
    if softcap is not None:
        if not _is_finite(softcap) or softcap < _FLOAT32.tiny:
            raise BindError(
                f"'softcap' must be a finite number above 0 in float32, not {softcap!r}"
            )
        softcap = float(softcap)
    if bias is not None:
        bias = read_bias(bias, q, k.shape[2])
    if sinks is not None:
        _require_floating("sinks", sinks, q)
        if sinks.shape != (q.shape[1],):
            raise BindError(
                f"'sinks' must have shape [{q.shape[1]}], one for each head of q, "
                f"not {list(sinks.shape)}"
            )
    if not _is_finite(dropout_p) or not 0 <= dropout_p < 1:
        raise BindError(f"'dropout_p' must be at least 0 and below 1, not {dropout_p!r}")
    if dropout_p and seed is None:
        seed = int(draw_seed())
    return Scores(float(scale), softcap, bias, sinks, float(dropout_p), seed or 0)


def read_bias(bias: Tensor, q: Tensor, keys: int) -> Tensor:
    """The bias with four dimensions, each of full size or of 1."""
    _require_floating("bias", bias, q)
    full = [*q.shape[:3], keys]
    shape = [1] * (4 - bias.ndim) + list(bias.shape)
    if bias.ndim > 4 or any(n not in (1, most) for n, most in zip(shape, full, strict=True)):
        raise BindError(f"'bias' must broadcast to {full}, but has shape {list(bias.shape)}")
    return bias.view(shape)


def draw_seed() -> Tensor:
    return torch.randint(2**62, (), device="cpu")


def _is_finite(number: object) -> bool:
    return isinstance(number, float | Real) and -_FLOAT32.max <= float(number) <= _FLOAT32.max


def _require_floating(name: str, tensor: Tensor, q: Tensor) -> None:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise BindError(f"'{name}' must be a floating tensor, not {found}")
    if tensor.device != q.device:
        raise BindError(f"devices differ: 'q' is on {q.device}, '{name}' on {tensor.device}")
