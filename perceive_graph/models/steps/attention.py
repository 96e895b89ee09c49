"""What each layer of a model calls in one pass with a key cache."""

import weakref
from typing import Any

import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.runtime.attention import attend
from perceive_graph.runtime.cache.cache import KeyCache
from perceive_graph.runtime.weights import attend_with_weights


class CachedAttention:
    """The pass is a draft of the cache, to be committed afterwards.

    Args:
        cache: It holds the earlier rows.
        owners: For each layer that uses another's keys, as in Gemma 4, that other. A prefill
            fills it in.
        backend: The attention path.
        weights: Whether layers return their attention weights too.
        step: `queries` and `parents` for the cache, or nothing in a prefill.
    """

    def __init__(
        self, cache: KeyCache, owners: dict[int, int], backend: str, weights: bool, **step: Any
    ) -> None:
        self._cache, self._owners, self._backend, self._weights = cache, owners, backend, weights
        self._step = step
        self._needs_gradients = cache.gradients and torch.is_grad_enabled()
        self._before = cache.fork() if cache.gradients else None
        self._keys: list[tuple[int, Batch, weakref.ref[Tensor], weakref.ref[Tensor]]] = []
        # A prefill has nothing to go back to, so it frees its dead keys layer by layer.
        self.commits = not step and not cache.gradients

    def finish(self) -> None:
        """Checkpointing may run layers again in the backward pass, on the cache as it was."""
        if self._before is not None:
            self._cache = self._before

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, layer: int, **options: Any
    ) -> Any:
        if self._needs_gradients and not torch.is_grad_enabled():
            raise BindError("gradients cannot flow through the cache with use_reentrant=True")
        if not self._step and self._shares_keys(layer, batch.layer(layer), k, v):
            if self._weights:
                return attend_with_weights(q, k, v, batch, layer=layer, **options)
            return attend(q, k, v, batch, self._backend, layer=layer, **options)
        options |= {"layer": self._owners.get(layer, layer), "weights": self._weights}
        return self._cache.attend(
            q, k, v, batch, self._backend, commit=self.commits, **self._step, **options
        )

    def _shares_keys(self, layer: int, view: Batch, k: Tensor, v: Tensor) -> bool:
        """Whether an earlier layer had the very same tensors, under the same mask."""
        for owner, own_view, own_k, own_v in self._keys:
            if owner < layer and own_view is view and own_k() is k and own_v() is v:
                self._owners[layer] = owner
        if layer not in self._owners:
            self._keys.append((layer, view, weakref.ref(k), weakref.ref(v)))
        return layer in self._owners
