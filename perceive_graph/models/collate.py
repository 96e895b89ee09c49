"""Lays the token ids of each segment side by side, as the inputs of a `MaskedModel`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perceive_graph.binding.collate import from_lengths
from perceive_graph.errors import BindError
from perceive_graph.models.labels import IGNORED
from perceive_graph.spec import Spec

_PER_TOKEN = "input_ids", "token_type_ids", "mm_token_type_ids"


class _Span(NamedTuple):
    valid: Tensor
    inputs: dict[str, Any]


def collate(spec: Spec, latents: Mapping[str, int], given: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in given.items() if value is not None}
    spans = {
        name: _spans(name, value)
        for name, value in given.items()
        if name in spec.segments and name not in latents
    }
    masks = {name: [span.valid for span in own] for name, own in spans.items()}
    bound, unfinished = _with_latents(spec, latents, given | masks)
    batch = spec.bind(**bound, unfinished=unfinished)

    tokens, names = batch.tokens, spec.segments
    ids = torch.zeros(batch.shape, dtype=torch.int64, device=batch.device)
    inputs: dict[str, Any] = {"input_ids": ids, "batch": batch}
    labelled = torch.zeros_like(ids, dtype=torch.bool)
    places = zip(tokens.spans.segment, tokens.spans.index, tokens.starts, tokens.stops, strict=True)
    for segment, index, start, stop in places:
        name = names[segment]
        if index >= len(spans.get(name, ())):
            continue
        span = spans[name][index]
        labelled[:, start:stop] = span.valid.bool() & spec.instance.segments[name].generated
        for key, value in span.inputs.items():
            if key in _PER_TOKEN:
                inputs.setdefault(key, torch.zeros_like(ids))[:, start:stop] = value
            elif inputs.setdefault(key, value) is not value:
                raise BindError(
                    f"'{key}' comes with more than one span; leave it out here, and pass it to "
                    "the model in the order of the tokens"
                )
    labelled &= torch.from_numpy(tokens.pos > 0).to(ids.device)
    if labelled.any():
        inputs["labels"] = ids.where(labelled, IGNORED)
    return inputs


def _with_latents(
    spec: Spec, latents: Mapping[str, int], given: dict[str, Any]
) -> tuple[dict[str, Any], bool]:
    """Adds latent spans up to the first span that is missing, and says whether one is."""
    # With no list at all, `bind` would fill in a span of fixed length, for which there are no ids.
    bound: dict[str, Any] = {name: [] for name in spec.segments} | given
    for block, count in zip(spec.instance.layout, spec.instance.counts, strict=True):
        names = [segment.name for segment in block.segments]
        lists = {name: given[name] for name in names if isinstance(given.get(name), list | tuple)}
        rounds = max(map(len, lists.values()), default=0) if count is None else count
        for index in range(rounds):
            for name in names:
                if name in latents and name not in given:
                    bound[name].append(latents[name])
                elif name not in given or (name in lists and index >= len(lists[name])):
                    return bound, True
    return bound, False


def _spans(name: str, value: Any) -> list[_Span]:
    """One span, or a list with one entry for each span of a segment that repeats."""
    if isinstance(value, list | tuple) and not (value and _is_row(value[0])):
        return [_span(f"{name}[{index}]", each) for index, each in enumerate(value)]
    return [_span(name, value)]


def _is_row(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(each, int) for each in value)
    return isinstance(value, Tensor) and value.ndim == 1


def _span(name: str, value: Any) -> _Span:
    inputs = dict(value) if isinstance(value, Mapping) else {"input_ids": value}
    ids, lengths = padded(name, inputs.get("input_ids"))
    valid = inputs.pop("attention_mask", None)
    valid = from_lengths(lengths).to(ids.device) if valid is None else padded(name, valid)[0]
    inputs |= {key: padded(name, inputs[key])[0] for key in _PER_TOKEN[1:] if key in inputs}
    if valid.shape != ids.shape:
        raise BindError(f"the attention_mask of '{name}' must have shape {list(ids.shape)}")
    return _Span(valid, inputs | {"input_ids": ids})


def padded(name: str, rows: Any) -> tuple[Tensor, list[int]]:
    if isinstance(rows, Tensor) and rows.ndim == 2 and not rows.is_floating_point():
        return rows, [rows.shape[1]] * len(rows)
    if isinstance(rows, list | tuple) and rows and all(map(_is_row, rows)):
        tensors = [torch.as_tensor(row, dtype=torch.int64) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True), list(map(len, rows))
    raise BindError(
        f"'{name}' must be token ids: a [B, n] tensor, a list of ids for each item, or the "
        "output of a tokenizer or processor for a batch"
    )
