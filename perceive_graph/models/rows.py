"""Lays out the rows of a data set, whose spans differ in number and order, one item to a line."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch

from perceive_graph.compiler.binding.inputs import as_integers, require_batch_fits, to_host
from perceive_graph.compiler.binding.runs import lowest_indices
from perceive_graph.compiler.layout.automaton import automaton_of
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError, unknown
from perceive_graph.models.collate import PER_TOKEN, refuse_labels, with_labels, written_spans


class _SpanOfOneItem(NamedTuple):
    segment: str
    number: int
    inputs: Mapping[str, Any]  # input_ids, tags, attrs, and what else a processor gave


def collate_rows(spec: Spec, latents: Mapping[str, int], rows: Any) -> dict[str, Any]:
    if not isinstance(rows, list | tuple) or not rows:
        raise BindError("give a list with a row for each item, or a keyword for each segment")
    fields = *spec.definition.tags, *spec.definition.attrs
    pieces: list[tuple[int, slice, dict[str, Any]]] = []
    extras: dict[str, list[Any]] = {}
    for item, row in enumerate(rows):
        end = 0
        try:
            for span in _spans(spec, latents, row):
                values = _per_token(spec, span, [*PER_TOKEN, *fields])
                begin, end = end, end + len(values["input_ids"])
                pieces.append((item, slice(begin, end), values))
                for name in span.inputs.keys() - values.keys() - {"attention_mask"}:
                    extras.setdefault(name, []).append(span.inputs[name])
        except BindError as error:
            raise BindError(f"item {item}: {error}") from None
    shape = len(rows), max((columns.stop for _, columns, _ in pieces), default=0)
    require_batch_fits(*shape)
    arrays = {name: np.zeros(shape, np.int64) for name in ("input_ids", "index", "valid")}
    arrays["segment"] = np.full(shape, -1)
    for item, columns, values in pieces:
        for name, each in values.items():
            if name not in arrays:
                arrays[name] = np.zeros(shape, np.int64)
            arrays[name][item, columns] = each
    inputs = {name: torch.from_numpy(arrays.pop(name)) for name in PER_TOKEN if name in arrays}
    inputs |= {name: _joined(name, parts) for name, parts in extras.items()}
    return with_labels(inputs, spec.bind_tokens(**arrays, unfinished=True))  # type: ignore[arg-type]


def _spans(spec: Spec, latents: Mapping[str, int], row: Any) -> Iterator[_SpanOfOneItem]:
    """A row maps segments to their spans, or lists its spans in order."""
    is_listed = isinstance(row, list | tuple) and all(map(_is_entry, row))
    if not (is_listed or isinstance(row, Mapping)):
        raise BindError("a row is a dict by segment, or a list of (segment, token ids) pairs")
    entries = [(e, None) if isinstance(e, str) else e for e in row] if is_listed else row.items()
    for name, value in entries:
        if name not in spec.segments:
            is_field = name in (*spec.definition.tags, *spec.definition.attrs)
            advice = f"put '{name}' beside the ids of its span: {{'input_ids': ..., '{name}': ...}}"
            raise BindError(advice if is_field else unknown("segment", name, spec.segments))
        if name in latents and value is not None:
            raise BindError(f"'{name}' is latent, so it takes no token ids")
    if is_listed:
        numbers = np.array([spec.definition.segment_ids[name] for name, _ in entries], np.int64)
        indices = lowest_indices(
            automaton_of(spec.instance), numbers, np.arange(len(numbers)) == 0
        )[0]
        spans = [(name, at, value) for (name, value), at in zip(entries, indices, strict=True)]
    else:
        blocks = spec.definition.block_of
        given = {
            name: _as_spans(value, repeats=not blocks[name].is_lone)
            for name, value in entries
            if value is not None
        }
        counts = {name: len(own) for name, own in given.items()}
        places = written_spans(spec.instance, latents, counts)
        spans = [(name, at, None if name in latents else given[name][at]) for name, at in places]
    for name, index, value in spans:
        value = [0] * latents[name] if name in latents else value
        yield _SpanOfOneItem(
            name, index, value if isinstance(value, Mapping) else {"input_ids": value}
        )


def _is_entry(entry: Any) -> bool:
    is_pair = isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[0], str)
    return is_pair or isinstance(entry, str)


def _as_spans(value: Any, repeats: bool) -> Sequence[Any]:
    """One span, or a list of them. A tokenizer's output for a list of texts is such a list."""
    ids: Any = value.get("input_ids") if isinstance(value, Mapping) else value
    if repeats and isinstance(ids, Sized) and not len(ids):
        return []
    if not _holds_spans(ids) or (isinstance(value, Mapping) and len(ids) == 1):
        return [value]
    if isinstance(value, Mapping):
        if any(len(each) != len(ids) for each in value.values()):
            raise BindError("give each span that has pictures as a processor's output of its own")
        return [{name: each[at : at + 1] for name, each in value.items()} for at in range(len(ids))]
    return list(ids)


def _holds_spans(ids: Any) -> bool:
    if isinstance(ids, list | tuple):
        return bool(ids) and (isinstance(ids[0], Mapping) or bool(np.ndim(ids[0])))
    return getattr(ids, "ndim", 0) == 2


def _per_token(spec: Spec, span: _SpanOfOneItem, names: Sequence[str]) -> dict[str, Any]:
    """The span's columns, less any padding that a tokenizer gave it."""
    refuse_labels(span.segment, span.inputs)
    ids = _values(span, "input_ids", None)
    is_padded = "attention_mask" in span.inputs
    kept = _values(span, "attention_mask", len(ids)) != 0 if is_padded else slice(None)
    values = {name: _values(span, name, len(ids))[kept] for name in names if name in span.inputs}
    for name in spec.instance.fields_read.intersection(spec.instance.segments[span.segment].fields):
        if name not in values and len(ids):
            raise BindError(f"a rule reads '{name}', so each span of '{span.segment}' needs it")
    segment = spec.definition.segment_ids[span.segment]
    return values | {"segment": segment, "index": span.number, "valid": 1}


def _values(span: _SpanOfOneItem, name: str, length: int | None) -> Array:
    value, label = span.inputs.get(name), f"{name} of {span.segment}"
    if isinstance(value, str):
        raise BindError(f"'{span.segment}' takes token ids, not text; tokenize it first")
    array = to_host(label, value) if isinstance(value, torch.Tensor) else np.asarray(value, object)
    if array.ndim == 2 and len(array) == 1:  # a tokenizer's batch of one
        array = array[0]
    array = np.array(array.tolist())  # from objects to the dtype that they have in common
    if array.ndim != 1 or length not in (None, len(array)):
        wanted = "n" if length is None else length
        raise BindError(f"'{label}' must have shape [{wanted}], not {list(array.shape)}")
    return as_integers(label, array) if len(array) else np.zeros(0, np.int64)


def _joined(name: str, parts: list[Any]) -> torch.Tensor:
    """What is not per token, such as pictures, in the order of the tokens."""
    if not all(torch.is_tensor(each) and each.shape[1:] == parts[0].shape[1:] for each in parts):
        raise BindError(
            f"'{name}' is no tag or attr, so it must be tensors that join along their first axis"
        )
    return torch.cat(parts)
