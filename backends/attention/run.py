"""Runs a plan. The backward pass needs only the inputs, so memory stays linear."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from perceive_graph.backends.attention.costs import cpu_support
from perceive_graph.backends.attention.places import in_lines, zeros
from perceive_graph.backends.attention.plan import Call, Plan
from perceive_graph.backends.attention.tiles import (
    add_gradients,
    narrow_output,
    repays_narrowing,
    stairs,
)
from perceive_graph.backends.autocast import without_autocast

# The CPU kernel skips hidden keys only 512 at a time, so short causal groups go in steps.
_CPU_CAUSAL_ROWS = 4096


class Settings(NamedTuple):
    scale: float
    dropout_p: float = 0.0
    seed: int = 0  # lets the backward pass drop the same weights


def forward(plan: Plan, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
    support = _tile_support(q, settings)
    q, k, v = in_lines(q), in_lines(k), in_lines(v)
    out = zeros((len(q), q.shape[2], q.shape[1], v.shape[3]), q.dtype, q.device).transpose(1, 2)
    with seeded(settings, q):
        for call in plan.calls:
            parts = call.rows.take(q), call.keys.take(k), call.keys.take(v)
            target = (
                call.rows.take(out)
                if call.rows.view
                else parts[0].new_empty(*parts[0].shape[:3], v.shape[3])
            )
            if _in_narrow_tiles(call, q, support):
                target.copy_(narrow_output(call, parts, settings.scale))
            else:
                for rows, keys, mask in _steps(call, parts, settings):
                    target[:, :, rows] = sdpa(*_cut(parts, rows, keys), mask, settings)
            if not call.rows.view:
                call.rows.put(out, target)
    return out.detach()  # autograd would forbid changing a view in place


def backward(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, grad: Tensor, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    support = _tile_support(q, settings)
    q, k, v, grad = (in_lines(each.to(wide if support else dtype)) for each in (q, k, v, grad))
    dq, dk, dv = (zeros(each.shape, wide, q.device) for each in (q, k, v))
    with seeded(settings, q):
        for call in plan.calls:
            parts = call.rows.take(q), call.keys.take(k), call.keys.take(v)
            its_grad = call.rows.without_repeats(call.rows.take(grad))
            sides = (call.rows, dq), (call.keys, dk), (call.keys, dv)
            sums = tuple(
                places.take(total) if places.view else total.new_zeros(part.shape)
                for (places, total), part in zip(sides, parts, strict=True)
            )
            if support:
                narrow = dtype if _in_narrow_tiles(call, q, support) else wide
                add_gradients(call, parts, its_grad, sums, settings.scale, narrow)
            else:
                _add_vendor_gradients(call, parts, its_grad, sums, settings)
            for (places, total), part in zip(sides, sums, strict=True):
                if not places.view:
                    places.add(total, part)
    return dq.to(dtype), dk.to(dtype), dv.to(dtype)


def _tile_support(q: Tensor, settings: Settings) -> str | None:
    """The CPU's instructions for our tiles, or None where SDPA does all the work."""
    if not q.is_cpu or settings.dropout_p or cpu_support(q.dtype) == "matrix":
        return None
    return cpu_support(q.dtype)


def _in_narrow_tiles(call: Call, q: Tensor, support: str | None) -> bool:
    """With vector instructions for a 16-bit type, our products are quicker than SDPA's."""
    return support == "vector" and repays_narrowing(call, q.shape[1])


def with_planned_backward(
    attend: Callable[..., Tensor],
    plan_for: Callable[[Tensor], Plan],
    settings: Settings,
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> Tensor:
    """Attention by any forward pass, with the plan's backward pass."""
    out: Tensor = _Planned.apply(q, k, v, attend, plan_for, settings)
    return out


class _Planned(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attend: Callable[[Tensor, Tensor, Tensor], Tensor],
        plan_for: Callable[[Tensor], Plan],
        settings: Settings,
    ) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.plan_for, ctx.settings = plan_for, settings
        return attend(q.detach(), k.detach(), v.detach())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        with without_autocast(grad):
            return *backward(ctx.plan_for(q), q, k, v, grad, ctx.settings), None, None, None


def seeded(settings: Settings, like: Tensor) -> AbstractContextManager[None]:
    """Draws dropout from the call's own seed, and leaves the global generator as it was."""
    return _with_seed(settings.seed, like.device) if settings.dropout_p else nullcontext()


@contextmanager
def _with_seed(seed: int, device: torch.device) -> Iterator[None]:
    module = torch if device.type == "cpu" else torch.get_device_module(device)
    where = () if device.type == "cpu" else (device,)
    before = module.get_rng_state(*where)
    module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), *where)
    try:
        yield
    finally:
        module.set_rng_state(before, *where)


def _steps(
    call: Call, parts: tuple[Tensor, ...], settings: Settings
) -> Iterator[tuple[slice, slice, Tensor | bool]]:
    """The rows and keys of each SDPA call, and its mask or else whether it is causal."""
    _, rows, keys = call.shape
    like, _, v = parts
    everything = slice(None)
    # For these the CPU has no fused kernel, and SDPA makes all the scores of a call at once.
    unfused = like.is_cpu and (settings.dropout_p > 0 or like.shape[3] != v.shape[3])
    if call.masked:
        bias = call.bias(like.dtype)
        yield everything, everything, pad(bias, (call.shared, 0)) if call.shared else bias
    elif call.causal and like.is_cpu and (unfused or call.shared or rows < _CPU_CAUSAL_ROWS):
        step = min(rows, 64 if keys < 384 else 192)
        mask = pad(stairs(step, like.dtype), (keys - step, 0))
        for stop in reversed(range(rows, 0, -step)):
            count, seen = min(step, stop), call.shared + stop
            yield slice(stop - count, stop), slice(seen), mask[-count:, -seen:]
    elif unfused:
        yield from ((slice(top, top + 256), everything, False) for top in range(0, rows, 256))
    elif call.causal and call.shared:
        from torch.nn.attention.bias import causal_lower_right  # slow to import

        yield everything, everything, causal_lower_right(rows, keys)
    else:
        yield everything, everything, call.causal


def _cut(parts: tuple[Tensor, ...], rows: slice, keys: slice) -> tuple[Tensor, Tensor, Tensor]:
    return parts[0][:, :, rows], parts[1][:, :, keys], parts[2][:, :, keys]


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | bool | None, settings: Settings) -> Tensor:
    bias, causal = (None, mask) if isinstance(mask, bool) else (mask, False)
    sharing = q.shape[1] // k.shape[1]
    if sharing > 1 and not q.is_cpu and (bias is not None or q.dtype.itemsize > 2):
        # The GPU kernel for masks and float32 takes no grouped heads, and its fallback is unfused.
        k, v, sharing = k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1), 1
    scale, dropout_p, _ = settings
    if dropout_p and not (
        q.is_inference() or q.requires_grad or k.requires_grad or v.requires_grad
    ):
        # A GPU may pick another kernel when gradients are wanted, and so drop other weights.
        with torch.enable_grad():
            return sdpa(q.detach().requires_grad_(), k, v, mask, settings).detach()
    return scaled_dot_product_attention(
        q, k, v, bias, dropout_p, causal, scale=scale, enable_gqa=sharing > 1
    )


def _add_vendor_gradients(
    call: Call,
    parts: tuple[Tensor, ...],
    grad: Tensor,
    sums: tuple[Tensor, ...],
    settings: Settings,
) -> None:
    for rows, keys, mask in _steps(call, parts, settings):
        with torch.enable_grad():
            q, k, v = (each.detach().requires_grad_() for each in _cut(parts, rows, keys))
            out = sdpa(q, k, v, mask, settings)
        grads = torch.autograd.grad(out, (q, k, v), grad[:, :, rows])
        for total, part in zip(_cut(sums, rows, keys), grads, strict=True):
            total += part
