"""From what a collator yields to the inputs of `bind` and `bind_tokens`."""

from collections.abc import Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from perceive_graph.binding.inputs import Inputs, as_integers, require_batch_fits, to_host
from perceive_graph.binding.runs import changes, find_runs, infer_index, layout_of, split_runs
from perceive_graph.errors import BindError, unknown
from perceive_graph.masks.tokens import Array

if TYPE_CHECKING:
    from perceive_graph.spec import Spec

Integers: TypeAlias = torch.Tensor | Sequence[int]
TokenIds: TypeAlias = Mapping[str, int | Sequence[int]]


class Labels(NamedTuple):
    """The arguments of `bind_tokens`, in its order: `spec.bind_tokens(*labels)`."""

    segment: torch.Tensor
    index: torch.Tensor | None  # type: ignore[assignment]
    valid: torch.Tensor | None
    document: torch.Tensor | None


def from_lengths(
    lengths: Integers, width: int | None = None, *, padding: Literal["left", "right"] = "right"
) -> torch.Tensor:
    """A bool [B, width] validity mask from a length per item. The width defaults to the longest."""
    if padding not in ("left", "right"):
        raise BindError(f"padding is 'left' or 'right', not {padding!r}")
    counts = _vector("lengths", lengths)
    width = int(counts.max(initial=0)) if width is None else width
    if width < 0:
        raise BindError(f"width cannot be negative, but is {width}")
    for item in ((counts < 0) | (counts > width)).nonzero()[0][:1]:
        raise BindError(
            f"lengths must lie between 0 and {width}, but item {item} has {counts[item]}"
        )
    require_batch_fits(len(counts), width)
    columns = np.arange(width)
    return _like(lengths, (columns if padding == "right" else columns[::-1]) < counts[:, None])


def documents(
    *,
    cu_seqlens: Integers | None = None,
    position_ids: torch.Tensor | None = None,
    shape: Sequence[int] | None = None,
    valid: torch.Tensor | None = None,
) -> torch.Tensor:
    """A [B, L] document label per token, from one of the two ways to describe packing.

    `cu_seqlens` counts the tokens of all rows; give `shape` for several rows or a padded end.
    With [B, L] `position_ids`, a document starts where the id does not rise, and with
    [axes, B, L], where all axes are 0. Either form counts only the tokens that `valid` marks.
    """
    if (cu_seqlens is None) == (position_ids is None):
        raise BindError("give either cu_seqlens or position_ids")
    mask = None if valid is None else Inputs().mask("valid", valid)
    if cu_seqlens is not None:
        return _like(cu_seqlens, _from_boundaries(_vector("cu_seqlens", cu_seqlens), shape, mask))
    if not isinstance(position_ids, torch.Tensor) or position_ids.ndim not in (2, 3):
        raise BindError("position_ids must be a tensor of shape [B, L] or [axes, B, L]")
    ids = as_integers("position_ids", to_host("position_ids", position_ids))
    mask = _same_shape("valid", mask, ids.shape[-2:])
    starts = np.zeros(mask.shape, bool)
    if ids.ndim == 3:
        starts = mask & ~ids.any(axis=0)
    else:
        kept = ids[mask]
        starts[mask] = np.append(True, kept[1:] <= kept[:-1])[: len(kept)]
    starts &= mask.cumsum(axis=1) > 1
    return _like(position_ids, starts.cumsum(axis=1))


def _from_boundaries(bounds: Array, shape: Sequence[int] | None, valid: Array | None) -> Array:
    if not len(bounds) or bounds[0] != 0 or (bounds[1:] < bounds[:-1]).any():
        raise BindError("cu_seqlens must start at 0 and never decrease")
    total = int(bounds[-1])
    shape = shape or ((1, total) if valid is None else valid.shape)
    if len(shape) != 2 or min(shape) < 0:
        raise BindError(f"shape must be [B, L], not {list(shape)}")
    require_batch_fits(*shape)
    (at,) = _same_shape("valid", valid, tuple(shape)).ravel().nonzero()
    if total > len(at):
        raise BindError(f"cu_seqlens ends at {total}, but there are only {len(at)} tokens")
    lengths = np.diff(bounds)
    first, last = at[bounds[:-1][lengths > 0]], at[bounds[1:][lengths > 0] - 1]
    for start in first[first // max(1, shape[1]) != last // max(1, shape[1])][:1]:
        item, token = divmod(start, shape[1])
        raise BindError(f"item {item}, token {token}: this document runs past the end of its row")
    labels = np.full(shape[0] * shape[1], len(lengths))
    labels[at[:total]] = np.arange(len(lengths)).repeat(lengths)
    return labels.reshape(shape)


def label_tokens(
    spec: "Spec",
    input_ids: torch.Tensor,
    *,
    starts_at: TokenIds | None = None,
    starts_after: TokenIds | None = None,
    placeholders: TokenIds | None = None,
    first: str | None = None,
    valid: torch.Tensor | None = None,
    document: torch.Tensor | None = None,
) -> Labels:
    """Labels from special tokens. Each mapping gives a segment's token id, or several.

    A span `starts_at` a delimiter that belongs to it, or `starts_after` one that belongs to the
    span before. `placeholders` belong to their segment, and then the one around them resumes.
    Each document begins in `first`, by default the layout's first segment.
    """
    inputs = Inputs()
    ids = inputs.integers("input_ids", input_ids)
    mask = _same_shape("valid", None if valid is None else inputs.mask("valid", valid), ids.shape)
    packing = None
    if document is not None:
        packing = _same_shape("document", inputs.integers("document", document), ids.shape)[mask]
    ids = ids[mask]
    opens = changes(mask.nonzero()[0], packing, heads=np.arange(len(ids)) == 0)

    entered = _matches(spec, ids, starts_at)
    after = np.roll(_matches(spec, ids, starts_after), 1)
    after[opens] = _number(spec, first or spec.segments[0])
    entered = np.where(entered >= 0, entered, after)
    delimited = entered >= 0
    segment = entered[np.maximum.accumulate(np.arange(len(ids)) * delimited)]
    held = _matches(spec, ids, placeholders)
    delimited &= (held < 0) | (held == segment)
    segment = np.where(held >= 0, held, segment)

    def per_token(values: Array) -> torch.Tensor:
        labels = np.full(mask.shape, -1)
        labels[mask] = values
        return _like(input_ids, labels)

    layout = layout_of(spec.instance)
    named = [*(starts_at or {}), *(starts_after or {})]
    if all(layout.count[_number(spec, name)] == 1 for name in named):
        return Labels(per_token(segment), None, valid, document)
    # A delimiter parts two spans of one segment, which only an index can show.
    delimited &= layout.count[segment] != 1
    runs = split_runs(layout, find_runs(segment, opens, changes(segment, heads=opens | delimited)))
    index = infer_index(layout, runs.segment, runs.opens).repeat(runs.length)
    return Labels(per_token(segment), per_token(index), valid, document)


def owners(spec: "Spec", tokens: TokenIds | None) -> dict[int, str]:
    """The segment that each token id is listed for."""
    found: dict[int, str] = {}
    for name, listed in (tokens or {}).items():
        _number(spec, name)
        for token in _vector(name, listed if isinstance(listed, Sized) else [listed]).tolist():
            if found.setdefault(token, name) != name:
                raise BindError(f"token {token} is listed for both '{found[token]}' and '{name}'")
    return found


def _matches(spec: "Spec", ids: Array, tokens: TokenIds | None) -> Array:
    """The number of the segment that each token is listed for, or -1."""
    found, listed = np.full(len(ids), -1), owners(spec, tokens)
    for name in tokens or {}:
        found[np.isin(ids, [each for each in listed if listed[each] == name])] = _number(spec, name)
    return found


def _number(spec: "Spec", segment: str) -> int:
    if segment not in spec.segments:
        raise BindError(unknown("segment", segment, spec.segments))
    return spec.segments.index(segment)


def _vector(name: str, values: Integers) -> Array:
    array = to_host(name, values) if isinstance(values, torch.Tensor) else np.asarray(values)
    if array.ndim != 1:
        raise BindError(f"'{name}' must have one dimension, not shape {list(array.shape)}")
    return as_integers(name, array) if len(array) else np.zeros(0, np.int64)


def _same_shape(name: str, array: Array | None, shape: tuple[int, ...]) -> Array:
    if array is not None and array.shape != shape:
        raise BindError(f"'{name}' must have shape {list(shape)}, not {list(array.shape)}")
    return np.ones(shape, bool) if array is None else array


def _like(source: object, array: Array) -> torch.Tensor:
    return torch.from_numpy(array).to(source.device if isinstance(source, torch.Tensor) else "cpu")
