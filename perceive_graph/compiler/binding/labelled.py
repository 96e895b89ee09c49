"""Reads a label per token into the token table. All items are laid end to end for this."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from perceive_graph.compiler.binding.admission import admitted, require_order
from perceive_graph.compiler.binding.inputs import Inputs, require_batch_fits, require_known
from perceive_graph.compiler.binding.runs import (
    Runs,
    find_runs,
    lowest_indices,
    padding_index,
    split_runs,
)
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.layout.automaton import Automaton, automaton_of
from perceive_graph.compiler.lowering.tokens import Spans, Tokens
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.arrays import Array, changes, first_true, widths_from
from perceive_graph.compiler.support.errors import BindError

_LABELS = ("segment", "index", "valid", "document")


class _Labels(NamedTuple):
    """Flat arrays, in which `heads` marks the first token of each item."""

    segment: Array
    indices: Array | None  # [depth, tokens]
    document: Array | None
    heads: Array

    def of_tokens(self, chosen: Array, length: int) -> "_Labels":
        """The labels of some tokens, from items of this length."""
        heads = np.zeros(len(chosen) + 1, bool)
        heads[chosen.searchsorted(np.arange(0, len(self.heads), length))] = True
        indices = None if self.indices is None else self.indices.take(chosen, 1)
        document = None if self.document is None else self.document[chosen]
        return _Labels(self.segment[chosen], indices, document, heads[:-1])

    def span_starts(self, heads: Array) -> Array:
        """Where the segment or an index changes, or `heads` is set."""
        return changes(self.segment, *(() if self.indices is None else self.indices), heads=heads)


def bind_labelled(
    instance: Instance, given: Mapping[str, Any], inputs: Inputs, unfinished: bool
) -> Tokens:
    """With `unfinished`, the last document of each item may stop early."""
    arrays = _read(instance, given, inputs)
    size, length = shape = arrays["segment"].shape
    valid = arrays["valid"].copy() if "valid" in arrays else np.ones(shape, bool)
    automaton = automaton_of(instance)
    indices = arrays["index"].reshape(-1, automaton.depth).T if "index" in arrays else None
    document = arrays["document"].ravel() if "document" in arrays else None
    heads = np.zeros(size * length, bool)
    heads[:: max(1, length)] = True
    labels = _Labels(arrays["segment"].ravel(), indices, document, heads)
    must_have_tokens = automaton.needs_tokens and labels.document is None and not unfinished
    if must_have_tokens and (at := first_true(np.logical_not(valid.any(axis=1)))):
        raise BindError(f"item {at[0]} has no valid tokens, but the layout needs some")

    at_valid = None if valid.all() else np.flatnonzero(valid)
    runs, indices = _valid_spans(automaton, labels, at_valid, length)
    if at_valid is None:
        starts = runs.first
        real = np.ones(len(starts), bool)
        spans = Spans(runs.segment, indices, runs.opens.cumsum() - 1, real, size)
    else:
        starts, spans = _with_padding(automaton, labels, at_valid, runs, indices, size)
    columns = starts % max(1, length)
    fields = {name: values for name, values in arrays.items() if name not in _LABELS}
    tokens = Tokens(spans, columns, columns + widths_from(starts, size * length), valid, fields)
    require_order(instance, tokens, unfinished, inferred=labels.indices is None)
    return admitted(instance, tokens, unfinished, inferred=labels.indices is None)


def _read(instance: Instance, given: Mapping[str, Any], inputs: Inputs) -> dict[str, Array]:
    tags = instance.definition.tags
    require_known(instance, given, [*_LABELS, *tags, *instance.definition.attrs])
    arrays: dict[str, Array] = {}
    for name, value in given.items():
        if value is not None or name == "segment":
            if len(shape := getattr(value, "shape", ())) >= 2:
                require_batch_fits(*shape[:2])
            if name == "index":
                arrays[name] = inputs.indices(name, value, instance.definition.nesting)
            elif name == "segment":
                arrays[name] = inputs.labels(name, value)
            elif name == "valid" or name in tags:
                arrays[name] = inputs.mask(name, value)
            else:
                arrays[name] = inputs.integers(name, value)
    for name, array in arrays.items():
        if (own := list(array.shape[:2])) != (wanted := list(arrays["segment"].shape)):
            raise BindError(f"'{name}' must have shape {wanted}, like 'segment', not {own}")
    return arrays


def _valid_spans(
    automaton: Automaton, labels: _Labels, at_valid: Array | None, length: int
) -> tuple[Runs, Array]:
    """The spans that hold valid tokens, and their indices. `at_valid` is None if all are valid."""

    def place(token: int) -> str:
        item, column = divmod(token if at_valid is None else at_valid[token], length)
        return f"item {item}, token {column}"

    if at_valid is not None:
        labels = labels.of_tokens(at_valid, length)
    segment, indices, document, heads = labels
    opens = changes(document, heads=heads)
    runs = find_runs(segment, opens, labels.span_starts(opens))
    if run := first_true((runs.segment < 0) | (runs.segment >= automaton.end)):
        raise BindError(
            f"{place(runs.first[run])}: the label {runs.segment[run]} is not one of the spec's "
            f"{automaton.end} segments; mark padding with `valid`"
        )
    if document is not None:
        firsts = runs.first[runs.opens]
        if resumed := first_true(_resumes(document[firsts], heads[firsts])):
            token = firsts[resumed]
            raise BindError(f"{place(token)}: document {document[token]} resumes after another")
    if indices is not None:
        return runs, indices[:, runs.first]
    runs = split_runs(automaton, runs)
    return runs, lowest_indices(automaton, runs.segment, runs.opens)


def _resumes(labels: Array, heads: Array) -> Array:
    """Which documents have the label of an earlier one in their item."""
    item = heads.cumsum()
    order = np.lexsort((labels, item))
    resumes = np.empty(len(order), bool)
    resumes[order] = ~changes(labels[order], item[order])
    return resumes


def _with_padding(
    automaton: Automaton, labels: _Labels, at_valid: Array, runs: Runs, of_runs: Array, size: int
) -> tuple[Array, Spans]:
    """Where each span starts once padding is put back, and the spans.

    Padding joins a span that surrounds it, or that it touches and whose labels it has. Any other
    stretch of padding is a span of its own that is not `real`. `of_runs` has the runs' indices.
    """
    first, last = at_valid[runs.first], at_valid[runs.first + runs.length - 1]
    is_start = labels.span_starts(changes(labels.document, heads=labels.heads))
    (cuts,) = is_start.nonzero()
    runs_before = first.searchsorted(cuts)
    is_inside_a_run = cuts <= np.append(-1, last)[runs_before]
    is_start[cuts[is_inside_a_run]] = False
    # Spans of a fixed length may follow each other with no change of label.
    has_cut_before = np.zeros(len(first) + 1, bool)
    has_cut_before[runs_before[~is_inside_a_run]] = True
    is_start[first[~has_cut_before[:-1]]] = True
    (starts,) = is_start.nonzero()

    span_of_run = starts.searchsorted(first, side="right") - 1
    real = np.zeros(len(starts), bool)
    real[span_of_run] = True
    segment = labels.segment[starts]
    usable = (segment >= 0) & (segment < automaton.end)
    opens = labels.heads[starts]
    if labels.document is not None:
        opens, belongs = _documents(labels.document[starts], opens, real)
        usable &= belongs
    indices = np.zeros((automaton.depth, len(starts)), np.int64)
    if labels.indices is not None:
        indices[:] = labels.indices[:, starts]
        usable &= real | ((indices >= 0) & (indices <= limits.INTEGER)).all(axis=0)
    elif automaton.depth > 1:
        usable &= real
    elif (usable & ~real).any():
        indices[0] = padding_index(automaton, segment * usable, opens, real)
    indices[:, span_of_run] = of_runs
    segment = np.where(usable, segment, automaton.end)
    return starts, Spans(segment, indices * usable, opens.cumsum() - 1, real, size)


def _documents(label: Array, heads: Array, real: Array) -> tuple[Array, Array]:
    """Which spans open a document, and which have the label of the one that they then lie in.

    Padding lies in the next document from where it has that label, or if there is none before it.
    """
    count = len(label)
    numbers, item = np.arange(count), heads.cumsum()
    earlier = np.maximum.accumulate(np.where(real | heads, numbers, 0))
    later = np.minimum.accumulate(np.where(real, numbers, count - 1)[::-1])[::-1]
    has_later = real[later] & (item[later] == item)
    joins_later = has_later & ((label == label[later]) | ~real[earlier])
    home = label[np.maximum.accumulate(np.where(joins_later, later, earlier))]
    return changes(home, heads=heads), label == home
