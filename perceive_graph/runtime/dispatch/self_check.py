"""Tries a path on a small case before it is trusted with a device, and a kind of call."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple
from warnings import warn

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from perceive_graph.backends.attention import dense
from perceive_graph.backends.attention.guard import needs_gradients
from perceive_graph.compiler.spec import loads
from perceive_graph.plugins import Array, AttentionPath, Batch, BindError, Scores, attention_path

_SPEC = "layout: [prefix, suffix]\nrules: [all sees prefix, suffix sees suffix causally]"
_SPAN_ON_CPU = 100
_SPAN_ON_ACCELERATOR = 600  # long enough to reach the vendor's kernels
_SHORT_SPAN = 40
_TOLERANCE = {torch.bfloat16: 0.03, torch.float16: 0.005}  # relative to a result's norm
_WIDE_TOLERANCE = 0.003  # which allows for TensorFloat-32


class Case(NamedTuple):
    """What a kernel may be compiled for, or may refuse."""

    device: torch.device
    dtype: torch.dtype
    head_size: int = 64
    value_size: int = 64
    grouped: bool = True
    softcap: bool = False
    bias: bool = False
    sinks: bool = False
    dropout: bool = False
    gradients: bool = True
    bias_gradient: bool = False


class Objection(NamedTuple):
    reason: str
    is_fault: bool  # otherwise the path refuses such calls


def case_of(q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Case:
    # Dropout must take one path with gradients and without, since checkpointing runs both.
    dropout = scores.dropout_p > 0
    return Case(
        q.device,
        q.dtype,
        q.shape[3],
        v.shape[3],
        grouped=q.shape[1] != k.shape[1],
        softcap=scores.softcap is not None,
        bias=scores.bias is not None,
        sinks=scores.sinks is not None,
        dropout=dropout,
        gradients=dropout or needs_gradients(q, k, v, scores.bias, scores.sinks),
        bias_gradient=scores.bias is not None and scores.bias.requires_grad,
    )


@cache
def known_objection(path: str, case: Case) -> Objection | None:
    """As `objection`, once for each process, with a warning if the path is at fault."""
    found = objection(path, case)
    if found and found.is_fault:
        warn(
            f"the attention path '{path}' is not used for {case.dtype} on {case.device}: "
            f"{found.reason}. Please report this, with what `perceive-graph doctor` prints",
            stacklevel=2,
        )
    return found


def objection(path: str, case: Case) -> Objection | None:
    """Why the path cannot serve such calls, or None if it agrees with float32 on the host."""
    span = _SPAN_ON_CPU if case.device.type == "cpu" else _SPAN_ON_ACCELERATOR
    # The answer is remembered, so it must not depend on what surrounds the first call.
    no_anomalies = torch.autograd.set_detect_anomaly(False)  # the case holds NaN on purpose
    try:
        with no_anomalies, own_autograd(), _disable_current_modes():
            valid = torch.from_numpy(np.arange(span) < [[span], [_SHORT_SPAN]])
            batch = loads(_SPEC).bind(prefix=valid, suffix=valid)
            last_rows = torch.tensor([[2 * span - 1], [span + _SHORT_SPAN - 1]], device="cpu")
            for view in batch, batch.select(last_rows):  # a decode step may have its own kernels
                compare(attention_path(path), view, case)
    except BindError as error:
        return Objection(str(error), is_fault=False)
    except torch.OutOfMemoryError:
        raise  # which says nothing about the path
    except Exception as error:
        return Objection(f"{type(error).__name__}: {error}", is_fault=True)
    return None


def compare(path: AttentionPath, batch: Batch, case: Case) -> None:
    """Raises an `AssertionError` unless the path's results are those of the plain path."""
    inputs, grad = _drawn(batch, case)
    found = _results(path, batch, case, inputs, grad)
    if case.device.type == "meta":  # which has no values
        return
    wide = torch.promote_types(case.dtype, torch.float32)
    plain = case._replace(device=torch.device("cpu"), dtype=wide)
    tolerance = _TOLERANCE.get(case.dtype, _WIDE_TOLERANCE)
    # The caller may have left SDPA no kernel for the host.
    for name, expected in _results(dense.attend_without_sdpa, batch, plain, inputs, grad).items():
        if found[name].shape != expected.shape:
            raise AssertionError(f"{name} has shape {list(found[name].shape)}")
        error = (found[name].cpu() - expected).norm() / expected.norm().clamp(min=1)
        if not error < tolerance:
            raise AssertionError(f"{name} is off by {error:.2g} of its norm")
    if case.dropout:
        # The output is linear in v, so these agree if both passes drop the same weights.
        found = _results(path, batch, case, inputs, grad, dropout_p=0.5)
        ahead, back = found["the output"].cpu() * grad, found["dv"].cpu() * inputs["v"]
        spread = ahead.nan_to_num().norm().clamp(min=1)
        if not abs(ahead.nansum() - back.nansum()) < 4 * tolerance * spread:
            raise AssertionError("the backward pass drops other weights than the forward pass")


@contextmanager
def own_autograd() -> Iterator[None]:
    """Switches autograd on, even inside an operator, and hides it from checkpointing's hooks."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        yield


def _drawn(batch: Batch, case: Case) -> tuple[dict[str, Tensor], Tensor]:
    """The inputs by name and the output's gradient, exact in the dtype, and NaN in padding."""
    generator = torch.Generator("cpu").manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(case.dtype).float()

    def tokens(valid: Array, heads: int, width: int) -> Tensor:
        drawn = draw(len(valid), heads, valid.shape[1], width)
        return drawn.where(torch.tensor(valid, device="cpu")[:, None, :, None], torch.nan)

    rows, keys = batch.visibility.valid, batch.visibility.valid_keys
    heads, key_heads = (4, 2) if case.grouped else (2, 2)
    inputs = {
        "q": tokens(rows, heads, case.head_size),
        "k": tokens(keys, key_heads, case.head_size),
        "v": tokens(keys, key_heads, case.value_size),
    }
    if case.bias:
        inputs["bias"] = draw(1, heads, rows.shape[1], keys.shape[1])
    if case.sinks:
        inputs["sinks"] = draw(heads)
    return inputs, tokens(rows, heads, case.value_size)


def _results(
    path: AttentionPath,
    batch: Batch,
    case: Case,
    inputs: dict[str, Tensor],
    grad: Tensor,
    dropout_p: float = 0.0,
) -> dict[str, Tensor]:
    given = {name: each.to(case.device, case.dtype, copy=True) for name, each in inputs.items()}
    leaves = {
        f"d{name}": each.requires_grad_()
        for name, each in given.items()
        if case.gradients and (name != "bias" or case.bias_gradient)
    }
    softcap = 2.0 if case.softcap else None
    scores = Scores(case.head_size**-0.5, softcap, given.get("bias"), given.get("sinks"), dropout_p)
    out = path(given["q"], given["k"], given["v"], batch.to(given["q"].device), scores)
    grads = torch.autograd.grad(out, [*leaves.values()], grad.to(out)) if leaves else ()
    return {"the output": out.detach(), **dict(zip(leaves, grads, strict=True))}
