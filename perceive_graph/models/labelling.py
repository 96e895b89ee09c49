"""Gives token ids their segments."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.label_tokens import label_tokens
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.collate import collate
from perceive_graph.models.rows import collate_rows


class Labelled(NamedTuple):
    batch: Batch
    source: Array | None


class Labelling:
    def __init__(
        self,
        spec: Spec,
        latents: Mapping[str, int],
        markers: Any = None,
        processor: Any = None,
        roles: Any = None,
    ) -> None:
        self.spec, self.latents, self.markers, self.processor = spec, latents, markers, processor

    def label(self, input_ids: Tensor | None, valid: Tensor, document: Tensor | None) -> Labelled:
        labels: Any = torch.zeros(valid.shape, dtype=torch.int64), None, valid, document
        if self.markers is not None and input_ids is not None:
            labels = label_tokens(
                self.spec, input_ids.cpu(), valid=valid, document=document, **self.markers
            )
        elif len(self.spec.segments) > 1:
            raise BindError("'batch' is missing: take it from `collate`, `bind` or `bind_tokens`")
        return Labelled(self.spec.bind_tokens(*labels, unfinished=True), None)

    def collate(self, rows: Any, segments: Mapping[str, Any]) -> dict[str, Any]:
        if rows is None:
            return collate(self.spec, self.latents, segments)
        if segments:
            raise BindError("give collate either rows or keywords, not both")
        return collate_rows(self.spec, self.latents, rows)

    def settings(self) -> dict[str, Any]:
        return {"markers": self.markers}
