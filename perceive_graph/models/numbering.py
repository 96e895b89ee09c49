"""Position ids for a model: the spec's, with the model's own wherever the spec leaves them open."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.binding.inputs import as_integers, to_host
from perceive_graph.compiler.binding.positions import position_ids
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError


@dataclass(frozen=True)
class Numbering:
    instance: Instance  # the spec's, in which further segments may be `given`
    given: Array  # [B, L] or [axes, B, L]

    def ids(self, batch: Batch) -> Array:
        given_segments = [s.name for s in self.instance.segments.values() if s.positions == "given"]
        return position_ids(self.instance, batch.tokens, dict.fromkeys(given_segments, self.given))


def numbering(model: Any, batch: Batch, inputs: Mapping[str, Any]) -> Numbering:
    instance, tokens = batch.instance, batch.tokens
    given = inputs.get("position_ids")
    if given is None:
        given = _multimodal_ids(model, batch, inputs)
    if given is None:
        return Numbering(instance, tokens.pos)
    if not isinstance(given, Tensor) or given.ndim > 3 or given.shape[-2:] != batch.shape:
        raise BindError(
            f"'position_ids' must be a tensor of shape {list(batch.shape)}, with or without axes "
            "in front"
        )
    ids = as_integers("position_ids", to_host("position_ids", given))
    # Counting would flatten a picture's grid, so a segment that holds one keeps these ids too.
    with_pictures = set()
    if ids.ndim == 3:
        on_grid = (ids != ids[0]).any(axis=0) & tokens.valid
        with_pictures = set(np.broadcast_to(tokens.segment, tokens.shape)[on_grid].tolist())
    instance = _with_given(instance, frozenset(with_pictures))
    takes_ids = any(segment.positions == "given" for segment in instance.segments.values())
    if inputs.get("position_ids") is not None and not takes_ids:
        own = position_ids(batch.instance, tokens, {})
        if ((own != ids) & tokens.valid).any():
            raise BindError(
                "these position_ids differ from the spec's, and no segment has `positions: given`"
            )
    return Numbering(instance, ids)


def _multimodal_ids(model: Any, batch: Batch, inputs: Mapping[str, Any]) -> Tensor | None:
    """The M-RoPE ids of a model that has them, if there are pictures or videos."""
    rope_index = getattr(model.base_model, "get_rope_index", None)
    if rope_index is None:
        return None
    parameters = inspect.signature(rope_index).parameters
    arguments = {name: inputs[name] for name in parameters if inputs.get(name) is not None}
    if not arguments.keys() - {"input_ids", "mm_token_type_ids", "attention_mask"}:
        return None
    for name, parameter in parameters.items():
        required = parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD
        if required and name not in arguments:
            raise BindError(f"the model needs '{name}' to number a picture's tokens")
    valid = batch.valid.to(arguments["input_ids"].device)
    ids: Tensor = rope_index(**arguments | {"attention_mask": valid})[0]
    return ids


@lru_cache(maxsize=256)
def _with_given(instance: Instance, numbers: frozenset[int]) -> Instance:
    definition = instance.definition
    changed = {
        segment.name: replace(segment, positions="given")
        for number, segment in enumerate(definition.segments.values())
        if number in numbers and segment.positions == "count"
    }
    return instance.with_segments(changed) if changed else instance
