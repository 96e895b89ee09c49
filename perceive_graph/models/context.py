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
from perceive_graph.models.inputs import Read
from perceive_graph.models.labels import seen_in_any_mask
from perceive_graph.models.masking import own_columns
from perceive_graph.models.sampling import checks_on_sampling

# Those of transformers that read no more of the ids than their number.
_READ_NO_IDS = """
    EpsilonLogitsWarper EtaLogitsWarper MinPLogitsWarper TemperatureLogitsWarper TopKLogitsWarper
    TopPLogitsWarper TypicalLogitsWarper InfNanRemoveLogitsProcessor LogitNormalization
    MinLengthLogitsProcessor MinNewTokensLengthLogitsProcessor SuppressTokensLogitsProcessor
"""


def guards_the_past(definition: Definition) -> bool:
    """Whether some check says that a token must not depend on an earlier one."""
    checks = checks_on_sampling(definition)
    return any(LATER not in operands("all", check.where) for check in checks)


def reads_ids(processors: Any) -> bool:
    return any(type(each).__name__ not in _READ_NO_IDS.split() for each in processors)


def text_of(read: Read, latents: Collection[str], ids: Tensor, with_padding: bool) -> Tensor:
    """Each item's real tokens, with no gaps, on the right.

    `with_padding` leaves the padding on their left in place, as transformers does.
    """
    own = own_columns(read)
    real = np.take_along_axis(_real(read.batch, latents), own, axis=1) & (own >= 0)
    text = _to_the_right(ids, real)
    if not with_padding:
        return text
    has_begun = read.inputs["attention_mask"].cumsum(dim=1) > 0
    return text.where(has_begun.to(text.device), ids)


def visible_text(batch: Batch, newest: Array, latents: Collection[str], text: Tensor) -> Tensor:
    """The text, less what the token in the [B, 1] columns `newest` sees in no layer."""
    real = _real(batch, latents) & (np.arange(batch.shape[1]) < newest)
    seen = seen_in_any_mask(batch, newest)[:, 0] & real
    on_the_right = np.take_along_axis(seen, real.argsort(axis=1, kind="stable"), axis=1)
    width = text.shape[1]
    return _to_the_right(text, np.pad(on_the_right, ((0, 0), (width, 0)))[:, batch.shape[1] :])


def _real(batch: Batch, latents: Collection[str]) -> Array:
    """The tokens of each item's last document, less padding and latents."""
    tokens, ids = batch.tokens, batch.instance.definition.segment_ids
    is_latent = np.isin(tokens.segment, [ids[name] for name in latents])
    real: Array = in_last_document(tokens) & ~is_latent
    return real


def _to_the_right(ids: Tensor, kept: Array) -> Tensor:
    """The kept ids, moved to the right. The first one fills the left, and adds no new id."""
    if kept.all():
        return ids
    keep = torch.from_numpy(kept).to(ids.device)
    ids = ids.where(keep, 0)
    first = ids.gather(1, keep.int().argmax(dim=1, keepdim=True))
    return ids.where(keep, first).gather(1, keep.int().argsort(dim=1, stable=True))
