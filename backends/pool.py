"""Masked attention pooling: one learned query reads the features that the spec lets it see.

    scores = gates * (embeddings @ query) / sqrt(H)
    pool = (softmax(scores over the visible features) * gates) @ embeddings

Neither form makes a tensor with an embedding for each row and feature.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from perceive_graph.backends.autocast import without_autocast
from perceive_graph.backends.derivatives import first_order
from perceive_graph.plugins import Batch, BindError, chunks

_HOST_CELLS = 2**18  # of the mask, compared at once
_CPU_CELLS = 2**20  # of the gates, pooled at once: they stay in cache, yet fill a matrix product
_SPARSE_SHARE = 1 / 16  # with no more visible in any row, listing the features is quicker


def pool(batch: Batch) -> "Pool":
    """The last token is the query and the others are features, unless the batch was cut."""
    return batch.kept("pool", lambda: Pool(batch))


class Pool:
    """A batch of one item serves any number of rows."""

    def __init__(self, batch: Batch) -> None:
        visibility = batch.visibility
        size, queries, keys = visibility.shape
        if not queries or (batch.query_columns is not None and queries != 1):
            raise BindError(f"pooling takes one query for each item, not {queries}")
        features = keys if batch.key_columns is not None else keys - 1
        seen = np.empty((size, features), bool)
        step = max(1, _HOST_CELLS // max(1, features))
        for items in chunks(0, size, step):
            seen[items] = visibility.tile(items, slice(-1, None), slice(features))[:, 0]
        seen[~visibility.valid[:, -1]] = False
        self._seen = seen
        self.visible = torch.from_numpy(seen).to(batch.device)  # [B, features]
        self._slots = self._few_slots()

    def __call__(
        self, gates: Tensor, embeddings: Tensor, query: Tensor, index: Tensor | None = None
    ) -> Tensor:
        """Pool `gates` [N, D] over `embeddings` [D, H] with `query` [H], giving [N, H].

        With `index` [N, K], the batch's features and `gates` are K slots, and `index` names the
        embedding of each. A hidden slot may hold anything.

        >>> pool = pg.lower(pg.load("feature_pool").bind(feature=5), "pool")
        >>> pool(torch.randn(8, 5), torch.randn(5, 16), torch.randn(16)).shape
        torch.Size([8, 16])
        """
        self._require_fit(gates, embeddings, query, index)
        dtype = torch.promote_types(gates.dtype, embeddings.dtype)
        wide = torch.promote_types(dtype, torch.float32)
        device = gates.device
        with without_autocast(gates):
            embeddings = embeddings.to(wide)
            keys = embeddings @ (query.to(wide) / math.sqrt(len(query)))
            if index is not None:
                visible = self.visible.to(device)
                out = _pool_slots(gates.to(wide), embeddings, keys, index, visible)
            elif self._slots is not None:
                index, visible = (each.to(device).expand(len(gates), -1) for each in self._slots)
                out = _pool_slots(gates.gather(1, index).to(wide), embeddings, keys, index, visible)
            else:
                shown = None if self._seen.all() else self.visible.to(device).expand_as(gates)
                out = _PoolAll.apply(gates, embeddings, keys, shown)
                # A row that sees nothing is zero already, but this also stops its gradient.
                out = out * torch.from_numpy(self._seen.any(axis=1, keepdims=True)).to(device)
        return out.to(dtype)

    def _few_slots(self) -> tuple[Tensor, Tensor] | None:
        """Each row's visible features and which slots they fill, if they are few."""
        size, features = self._seen.shape
        if np.count_nonzero(self._seen) > _SPARSE_SHARE * self._seen.size:
            return None
        item, feature = np.divmod(np.flatnonzero(self._seen), max(1, features))
        counts = np.bincount(item, minlength=size)
        if counts.max(initial=0) > 2 * _SPARSE_SHARE * features:
            return None
        filled = np.arange(counts.max(initial=0)) < counts[:, None]
        index = np.zeros(filled.shape, np.int64)
        index[filled] = feature
        return torch.from_numpy(index), torch.from_numpy(filled)

    def _require_fit(
        self, gates: Tensor, embeddings: Tensor, query: Tensor, index: Tensor | None
    ) -> None:
        size, features = self._seen.shape
        for name, tensor, rank, shape in (
            ("gates", gates, 2, "[N, D]"),
            ("embeddings", embeddings, 2, "[D, H]"),
            ("query", query, 1, "[H]"),
        ):
            if (
                not isinstance(tensor, Tensor)
                or not tensor.is_floating_point()
                or tensor.ndim != rank
            ):
                raise BindError(f"'{name}' must be a floating tensor of shape {shape}")
            if tensor.device != gates.device:
                raise BindError(f"'gates' is on {gates.device}, but '{name}' on {tensor.device}")
        if gates.shape[1] != features or size not in (1, len(gates)):
            rows = "N" if size == 1 else size
            raise BindError(
                f"'gates' must have shape [{rows}, {features}], not {list(gates.shape)}"
            )
        if not len(query) or embeddings.shape[1] != len(query):
            raise BindError(
                f"'query' has {len(query)} numbers and an embedding {embeddings.shape[1]}; "
                "they must be equal and not 0"
            )
        if index is None:
            if len(embeddings) != features:
                raise BindError(
                    f"there are {features} features but {len(embeddings)} embeddings; "
                    "if the features are slots, pass index="
                )
        elif not (
            isinstance(index, Tensor)
            and index.dtype in (torch.int32, torch.int64)
            and (index.shape, index.device) == (gates.shape, gates.device)
        ):
            raise BindError(
                "'index' must be an integer tensor with the shape and device of 'gates'"
            )


def _pool_slots(
    gates: Tensor, embeddings: Tensor, keys: Tensor, index: Tensor, visible: Tensor
) -> Tensor:
    wrong = visible & ((index < 0) | (index >= len(embeddings)))
    if wrong.any():
        row, slot = wrong.nonzero()[0].tolist()
        raise BindError(
            f"slot {slot} of row {row} names feature {int(index[row, slot])}, "
            f"but there are {len(embeddings)} embeddings"
        )
    if not gates.numel() or not len(embeddings):
        return gates[:, :0] * keys[:0] @ embeddings[:0]  # zeros that gradients can pass through
    gates, index = gates.where(visible, 0), index * visible
    scores = gates * keys.index_select(0, index.flatten()).view_as(gates)
    # A row that sees nothing keeps its scores, and its gates of zero make the result zero.
    hidden = ~visible & visible.any(dim=1, keepdim=True)
    weights = scores.masked_fill(hidden, -torch.inf).softmax(dim=1) * gates
    return embedding_bag(index, embeddings, mode="sum", per_sample_weights=weights)


class _PoolAll(torch.autograd.Function):
    """Works a few rows at a time and keeps no [N, D] tensor of its own for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, gates: Tensor, embeddings: Tensor, keys: Tensor, visible: Tensor | None
    ) -> Tensor:
        out = embeddings.new_empty(len(gates), embeddings.shape[1])
        for rows, shown, attention in _attention_by_rows(gates, keys, visible):
            torch.mm(attention.mul_(shown), embeddings, out=out[rows])
        ctx.save_for_backward(gates, embeddings, keys, visible)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gates, embeddings, keys, visible = ctx.saved_tensors
        d_gates = torch.empty_like(gates) if ctx.needs_input_grad[0] else None
        d_embeddings, d_keys = torch.zeros_like(embeddings), torch.zeros_like(keys)
        for rows, shown, attention in _attention_by_rows(gates, keys, visible):
            spare = attention * shown
            d_embeddings.addmm_(spare.T, grad[rows])
            direct = torch.mm(grad[rows], embeddings.T, out=spare).mul_(attention)
            d_scores = direct * shown
            d_scores.addcmul_(attention, d_scores.sum(dim=1, keepdim=True), value=-1)
            if d_gates is not None:
                torch.addcmul(direct, d_scores, keys, out=d_gates[rows])
            d_keys += d_scores.mul_(shown).sum(dim=0)
        return d_gates, d_embeddings, d_keys, None


def _attention_by_rows(
    gates: Tensor, keys: Tensor, visible: Tensor | None
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Rows, their gates with the hidden ones zeroed, and their softmax."""
    step = max(32, _CPU_CELLS // len(keys)) if gates.is_cpu else max(1, len(gates))
    for rows in chunks(0, len(gates), step):
        shown = gates[rows].to(keys.dtype)
        if visible is None:
            scores = shown * keys
        else:
            # Selecting by bits is several times quicker than `where`, and also clears a NaN.
            bits = torch.int64 if keys.dtype == torch.float64 else torch.int32
            keep = visible[rows].view(torch.uint8).to(bits).neg_()
            shown = (shown.view(bits) & keep).view(keys.dtype)
            lowest = keys.new_full((), torch.finfo(keys.dtype).min).view(bits)
            scores = keep.bitwise_not_().bitwise_and_(lowest).view(keys.dtype).addcmul_(shown, keys)
        yield rows, shown, torch.softmax(scores, 1, out=scores)
