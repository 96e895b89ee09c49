"""Which row predicts which token: across padding, within a document, and along a branch."""

import numpy as np
import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.arguments import require_batch
from perceive_graph.compiler.support.arrays import Array, chunks
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.compiler.support.untraced import untraced
from perceive_graph.models.windows import forks

IGNORED = -100
_CELLS_AT_ONCE = 2**22


def shift_labels(labels: Tensor, batch: Batch) -> Tensor:
    """[B, L]: the label that each row predicts, which is that of the next valid token.

    The first token of a branch is predicted by the row at which it forks.

    Args:
        labels: [B, L], lined up with the tokens, with -100 where there is none.
        batch: It says where padding stands and where documents end.

    >>> from perceive_graph.models import shift_labels
    >>> batch = pg.load("causal").bind(text=torch.tensor([[1, 0, 1]]))
    >>> shift_labels(torch.tensor([[5, 0, 7]]), batch).tolist()
    [[7, -100, -100]]
    """
    require_batch(batch)
    require_tokens("labels", labels, batch.shape)
    items, rows, columns = labelled_tokens(labels, predictors(batch))
    if len(one_per_row(items, rows)) < len(rows):
        raise BindError(
            "one row predicts the first token of several branches, which a label per row cannot "
            "say; give the labels to the model, or move the prompt's last token into each branch"
        )
    shifted = torch.full_like(labels, IGNORED)
    shifted[items, rows] = labels[items, columns]
    return shifted


@untraced
def labelled_tokens(labels: Tensor, rows: Array) -> tuple[Array, Array, Array]:
    """The item, the predicting row and the column of each token that has a label and such a row."""
    items, columns = ((labels != IGNORED).numpy(force=True) & (rows >= 0)).nonzero()
    return items, rows[items, columns], columns


@untraced
def one_per_row(items: Array, rows: Array) -> Array:
    """The numbers of the tokens that are the first to be predicted by their row."""
    firsts: Array = np.unique(items * (rows.max(initial=0) + 1) + rows, return_index=True)[1]
    return firsts


def predictors(batch: Batch) -> Array:
    """[B, L]: the column of the row that predicts each token, or -1 if none does."""
    return batch.kept("predictors", lambda: _predictors(batch))


def _predictors(batch: Batch) -> Array:
    tokens, length = batch.tokens, batch.shape[1]
    rows = np.full(batch.shape, -1)
    rows[:, 1:] = np.maximum.accumulate(np.where(tokens.valid, np.arange(length), -1), axis=1)[
        :, :-1
    ]
    rows[~tokens.valid | (tokens.pos == 0)] = -1
    segments = batch.instance.segments.values()
    if not any(map(forks, segments)):
        return rows
    # At a fork, the row before belongs to another branch. The last one that is seen counts.
    segment = np.broadcast_to(tokens.segment, batch.shape)
    forking = np.array([*map(forks, segments), False])[segment]
    is_numbered = np.array([*(not isinstance(s.positions, str) for s in segments), False])[segment]
    after_fork = forking | np.take_along_axis(forking, rows, axis=1)
    suspect = (rows >= 0) & after_fork & ((tokens.offset == 0) | is_numbered)
    (columns,) = suspect.any(axis=0).nonzero()
    for some in chunks(0, len(columns), max(1, _CELLS_AT_ONCE // max(1, rows.size))):
        at = columns[some]
        seen = seen_in_any_mask(batch, at[None]) & (np.arange(length) < at[:, None])
        last = np.where(seen.any(axis=2), length - 1 - seen[..., ::-1].argmax(axis=2), -1)
        rows[:, at] = np.where(suspect[:, at], last, rows[:, at])
    return rows


def seen_in_any_mask(batch: Batch, columns: Array) -> Array:
    """Bool [B, n, L]: what the rows in these [B, n] columns see in some layer and head."""
    kinds = batch.instance.definition.kinds
    masks = (batch.layer(kind.layer).head(kind.head).visibility for kind in kinds)
    tiles = [mask.of_queries(columns).tile(slice(None), slice(None)) for mask in masks]
    seen: Array = np.logical_or.reduce(tiles)
    return seen


def require_tokens(
    name: str, value: object, shape: tuple[int, ...], has_width: bool = False
) -> None:
    if not isinstance(value, Tensor):
        raise BindError(f"'{name}' must be a tensor, not {type(value).__name__}")
    if value.shape[:2] != shape or value.ndim != (3 if has_width else 2):
        wanted = f"{list(shape)} and a width" if has_width else list(shape)
        raise BindError(
            f"'{name}' must have shape {wanted}, like the batch, not {list(value.shape)}"
        )
