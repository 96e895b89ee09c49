"""Reads what a caller hands to `feed` or `draft`."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils.generic import TransformersKwargs

from perceive_graph.compiler.binding.inputs import Inputs, require_known
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.collate import padded
from perceive_graph.models.steps.inputs import Fed
from perceive_graph.models.twins import path_to_decoder
from perceive_graph.models.wrapper import ModelWrapper

_SET_BY_DECODING = """
    input_ids position_ids labels logits_to_keep cache past_key_values use_cache return_dict
"""


def read_fed(
    masked: ModelWrapper, size: int, tokens: Any, given: Mapping[str, Any]
) -> tuple[Array, Array, Fed]:
    """The [B, n] ids, which of them are valid, and the rest. Embeddings have the id 0."""
    inputs = {name: value for name, value in given.items() if value is not None}
    if "segment" in inputs:
        raise BindError("tokens go into the present span; to begin another, call `enter` first")
    if isinstance(tokens, Mapping):
        inputs = {**tokens, **inputs}
        tokens = inputs.pop("input_ids", None)
    mask, embedding = inputs.pop("attention_mask", None), masked.base.get_input_embeddings().weight
    if (tokens is None) == ("inputs_embeds" not in inputs):
        raise BindError("give either tokens or inputs_embeds")
    if tokens is None:
        inputs["inputs_embeds"] = _embeddings(inputs["inputs_embeds"], embedding.shape[-1])
        ids = np.zeros(inputs["inputs_embeds"].shape[:2], np.int64)
        valid = np.ones(ids.shape, bool)
    else:
        table, lengths = padded("tokens", _by_item(tokens))
        ids, valid = table.numpy(force=True), np.arange(table.shape[1]) < np.c_[lengths]
    if len(ids) != size:
        raise BindError(f"there are {size} item(s), but tokens for {len(ids)}")
    if mask is not None:
        valid &= _per_token("attention_mask", mask, ids) != 0

    definition = masked.spec.definition
    names = [*definition.tags, *definition.attrs]
    fields = {name: _per_token(name, inputs.pop(name), ids) for name in names if name in inputs}
    if inputs:
        taken = inspect.signature(masked.base.forward).parameters.keys() - {"kwargs"}
        require_known(masked.spec.instance, inputs, [*names, *taken - {*_SET_BY_DECODING.split()}])
    for name, value in inputs.items():
        if isinstance(value, list) and name.endswith("_ids"):  # a tokenizer's, one for each item
            value = padded(name, value)[0]
        if isinstance(value, Tensor) and not embedding.is_meta:
            inputs[name] = value.to(embedding.device)
    return ids, valid, Fed(ids.shape[1], fields, inputs)


def require_taken(masked: ModelWrapper, inputs: Mapping[str, Any]) -> None:
    """A model's `forward` would ignore a misspelt keyword."""
    models = path_to_decoder(masked.base)
    taken = {name for each in models for name in inspect.signature(each.forward).parameters}
    taken |= TransformersKwargs.__annotations__.keys()
    require_known(masked.spec.instance, inputs, sorted(taken - {"kwargs"}))


def _by_item(tokens: Any) -> Any:
    if isinstance(tokens, list | tuple):
        return [[each] if isinstance(each, int | np.integer) else each for each in tokens]
    return tokens[:, None] if getattr(tokens, "ndim", 0) == 1 else tokens


def _embeddings(value: Any, width: int) -> Tensor:
    is_floating = isinstance(value, Tensor) and torch.is_floating_point(value)
    if not is_floating or value.ndim not in (2, 3) or value.shape[-1] != width:
        raise BindError(
            f"'inputs_embeds' must be a floating tensor, [B, {width}] or [B, n, {width}]"
        )
    embeddings: Tensor = value[:, None] if value.ndim == 2 else value
    return embeddings


def _per_token(name: str, value: Any, ids: Array) -> Array:
    values = Inputs().integers(name, padded(name, value)[0] if isinstance(value, list) else value)
    if values.shape != ids.shape:
        raise BindError(f"'{name}' must have shape {list(ids.shape)}, like the tokens")
    return values
