"""The model's own loss, on labels that line up with the rows that predict them.

The model takes the mean over one micro-batch, routers' losses included. Under the Trainer that mean
is then weighted by the micro-batch's share of all labels.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.labels import IGNORED, labelled_tokens, one_per_row, require_tokens

Run = Callable[[Tensor | None], Any]
"""Runs the model with these labels."""


def next_token_loss(run: Run, labels: Tensor, rows: Array, kept: Any, total: Any) -> Any:
    """The model's output. `rows` predict the tokens, and `kept` is `logits_to_keep`."""
    require_tokens("labels", labels, rows.shape)
    if not isinstance(kept, int):
        raise BindError("with labels, logits_to_keep must be a number of last rows")
    skipped = max(0, rows.shape[1] - kept) if kept else 0
    items, rows, columns = labelled_tokens(labels, rows)
    if not len(items):
        return _with_zero_loss(run(None))
    if rows.min() < skipped:
        raise BindError(f"logits_to_keep={kept} leaves out rows that predict a label")
    targets, rows = labels[items, columns], rows - skipped
    firsts = one_per_row(items, rows)
    moved = torch.full_like(labels[:, skipped:], IGNORED)
    moved[items[firsts], rows[firsts] + 1] = targets[firsts]
    outputs = run(moved)
    if len(firsts) < len(items):  # the row of a fork has a label for each branch
        each = token_losses(outputs.logits[items, rows], targets)
        outputs["loss"] = outputs.loss + each.mean() - each[firsts].mean()
    return _weighted(outputs, labels[:, 1:], total)


def aligned_loss(run: Run, labels: Tensor, valid: Tensor, total: Any) -> Any:
    """The output of a model that does not shift its labels, such as a masked LM or a classifier."""
    if not isinstance(labels, Tensor):
        raise BindError(f"'labels' must be a tensor, not {type(labels).__name__}")
    scored = labels
    if labels.shape == valid.shape and not labels.is_floating_point():
        scored = labels.where(valid.to(labels.device), IGNORED)
    if (scored == IGNORED).all():
        return _with_zero_loss(run(None))
    return _weighted(run(scored), labels, total)


def main_output(outputs: Any) -> Tensor:
    """The logits, or what a model has in their place."""
    found: Tensor = outputs["logits"] if "logits" in outputs else outputs[0]
    return found


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return cross_entropy(scores, targets.to(scores.device), reduction="none")


def require_plain_shift(rows: Array) -> None:
    """A loss that keeps the labels to itself pairs each with the row to its left."""
    if ((rows >= 0) & (rows != np.arange(rows.shape[1]) - 1)).any():
        raise BindError(
            "the Trainer kept the labels for a loss of its own (label smoothing or "
            "compute_loss_func), which would pair them with the wrong rows across this batch's "
            "padding or forks; collate rows, or override compute_loss and use shift_labels"
        )


def share_of(counted: Tensor, total: Any) -> float:
    """`counted` are the labels as the Trainer counts them, even those that nothing predicts."""
    return 1.0 if total is None else int((counted != IGNORED).sum()) / max(float(total), 1e-9)


def _weighted(outputs: Any, counted: Tensor, total: Any) -> Any:
    if outputs.get("loss") is None:
        raise BindError("this model gives no loss, so it takes no labels")
    outputs["loss"] = outputs.loss * share_of(counted, total)
    return outputs


def _with_zero_loss(outputs: Any) -> Any:
    """A mean over no label would be NaN. This has a graph, so that DDP gets its gradients."""
    return type(outputs)(loss=main_output(outputs)[..., :0].sum().float(), **outputs)
