"""The labels of a batch that grows. Each item grows from its own last valid token."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.cursor import Row
from perceive_graph.models.numbering import Numbering


@dataclass(frozen=True)
class GrowingBatch:
    spec: Spec
    batch: Batch
    numbering: Numbering
    labels: Mapping[str, Array]  # the inputs of `bind_tokens`, [B, L] each and `index` deeper
    ends: Array  # [B]: one past each item's last valid token
    next_given: Array  # [B]: given position ids count on from the last document's largest

    @classmethod
    def of(cls, spec: Spec, batch: Batch, numbering: Numbering) -> Self:
        tokens, (size, length) = batch.tokens, batch.shape
        ends = length - tokens.valid[:, ::-1].argmax(axis=1)
        columns = {"segment": tokens.segment, "valid": tokens.valid, "document": tokens.document}
        labels = {
            name: np.broadcast_to(values, tokens.shape).copy()
            for name, values in (columns | dict(tokens.fields)).items()
        }
        indices = np.moveaxis(tokens.indices, 0, -1)
        labels["index"] = np.broadcast_to(indices, (size, length, len(tokens.indices)))
        beyond, last = np.arange(length) >= ends[:, None], labels["document"][range(size), ends - 1]
        np.copyto(labels["document"], last[:, None], where=beyond)
        labels["segment"][beyond] = -1
        in_last = tokens.valid & (labels["document"] == last[:, None])
        given = np.where(in_last, numbering.given, 0).reshape(-1, size, length)
        return cls(spec, batch, numbering, labels, ends, given.max(axis=(0, 2)) + 1)

    @cached_property
    def positions(self) -> Array:
        """The position ids of all columns, as [B, L] or [axes, B, L]."""
        return self.numbering.ids(self.batch)

    def reordered(self, items: Array) -> "GrowingBatch":
        labels = {name: values[items] for name, values in self.labels.items()}
        given = self.numbering.given[..., items, :]
        return self._bound(labels, given, self.ends[items], self.next_given[items])

    def columns_for(self, rows: list[list[Row]]) -> Array:
        """[B, n]: the columns that these rows would take, with -1 for a filler. n is at least 1."""
        steps = np.arange(max(1, *map(len, rows)))
        is_present = steps < np.array([len(each) for each in rows])[:, None]
        return np.where(is_present, self.ends[:, None] + steps, -1)

    def extended(
        self, rows: list[list[Row]], fields: Mapping[str, Array], grid: Array | None = None
    ) -> "GrowingBatch":
        """The sequence with these rows. A `grid` numbers them from 0 on each axis of M-RoPE."""
        flat = [row for each in rows for row in each]
        if not flat:
            return self
        new = self.columns_for(rows)
        items, steps = (new >= 0).nonzero()
        at, ends = (items, new[items, steps]), np.maximum(self.ends, new.max(axis=1) + 1)
        length = int(ends.max())
        labels = {name: _resized(values, length, axis=1) for name, values in self.labels.items()}
        labels["segment"][:, self.batch.shape[1] :] = -1
        labels["document"][:, self.batch.shape[1] :] = self.labels["document"][:, -1:]
        labels["valid"][at] = True
        labels["segment"][at] = [self.spec.definition.segment_ids[row.segment] for row in flat]
        labels["index"][at] = [row.indices for row in flat]
        self._require_attrs(flat, fields)
        places = np.array([row.place for row in flat])
        for name, values in fields.items():
            own = labels.setdefault(name, np.zeros(labels["valid"].shape, np.int64))
            own[at] = np.where(places >= 0, values[items, places], 0)

        given = _resized(self.numbering.given, length, axis=-1)
        if grid is not None and given.ndim == 2:
            given = np.stack([given] * len(grid))
        ids = self.next_given[items] + (steps if grid is None else grid[:, items, steps])
        given[..., *at], next_given = ids, self.next_given.copy()
        np.maximum.at(next_given, items, np.atleast_2d(ids).max(axis=0) + 1)
        return self._bound(labels, given, ends, next_given)

    def _require_attrs(self, rows: list[Row], fields: Mapping[str, Array]) -> None:
        for row in rows:
            for name in self.spec.instance.segments[row.segment].attrs:
                if name in self.labels and (name not in fields or row.place < 0):
                    raise BindError(
                        f"each token of '{row.segment}' needs its '{name}'; "
                        f"decode with `start`, and pass {name}= to `feed`"
                    )

    def _bound(
        self, labels: dict[str, Any], given: Array, ends: Array, next_given: Array
    ) -> "GrowingBatch":
        batch = self.spec.bind_tokens(**labels, device=self.batch.device, unfinished=True)
        numbering = replace(self.numbering, given=given)
        return GrowingBatch(self.spec, batch, numbering, labels, ends, next_given)


def _resized(values: Array, length: int, axis: int) -> Array:
    """A copy with `length` columns along an axis, cut or filled with zeros."""
    shape = list(values.shape)
    kept, shape[axis] = min(length, shape[axis]), length
    resized = np.zeros(shape, values.dtype)
    resized.swapaxes(0, axis)[:kept] = values.swapaxes(0, axis)[:kept]
    return resized
