"""The tokens that a cache has had, and whether a batch and a step go on from them."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.ir.definition import MaskKind
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.lowering.visibility import Visibility
from perceive_graph.compiler.support.arrays import Array, chunks
from perceive_graph.compiler.support.errors import BindError

_CELLS_AT_ONCE = 2**22


class History(NamedTuple):
    instance: Instance
    layer_kind: str | None
    labels: dict[str, Array]  # [B, L] each, by what messages call them
    ends: Array  # [B]: one past the column of each item's last token so far

    @property
    def length(self) -> int:
        """That of the latest batch."""
        return int(self.labels["padding"].shape[1])

    def reordered(self, items: Array) -> "History":
        labels = {name: values[items] for name, values in self.labels.items()}
        return self._replace(labels=labels, ends=self.ends[items])


def extended(before: History | None, batch: Batch, new: Array) -> History:
    """The history after a step. `new` is [B, n]: the columns of its valid tokens, and else -1."""
    labels = batch.kept("labels", lambda: _labels(batch))
    starts = np.zeros(len(new), np.int64) if before is None else before.ends
    # A batch that the step before came from has been compared, and checked at that step's end.
    is_other_batch = before is not None and before.labels is not labels
    if before is not None and is_other_batch:
        _require_same_spec(before, batch)
        _require_same_labels(before, labels)
    ends = np.maximum(starts, new.max(axis=1) + 1)
    _require_next(batch, starts, ends, new)
    for layer, head in _kinds_that_may_see_ahead(batch.instance):
        visibility = batch.layer(layer).head(head).visibility
        if is_other_batch:
            _require_no_edge_across(visibility, starts)
        _require_no_edge_across(visibility, ends)
    return History(batch.instance, batch.layer_kind, labels, ends)


@lru_cache(maxsize=256)
def _kinds_that_may_see_ahead(instance: Instance) -> list[MaskKind]:
    kinds = instance.definition.kinds
    return [kind for kind in kinds if not all(each.causal for each in instance.clauses(*kind))]


def _labels(batch: Batch) -> dict[str, Array]:
    """Copies of all that is known of each token. `pos` shows where documents begin."""
    tokens = batch.tokens
    known = {"segment": tokens.segment, "span index": tokens.indices[0], "document": tokens.pos}
    known |= {f"index[{n}]": each for n, each in enumerate(tokens.indices[1:], start=1)}
    known |= {f"'{name}'": values for name, values in tokens.fields.items()}
    of_valid = {name: np.where(tokens.valid, values, 0) for name, values in known.items()}
    return {"padding": ~tokens.valid, **of_valid}


def _require_same_spec(before: History, batch: Batch) -> None:
    """Keys were dropped by what one spec can see, but it may have been loaded again."""
    old, new = before.instance, batch.instance
    if old is not new and old.meaning != new.meaning:
        if old.definition.name == new.definition.name and old.params != new.params:
            raise BindError(
                f"the cache has had the params {dict(old.params)}, but the batch has "
                f"{dict(new.params)}"
            )
        names = f"'{old.definition.name}' and now '{new.definition.name}'"
        raise BindError(f"the batch has another spec than the cache has had: {names}")
    if before.layer_kind != batch.layer_kind:
        raise BindError(
            f"this layer of the cache is of the kind '{before.layer_kind}', "
            f"not '{batch.layer_kind}'"
        )


def _require_same_labels(before: History, labels: dict[str, Array]) -> None:
    size, length = labels["padding"].shape
    if size != len(before.ends):
        raise BindError(f"the cache has {len(before.ends)} item(s), but the batch has {size}")
    width = before.ends.max()
    if length < width:
        raise BindError(f"the cache has had {width} columns, but the batch has only {length}")
    had = np.arange(width) < before.ends[:, None]
    for name in [name for name in labels if name in before.labels]:
        differs = (labels[name][:, :width] != before.labels[name][:, :width]) & had
        if differs.any():
            item, column = np.argwhere(differs)[0]
            raise BindError(
                f"item {item}: the batch and the cache disagree on the {name} of column {column}; "
                "tokens that the cache has had must keep their columns and labels"
            )


def _require_next(batch: Batch, starts: Array, ends: Array, new: Array) -> None:
    """The step must hold just the valid tokens between `starts` and `ends`."""
    items, counts = np.arange(len(new)), batch.tokens.valid_before
    had, arriving = counts[items, starts], new >= 0
    wrong = counts[items, ends] - had != arriving.sum(axis=1)
    wrong |= (arriving & (new < starts[:, None])).any(axis=1)
    if wrong.any():
        item = wrong.argmax()
        raise BindError(
            f"item {item}: the cache has had {had[item]} of the batch's {counts[item, -1]} valid "
            "tokens, and a step must hold those that come next"
        )


def _require_no_edge_across(visibility: Visibility, cuts: Array) -> None:
    """No valid token before an item's cut may see one from the cut on."""
    size, _, length = visibility.shape
    first, cut = int(cuts.min()), cuts[:, None]
    if first == length:
        return
    later = np.arange(first, length) >= cut
    earlier = (np.arange(length) < cut) & visibility.valid
    suspects = np.zeros((size, length), bool)
    for lane in visibility.lanes:
        if (reaches_past := (lane.stop > cut) & earlier).any():
            later_bits = np.bitwise_or.reduce(lane.bits[:, first:], 1, where=later, keepdims=True)
            suspects |= reaches_past & (lane.wants & later_bits != 0)
    rows = np.flatnonzero(suspects.any(axis=0))
    for some in chunks(0, len(rows), _CELLS_AT_ONCE // later.size):
        seen = visibility.tile(slice(None), rows[some], slice(first, None)) & later[:, None]
        crossing = seen.any(axis=2) & earlier[:, rows[some]]
        if crossing.any():
            item, row = np.argwhere(crossing)[0]
            raise BindError(
                f"item {item}: token {rows[some][row]} sees a token of a later step, so the two "
                "must come in one step"
            )
