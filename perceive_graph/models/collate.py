"""Lays the token ids of each segment side by side, as the inputs of a `MaskedModel`."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.binding.collate import from_lengths
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import automaton_of
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.labels import IGNORED

_TYPE_IDS = "token_type_ids", "mm_token_type_ids"
PER_TOKEN = "input_ids", *_TYPE_IDS
_BY_ROWS = "call collate(rows) with a row for each item"


class _SpanOfAllItems(NamedTuple):
    valid: Tensor
    inputs: dict[str, Any]


def collate(spec: Spec, latents: Mapping[str, int], given: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in given.items() if value is not None}
    for name in given:
        if name in latents:
            raise BindError(f"'{name}' is latent, so it takes no token ids")
    spans = {name: _span(name, given[name]) for name in spec.segments if name in given}
    places = written_spans(spec.instance, latents, dict.fromkeys(spans, 1))
    # With no list at all, `bind` would fill in a span of fixed length, for which there are no ids.
    widths: dict[str, Any] = {name: [] for name in spec.segments}
    for name, _ in places:
        widths[name].append(latents[name] if name in latents else spans[name].valid)
    batch = spec.bind(**given | widths, unfinished=True)

    tokens = batch.tokens
    ids = torch.zeros(batch.shape, dtype=torch.int64, device=batch.device)
    inputs: dict[str, Any] = {"input_ids": ids}
    for name, span in spans.items():
        first = (tokens.spans.segment == spec.definition.segment_ids[name]).argmax()
        columns = slice(tokens.starts[first], tokens.stops[first])
        for key, value in span.inputs.items():
            if key in PER_TOKEN:
                inputs.setdefault(key, torch.zeros_like(ids))[:, columns] = value
            elif inputs.setdefault(key, value) is not value:
                raise BindError(f"'{key}' comes with more than one segment; {_BY_ROWS}")
    return with_labels(inputs, batch)


def with_labels(
    inputs: dict[str, Any], batch: Batch, is_content: Tensor | None = None
) -> dict[str, Any]:
    """The inputs with their batch, and as labels the generated tokens that some row predicts."""
    tokens, ids = batch.tokens, inputs["input_ids"]
    segments = batch.instance.segments.values()
    generated = [number for number, segment in enumerate(segments) if segment.generated]
    labelled = torch.from_numpy(
        np.isin(tokens.segment, generated) & tokens.valid & (tokens.pos > 0)
    )
    if is_content is not None:
        labelled &= is_content
    return inputs | {"batch": batch, "labels": ids.where(labelled.to(ids.device), IGNORED)}


def refuse_labels(segment: str, inputs: Mapping[str, Any]) -> None:
    if "labels" in inputs:
        raise BindError(
            f"'{segment}' comes with labels, but collate labels the generated segments itself; "
            "leave them out, and change those that it returns"
        )


def written_spans(
    instance: Instance, latents: Collection[str], counts: Mapping[str, int]
) -> list[tuple[str, int]]:
    """The segment and index of the spans given, with the latents up to the first that is not."""
    rounds: dict[str, int] = {}
    automaton = automaton_of(instance)
    for block, count in zip(instance.layout, instance.counts, strict=True):
        names = [segment.name for segment in block.segments]
        most = max(counts.get(name, 0) for name in names)
        if len(block.units) > 1 and most:
            raise BindError(
                f"the order of {', '.join(names)} differs per item, so {_BY_ROWS}, each a list of "
                "(segment, token ids) pairs"
            )
        if count is not None and most > count:
            name = next(name for name in names if counts.get(name) == most)
            raise BindError(f"'{name}' has {count} span(s), but {most} are given")
        rounds[names[0]] = most
    places: list[tuple[str, int]] = []
    missing = None
    for name, (index, *_) in automaton.spans(lambda block, _: [0] * rounds[block.segments[0].name]):
        if index >= counts.get(name, 0) and name not in latents:
            if missing is None:
                missing = instance.definition.span_name(name, index)
        elif not missing:
            places.append((name, index))
        elif name not in latents:
            raise BindError(
                f"'{missing}' is missing before '{name}': give its token ids, or list its "
                "segment in the model's latents="
            )
    return places


def _span(name: str, value: Any) -> _SpanOfAllItems:
    inputs = dict(value) if isinstance(value, Mapping) else {"input_ids": value}
    refuse_labels(name, inputs)
    ids, lengths = padded(name, inputs.get("input_ids"))
    valid = inputs.pop("attention_mask", None)
    valid = from_lengths(lengths).to(ids.device) if valid is None else padded(name, valid)[0]
    inputs |= {key: padded(name, inputs[key])[0] for key in _TYPE_IDS if key in inputs}
    if valid.shape != ids.shape:
        raise BindError(f"the attention_mask of '{name}' must have shape {list(ids.shape)}")
    return _SpanOfAllItems(valid, inputs | {"input_ids": ids})


def padded(name: str, rows: Any) -> tuple[Tensor, list[int]]:
    rows = torch.tensor(rows) if isinstance(rows, np.ndarray) and rows.dtype.kind in "iub" else rows
    if isinstance(rows, Tensor) and rows.ndim == 2 and not rows.is_floating_point():
        return rows, [rows.shape[1]] * len(rows)
    is_list = isinstance(rows, list | tuple) and bool(rows)
    if is_list and all(map(_is_row, rows)):
        tensors = [torch.as_tensor(row, dtype=torch.int64) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True), list(map(len, rows))
    if _is_row(rows):
        raise BindError(f"'{name}' holds one item's ids; give a list of items, or of texts")
    if is_list and not isinstance(rows[0], str):
        # Nothing would show whether the outer list runs over the items or over the spans.
        raise BindError(f"'{name}' takes one span here; for several, {_BY_ROWS}")
    raise BindError(
        f"'{name}' must be token ids: a [B, n] tensor, a list of ids for each item, or the "
        "output of a tokenizer or processor for a batch"
    )


def _is_row(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(each, int | np.integer) for each in value)
    return isinstance(value, Tensor | np.ndarray) and value.ndim == 1
