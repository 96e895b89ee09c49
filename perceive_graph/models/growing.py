"""The labels of a batch that grows. Each item grows from its own last valid token."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.cursor import Row
from perceive_graph.models.numbering import Numbering


class GrowingBatch:
    def __init__(self, spec: Spec, batch: Batch, numbering: Numbering) -> None:
        self.spec, self.batch, self.numbering = spec, batch, numbering
        tokens = batch.tokens
        self.ends: Array = batch.shape[1] - tokens.valid[:, ::-1].argmax(axis=1)

    def reordered(self, items: Array) -> "GrowingBatch":
        labels = {name: values[items] for name, values in self._labels(self.batch.shape[1]).items()}
        return self._bound(labels, self.numbering.given[..., items, :])

    def extended(
        self, rows: list[list[Row]], fields: Mapping[str, Array]
    ) -> tuple["GrowingBatch", Array]:
        """The longer sequence, and the [B, n] columns of the new rows with -1 for a filler."""
        counts = np.array([len(each) for each in rows])
        present = np.arange(counts.max()) < counts[:, None]
        items, steps = present.nonzero()
        new = np.where(present, self.ends[:, None] + np.arange(counts.max()), -1)
        at, length = (items, new[present]), int(new.max(initial=self.ends.max() - 1)) + 1
        flat = [row for each in rows for row in each]
        segments = self.spec.instance.segments

        labels = self._labels(length)
        in_last = labels["valid"] & (labels["document"] == labels["document"][:, -1:])
        labels["valid"][at] = True
        labels["segment"][at] = [self.spec.definition.segment_ids[row.segment] for row in flat]
        labels["index"][at] = [row.index for row in flat]
        for row in flat:
            for name in segments[row.segment].attrs:
                if name in labels and (name not in fields or row.place < 0):
                    raise BindError(
                        f"each token of '{row.segment}' needs its '{name}'; "
                        f"decode with `start`, and pass {name}= to `feed`"
                    )
        for name, values in fields.items():
            labels.setdefault(name, np.zeros(labels["valid"].shape, np.int64))[at] = [
                values[item, row.place] if row.place >= 0 else 0
                for item, row in zip(items, flat, strict=True)
            ]
        given = _resized(self.numbering.given, length)
        # Given ids count on from the largest in the last document, on any axis.
        largest = np.where(in_last, given, 0).reshape(-1, *in_last.shape).max(axis=(0, 2))
        given[..., *at] = largest[items] + 1 + steps
        return self._bound(labels, given), new

    def positions(self, new: Array) -> Array:
        """The position ids of [B, n] columns."""
        ids = self.numbering.ids(self.batch)
        return np.where(new >= 0, ids[..., np.arange(len(new))[:, None], new], 0)

    def _labels(self, length: int) -> dict[str, Array]:
        """The inputs of `bind_tokens`, with plain padding after each item's end."""
        tokens = self.batch.tokens
        names = "segment", "index", "valid", "document"
        columns = {**tokens.fields, **{name: getattr(tokens, name) for name in names}}
        labels = {
            name: _resized(np.broadcast_to(values, tokens.shape), length)
            for name, values in columns.items()
        }
        beyond = np.arange(length) >= self.ends[:, None]
        last = labels["document"][np.arange(len(self.ends)), self.ends - 1]
        np.copyto(labels["document"], last[:, None], where=beyond)
        labels["segment"][beyond] = -1
        return labels

    def _bound(self, labels: dict[str, Array], given: Array) -> "GrowingBatch":
        batch = self.spec.bind_tokens(**labels, device=self.batch.device, unfinished=True)  # type: ignore[arg-type]
        return GrowingBatch(self.spec, batch, replace(self.numbering, given=given))


def _resized(values: Array, length: int) -> Array:
    resized = np.zeros((*values.shape[:-1], length), values.dtype)
    resized[..., : values.shape[-1]] = values[..., :length]
    return resized
