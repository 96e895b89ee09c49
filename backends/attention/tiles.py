"""The backward pass of one call on the CPU, in tiles of whole rows that stay in cache.

SDPA's own backward pass needs row sums that only its forward pass can supply. A tile holds all
the keys of its rows, so it finds them itself, and adds its gradients in place.
"""

from functools import lru_cache

import torch
from torch import Tensor

from perceive_graph.backends.attention.plan import Call

_CELLS_PER_THREAD = 2**19
_NARROW_FROM = 2**19  # cells of a step; each new shape of a 16-bit product compiles a kernel
_SKEW = 16  # lines a power of two apart would evict each other from the cache


@lru_cache(maxsize=16)
def stairs(size: int, dtype: torch.dtype) -> Tensor:
    """An additive causal mask."""
    return torch.full((size, size), -torch.inf, dtype=dtype, device="cpu").triu_(1)


def add_gradients(
    call: Call,
    parts: tuple[Tensor, ...],
    grad: Tensor,
    sums: tuple[Tensor, ...],
    scale: float,
    narrow: torch.dtype,
) -> None:
    """As in SDPA, weights and their gradients may be rounded to `narrow`, but scores never are."""
    count, rows, keys = call.shape
    heads = parts[1].shape[1]
    sharing = grad.shape[1] // heads
    # Heads that share keys count as further rows: [groups x key heads, sharing, rows, D].
    q, grad, dq = (
        each.reshape(count * heads, sharing, rows, -1) for each in (parts[0], grad, sums[0])
    )
    k, v, dk, dv = (each.flatten(0, 1) for each in (*parts[1:], *sums[1:]))
    bias = call.bias(q.dtype) if call.masked else None

    # Short steps waste less along a causal diagonal, and tall ones multiply faster.
    step = 256 if not call.causal else 64 if keys < 512 else 124 if keys < 2048 else 200
    step = max(16, step // sharing)
    if count * heads * sharing * min(step, rows) * keys < _NARROW_FROM:
        narrow = q.dtype
    if narrow == q.dtype or rows < step:  # else steps are kept alike, for calls to share kernels
        step = -(-rows // -(-rows // step))
    threads = torch.get_num_threads()
    stack = min(count * heads, threads * max(1, _CELLS_PER_THREAD // (sharing * step * keys)))
    stack = stack // heads * heads or max(n for n in range(1, stack + 1) if heads % n == 0)
    scratch = q.new_empty(2, stack * sharing * step * (keys + _SKEW))
    spare = q.new_empty(stack * keys * max(k.shape[2], v.shape[2]), dtype=narrow)
    narrow_k = k.to(narrow)
    for head in range(0, count * heads, stack):
        these = slice(head, head + stack)
        for top in range(0, rows, step):
            tile = these, slice(None), slice(top, top + step)
            its_q, its_grad = q[tile].flatten(1, 2), grad[tile].flatten(1, 2)
            size, height = len(its_q), min(step, rows - top)
            width = call.shared + top + height if call.causal else keys
            seen = these, slice(width)
            its_k = k[seen]
            pitch = width + _SKEW * (width % 512 == 0)
            lines = scratch[:, : size * sharing * height * pitch].view(2, size, -1, pitch)
            weights, change = lines[..., :width]
            weights.baddbmm_(its_q, its_k.mT, beta=0, alpha=scale)
            if call.causal:
                weights.view(-1, height, width)[..., -height:].add_(stairs(height, q.dtype))
            elif bias is not None:
                its_bias = bias[head // heads : -(-(head + size) // heads), :, tile[2]]
                weights.view(len(its_bias), -1, height, width)[..., call.shared :].add_(its_bias)
            if pitch > width:
                lines[0, ..., width:] = -torch.inf
            torch.softmax(lines[0], -1, out=lines[0])
            _add_product(dv[seen], weights.to(narrow).mT, its_grad.to(narrow), 1, spare)
            change.baddbmm_(its_grad, v[seen].mT, beta=0).mul_(weights)
            change.addcmul_(weights, change.sum(-1, keepdim=True), value=-1)
            change = change.to(narrow)
            _add_product(dk[seen], change.mT, its_q.to(narrow), scale, spare)
            its_dq = torch.bmm(change, narrow_k[seen]).to(dq.dtype)
            torch.mul(its_dq.view(size, sharing, height, -1), scale, out=dq[tile])


def _add_product(total: Tensor, left: Tensor, right: Tensor, scale: float, spare: Tensor) -> None:
    if total.is_contiguous() and total.dtype == left.dtype:
        total.baddbmm_(left, right, alpha=scale)
    else:  # where baddbmm_ would multiply head by head, and wake the threads for each
        total.add_(
            torch.bmm(left, right, out=spare[: total.numel()].view(total.shape)), alpha=scale
        )
