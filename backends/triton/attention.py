"""Block-sparse attention over a sparsity map, and the path "triton" that builds the map itself."""

import torch
from torch import Tensor

from perceive_graph.backends.attention.fit import require_fit
from perceive_graph.backends.attention.guard import guarded
from perceive_graph.backends.autocast import autocast
from perceive_graph.backends.triton import operators
from perceive_graph.backends.triton.kernels import INTERPRETED
from perceive_graph.backends.triton.launches import flatten, tilings
from perceive_graph.backends.triton.sparsity import SparsityMap, map_of
from perceive_graph.plugins import Batch, BindError, Scores

_DTYPES = torch.float16, torch.bfloat16, torch.float32
_LARGEST_HEAD = 256
_FEW_ROWS = 16  # the smallest tile, which decode steps take


def block_sizes(head_size: int, dtype: torch.dtype) -> tuple[int, int]:
    """The `block_size` of the map that the kernels run best on.

    `head_size` is the larger of q's and v's, and `dtype` is theirs.

    >>> from perceive_graph.backends.triton.attention import block_sizes
    >>> block_sizes(64, torch.bfloat16)
    (128, 128)
    """
    _require_head(head_size, dtype)
    forward, _ = tilings(head_size, dtype)
    return forward.held, forward.held


def attention(
    q: Tensor, k: Tensor, v: Tensor, sparsity: SparsityMap, *, scale: float | None = None
) -> Tensor:
    """Attention under `sparsity`, a map from `pg.sparsity_map` on the same device.

    `q` is [B, H, queries, D]. `k` and `v` are [B, G, keys, D], where G divides H, and `v` may have
    another head size. `scale` multiplies the scores, and is `D ** -0.5` by default.
    A map with `heads` takes just so many.

    >>> from perceive_graph.backends.triton.attention import attention
    >>> device = "cuda" if torch.cuda.is_available() else "cpu"  # with TRITON_INTERPRET=1
    >>> sparsity = pg.sparsity_map(pg.load("causal").bind(text=20).to(device), 32)
    >>> q, k, v = torch.randn(3, 1, 2, 20, 16, device=device)
    >>> attention(q, k, v, sparsity).shape
    torch.Size([1, 2, 20, 16])
    """
    q, k, v = autocast(q), autocast(k), autocast(v)
    _require_matching(q, k, v, sparsity)
    scores = Scores(q.shape[3] ** -0.5 if scale is None else scale)
    if sparsity.heads == 1:
        return _run(q, k, v, sparsity, scores)
    # Each head is an item of the map, and so needs keys of its own.
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], dim=1) for each in (k, v))
    shape = *q.shape[:3], v.shape[3]
    q, k, v = (each.flatten(0, 1).unsqueeze(1) for each in (q, k, v))
    return _run(q, k, v, sparsity, scores).reshape(shape)


def attend(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    _require_supported(q, v)
    if q.is_cpu:  # where more than padding must stay hidden
        return guarded(_attend, q, k, v, batch, scores)
    return _attend(q, k, v, batch, scores)


def block_for(q: Tensor, v: Tensor) -> tuple[int, int]:
    rows, keys = block_sizes(max(q.shape[3], v.shape[3]), q.dtype)
    return _FEW_ROWS if q.shape[2] <= _FEW_ROWS else rows, keys


def _attend(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    block = block_for(q, v)
    sparsity = batch.kept(("triton", block), lambda: map_of(batch.visibility, block, batch.device))
    return _run(q, k, v, sparsity, scores)


def _run(q: Tensor, k: Tensor, v: Tensor, sparsity: SparsityMap, scores: Scores) -> Tensor:
    dtype = q.dtype
    if INTERPRETED and q.is_cpu and dtype == torch.bfloat16:  # it multiplies bfloat16 wrongly
        q, k, v = q.float(), k.float(), v.float()
    out: Tensor = operators.forward(q, k, v, *flatten(sparsity), *scores)[0]
    return out.to(dtype)


def _require_head(head_size: int, dtype: torch.dtype) -> None:
    if dtype not in _DTYPES:
        raise BindError(f"the Triton kernel takes float16, bfloat16 or float32, not {dtype}")
    if not 1 <= head_size <= _LARGEST_HEAD:
        raise BindError(f"the Triton kernel takes head sizes 1 to {_LARGEST_HEAD}, not {head_size}")


def _require_supported(q: Tensor, v: Tensor) -> None:
    _require_head(q.shape[3], q.dtype)
    _require_head(v.shape[3], v.dtype)
    if not (q.is_cuda or q.is_meta or (q.is_cpu and INTERPRETED)):
        raise BindError(
            "the Triton kernel needs a CUDA device, or TRITON_INTERPRET=1 set before Triton is "
            f"imported; the tensors are on {q.device}"
        )


def _require_matching(q: Tensor, k: Tensor, v: Tensor, sparsity: SparsityMap) -> None:
    items, queries, keys = sparsity.shape
    require_fit(q, k, v, (items // sparsity.heads, queries, keys))
    if sparsity.heads not in (1, q.shape[1]):
        raise BindError(f"this map is for {sparsity.heads} query heads, not {q.shape[1]}")
    if q.device != (device := sparsity.key_columns.device):
        raise BindError(f"the map is on {device}, but q, k and v are on {q.device}")
    _require_supported(q, v)
