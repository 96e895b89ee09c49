"""The labels of a batch that grows. Each item grows from its own last valid token."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.cursor import Cursor, Row
from perceive_graph.models.numbering import Numbering

_TOKENS_AHEAD = 32


@dataclass(frozen=True)
class Labels:
    """A sequence's labels, which are bound and numbered when that is first asked for."""

    spec: Spec
    device: torch.device
    numbering: Numbering
    columns: Mapping[str, Any]  # the inputs of `bind_tokens`: [B, L] each, and `index` deeper
    ends: Array  # [B]: one past each item's last valid token

    @cached_property
    def batch(self) -> Batch:
        return self.spec.bind_tokens(**self.columns, device=self.device, unfinished=True)

    @cached_property
    def positions(self) -> Array:
        """The position ids of all columns, as [B, L] or [axes, B, L]."""
        return self.numbering.ids(self.batch)

    def cut(self, ends: Array, length: int) -> "Labels":
        """A copy of `length` columns, with plain padding from each item's end on."""
        columns = {name: _resized(each, length, axis=1) for name, each in self.columns.items()}
        beyond = np.arange(length) >= ends[:, None]
        last = columns["document"][np.arange(len(ends)), ends - 1]
        np.copyto(columns["document"], last[:, None], where=beyond)
        columns["segment"][beyond], columns["valid"][beyond] = -1, False
        given = _resized(self.numbering.given, length, axis=-1)
        numbering = replace(self.numbering, given=given)
        return Labels(self.spec, self.device, numbering, columns, ends)


@dataclass(frozen=True)
class GrowingBatch:
    """Binding is the longest part of a short step, so `labels` may go on with a guess."""

    labels: Labels
    ends: Array  # [B]: one past each item's last token that is no guess

    @classmethod
    def of(cls, spec: Spec, batch: Batch, numbering: Numbering) -> Self:
        tokens = batch.tokens
        ends = batch.shape[1] - tokens.valid[:, ::-1].argmax(axis=1)
        known = {"segment": tokens.segment, "valid": tokens.valid, "document": tokens.document}
        columns = {
            n: np.broadcast_to(each, batch.shape) for n, each in (known | {**tokens.fields}).items()
        }
        indices = np.moveaxis(tokens.indices, 0, -1)
        columns["index"] = np.broadcast_to(indices, (*batch.shape, len(tokens.indices)))
        labels = Labels(spec, batch.device, numbering, columns, ends).cut(ends, batch.shape[1])
        vars(labels)["batch"] = batch  # it is bound already
        return cls(labels, ends)

    @cached_property
    def so_far(self) -> Labels:
        """The labels without the guess."""
        if (self.ends == self.labels.ends).all():
            return self.labels
        return self.labels.cut(self.ends, self.ends.max())

    def reordered(self, items: Array) -> "GrowingBatch":
        old = self.labels
        columns = {name: values[items] for name, values in old.columns.items()}
        numbering = replace(old.numbering, given=old.numbering.given[..., items, :])
        labels = Labels(old.spec, old.device, numbering, columns, old.ends[items])
        return GrowingBatch(labels, self.ends[items])

    def columns_for(self, rows: list[list[Row]]) -> Array:
        """[B, n]: the columns that these rows would take, with -1 for a filler. n is at least 1."""
        steps = np.arange(max(1, *map(len, rows)))
        is_present = steps < np.array([len(each) for each in rows])[:, None]
        return np.where(is_present, self.ends[:, None] + steps, -1)

    def extended(
        self, rows: list[list[Row]], fields: Mapping[str, Array], grid: Array | None = None
    ) -> "GrowingBatch":
        """The sequence with these rows. A `grid` numbers them from 0 on each axis of M-RoPE."""
        ends = self.ends + [len(each) for each in rows]
        if not any(rows) or (not fields and grid is None and self._has_guessed(rows, ends)):
            return GrowingBatch(self.labels, ends)
        flat, new = [row for each in rows for row in each], self.columns_for(rows)
        self._require_attrs(flat, fields)
        labels = self.labels.cut(self.ends, ends.max())
        items, steps = (new >= 0).nonzero()
        columns, at = dict(labels.columns), (items, new[items, steps])

        # Given ids count on from the largest in the last document, on any axis.
        given = labels.numbering.given
        in_last = columns["valid"] & (columns["document"] == columns["document"][:, -1:])
        largest = np.where(in_last, given, 0).reshape(-1, *in_last.shape).max(axis=(0, 2))
        if grid is not None and given.ndim == 2:
            given = np.stack([given] * len(grid))
        given[..., *at] = largest[items] + 1 + (steps if grid is None else grid[:, items, steps])

        columns["valid"][at] = True
        columns["segment"][at] = [labels.spec.definition.segment_ids[row.segment] for row in flat]
        columns["index"][at] = [row.indices for row in flat]
        places = np.array([row.place for row in flat])
        for name, values in fields.items():
            own = columns.setdefault(name, np.zeros(in_last.shape, np.int64))
            own[at] = np.where(places >= 0, values[items, places], 0)
        numbering = replace(labels.numbering, given=given)
        return GrowingBatch(replace(labels, numbering=numbering, columns=columns, ends=ends), ends)

    def with_guess(self, cursors: list[Cursor]) -> "GrowingBatch":
        """Guesses that each item goes on in its span, if that is generated and takes just ids."""
        if (self.ends < self.labels.ends).any():
            return self
        rows = [
            [each.row()] * min(each.room, _TOKENS_AHEAD)
            if each.generates and not each.instance.segments[each.segment].fields
            else []
            for each in cursors
        ]
        return GrowingBatch(self.extended(rows, {}).labels, self.ends)

    def _has_guessed(self, rows: list[list[Row]], ends: Array) -> bool:
        """An item's guess lies in one span, so the labels of its next column are those of all."""
        if (ends > self.labels.ends).any():
            return False
        segment, index = self.labels.columns["segment"], self.labels.columns["index"]
        ids = self.labels.spec.definition.segment_ids
        return all(
            ids[row.segment] == segment[item, end] and row.indices == tuple(index[item, end])
            for item, (own, end) in enumerate(zip(rows, self.ends.tolist(), strict=True))
            for row in own
        )

    def _require_attrs(self, rows: list[Row], fields: Mapping[str, Array]) -> None:
        for row in rows:
            for name in self.labels.spec.instance.segments[row.segment].attrs:
                if name in self.labels.columns and (name not in fields or row.place < 0):
                    raise BindError(
                        f"each token of '{row.segment}' needs its '{name}'; "
                        f"decode with `start`, and pass {name}= to `feed`"
                    )


def _resized(values: Array, length: int, axis: int) -> Array:
    """A copy with `length` columns along an axis, cut or filled with zeros."""
    shape = list(values.shape)
    kept, shape[axis] = min(length, shape[axis]), length
    resized = np.zeros(shape, values.dtype)
    resized.swapaxes(0, axis)[:kept] = values.swapaxes(0, axis)[:kept]
    return resized
