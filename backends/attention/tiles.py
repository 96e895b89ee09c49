"""One call on the CPU, in tiles of whole rows that stay in cache.

SDPA's own backward pass needs row sums that only its forward pass can supply. A tile holds all
the keys of its rows, so it finds them itself, and adds its gradients in place. As in SDPA, weights
and their gradients may be rounded to 16 bits for a product, but scores never are.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from perceive_graph.backends.attention.plan import Call

_CELLS_PER_THREAD = 2**19
_NARROW_FROM = 2**19  # cells of a step; each new shape of a 16-bit product compiles a kernel
_SKEW = 16  # lines a power of two apart would evict each other from the cache


class _Tile(NamedTuple):
    rows: tuple[slice, ...]
    keys: tuple[slice, ...]
    q: Tensor
    weights: Tensor  # [key heads, rows of all the heads that share each, keys]
    spare: Tensor  # of the same shape


@lru_cache(maxsize=16)
def stairs(size: int, dtype: torch.dtype) -> Tensor:
    """An additive causal mask."""
    return torch.full((size, size), -torch.inf, dtype=dtype, device="cpu").triu_(1)


def repays_narrowing(call: Call, heads: int) -> bool:
    count, rows, keys = call.shape
    return count * heads * min(_height(call), rows) * keys >= _NARROW_FROM


def narrow_output(call: Call, parts: tuple[Tensor, ...], scale: float) -> Tensor:
    """The forward pass of 16-bit inputs."""
    q, k, v = _by_key_head(*parts)
    out = v.new_empty(*q.shape[:3], v.shape[2])
    for tile in _tiles(call, q.float(), k.float(), scale, even=False):
        part = out[tile.rows]
        part.copy_(torch.bmm(tile.weights.to(v.dtype), v[tile.keys]).view(part.shape))
    return out.view(*parts[0].shape[:3], -1)


def add_gradients(
    call: Call,
    parts: tuple[Tensor, ...],
    grad: Tensor,
    sums: tuple[Tensor, ...],
    scale: float,
    narrow: torch.dtype,
) -> None:
    q, k, v = _by_key_head(*parts)
    dq, dk, dv = _by_key_head(*sums)
    grad, narrow_k = grad.reshape(*q.shape[:3], -1), k.to(narrow)
    product = k.new_empty(0, dtype=narrow)
    for tile in _tiles(call, q, k, scale, even=narrow == q.dtype):
        if not product.numel():  # for the widest tile: one that grew would strew the heap
            product.resize_(len(tile.q), k.shape[1], max(k.shape[2], v.shape[2]))
        weights, change, its_grad = tile.weights, tile.spare, grad[tile.rows].flatten(1, 2)
        _add_product(dv[tile.keys], weights.to(narrow).mT, its_grad.to(narrow), 1, product)
        change.baddbmm_(its_grad, v[tile.keys].mT, beta=0).mul_(weights)
        change = change.addcmul_(weights, change.sum(-1, keepdim=True), value=-1).to(narrow)
        _add_product(dk[tile.keys], change.mT, tile.q.to(narrow), scale, product)
        part = dq[tile.rows]
        torch.mul(torch.bmm(change, narrow_k[tile.keys]).view(part.shape).to(part), scale, out=part)


def _by_key_head(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Heads that share keys count as further rows: q is [groups x key heads, sharing, rows, D]."""
    return q.reshape(len(k) * k.shape[1], -1, *q.shape[2:]), k.flatten(0, 1), v.flatten(0, 1)


def _height(call: Call) -> int:
    """Short steps waste less along a causal diagonal, and tall ones multiply faster."""
    keys = call.shape[2]
    return 256 if not call.causal else 64 if keys < 512 else 124 if keys < 2048 else 200


def _tiles(call: Call, q: Tensor, k: Tensor, scale: float, even: bool) -> Iterator[_Tile]:
    """Unless they are `even`, all steps but the last have one height, so calls share kernels."""
    count, rows, keys = call.shape
    heads, sharing = len(k) // count, q.shape[1]
    bias = call.bias(q.dtype) if call.masked else None
    step = min(rows, max(16, _height(call) // sharing))
    step = -(-rows // -(-rows // step)) if even else step
    threads = torch.get_num_threads()
    stack = min(count * heads, threads * max(1, _CELLS_PER_THREAD // (sharing * step * keys)))
    stack = stack // heads * heads or max(n for n in range(1, stack + 1) if heads % n == 0)
    scratch = q.new_empty(2, stack * sharing * step * (keys + _SKEW))
    for head in range(0, count * heads, stack):
        these = slice(head, head + stack)
        for top in range(0, rows, step):
            its_rows = these, slice(None), slice(top, top + step)
            its_q = q[its_rows].flatten(1, 2)
            size, height = len(its_q), min(step, rows - top)
            width = call.shared + top + height if call.causal else keys
            seen = these, slice(width)
            pitch = width + _SKEW * (width % 512 == 0)
            lines = scratch[:, : size * sharing * height * pitch].view(2, size, -1, pitch)
            weights, spare = lines[..., :width]
            weights.baddbmm_(its_q, k[seen].mT, beta=0, alpha=scale)
            if call.causal:
                weights.view(-1, height, width)[..., -height:].add_(stairs(height, q.dtype))
            elif bias is not None:
                its_bias = bias[head // heads : -(-(head + size) // heads), :, its_rows[2]]
                weights.view(len(its_bias), -1, height, width)[..., call.shared :].add_(its_bias)
            if pitch > width:
                lines[0, ..., width:] = -torch.inf
            torch.softmax(lines[0], -1, out=lines[0])
            yield _Tile(its_rows, seen, its_q, weights, spare)


def _add_product(total: Tensor, left: Tensor, right: Tensor, scale: float, spare: Tensor) -> None:
    if total.is_contiguous() and total.dtype == left.dtype:
        total.baddbmm_(left, right, alpha=scale)
    else:  # where baddbmm_ would multiply head by head, and wake the threads for each
        total.add_(torch.bmm(left, right, out=spare.resize_(total.shape)), alpha=scale)
