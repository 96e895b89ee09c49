"""The plain path: attention under the whole mask. It honours every field of `Scores`."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from perceive_graph.backends.attention.guard import guarded
from perceive_graph.plugins import Batch, Scores, lower


def attend(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    return guarded(_by_sdpa if fits_sdpa(scores) else _without_sdpa, q, k, v, batch, scores)


def fits_sdpa(scores: Scores) -> bool:
    return scores.softcap is None and scores.sinks is None and not scores.dropout_p


def _by_sdpa(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    seen, blind = _mask(batch, scores.bias)
    size, heads, queries, width = q.shape
    if scores.bias is None:
        mask = batch.kept(("additive mask", q.dtype), lambda: hide(q.new_zeros(()), seen, blind))
    else:
        mask = hide(scores.bias.to(q.dtype), seen, blind)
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
    logits = hide(logits, seen, blind)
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
    seen = seen & (bias != -torch.inf)
    return seen, ~seen.any(dim=3, keepdim=True)


def hide(logits: Tensor, seen: Tensor, blind: Tensor | None) -> Tensor:
    """Hides pairs from a softmax. A row that sees nothing gets zeros, since it must not be NaN."""
    logits = logits.where(seen, -torch.inf)
    return logits if blind is None else logits.masked_fill(blind, 0)
