"""Next-token targets that skip padding and stop at the end of a document."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.arguments import require_batch
from perceive_graph.compiler.support.errors import BindError

IGNORED = -100


def shift_labels(labels: Tensor, batch: Batch) -> Tensor:
    """[B, L]: the label that each row predicts, which is that of the next valid token.

    Args:
        labels: [B, L], lined up with the tokens, with -100 where there is none.
        batch: It says where padding stands and where documents end.

    >>> from perceive_graph.models import shift_labels
    >>> batch = pg.load("causal").bind(text=torch.tensor([[1, 0, 1]]))
    >>> shift_labels(torch.tensor([[5, 0, 7]]), batch).tolist()
    [[7, -100, -100]]
    """
    require_batch(batch)
    require_tokens("labels", labels, batch)
    items, columns = batch.tokens.valid.nonzero()
    (followers,) = np.nonzero(batch.tokens.pos[items, columns])
    items, rows, targets = items[followers], columns[followers - 1], columns[followers]
    shifted = torch.full_like(labels, IGNORED)
    shifted[items, rows] = labels[items, targets]
    return shifted


def require_tokens(name: str, value: object, batch: Batch, has_width: bool = False) -> None:
    if not isinstance(value, Tensor):
        raise BindError(f"'{name}' must be a tensor, not {type(value).__name__}")
    if value.shape[:2] != batch.shape or value.ndim != (3 if has_width else 2):
        wanted = f"{list(batch.shape)} and a width" if has_width else list(batch.shape)
        raise BindError(
            f"'{name}' must have shape {wanted}, like the batch, not {list(value.shape)}"
        )


def next_token_loss(logits: Tensor, shifted: Tensor, total: Tensor | int | None) -> Tensor:
    """The mean over `total` labels, by default these. The logits may be only the last rows'."""
    skipped = shifted.shape[1] - logits.shape[1]
    if skipped and (shifted[:, :skipped] != IGNORED).any():
        raise BindError(f"logits_to_keep={logits.shape[1]} leaves out rows that predict a label")
    shifted = shifted[:, skipped:].to(logits.device)
    labelled = shifted != IGNORED
    scores = logits[labelled].to(torch.promote_types(logits.dtype, torch.float32))
    loss = cross_entropy(scores, shifted[labelled], reduction="sum")
    return loss / (max(1, len(scores)) if total is None else torch.as_tensor(total).to(loss))
