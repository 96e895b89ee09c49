"""What a model derives from a token's place, made to follow the spec's position ids."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from perceive_graph.compiler.support.errors import BindError
from perceive_graph.compiler.support.untraced import untraced
from perceive_graph.models.call import Call, current
from perceive_graph.models.windows import forks


class Conventions:
    """Those of one decoder."""

    def __init__(self, decoder: nn.Module, embedding: nn.Module) -> None:
        tables = [
            module
            for name, module in decoder.named_modules()
            if isinstance(module, nn.Embedding)
            and module is not embedding
            and name.rpartition(".")[2] in ("wpe", "position_embeddings", "embed_positions")
        ]
        self.first_position = 0
        self.most_positions: int | None = None
        for table in tables:
            # As in RoBERTa, a table with a row for padding numbers tokens from the row after it.
            if table.padding_idx is not None and type(table) is nn.Embedding:
                self.first_position = table.padding_idx + 1
            offset = getattr(table, "offset", self.first_position)
            self.most_positions = table.num_embeddings - offset
        self.adaptive_ropes = [name for name, module in decoder.named_modules() if _adapts(module)]

    def position_ids(self, positions: Tensor) -> Tensor:
        # A table of learned positions would fail with a bare index error, or stop a GPU.
        most = self.most_positions
        if most is not None and positions.numel() and (largest := int(positions.max())) >= most:
            raise BindError(f"the spec gives a position id of {largest}, but the model has {most}")
        return positions + self.first_position


def _adapts(module: nn.Module) -> bool:
    return any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope"))


def rope_threshold(rope: Any) -> int:
    """The longest sequence for which a RoPE that adapts to length keeps its first frequencies."""
    parameters = rope.config.rope_parameters
    kinds = [parameters, *(each for each in parameters.values() if isinstance(each, dict))]
    limits = [each.get("original_max_position_embeddings") for each in kinds]
    return int(min([rope.config.max_position_embeddings, *filter(None, limits)]))


@untraced
def rope_by_document(call: Call, rope: Any, args: Any, keywords: Any, output: Any) -> Any:
    """A forward hook, under which each document's own length sets its frequencies."""
    if current.get() is not call:
        return None
    ids = keywords["position_ids"] if "position_ids" in keywords else args[1]

    def run(ids: Tensor) -> Any:
        if "position_ids" in keywords:
            return rope.forward(*args, **keywords | {"position_ids": ids})
        return rope.forward(args[0], ids, *args[2:], **keywords)

    for rows in _rows_by_length(call, rope_threshold(rope)):
        chosen = torch.from_numpy(rows).to(ids.device)
        # Dynamic RoPE keeps the longest length until it sees a short one.
        run(torch.zeros_like(ids))
        own = run(ids * chosen)
        if isinstance(own, Tensor):
            output = own.where(chosen[..., None], output)
        else:
            pairs = zip(own, output, strict=True)
            output = tuple(new.where(chosen[..., None], old) for new, old in pairs)
    return output


def _rows_by_length(call: Call, threshold: int) -> Iterator[np.ndarray[Any, Any]]:
    """The rows of the documents that are short enough, and then those of each greater length."""
    valid = call.at_rows(call.batch.tokens.valid)
    if call.columns is not None:
        valid = valid | (call.columns < 0)
    ends = call.positions.numpy(force=True).reshape(-1, *valid.shape).max(axis=0) + 1
    documents = call.at_rows(call.batch.tokens.document)
    documents = documents + np.arange(len(valid))[:, None] * (documents.max(initial=0) + 1)
    lengths = np.full(documents.max(initial=0) + 1, threshold)
    np.maximum.at(lengths, documents[valid], ends[valid])
    if lengths.max() > threshold and any(map(forks, call.batch.instance.segments.values())):
        raise BindError(
            f"past {threshold} tokens this model's RoPE depends on the length, so branches cannot "
            "share their prefix; run each branch as an item of its own"
        )
    for length in np.unique(lengths):
        yield (lengths[documents] == length) & valid


def retuned_queries(attention: Any, q: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 scales queries by their column. This trades that for their position id."""
    if not getattr(attention, "attn_temperature_tuning", False) or attention.use_rope:
        return q

    def scale(places: Tensor) -> Tensor:
        steps: Tensor = (places + 1) // attention.floor_scale
        return steps.to(q.device, torch.float32).log1p().mul(attention.attn_scale).add(1)

    ratio = scale(positions) / scale(torch.arange(q.shape[2]))
    return (q * ratio[:, None, :, None]).to(q.dtype)
