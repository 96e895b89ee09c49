"""Lays the token ids of each segment side by side, as the inputs of a `MaskedModel`."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.binding.collate import from_lengths
from perceive_graph.compiler.ir.definition import Block
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import Indices, automaton_of
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.labels import IGNORED, predictors
from perceive_graph.models.seams import Seams, piece_of
from perceive_graph.models.splittable import splittable

_TYPE_IDS = "token_type_ids", "mm_token_type_ids"
PER_TOKEN = "input_ids", *_TYPE_IDS
_BY_ROWS = "call collate(rows) with a row for each item"


class _SpanOfAllItems(NamedTuple):
    valid: Tensor
    inputs: dict[str, Any]


def collate(
    spec: Spec, latents: Mapping[str, int], seams: Seams, given: Mapping[str, Any]
) -> dict[str, Any]:
    given = {name: value for name, value in given.items() if value is not None}
    for name in given:
        if name in latents:
            raise BindError(f"'{name}' is latent, so it takes no token ids")
    spans = {name: _span(name, given[name]) for name in spec.segments if name in given}
    spans = _joined(seams, spans, given)
    around = spec.definition.blocks_around
    firsts = {name: [(0,) * spec.definition.nesting] for name in spans}
    # With no list at all, `bind` would fill in a span of fixed length, for which there are no ids.
    widths: dict[str, Any] = {name: [] for name in spec.segments}
    for name, indices in written_spans(spec.instance, latents, firsts):
        innermost = widths[name]
        for index in indices[: max(0, len(around[name]) - 1)]:
            innermost += [[] for _ in range(index + 1 - len(innermost))]
            innermost = innermost[index]
        innermost.append(latents[name] if name in latents else spans[name].valid)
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
    labelled = torch.from_numpy(np.isin(tokens.segment, generated) & (predictors(batch) >= 0))
    if is_content is not None:
        labelled &= is_content
    labels = ids.where(labelled.to(ids.device), IGNORED)
    return inputs | {"batch": splittable(batch), "labels": labels}


def refuse_labels(segment: str, inputs: Mapping[str, Any]) -> None:
    if "labels" in inputs:
        raise BindError(
            f"'{segment}' comes with labels, but collate labels the generated segments itself; "
            "leave them out, and change those that it returns"
        )


def written_spans(
    instance: Instance, latents: Collection[str], given: Mapping[str, Collection[Indices]]
) -> list[tuple[str, Indices]]:
    """The spans given in the layout's order, with the latents up to the first that is not."""

    def rounds(block: Block, outer: Indices) -> list[int]:
        names, depth = [segment.name for segment in block.segments], len(outer)
        own = [at[depth] for name in names for at in given.get(name, ()) if at[:depth] == outer]
        if own and len(block.units) > 1:
            raise BindError(
                f"the order of {', '.join(names)} differs per item, so {_BY_ROWS}, each a list of "
                "(segment, token ids) pairs"
            )
        return [0 for _ in range(max(own, default=-1) + 1)]

    spans = automaton_of(instance).spans(rounds)
    admitted = Counter(name for name, at in spans if at in given.get(name, ()))
    for name, own in given.items():
        if len(own) > admitted[name]:
            raise BindError(f"'{name}' has {admitted[name]} span(s), but {len(own)} are given")
    places: list[tuple[str, Indices]] = []
    missing = None
    for name, indices in spans:
        if indices not in given.get(name, ()) and name not in latents:
            if missing is None:
                missing = instance.definition.span_name(name, indices)
        elif not missing:
            places.append((name, indices))
        elif name not in latents:
            raise BindError(
                f"'{missing}' is missing before '{name}': give its token ids, or list its "
                "segment in the model's latents="
            )
    return places


def _joined(
    seams: Seams, spans: dict[str, _SpanOfAllItems], given: Mapping[str, Any]
) -> dict[str, _SpanOfAllItems]:
    """The spans less the tokens that a tokenizer added where they meet."""
    if len({len(span.valid) for span in spans.values()}) != 1:
        return spans  # binding says which differs
    ids = {name: span.inputs["input_ids"].numpy(force=True) for name, span in spans.items()}
    valid = {name: span.valid.numpy(force=True) != 0 for name, span in spans.items()}
    dropped = {name: np.zeros_like(each) for name, each in valid.items()}
    for item in range(len(next(iter(ids.values())))):
        pieces = [piece_of(n, ids[n][item, valid[n][item]], given[n], item) for n in spans]
        for name, kept in zip(spans, seams.kept(pieces), strict=True):
            (columns,) = valid[name][item].nonzero()
            dropped[name][item, np.delete(columns, kept)] = True
    return {name: _without(span, dropped[name]) for name, span in spans.items()}


def _without(span: _SpanOfAllItems, dropped: Array) -> _SpanOfAllItems:
    if not dropped.any():
        return span
    kept = torch.from_numpy(~dropped).to(span.valid.device)

    def cut(values: Tensor) -> Tensor:
        rows = [row[own] for row, own in zip(values, kept, strict=True)]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    inputs = {key: cut(each) if key in PER_TOKEN else each for key, each in span.inputs.items()}
    return _SpanOfAllItems(cut(span.valid), inputs)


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
