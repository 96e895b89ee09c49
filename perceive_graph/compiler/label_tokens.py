"""Labels for `bind_tokens`, from the special tokens that mark where spans begin."""

from collections.abc import Mapping, Sequence, Set
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from perceive_graph.compiler.binding.collate import like, same_shape
from perceive_graph.compiler.binding.inputs import Inputs
from perceive_graph.compiler.binding.runs import (
    find_runs,
    hides_a_round,
    lowest_indices,
    split_runs,
    steps_into,
)
from perceive_graph.compiler.layout.automaton import automaton_of
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arguments import require_spec
from perceive_graph.compiler.support.arrays import Array, changes, first_true
from perceive_graph.compiler.support.errors import BindError, unknown
from perceive_graph.compiler.support.untraced import untraced

TokenIds: TypeAlias = Mapping[str, int | Set[int] | Sequence[Sequence[int]]]


class Labels(NamedTuple):
    """The arguments of `bind_tokens`, in its order: `spec.bind_tokens(*labels)`."""

    segment: torch.Tensor
    index: torch.Tensor | None  # type: ignore[assignment]
    valid: torch.Tensor | None
    document: torch.Tensor | None


@untraced
def label_tokens(
    spec: Spec,
    input_ids: torch.Tensor,
    *,
    starts_at: TokenIds | None = None,
    starts_after: TokenIds | None = None,
    placeholders: TokenIds | None = None,
    first: str | None = None,
    valid: torch.Tensor | None = None,
    document: torch.Tensor | None = None,
) -> Labels:
    """The labels that `bind_tokens` takes, from special tokens.

    Each mapping gives for a segment a token id, a set of them, or a list of markers that are each
    a list of ids. Where blocks nest, the `index` that it gives is [B, L, depth].

    Args:
        spec: The spec whose segments the mappings name.
        input_ids: [B, L] token ids.
        starts_at: Markers that open a span and belong to it.
        starts_after: Markers after which a span opens.
        placeholders: Tokens that belong to their segment; then the one around them resumes.
        first: The segment in which each document begins; by default the layout's first.
        valid: [B, L], False for padding, which is never read as a marker.
        document: [B, L] labels of packed documents.

    >>> spec, ids = pg.load("prefix_lm"), torch.tensor([[5, 5, 9, 5]])
    >>> pg.label_tokens(spec, ids, starts_after={"suffix": 9}).segment.tolist()
    [[0, 0, 0, 1]]
    """
    require_spec(spec)
    inputs = Inputs()
    ids = inputs.integers("input_ids", input_ids)
    mask = same_shape("valid", None if valid is None else inputs.mask("valid", valid), ids.shape)
    packing = None
    if document is not None:
        packing = same_shape("document", inputs.integers("document", document), ids.shape)[mask]
    ids = ids[mask]
    opens = changes(mask.nonzero()[0], packing)

    entered = _matches(spec, ids, opens, starts_at, after=False)
    after = _matches(spec, ids, opens, starts_after, after=True)
    after[opens] = _number(spec, first or spec.segments[0])
    entered = np.where(entered >= 0, entered, after)
    delimited = entered >= 0
    segment = entered[np.maximum.accumulate(np.arange(len(ids)) * delimited)]
    if any(len(marker) > 1 for marker in markers(spec, placeholders)):
        raise BindError("a placeholder is one token; give several as a set")
    held = _matches(spec, ids, opens, placeholders, after=False)
    delimited &= (held < 0) | (held == segment)
    segment = np.where(held >= 0, held, segment)

    def per_token(values: Array) -> torch.Tensor:
        labels = np.full((*mask.shape, *values.shape[1:]), -1)
        labels[mask] = values
        return like(input_ids, labels)

    automaton = automaton_of(spec.instance)
    named = [*(starts_at or {}), *(starts_after or {})]
    if all(automaton.most_spans[_number(spec, name)] == 1 for name in named):
        return Labels(per_token(segment), None, valid, document)
    # A delimiter parts two spans of one segment, which only an index can show.
    delimited &= automaton.most_spans[segment] != 1
    runs = find_runs(segment, opens, changes(segment, heads=opens | delimited))
    runs = split_runs(automaton, runs)
    indices = lowest_indices(automaton, runs.segment, runs.opens)
    steps = steps_into(automaton, runs.segment, indices, runs.opens)
    if at := first_true(hides_a_round(automaton, steps)):
        item, token = np.argwhere(mask)[runs.first[at]]
        raise BindError(
            f"item {item}, token {token}: nothing shows where an outer round of "
            f"'{automaton.names[runs.segment[at]]}' ends; begin each with a segment of its own, "
            "or give `index` to bind_tokens"
        )
    index = indices[0] if automaton.depth == 1 else indices.T
    return Labels(per_token(segment), per_token(index.repeat(runs.length, 0)), valid, document)


def markers(spec: Spec, tokens: TokenIds | None) -> dict[tuple[int, ...], str]:
    """The segment that each run of token ids is listed for."""
    found: dict[tuple[int, ...], str] = {}
    for name, listed in (tokens or {}).items():
        _number(spec, name)
        for marker in _choices(name, listed):
            if found.setdefault(marker, name) != name:
                shown = marker[0] if len(marker) == 1 else list(marker)
                raise BindError(f"token {shown} is listed for both '{found[marker]}' and '{name}'")
    return found


def _choices(name: str, listed: Any) -> list[tuple[int, ...]]:
    listed = listed.tolist() if hasattr(listed, "tolist") else listed
    choices = listed if isinstance(listed, list | tuple | Set) else [listed]
    runs = [each if isinstance(each, list | tuple) else [each] for each in choices]
    if not all(run and all(isinstance(each, Integral) for each in run) for run in runs):
        raise BindError(f"'{name}' takes token ids, not {listed!r}")
    if isinstance(listed, list | tuple) and len(listed) > 1 and isinstance(listed[0], Integral):
        raise BindError(
            f"'{name}' has the ids {list(listed)}: for one marker of several tokens write "
            f"{[list(listed)]}, and for any one of them a set"
        )
    return [tuple(map(int, run)) for run in runs]


def _matches(spec: Spec, ids: Array, opens: Array, tokens: TokenIds | None, after: bool) -> Array:
    """The number of the segment whose marker begins at each token, or ends just before, or -1."""
    found, document = np.full(len(ids) + 1, -1), opens.cumsum()
    taken = np.zeros(len(ids), bool)
    # Where markers overlap, the longer wins.
    for marker, name in sorted(markers(spec, tokens).items(), key=lambda entry: -len(entry[0])):
        (heads,) = (ids[: max(0, len(ids) + 1 - len(marker))] == marker[0]).nonzero()
        at = heads[:, None] + np.arange(len(marker))
        at = at[((ids[at] == marker) & (document[at] == document[at[:, :1]]) & ~taken[at]).all(1)]
        taken[at] = True
        found[at[:, 0] + (len(marker) if after else 0)] = _number(spec, name)
    return found[:-1]


def _number(spec: Spec, segment: str) -> int:
    if segment not in spec.segments:
        raise BindError(unknown("segment", segment, spec.segments))
    return spec.segments.index(segment)
