"""The plain path: attention under the whole mask. It honours every field of `Scores`."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from perceive_graph.backends.attention.guard import guarded, padding_rows
from perceive_graph.plugins import Batch, Scores, lower


def attend(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    return guarded(_by_sdpa if fits_sdpa(q, scores) else _without_sdpa, q, k, v, batch, scores)


def attend_without_sdpa(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    return guarded(_without_sdpa, q, k, v, batch, scores)


def fits_sdpa(q: Tensor, scores: Scores) -> bool:
    if scores.bias is not None and not q.is_cpu and _mask_dtype(q, scores.bias) != q.dtype:
        return False  # only the CPU's kernel takes a mask of another dtype
    return scores.softcap is None and scores.sinks is None and not scores.dropout_p


def _mask_dtype(q: Tensor, bias: Tensor) -> torch.dtype:
    """In 16 bits, a bias such as ALiBi's would lose the differences between nearby keys."""
    return q.dtype if bias.dtype == q.dtype else torch.promote_types(q.dtype, torch.float32)


def additive_mask(q: Tensor, bias: Tensor | None, seen: Tensor, blind: Tensor | None) -> Tensor:
    return _hide(q.new_zeros(()) if bias is None else bias.to(_mask_dtype(q, bias)), seen, blind)


def _by_sdpa(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    seen, blind = _mask(batch, scores.bias)
    size, heads, queries, width = q.shape
    if scores.bias is None:
        mask = batch.kept(("additive mask", q.dtype), lambda: additive_mask(q, None, seen, blind))
    else:
        mask = additive_mask(q, scores.bias, seen, blind)
    if queries == 1:
        # As rows of one head, the queries that share keys read them once, and need no copy.
        q = q.reshape(size, k.shape[1], -1, width)
        if mask.shape[1] > 1:
            mask = mask.reshape(size, k.shape[1], -1, k.shape[2])
    grouped = q.shape[1] != k.shape[1]
    out = scaled_dot_product_attention(q, k, v, mask, scale=scores.scale, enable_gqa=grouped)
    out = out.reshape(size, heads, queries, -1)
    return out if blind is None else out.masked_fill(blind, 0)


def _without_sdpa(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    return by_formula(q, k, v, *_mask(batch, scores.bias), scores)


def by_formula(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor, blind: Tensor | None, scores: Scores
) -> Tensor:
    size, heads, queries, _ = q.shape
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    q, k, v = q.to(wide), k.to(wide), v.to(wide)
    by_key_head = size, k.shape[1], heads // k.shape[1] * queries, -1

    logits = (q.reshape(by_key_head) @ k.mT).view(size, heads, queries, -1) * scores.scale
    if scores.softcap is not None:
        logits = scores.softcap * torch.tanh(logits / scores.softcap)
    if scores.bias is not None:
        logits = logits + scores.bias.to(wide)
    logits = _hide(logits, seen, blind)
    if scores.sinks is None:
        weights = logits.softmax(dim=3)
    else:
        sinks = scores.sinks.to(wide).view(1, heads, 1, 1).expand(size, heads, queries, 1)
        weights = torch.cat([logits, sinks], dim=3).softmax(dim=3)[..., :-1]
    if scores.dropout_p:
        generator = None if q.is_meta else torch.Generator(q.device).manual_seed(scores.seed)
        draws = torch.rand(weights.shape, generator=generator, device=q.device, dtype=wide)
        weights = weights * (draws >= scores.dropout_p) / (1 - scores.dropout_p)
    out = (weights.reshape(by_key_head) @ v).view(size, heads, queries, -1)
    return (out if blind is None else out.masked_fill(blind, 0)).to(dtype)


def _mask(batch: Batch, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The pairs that get weight, and the rows that have none, unless every row sees itself."""

    def make() -> tuple[Tensor, Tensor | None]:
        seen, visibility = lower(batch, "dense"), batch.visibility
        if (visibility.own >= 0).all():
            return seen, None
        return seen, ~seen.any(dim=3, keepdim=True)

    seen, blind = batch.kept("dense mask", make)
    if bias is None:
        return seen, blind
    if (padding := padding_rows(batch)) is not None:
        seen = seen & ~padding  # whose bias may hold anything
    seen = seen & (bias != -torch.inf)
    return seen, ~seen.any(dim=3, keepdim=True)


def _hide(logits: Tensor, seen: Tensor, blind: Tensor | None) -> Tensor:
    """Hides pairs from a softmax. A row that sees nothing gets zeros, since it must not be NaN."""
    logits = logits.where(seen, -torch.inf)
    return logits if blind is None else logits.masked_fill(blind, 0)
