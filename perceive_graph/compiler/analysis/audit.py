"""Holds a hand-written mask against a spec."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from perceive_graph.compiler.analysis.documents import document_at, documents_with
from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.binding.lower import lower
from perceive_graph.compiler.checks.search import searches
from perceive_graph.compiler.checks.verdicts import Result
from perceive_graph.compiler.solver.solver import Undecided
from perceive_graph.compiler.support.arguments import require_batch
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError

HIDDEN_AT = -1e4  # an additive mask hides a key with this value or a lower one


@dataclass(frozen=True)
class Mismatch:
    """The cells between two segments in which a mask and its spec disagree."""

    kind: Literal["extra", "missing"]
    query: str
    key: str  # a segment, "padding" or "another document"
    count: int
    example: tuple[int, int, int]  # item, row, column
    head_kind: str | None = None  # of the heads in which they do, where the spec has several

    def __str__(self) -> str:
        item, row, column = self.example
        heads = f" of {self.head_kind} heads" if self.head_kind else ""
        return (
            f"{self.kind}: {self.query} sees {self.key} in {self.count:,} cell(s){heads}, "
            f"first at item {item}, row {row}, column {column}"
        )


@dataclass(frozen=True)
class Audit:
    """It speaks of one batch. A mask that passes here may still fail on other data."""

    mismatches: tuple[Mismatch, ...]
    broken: dict[str, Result]  # the checks that the mask breaks, by name
    untested: dict[str, str]  # the checks that could not be tried, each with the reason

    @property
    def ok(self) -> bool:
        return not (self.mismatches or self.broken)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [*map(str, self.mismatches), *map(str, self.broken.values())]
        lines = lines or ["the mask equals the spec on every valid row of this batch"]
        lines += [f"untested {name}: {reason}" for name, reason in self.untested.items()]
        return "\n".join(lines)


def audit(
    batch: Batch, mask: Any, *, layer: int | str | None = None, heads: int | None = None
) -> Audit:
    """Compare a hand-written mask with the spec's, on the valid rows of one batch.

    Args:
        batch: The bound spec.
        mask: A `mask_mod`, a `BlockMask`, or a boolean or additive tensor.
        layer: The number or kind of the layer that uses the mask, where the spec has several.
        heads: The number of query heads, where the mask does not show it, as a `mask_mod` cannot.
            By default, the length of the spec's pattern of heads, or 1.

    >>> batch = pg.load("causal").bind(text=3)
    >>> found = pg.audit(batch, torch.ones(3, 3, dtype=torch.bool))
    >>> found.ok, found.mismatches[0].count, list(found.broken)
    (False, 3, ['no_future'])
    """
    require_batch(batch)
    batch.require_whole("an audit")
    batch = batch.layer(layer)
    host = batch.to("cpu")
    definition = batch.instance.definition
    if heads is None:
        heads = 1 if batch.head_kind else len(definition.heads) or 1
    host.heads(heads)  # refuses a bad count
    by_kind = _by_head_kind(_visible(mask, batch, heads), host)
    rows = batch.tokens.valid[:, :, None]
    mismatches: list[Mismatch] = []
    differs = np.zeros(batch.shape, bool)
    # Whichever head a leak is in, it counts; an edge counts only if all heads of a kind have it.
    some = _in_any_head(host, [kind for kind in definition.head_kinds if kind not in by_kind])
    every = some.copy()
    for kind, own in by_kind.items():
        expected = lower(host, "dense", head=kind)[:, 0].numpy()
        in_any, in_all = own.any(axis=1), own.all(axis=1)
        extra, missing = in_any & ~expected & rows, expected & ~in_all & rows
        mismatches += _by_segment("extra", extra, batch, kind)
        mismatches += _by_segment("missing", missing, batch, kind)
        differs |= (extra | missing).any(axis=2)
        some |= in_any
        every |= in_all
    return Audit(tuple(mismatches), *_tried_checks(host, some, every, differs))


def _by_head_kind(visible: Array, batch: Batch) -> dict[str | None, Array]:
    """The mask's heads, as [B or 1, heads, L, L] for each kind. A lone one serves all kinds."""
    kinds = batch.instance.definition.head_kinds
    if batch.head_kind or len(kinds) < 2:
        return {batch.kinds[0].head: visible}
    if visible.shape[1] == 1:
        return dict.fromkeys(kinds, visible)
    of_heads = np.array([each.head_kind for each in batch.heads(visible.shape[1])])
    return {kind: visible[:, of_heads == kind] for kind in kinds}


def _in_any_head(batch: Batch, kinds: Iterable[str | None]) -> Array:
    """Bool [B, L, L]: what the spec lets a head of any of these kinds see."""
    size, length = batch.shape
    seen = np.zeros((size, length, length), bool)
    for kind in kinds:
        seen |= lower(batch, "dense", head=kind)[:, 0].numpy()
    return seen


def _tried_checks(
    batch: Batch, some: Array, every: Array, differs: Array
) -> tuple[dict[str, Result], dict[str, str]]:
    """The checks that break, and those that cannot be tried, with other layers as in the spec."""
    definition = batch.instance.definition
    kind = batch.kinds[0].layer
    others: dict[str | None, Array] = {
        each: _in_any_head(batch.layer(each), definition.head_kinds or [None])
        for each in definition.layer_kinds
        if each != kind
    }
    claimed = [check for check in definition.checks if not check.broken_on_purpose]
    broken: dict[str, Result] = {}
    untested: dict[str, str] = {}
    for item, columns in documents_with(batch, batch.tokens.valid):
        # Where nothing differs, binding has vouched for each check but those it let go unproved.
        is_changed = differs[item, columns].any()
        checks = [
            c for c in claimed if (is_changed or c.may_stay_unproved) and c.name not in broken
        ]
        if not checks:
            continue
        valid = batch.tokens.valid[item, columns]
        cells = np.ix_(valid, valid)
        own = some[item, columns, columns]
        by_any_route = _through_padding(own, valid)
        rest = {each: whole[item, columns, columns][cells] for each, whole in others.items()}
        for check in checks:
            if check.claim == "reaches":
                edges = every[item, columns, columns][cells]
            elif check.claim == "never sees" or check.within is not None or definition.depth:
                edges = own[cells]  # a chain through padding would pass for a single layer
            else:
                edges = by_any_route
            document = document_at(batch, item, columns, {**rest, kind: edges})
            try:
                failures = (search.first_failure() for search in searches(document, check))
                if witness := next(filter(None, failures), None):
                    broken[check.name] = Result(check, "refuted", witness)
                    untested.pop(check.name, None)
            except Undecided as reason:
                untested[check.name] = str(reason)
    return broken, untested


def _visible(mask: Any, batch: Batch, heads: int) -> Array:
    """Any form of mask as bool [B or 1, heads, L, L]."""
    from torch.nn.attention.flex_attention import BlockMask, create_mask

    size, length = batch.shape

    def evaluated(mask_mod: Callable[..., Any], count: int) -> torch.Tensor:
        return create_mask(mask_mod, size, count, length, length, device=batch.device)

    if isinstance(mask, BlockMask):
        if tuple(mask.seq_lengths) != (length, length):
            raise BindError(f"the BlockMask is for {mask.seq_lengths} tokens, not {length}")
        # Kernels skip unlisted blocks and do not mask full ones, whatever `mask_mod` says.
        cells = partial(_listed_cells, mask.BLOCK_SIZE, length)
        seen = cells(mask.kv_num_blocks, mask.kv_indices)
        listed_heads = mask.kv_indices.shape[1]
        seen = seen & evaluated(mask.mask_mod, heads if listed_heads == 1 else listed_heads)
        if mask.full_kv_num_blocks is not None:
            seen = seen | cells(mask.full_kv_num_blocks, mask.full_kv_indices)
        mask = seen
    elif callable(mask):
        mask = evaluated(mask, heads)
    mask = torch.as_tensor(mask).detach()
    shaped = mask[None] if mask.ndim == 2 else mask
    if shaped.ndim == 3:
        shaped = shaped[:, None]
    if shaped.ndim != 4 or shaped.shape[0] not in (1, size) or shaped.shape[2:] != (length, length):
        expected = f"[{size}, heads, {length}, {length}]"
        raise BindError(f"the mask must have shape {expected}, not {list(mask.shape)}")
    if shaped.dtype != torch.bool:
        is_binary = bool(((shaped == 0) | (shaped == 1)).all())
        if shaped.is_floating_point() and is_binary and shaped.any():
            raise BindError(
                "this floating mask holds only 0 and 1: added to scores, as attention adds a "
                "floating mask, it hides nothing; if 1 means visible, pass mask.bool()"
            )
        if not (shaped.is_floating_point() or is_binary):
            raise BindError("an integer mask must hold only 0 and 1")
        shaped = ~(shaped <= HIDDEN_AT) if shaped.is_floating_point() else shaped.bool()
    visible: Array = shaped.numpy(force=True)
    return visible


def _listed_cells(block: tuple[int, int], length: int, counts: Any, indices: Any) -> Any:
    beyond = math.ceil(length / block[1])  # a spare column, which takes the unused entries
    listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    grid = listed.new_zeros(*counts.shape, beyond + 1)
    grid.scatter_(-1, indices.long().where(listed, beyond), True)
    tokens = torch.arange(length, device=indices.device)
    return grid[..., tokens // block[0], :][..., tokens // block[1]]


def _by_segment(
    kind: Literal["extra", "missing"], cells: Array, batch: Batch, head_kind: str | None
) -> Iterator[Mismatch]:
    tokens = batch.tokens
    names = [*batch.instance.segments, "padding", "another document"]
    padding, another_document = len(names) - 2, len(names) - 1
    segment, document = (
        np.broadcast_to(each, tokens.shape) for each in (tokens.segment, tokens.document)
    )
    found: dict[tuple[int, int], Mismatch] = {}
    for item, row in np.argwhere(cells.any(axis=2)).tolist():
        columns = cells[item, row].nonzero()[0]
        in_same_document = document[item, columns] == document[item, row]
        keys = np.where(in_same_document, segment[item, columns], another_document)
        keys[~tokens.valid[item, columns]] = padding
        counts = np.bincount(keys)
        for key in counts.nonzero()[0].tolist():
            pair = int(segment[item, row]), key
            known = found.get(pair)
            example = known.example if known else (item, row, int(columns[(keys == key).argmax()]))
            count = int(counts[key]) + (known.count if known else 0)
            found[pair] = Mismatch(kind, names[pair[0]], names[key], count, example, head_kind)
    return (found[pair] for pair in sorted(found))


def _through_padding(edges: Array, valid: Array) -> Array:
    """The edges between valid tokens, with each chain through visible padding as one more."""
    direct: Array = edges[np.ix_(valid, valid)]
    reached = edges[np.ix_(valid, ~valid)]
    if not reached.any():
        return direct
    onward = edges[~valid].astype(np.float32)
    while True:
        further = reached.astype(np.float32) @ onward > 0
        if not (further[:, ~valid] & ~reached).any():
            return np.asarray(direct | further[:, valid])
        reached = reached | further[:, ~valid]
