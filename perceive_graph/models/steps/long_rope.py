"""LongRoPE changes all frequencies once a sequence is long, so the keys must be computed again."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.conventions import rope_threshold
from perceive_graph.models.growing import Labels
from perceive_graph.models.twins import path_to_decoder
from perceive_graph.models.wrapper import ModelWrapper


class LongRope(NamedTuple):
    threshold: int
    ids: Array | None  # [B, at least L]; None once the model has had other inputs than these

    @classmethod
    def of(cls, masked: ModelWrapper, inputs: Mapping[str, Any]) -> "LongRope | None":
        paths = masked.masking.conventions.adaptive_ropes
        ropes = (path_to_decoder(masked.base)[-1].get_submodule(path) for path in paths)
        thresholds = [rope_threshold(rope) for rope in ropes if "longrope" in str(rope.rope_type)]
        if not thresholds:
            return None
        tensors = {
            name for name, value in inputs.items() if not isinstance(value, int | float | str)
        }
        is_plain = tensors == {"input_ids", "attention_mask"}
        return cls(
            min(thresholds), inputs["input_ids"].numpy(force=True).copy() if is_plain else None
        )

    def reordered(self, items: Array) -> "LongRope":
        return self if self.ids is None else self._replace(ids=self.ids[items])

    def extended(self, new: Array, tokens: Array, is_plain: bool) -> "LongRope":
        if self.ids is None or not is_plain:
            return self._replace(ids=None)
        ids = np.pad(self.ids, ((0, 0), (0, max(0, new.max() + 1 - self.ids.shape[1]))))
        ids[(new >= 0).nonzero()[0], new[new >= 0]] = tokens[new >= 0]
        return self._replace(ids=ids)

    def switches(self, sequence: Labels, new: Array) -> bool:
        """Whether the [B, n] columns `new` take some item past the threshold."""
        last = new.max(axis=1, keepdims=True)
        positions = sequence.positions.reshape(-1, *sequence.batch.shape).max(axis=0)
        tokens, first = sequence.batch.tokens, new[:, :1]
        document = np.broadcast_to(tokens.document, tokens.shape)
        own = tokens.valid & (document == np.take_along_axis(document, first, axis=1))
        is_long = own & (positions >= self.threshold)
        first_long = is_long.argmax(axis=1, keepdims=True)
        return bool(
            (is_long.any(1, keepdims=True) & (first <= first_long) & (first_long <= last)).any()
        )

    def inputs(self, sequence: Labels, device: torch.device) -> dict[str, Tensor]:
        """Those of a prefill of the whole sequence."""
        if self.ids is None:
            raise BindError(
                f"past {self.threshold} tokens LongRoPE needs all keys anew, which works only for "
                "plain token ids; `start` again with the whole sequence"
            )
        ids = torch.tensor(self.ids[:, : sequence.batch.shape[1]], device=device)
        return {"input_ids": ids, "attention_mask": sequence.batch.valid.to(device)}
