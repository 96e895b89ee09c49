"""Reads the keywords of a call: its tokens, their padding and documents, and their batch."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.labelling import Labelling
from perceive_graph.models.labels import require_tokens
from perceive_graph.models.splittable import SplittableBatch

_NOT_TAKEN = {
    "past_key_values": "`generate` and `start` keep a cache of their own",
    "cache": "`generate` and `start` keep a cache of their own",
    "use_cache": "`generate` and `start` keep a cache of their own",
    "encoder_hidden_states": "cross-attention lies outside the mask",
}


class Read(NamedTuple):
    batch: Batch
    inputs: dict[str, Any]  # in the caller's shape, with a bool `attention_mask`
    source: Array | None  # as in `Labelled`


def read_inputs(
    spec: Spec, labelling: Labelling, first_position: int, device: Any, given: dict[str, Any]
) -> Read:
    inputs = {name: _on(device, value) for name, value in given.items() if value is not None}
    for name, reason in _NOT_TAKEN.items():
        if inputs.pop(name, False) is not False:
            raise BindError(f"'{name}' cannot be used under a spec: {reason}")
    if "is_causal" in inputs:
        raise BindError("'is_causal' cannot be used under a spec, whose rules decide that")
    batch = inputs.pop("batch", None)
    batch = batch.bound if isinstance(batch, SplittableBatch) else batch
    if isinstance(inputs.get("input_ids"), Batch):
        raise BindError("the arguments are (input_ids, batch), in that order")
    name = "inputs_embeds" if "inputs_embeds" in inputs else "input_ids"
    tokens = inputs.get(name)
    if batch is not None:
        _require_batch_of(spec, batch)
    elif getattr(tokens, "ndim", 2) < 2:
        raise BindError(f"'{name}' must have a row for each item")
    shape = tuple(getattr(tokens, "shape", ()))[:2] if batch is None else batch.shape
    require_tokens(name, tokens, shape, has_width=name == "inputs_embeds")
    assert isinstance(tokens, Tensor)
    valid = _valid(inputs.get("attention_mask"), shape)
    if "position_ids" in inputs:
        inputs["position_ids"] = _per_item(inputs["position_ids"], shape)

    source = None
    if batch is None:
        valid = torch.ones(shape, dtype=torch.bool) if valid is None else valid
        document = _documents(inputs, valid.cpu(), first_position)
        batch, source = labelling.label(inputs.get("input_ids"), valid.cpu(), document)
    elif valid is None:
        valid = batch.valid
    elif not valid.cpu().equal(batch.valid.cpu()):
        raise BindError("'attention_mask' differs from the padding that the batch was bound to")
    return Read(batch, inputs | {"attention_mask": valid.to(tokens.device)}, source)


def _on(device: torch.device, value: Any) -> Any:
    # A model on the meta device has hooks that fetch its weights and place its inputs.
    return value.to(device) if isinstance(value, Tensor) and device.type != "meta" else value


def _require_batch_of(spec: Spec, batch: object) -> None:
    if not isinstance(batch, Batch):
        raise BindError(
            f"'batch' must come from `collate`, `bind` or `bind_tokens`, and is a "
            f"{type(batch).__name__}; give attention_mask= and others by name"
        )
    batch.require_whole("a model")
    if batch.layer_kind or batch.head_kind:
        raise BindError("a model takes the whole batch, not that of one layer or head")
    if batch.instance is not spec.instance and batch.instance.meaning != spec.instance.meaning:
        raise BindError(f"the batch was bound by another spec or at other params than {spec!r}")


def _valid(mask: Any, shape: tuple[int, ...]) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.shape != shape:
        raise BindError(
            f"'attention_mask' must be a tensor of shape {list(shape)}: it marks padding, and the "
            "spec decides the rest"
        )
    if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
        raise BindError("'attention_mask' must hold 0 and 1; packed documents go by position_ids")
    return mask.bool()


def _per_item(ids: Any, shape: tuple[int, ...]) -> Tensor:
    fits = isinstance(ids, Tensor) and 1 <= ids.ndim <= 3 and ids.shape[-1] == shape[1]
    if not fits or (ids.ndim > 1 and ids.shape[-2] not in (1, shape[0])):
        raise BindError(
            f"'position_ids' must be a tensor of shape {list(shape)}, with or without axes in front"
        )
    expanded: Tensor = ids.expand(*ids.shape[:-2], *shape)
    return expanded


def _documents(inputs: dict[str, Any], valid: Tensor, first_position: int) -> Tensor | None:
    """Packed documents, each of which begins where the position ids begin again.

    Ids that do no more than count each document's tokens leave `inputs`, so that the spec's apply.
    """
    if "position_ids" not in inputs:
        for name in "cu_seq_lens_q", "seq_idx":
            if name in inputs:
                raise BindError(f"'{name}' needs position_ids that begin again in each document")
        return None
    ids, is_valid = inputs["position_ids"].numpy(force=True), valid.numpy()
    ids = ids.reshape(-1, *valid.shape)
    first = 0 if (ids[:, is_valid] == 0).any() else first_position
    opens = (ids == first).all(axis=0) & is_valid
    earlier = is_valid.cumsum(axis=1) - is_valid
    counted = earlier - np.maximum.accumulate(np.where(opens, earlier, 0), axis=1)
    if (ids == counted + first)[:, is_valid].all():
        del inputs["position_ids"]
    later = opens & (earlier > 0)
    return torch.from_numpy(later.cumsum(axis=1)) if later.any() else None
