"""Binds a label per token. All items are laid end to end, and the work is done once per span."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from perceive_graph.compiler.binding.admission import Admission
from perceive_graph.compiler.binding.inputs import (
    Inputs,
    first_true,
    require_batch_fits,
    require_known,
    require_tag_on_valid,
)
from perceive_graph.compiler.binding.runs import (
    Layout,
    Runs,
    changes,
    find_runs,
    gaps,
    infer_index,
    layout_of,
    split_runs,
)
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.lowering.tokens import Array, Spans, Tokens
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import BindError

_LABELS = ("segment", "index", "valid", "document")


class _Labels(NamedTuple):
    """Flat arrays, in which `heads` marks the first token of each item."""

    segment: Array
    indices: Array | None
    document: Array | None
    heads: Array


def bind_labelled(
    instance: Instance, given: Mapping[str, Any], inputs: Inputs, unfinished: bool
) -> Tokens:
    """With `unfinished`, the last document of each item may stop early."""
    arrays = _read(instance, given, inputs)
    size, length = shape = arrays["segment"].shape
    valid = arrays["valid"].copy() if "valid" in arrays else np.ones(shape, bool)
    flat = {name: arrays[name].ravel() for name in _LABELS if name in arrays}
    heads = np.zeros(size * length, bool)
    heads[:: max(1, length)] = True
    labels = _Labels(flat["segment"], flat.get("index"), flat.get("document"), heads)
    layout = layout_of(instance)
    if layout.required_in_all and labels.document is None and not unfinished:
        for item in np.flatnonzero(~valid.any(axis=1))[:1]:
            raise BindError(f"item {item} has no valid tokens, but the layout needs some")

    at = None if valid.all() else valid.ravel().nonzero()[0]
    runs, index = _valid_spans(layout, labels, at, length, unfinished)
    if at is None:
        starts = runs.first
        spans = Spans(runs.segment, index, runs.opens.cumsum() - 1, np.ones(len(index), bool), size)
    else:
        starts, spans = _with_padding(layout, labels, at, runs, index, size)
    widths = gaps(starts, size * length)
    columns = starts if size == 1 else starts % max(1, length)
    fields: dict[str, Array] = {}
    tokens = Tokens(spans, columns, columns + widths, valid, fields)
    for name in (*instance.definition.tags, *instance.definition.attrs):
        if name in arrays or name in instance.fields_read:
            fields[name] = _field(instance, name, arrays.get(name), tokens)
    return tokens


def _read(instance: Instance, given: Mapping[str, Any], inputs: Inputs) -> dict[str, Array]:
    tags = instance.definition.tags
    require_known(instance, given, [*_LABELS, *tags, *instance.definition.attrs])
    arrays: dict[str, Array] = {}
    for name, value in given.items():
        if value is not None or name == "segment":
            if len(shape := getattr(value, "shape", ())) == 2:
                require_batch_fits(*shape)
            read = inputs.mask if name == "valid" or name in tags else inputs.integers
            arrays[name] = read(name, value)
    for name, array in arrays.items():
        if array.shape != (shape := arrays["segment"].shape):
            raise BindError(
                f"'{name}' must have shape {list(shape)}, like 'segment', not {list(array.shape)}"
            )
    return arrays


def _valid_spans(
    layout: Layout, labels: _Labels, at: Array | None, length: int, unfinished: bool
) -> tuple[Runs, Array]:
    """The spans that hold valid tokens, and their indices. `at` lists the valid tokens."""

    def place(token: int) -> str:
        return "item {}, token {}".format(*divmod(token if at is None else at[token], length))

    segment, index, document, heads = labels
    if at is not None:
        segment = segment[at]
        index, document = (None if each is None else each[at] for each in (index, document))
        heads = np.zeros(len(at) + 1, bool)
        heads[at.searchsorted(np.arange(0, len(labels.heads), length))] = True
        heads = heads[:-1]
    opens = changes(document, heads=heads)
    runs = find_runs(segment, opens, changes(segment, index, heads=opens))
    if not len(segment):
        return runs, runs.segment
    for run in ((runs.segment < 0) | (runs.segment >= len(layout.names))).nonzero()[0][:1]:
        raise BindError(
            f"{place(runs.first[run])}: the label {runs.segment[run]} is not one of the spec's "
            f"{len(layout.names)} segments; mark padding with `valid`"
        )
    if document is not None:
        (firsts,) = opens.nonzero()
        for token in firsts[_returning(document[firsts], heads[firsts])][:1]:
            raise BindError(f"{place(token)}: document {document[token]} resumes after another")
    if index is None:
        runs = split_runs(layout, runs)
    found = infer_index(layout, runs.segment, runs.opens) if index is None else index[runs.first]
    may_stop = np.append(heads[runs.first[1:]], True) if unfinished else np.zeros(len(found), bool)
    Admission(layout, runs, found, index is None, may_stop, place).require()
    return runs, found


def _returning(labels: Array, heads: Array) -> Array:
    """Which documents have the label of an earlier one in their item."""
    if (heads[1:] | (labels[1:] > labels[:-1])).all():
        return np.zeros(0, np.int64)
    item = heads.cumsum()
    order = np.lexsort((labels, item))
    labels, item = labels[order], item[order]
    return np.sort(order[1:][(labels[1:] == labels[:-1]) & (item[1:] == item[:-1])])


def _with_padding(
    layout: Layout, labels: _Labels, at: Array, runs: Runs, index: Array, size: int
) -> tuple[Array, Spans]:
    """Tile the items. Padding joins a span that surrounds it, or that it touches and is like."""
    first, last = at[runs.first], at[runs.first + runs.length - 1]
    changed = changes(labels.segment, labels.indices, labels.document, heads=labels.heads)
    (cuts,) = changed.nonzero()
    begun = first.searchsorted(cuts)
    inside = cuts <= np.append(-1, last)[begun]
    changed[cuts[inside]] = False
    # Spans of a fixed length may follow each other with no change of label.
    apart = np.zeros(len(first) + 1, bool)
    apart[begun[~inside]] = True
    changed[first[~apart[:-1]]] = True
    (starts,) = changed.nonzero()

    own = starts.searchsorted(first, side="right") - 1
    real = np.zeros(len(starts), bool)
    real[own] = True
    segment = labels.segment[starts]
    usable = (segment >= 0) & (segment < len(layout.names))
    opens = labels.heads[starts]
    if labels.document is not None:
        opens, belongs = _documents(labels.document[starts], opens, real)
        usable &= belongs
    if labels.indices is not None:
        indices = labels.indices[starts]
        usable &= (indices >= 0) & (indices <= limits.INTEGER)
    elif (usable & ~real).any():
        indices = infer_index(layout, segment * usable, opens, real)
    else:
        indices = np.zeros(len(starts), np.int64)
        indices[own] = index
    segment = np.where(usable, segment, len(layout.names))
    return starts, Spans(segment, indices * usable, opens.cumsum() - 1, real, size)


def _documents(label: Array, heads: Array, real: Array) -> tuple[Array, Array]:
    """Which spans open a document, and which have the label of the one that they then lie in."""
    count = len(label)
    numbers, item = np.arange(count), heads.cumsum()
    earlier = np.maximum.accumulate(np.where(real | heads, numbers, 0))
    later = np.minimum.accumulate(np.where(real, numbers, count - 1)[::-1])[::-1]
    has_later = real[later] & (item[later] == item)
    goes_on = has_later & ((label == label[later]) | ~real[earlier])
    home = label[np.maximum.accumulate(np.where(goes_on, later, earlier))]
    return changes(home, heads=heads), label == home


def _field(instance: Instance, name: str, values: Array | None, tokens: Tokens) -> Array:
    carriers = [name in segment.fields for segment in instance.segments.values()]
    carries = np.array([*carriers, False])[tokens.spans.segment]
    if values is None:
        for span in (carries & tokens.spans.real).nonzero()[0][:1]:
            carrier = list(instance.segments)[tokens.spans.segment[span]]
            raise BindError(f"missing input '{name}': a rule reads it for each token of {carrier}")
        return np.zeros(tokens.shape, np.int64)
    kept: Array = values * tokens.spread(carries)
    if name in instance.definition.tags:
        require_tag_on_valid(name, values, tokens.valid)
        if (stray := values > kept).any():
            item, token = first_true(stray)
            segment = list(instance.segments)[tokens.segment[item, token]]
            raise BindError(f"item {item}, token {token}: '{segment}' has no tag '{name}'")
    return kept
