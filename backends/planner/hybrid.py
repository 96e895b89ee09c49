"""The path "hybrid": large plain pieces go to FlashAttention, and other rows to our kernel.

Each row belongs to one kernel, so no softmax is ever merged from parts. Our kernel runs first and
writes zeros for the pieces' rows, which also spares a pass to clear the results.
"""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from perceive_graph.backends.derivatives import first_order
from perceive_graph.backends.planner import flash
from perceive_graph.backends.planner.pieces import Piece, kind_of_whole, large_pieces
from perceive_graph.backends.triton import attention as triton
from perceive_graph.backends.triton import operators
from perceive_graph.backends.triton.launches import flatten
from perceive_graph.backends.triton.sparsity import map_of
from perceive_graph.backends.triton.upload import upload
from perceive_graph.plugins import Array, Batch, BindError, Scores

_STATE = 3  # tensors that each FlashAttention call leaves for its backward pass


def attend(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scores: Scores) -> Tensor:
    require_recent_chip(q.device)
    if flash.takes(q, k, v, scores):
        kind = batch.kept("kind of whole", lambda: kind_of_whole(batch.visibility))
        if kind and all(map(flash.reads_in_place, (q, k, v))):
            return flash.whole(q, k, v, kind, scores.scale)
        if pieces := batch.kept("large pieces", lambda: large_pieces(batch.visibility)):
            block = triton.block_for(q, v)
            plan = batch.kept(("hybrid", block), lambda: HybridPlan(batch, pieces, block))
            out: Tensor = _Hybrid.apply(q, k, v, plan, scores)
            return out
    return triton.attend(q, k, v, batch, scores)


def require_recent_chip(device: torch.device) -> None:
    """On older ones SDPA still has tensor cores, so `auto` does better with the path "sdpa"."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise BindError(
            "the 'hybrid' path needs an Ampere GPU or a later one: earlier ones have no "
            "FlashAttention, and Triton does not use their tensor cores"
        )


class Places(NamedTuple):
    """Some tokens of a batch, as int64 tensors."""

    items: Tensor
    columns: Tensor
    numbers: Tensor  # counted through all the items

    def gather(self, tensor: Tensor) -> Tensor:
        """From [B, H, L, D] with any strides to [tokens, H, D]."""
        return tensor.transpose(1, 2)[self.items, self.columns].contiguous()


class VarlenCall(NamedTuple):
    """The pieces of one kind, and where their rows and keys lie among the gathered ones."""

    varlen: flash.Varlen
    rows: slice
    keys: slice


class HybridPlan:
    """All that a layer needs on the device."""

    def __init__(self, batch: Batch, pieces: list[Piece], block: tuple[int, int]) -> None:
        size, queries, keys = batch.visibility.shape
        other_rows = np.tile(np.arange(queries), (size, 1))
        for piece in pieces:
            other_rows[piece.item, piece.rows] = -1
        self.rest = flatten(map_of(batch.visibility.of_queries(other_rows), block, batch.device))

        pieces = sorted(pieces, key=lambda piece: piece.kind)
        items = [piece.item for piece in pieces]
        of_rows = _places(items, [piece.rows for piece in pieces], queries)
        of_keys = _places(items, [piece.keys for piece in pieces], keys)
        moved = upload([*of_rows, *of_keys], batch.device)
        self.rows, self.keys = Places(*moved[:3]), Places(*moved[3:])

        self.calls: list[VarlenCall] = []
        rows_done = keys_done = 0
        for kind, alike in groupby(pieces, key=lambda piece: piece.kind):
            lengths = np.array([(0, 0), *((len(each.rows), len(each.keys)) for each in alike)])
            offsets = np.ascontiguousarray(lengths.cumsum(axis=0).T, np.int32)
            row_offsets, key_offsets = upload(list(offsets), batch.device)
            most_rows, most_keys = lengths.max(axis=0).tolist()
            varlen = flash.Varlen(
                row_offsets, key_offsets, most_rows, most_keys, 0.0, kind == "causal"
            )
            its_rows = slice(rows_done, rows_done + int(offsets[0, -1]))
            its_keys = slice(keys_done, keys_done + int(offsets[1, -1]))
            self.calls.append(VarlenCall(varlen, its_rows, its_keys))
            rows_done, keys_done = its_rows.stop, its_keys.stop


def _places(items: list[int], columns: list[Array], length: int) -> list[Array]:
    item = np.repeat(np.array(items, np.int64), [len(each) for each in columns])
    column = np.concatenate(columns, dtype=np.int64)
    return [item, column, item * length + column]


def _tokens(result: Tensor) -> Tensor:
    """A result of our kernel as [B * L, H, D], to write into.

    Selective checkpointing may cache that result, and raises if a cached tensor's version changes.
    Writing the same rows twice is harmless, so `.data` bypasses the version counter.
    """
    return result.data.transpose(1, 2).view(-1, result.shape[1], result.shape[3])


class _Hybrid(torch.autograd.Function):
    """The backward pass gathers the pieces again, so no copy stays in memory between the passes."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, plan: HybridPlan, scores: Scores
    ) -> Tensor:
        out: Tensor
        out, log_sum = operators.forward(q, k, v, *plan.rest, *scores)
        all_q, all_k, all_v = plan.rows.gather(q), plan.keys.gather(k), plan.keys.gather(v)
        states = []
        for varlen, rows, keys in plan.calls:
            its_out, state = varlen.forward(all_q[rows], all_k[keys], all_v[keys], scores.scale)
            _tokens(out).index_copy_(0, plan.rows.numbers[rows], its_out)
            states += state
        ctx.plan, ctx.scores = plan, scores
        ctx.save_for_backward(q, k, v, out, log_sum, *states)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        plan, scores = ctx.plan, ctx.scores
        q, k, v, out, log_sum, *states = ctx.saved_tensors
        d_q, d_k, d_v, _, _ = operators.backward(
            out, log_sum, d_out, False, q, k, v, *plan.rest, *scores
        )
        all_d_out, all_q, all_out = map(plan.rows.gather, (d_out, q, out))
        all_k, all_v = map(plan.keys.gather, (k, v))
        for varlen, rows, keys in plan.calls:
            state, states = states[:_STATE], states[_STATE:]
            tensors = [all_d_out[rows], all_q[rows], all_k[keys], all_v[keys], all_out[rows]]
            its_d_q, its_d_k, its_d_v = varlen.backward(tensors, state, scores.scale)
            _tokens(d_q).index_copy_(0, plan.rows.numbers[rows], its_d_q)
            _tokens(d_k).index_add_(0, plan.keys.numbers[keys], its_d_k)
            _tokens(d_v).index_add_(0, plan.keys.numbers[keys], its_d_v)
        return d_q, d_k, d_v, None, None
