"""Lays out the rows of a data set, whose spans differ in number and order, one item to a line."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import BatchEncoding

from perceive_graph.compiler.binding.inputs import as_integers, require_batch_fits, to_host
from perceive_graph.compiler.binding.runs import lowest_indices
from perceive_graph.compiler.layout.automaton import Indices, automaton_of
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError, unknown
from perceive_graph.models.collate import PER_TOKEN, refuse_labels, with_labels, written_spans
from perceive_graph.models.placing import require_rounds_shown
from perceive_graph.models.seams import Seams, piece_of


class _SpanOfOneItem(NamedTuple):
    segment: str
    indices: Indices
    inputs: Mapping[str, Any]  # input_ids, tags, attrs, and what else a processor gave


def collate_rows(spec: Spec, latents: Mapping[str, int], seams: Seams, rows: Any) -> dict[str, Any]:
    if not isinstance(rows, list | tuple) or not rows:
        raise BindError("give a list with a row for each item, or a keyword for each segment")
    pieces: list[tuple[int, slice, dict[str, Any]]] = []
    extras: dict[str, list[Any]] = {}
    for item, row in enumerate(rows):
        end = 0
        with naming(f"item {item}"):
            spans = _tokenised(seams, latents, list(_spans(spec, latents, row)))
            for span, values in zip(spans, _columns(spec, latents, seams, spans), strict=True):
                begin, end = end, end + len(values["input_ids"])
                segment = spec.definition.segment_ids[span.segment]
                labels = {"segment": segment, "index": span.indices, "valid": 1}
                pieces.append((item, slice(begin, end), values | labels))
                for name in span.inputs.keys() - values.keys() - {"attention_mask"}:
                    extras.setdefault(name, []).append(span.inputs[name])
    shape = len(rows), max((columns.stop for _, columns, _ in pieces), default=0)
    require_batch_fits(*shape)
    arrays = {name: np.zeros(shape, np.int64) for name in ("input_ids", "valid")}
    arrays["segment"] = np.full(shape, -1)
    arrays["index"] = np.zeros((*shape, spec.definition.nesting), np.int64)
    for item, columns, values in pieces:
        for name, each in values.items():
            if name not in arrays:
                arrays[name] = np.zeros(shape, np.int64)
            arrays[name][item, columns] = each
    inputs = {name: torch.from_numpy(arrays.pop(name)) for name in PER_TOKEN if name in arrays}
    inputs |= {name: _joined(name, parts) for name, parts in extras.items()}
    return with_labels(inputs, spec.bind_tokens(**arrays, unfinished=True))  # type: ignore[arg-type]


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Says in any error where it arose."""
    try:
        yield
    except BindError as error:
        raise BindError(f"{place}: {error}") from None


def _spans(spec: Spec, latents: Mapping[str, int], row: Any) -> Iterator[_SpanOfOneItem]:
    """A row maps segments to their spans, or lists its spans in order."""
    is_listed = isinstance(row, list | tuple) and all(map(_is_entry, row))
    if not (is_listed or isinstance(row, Mapping)):
        raise BindError("a row is a dict by segment, or a list of (segment, token ids) pairs")
    entries = [(e, None) if isinstance(e, str) else e for e in row] if is_listed else row.items()
    for name, value in entries:
        if name == "input_ids" and name not in spec.segments:
            raise BindError(
                "a row of 'input_ids' shows no segments. If a trainer has dropped the other "
                "columns, set remove_unused_columns=False"
            )
        if name not in spec.segments:
            is_field = name in (*spec.definition.tags, *spec.definition.attrs)
            advice = f"put '{name}' beside the ids of its span: {{'input_ids': ..., '{name}': ...}}"
            raise BindError(advice if is_field else unknown("segment", name, spec.segments))
        if name in latents and value is not None:
            raise BindError(f"'{name}' is latent, so it takes no token ids")
    if is_listed:
        numbers = np.array([spec.definition.segment_ids[name] for name, _ in entries], np.int64)
        opens = np.arange(len(numbers)) == 0
        indices = lowest_indices(automaton_of(spec.instance), numbers, opens)
        require_rounds_shown(spec.instance, numbers, indices, opens)
        listed = zip(entries, map(tuple, indices.T.tolist()), strict=True)
        spans = [(name, at, value) for (name, value), at in listed]
    else:
        around, nesting = spec.definition.blocks_around, spec.definition.nesting
        given = {
            name: dict(_by_indices(value, len(around[name]), nesting))
            for name, value in entries
            if value is not None
        }
        places = written_spans(spec.instance, latents, given)
        spans = [(name, at, None if name in latents else given[name][at]) for name, at in places]
    for name, at, value in spans:
        value = [0] * latents[name] if name in latents else value
        yield _SpanOfOneItem(
            name, at, value if isinstance(value, Mapping) else {"input_ids": value}
        )


def _by_indices(
    value: Any, depth: int, nesting: int, outer: Indices = ()
) -> Iterator[tuple[Indices, Any]]:
    """A segment has a level of lists for each block around it. One span may stand for a list."""
    for index, each in enumerate(_as_spans(value, repeats=depth > 0)):
        indices = *outer, index
        if len(indices) < depth:
            yield from _by_indices(each, depth, nesting, indices)
        else:
            yield indices + (0,) * (nesting - len(indices)), each


def _tokenised(
    seams: Seams, latents: Mapping[str, int], spans: list[_SpanOfOneItem]
) -> list[_SpanOfOneItem]:
    """Spans of text are tokenised together. Only latents may stand between them."""
    texts = {
        n: span for n, span in enumerate(spans) if isinstance(span.inputs.get("input_ids"), str)
    }
    if not texts:
        return spans
    ids = seams.tokenise([(span.segment, span.inputs["input_ids"]) for span in texts.values()])
    if len(texts) < sum(span.segment not in latents for span in spans):
        raise BindError("give all spans of a row as text, or all as token ids")
    for (number, span), own in zip(texts.items(), ids, strict=True):
        spans[number] = span._replace(inputs={**span.inputs, "input_ids": own})
    return spans


def _is_entry(entry: Any) -> bool:
    is_pair = isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[0], str)
    return is_pair or isinstance(entry, str)


def _as_spans(value: Any, repeats: bool) -> Sequence[Any]:
    """One span, or a list of them. A tokenizer's output for a list of texts is such a list."""
    ids: Any = value.get("input_ids") if isinstance(value, Mapping) else value
    if repeats and isinstance(ids, Sized) and not isinstance(ids, str) and not len(ids):
        return []
    if not _holds_spans(ids) or (isinstance(value, Mapping) and len(ids) == 1):
        return [value]
    if isinstance(value, Mapping):
        if any(len(each) != len(ids) for each in value.values()):
            raise BindError("give each span that has pictures as a processor's output of its own")
        encodings = getattr(value, "encodings", None) or [None for _ in ids]
        return [
            BatchEncoding({name: each[at : at + 1] for name, each in value.items()}, encoding)
            for at, encoding in enumerate(encodings)
        ]
    return list(ids)


def _holds_spans(ids: Any) -> bool:
    if isinstance(ids, list | tuple):
        return bool(ids) and (isinstance(ids[0], Mapping | Sequence) or bool(np.ndim(ids[0])))
    return getattr(ids, "ndim", 0) == 2


def _columns(
    spec: Spec, latents: Mapping[str, int], seams: Seams, spans: list[_SpanOfOneItem]
) -> list[dict[str, Array]]:
    """What each span has per token, less the tokens that a tokenizer added where spans meet."""
    columns = [_per_token(spec, span) for span in spans]
    written = [pair for pair in zip(spans, columns, strict=True) if pair[0].segment not in latents]
    pieces = [piece_of(span.segment, own["input_ids"], span.inputs) for span, own in written]
    for (_, own), kept in zip(written, seams.kept(pieces), strict=True):
        own.update({name: values[kept] for name, values in own.items()})
    return columns


def _per_token(spec: Spec, span: _SpanOfOneItem) -> dict[str, Array]:
    """The span's columns, less any padding that a tokenizer gave it."""
    refuse_labels(span.segment, span.inputs)
    ids = _values(span, "input_ids", None)
    is_padded = "attention_mask" in span.inputs
    kept = _values(span, "attention_mask", len(ids)) != 0 if is_padded else slice(None)
    names = *PER_TOKEN, *spec.definition.tags, *spec.definition.attrs
    values = {name: _values(span, name, len(ids))[kept] for name in names if name in span.inputs}
    for name in spec.instance.fields_read.intersection(spec.instance.segments[span.segment].fields):
        if name not in values and len(ids):
            raise BindError(f"a rule or a fact reads '{name}', so each '{span.segment}' needs it")
    return values


def _values(span: _SpanOfOneItem, name: str, length: int | None) -> Array:
    value, label = span.inputs.get(name), f"{name} of {span.segment}"
    array = to_host(label, value) if isinstance(value, torch.Tensor) else np.asarray(value, object)
    if array.ndim == 2 and len(array) == 1:  # a tokenizer's batch of one
        array = array[0]
    array = np.array(array.tolist())  # from objects to the dtype that they have in common
    if array.ndim == 0 and length is not None:  # one value for the whole span
        array = array.repeat(length)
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
