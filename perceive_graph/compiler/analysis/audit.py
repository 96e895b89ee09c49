"""Holds a hand-written mask against a spec."""

import math
from collections.abc import Callable, Iterator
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

    def __str__(self) -> str:
        item, row, column = self.example
        return (
            f"{self.kind}: {self.query} sees {self.key} in {self.count:,} cell(s), "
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


def audit(batch: Batch, mask: Any, *, layer: int | str | None = None) -> Audit:
    """Compare a hand-written mask with the spec's, on the valid rows of one batch.

    Args:
        batch: The bound spec.
        mask: A `mask_mod`, a `BlockMask`, or a boolean or additive tensor.
        layer: The number or kind of the layer that uses the mask, where the spec has several.

    >>> batch = pg.load("causal").bind(text=3)
    >>> found = pg.audit(batch, torch.ones(3, 3, dtype=torch.bool))
    >>> found.ok, found.mismatches[0].count, list(found.broken)
    (False, 3, ['no_future'])
    """
    require_batch(batch)
    batch.require_whole("an audit")
    batch = batch.layer(layer)
    host = batch.to("cpu")
    expected = lower(host, "dense")[:, 0].numpy()
    heads = _visible(mask, batch)
    some, every = heads.any(axis=1), heads.all(axis=1)
    rows = batch.tokens.valid[:, :, None]
    extra, missing = some & ~expected & rows, expected & ~every & rows
    mismatches = (*_by_segment("extra", extra, batch), *_by_segment("missing", missing, batch))

    definition = batch.instance.definition
    kind = batch.layer_kind or definition.mask_kinds[0]
    others: dict[str | None, Array] = {
        each: lower(host, "dense", layer=each)[:, 0].numpy()
        for each in definition.layer_kinds
        if each != kind
    }
    some, every = np.broadcast_to(some, expected.shape), np.broadcast_to(every, expected.shape)
    broken: dict[str, Result] = {}
    untested: dict[str, str] = {}
    differs = (extra | missing).any(axis=2)
    for item, columns in documents_with(batch, batch.tokens.valid):
        # Where nothing differs, binding has vouched for each check but those it let go unproved.
        checks = [c for c in definition.checks if c.may_stay_unproved]
        if differs[item, columns].any():
            checks = list(definition.checks)
        if not checks:
            continue
        valid = batch.tokens.valid[item, columns]
        cells = np.ix_(valid, valid)
        own = some[item, columns, columns]
        edges = {
            "never sees": own[cells],
            "never reaches": _through_padding(own, valid),
            "reaches": every[item, columns, columns][cells],
        }
        rest = {each: whole[item, columns, columns][cells] for each, whole in others.items()}
        for check in (check for check in checks if check.name not in broken):
            document = document_at(batch, item, columns, {**rest, kind: edges[check.claim]})
            try:
                failures = (search.first_failure() for search in searches(document, check))
                if witness := next(filter(None, failures), None):
                    broken[check.name] = Result(check, "refuted", witness)
                    untested.pop(check.name, None)
            except Undecided as reason:
                untested[check.name] = str(reason)
    return Audit(mismatches, broken, untested)


def _visible(mask: Any, batch: Batch) -> Array:
    """Any form of mask as bool [B or 1, heads, L, L]."""
    from torch.nn.attention.flex_attention import BlockMask, create_mask

    size, length = batch.shape

    def evaluated(mask_mod: Callable[..., Any], heads: int = 1) -> torch.Tensor:
        return create_mask(mask_mod, size, heads, length, length, device=batch.device)

    if isinstance(mask, BlockMask):
        if tuple(mask.seq_lengths) != (length, length):
            raise BindError(f"the BlockMask is for {mask.seq_lengths} tokens, not {length}")
        # Kernels skip unlisted blocks and do not mask full ones, whatever `mask_mod` says.
        cells = partial(_listed_cells, mask.BLOCK_SIZE, length)
        seen = cells(mask.kv_num_blocks, mask.kv_indices)
        seen = seen & evaluated(mask.mask_mod, mask.kv_indices.shape[1])
        if mask.full_kv_num_blocks is not None:
            seen = seen | cells(mask.full_kv_num_blocks, mask.full_kv_indices)
        mask = seen
    elif callable(mask):
        mask = evaluated(mask)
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
    kind: Literal["extra", "missing"], cells: Array, batch: Batch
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
            found[pair] = Mismatch(kind, names[pair[0]], names[key], count, example)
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
