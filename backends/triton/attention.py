"""Block-sparse attention over a sparsity map, as differentiable torch operators."""

from typing import Any

import torch
from torch import Tensor

from perceive_graph.backends.triton import kernels
from perceive_graph.backends.triton.kernels import INTERPRETED
from perceive_graph.backends.triton.launches import launch, tilings
from perceive_graph.backends.triton.sparsity import SparsityMap
from perceive_graph.plugins import BindError

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
LARGEST_HEAD = 256


def block_sizes(head_size: int, dtype: torch.dtype) -> tuple[int, int]:
    """The `block_size` of the map that the kernels run best on."""
    _require_supported(head_size, dtype)
    forward, _ = tilings(head_size, dtype)
    return forward.held, forward.held


def attention(
    q: Tensor, k: Tensor, v: Tensor, sparsity: SparsityMap, *, scale: float | None = None
) -> Tensor:
    """Attention on [B, H, L, D]. `k` and `v` may have fewer heads, each serving a group."""
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (each.to(torch.get_autocast_dtype(q.device.type)) for each in (q, k, v))
    _require_matching(q, k, v, sparsity)
    dtype = q.dtype
    if INTERPRETED and dtype == torch.bfloat16:  # the interpreter multiplies bfloat16 wrongly
        q, k, v = q.float(), k.float(), v.float()
    scale = q.shape[3] ** -0.5 if scale is None else scale
    out: Tensor = _forward(q, k, v, *flatten(sparsity), scale)[0]
    return out.to(dtype)


def flatten(sparsity: SparsityMap) -> tuple[list[Tensor], list[int]]:
    """The map as the tensors and the integers that an operator can take."""
    lanes = sparsity.lanes
    form = [*sparsity.block_size, len(lanes)]
    form += [slot for lane in lanes for slot in (lane.start, lane.stop, lane.wants, lane.bits)]
    form += [slot for n, lane in enumerate(lanes) for band in lane.bands for slot in (n, *band)]
    columns = sparsity.query_columns, sparsity.key_columns
    return [*sparsity.forward, *sparsity.backward, *columns], form


def _require_supported(head_size: int, dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise BindError(f"the Triton kernel takes float16, bfloat16 or float32, not {dtype}")
    if not 1 <= head_size <= LARGEST_HEAD:
        raise BindError(f"the Triton kernel takes head sizes 1 to {LARGEST_HEAD}, not {head_size}")


def _require_matching(q: Tensor, k: Tensor, v: Tensor, sparsity: SparsityMap) -> None:
    size, queries, keys = sparsity.shape
    if (
        not q.ndim == k.ndim == 4
        or (q.shape[0], q.shape[2]) != (size, queries)
        or not k.shape == v.shape == (size, k.shape[1], keys, q.shape[3])
    ):
        raise BindError(
            f"this map needs q as [{size}, H, {queries}, D], and k and v as "
            f"[{size}, G, {keys}, D], not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise BindError(f"{q.shape[1]} query heads do not split among {k.shape[1]} key heads")
    if not q.dtype == k.dtype == v.dtype:
        raise BindError(f"q, k and v must share a dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
    _require_supported(q.shape[3], q.dtype)
    device = sparsity.key_columns.device
    if not q.device == k.device == v.device == device:
        raise BindError(
            f"the map is on {device}, but q, k and v are on {q.device}, {k.device} and {v.device}"
        )
    if device.type == "cpu" and not INTERPRETED:
        raise BindError(
            "the Triton kernel needs a GPU, or TRITON_INTERPRET=1 set before Triton is imported"
        )


@torch.library.custom_op("perceive_graph::triton_attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, mask: list[Tensor], form: list[int], scale: float
) -> tuple[Tensor, Tensor]:
    out, log_sum = _forward_results(q)
    launch(kernels.forward, [q, k, v, out, log_sum], mask, form, scale).run(q.device)
    return out, log_sum


@torch.library.custom_op("perceive_graph::triton_attention_backward", mutates_args=())
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    d_out: Tensor,
    log_sum: Tensor,
    mask: list[Tensor],
    form: list[int],
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    d_q, d_k, d_v = _backward_results(q, k, v)
    statistics = log_sum.contiguous(), log_sum.new_empty(log_sum.shape)
    for kernel, tensors in (
        (kernels.backward_queries, [out, d_out, d_q]),
        (kernels.backward_keys, [d_out, d_k, d_v]),
    ):
        launch(kernel, [q, k, v, *tensors, *statistics], mask, form, scale).run(q.device)
    return d_q, d_k, d_v


def _forward_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)


def _backward_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, mask, ctx.form, ctx.scale = inputs
    ctx.save_for_backward(q, k, v, *output, *mask)


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Any, ...]:
    q, k, v, out, log_sum, *mask = ctx.saved_tensors
    gradients = _backward(q, k, v, out, d_out, log_sum, mask, ctx.form, ctx.scale)
    return *gradients, [None] * len(mask), None, None


_forward.register_fake(_forward_results)
_backward.register_fake(_backward_results)
_forward.register_autograd(_differentiate, setup_context=_save)
