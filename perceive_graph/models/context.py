"""The token ids that logits processors and stopping criteria read.

A repetition penalty makes a token depend on the ids that it is shown, whatever the mask hides.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceive_graph.compiler.analysis.liveness import in_last_document
from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.ir.definition import LATER, Definition
from perceive_graph.compiler.ir.expr import operands
from perceive_graph.compiler.support.arrays import Array

# Those of transformers that read no more of the ids than their number.
_READ_NO_IDS = """
    EpsilonLogitsWarper EtaLogitsWarper MinPLogitsWarper TemperatureLogitsWarper TopKLogitsWarper
    TopPLogitsWarper TypicalLogitsWarper InfNanRemoveLogitsProcessor LogitNormalization
    MinLengthLogitsProcessor MinNewTokensLengthLogitsProcessor SuppressTokensLogitsProcessor
"""


def could_leak(definition: Definition, processors: Any) -> bool:
    """Whether showing these processors all earlier tokens might break a check."""
    if all(type(each).__name__ in _READ_NO_IDS.split() for each in processors):
        return False
    return any(
        check.sampling and LATER not in operands("all", check.where) for check in definition.checks
    )


def text_of(batch: Batch, latents: Collection[str], ids: Tensor) -> Tensor:
    """Each item's real tokens, with no gaps, on the right."""
    return _to_the_right(ids, _real(batch, latents))


def visible_text(batch: Batch, newest: Array, latents: Collection[str], text: Tensor) -> Tensor:
    """The text, less what the token in the [B, 1] columns `newest` sees in no layer."""
    kinds = batch.instance.definition.mask_kinds
    rows = (batch.layer(kind).visibility.of_queries(newest) for kind in kinds)
    seen = np.logical_or.reduce([each.tile(slice(None), slice(None))[:, 0] for each in rows])
    real = _real(batch, latents) & (np.arange(batch.shape[1]) < newest)
    shown = np.zeros(text.shape, bool)
    shown[np.arange(text.shape[1])[::-1] < real.sum(axis=1, keepdims=True)] = seen[real]
    return _to_the_right(text, shown)


def _real(batch: Batch, latents: Collection[str]) -> Array:
    """The tokens of each item's last document, less padding and latents."""
    tokens, ids = batch.tokens, batch.instance.definition.segment_ids
    is_latent = np.isin(tokens.segment, [ids[name] for name in latents])
    real: Array = in_last_document(tokens) & ~is_latent
    return real


def _to_the_right(ids: Tensor, kept: Array) -> Tensor:
    """The kept ids, moved to the right. The first one fills the left, and adds no new id."""
    keep = torch.from_numpy(kept).to(ids.device)
    ids = ids.where(keep, 0)
    first = ids.gather(1, keep.int().argmax(dim=1, keepdim=True))
    return ids.where(keep, first).gather(1, keep.int().argsort(dim=1, stable=True))
