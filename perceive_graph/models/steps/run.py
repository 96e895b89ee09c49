"""A sequence that grows by steps. A step that raises changes nothing."""

import inspect
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from perceive_graph.compiler.analysis.liveness import frontiers
from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.proof.decoding import forward_rule
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError, unknown
from perceive_graph.models.arrangement import is_of_pictures
from perceive_graph.models.cursor import Cursor, Move, Row
from perceive_graph.models.growing import GrowingBatch, Labels
from perceive_graph.models.numbering import numbering
from perceive_graph.models.steps.attention import CachedAttention
from perceive_graph.models.steps.inputs import (
    Fed,
    arranged,
    ids_of,
    places_of,
    table,
    token_types,
    types_after,
    types_in_use,
    with_pictures,
)
from perceive_graph.models.steps.long_rope import LongRope
from perceive_graph.models.steps.predictions import Pass, Prediction, SpanEnds, may_fork, span_ends
from perceive_graph.models.wrapper import ModelWrapper
from perceive_graph.runtime.cache.cache import KeyCache
from perceive_graph.runtime.cache.tree import DraftTree


@dataclass(frozen=True)
class State:
    """All that a step changes, but for the cache."""

    sequence: GrowingBatch
    cursors: list[Cursor]
    prediction: Prediction  # of each item's next token
    types: dict[str, Tensor]  # [B, 1] each, for the tokens to come
    span_ends: SpanEnds | None  # None where nothing forks
    long_rope: LongRope | None

    def reordered(self, items: Tensor) -> "State":
        numbers = items.numpy(force=True)
        return State(
            self.sequence.reordered(numbers),
            [self.cursors[item] for item in numbers],
            {name: each[numbers] for name, each in self.prediction.items()},
            {name: each[numbers] for name, each in self.types.items()},
            self.span_ends and SpanEnds([self.span_ends.by_item[item] for item in numbers]),
            self.long_rope and self.long_rope.reordered(numbers),
        )


class CachedRun:
    """It begins with the prefill of a batch, whose inputs have passed `masked.checked`."""

    state: State
    outputs: Any  # the model's, in the latest pass that was kept

    def __init__(
        self,
        masked: ModelWrapper,
        batch: Batch,
        inputs: dict[str, Any],
        segment: Any,
        cache: KeyCache,
    ) -> None:
        model = masked.base
        self.masked, self.cache, self._device = masked, cache, inputs["attention_mask"].device
        self._cuts_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._owners: dict[int, int] = {}
        moves = entering(_cursors_after(masked, batch), segment, anew=False)
        cursors, rows = [cursor for cursor, _ in moves], [own for _, own in moves]

        prompt = GrowingBatch.of(masked.spec, batch, numbering(model, batch, inputs))
        inputs = {name: inputs[name] for name in inputs.keys() - {"labels", "logits_to_keep"}}
        if "inputs_embeds" in inputs:
            inputs.pop("input_ids", None)
        self._options = {
            n: each for n, each in inputs.items() if isinstance(each, int | float | str)
        }
        # No row may see the guess, no check may be tried on it, and no output may show it.
        self._may_guess = (
            forward_rule(masked.spec.instance) is None
            and masked.spec.check_at_params().ok
            and not inputs.get("output_attentions")
        )
        types = token_types(inputs, batch.shape)
        inputs = {name: inputs[name] for name in inputs.keys() - types.keys() - {"position_ids"}}
        inputs |= types_in_use(model, types, is_first=True)
        sequence = prompt.extended(rows, {})
        if any(rows):  # the latents that lead up to the first new token join the prefill
            columns = np.arange(sequence.ends.max())
            places = np.where(columns < prompt.ends[:, None], columns, -1)
            inputs = arranged(inputs, batch.shape[1], places)
            inputs["attention_mask"] = sequence.so_far.batch.valid.to(self._device)

        ends = SpanEnds([{} for _ in cursors]) if any(map(may_fork, cursors)) else None
        long_rope = LongRope.of(masked, inputs)
        later = types_after(model, types, prompt.ends - 1)
        self._prefill(State(sequence, cursors, {}, later, ends, long_rope), inputs, cache)

    def append(self, moves: list[Move], fed: Fed, even_if_idle: bool = False) -> None:
        """Runs each item's rows, and moves its cursor."""
        before, rows = self.state, [own for _, own in moves]
        state = replace(before, cursors=[cursor for cursor, _ in moves])
        if not any(rows) and not even_if_idle:
            self.state = _with_fork_rows(state)
            return
        new = before.sequence.columns_for(rows)
        state, inputs = self._stepped(state, rows, fed), self._inputs(rows, fed)
        if self._may_guess:
            state = replace(state, sequence=state.sequence.with_guess(state.cursors))
        if state.long_rope and state.long_rope.switches(state.sequence.labels, new):
            fresh = KeyCache(self.cache.drop_dead, self.cache.gradients)
            self._prefill(state, state.long_rope.inputs(state.sequence.so_far, self._device), fresh)
            return
        last = new.argmax(axis=1)
        wanted = last if state.span_ends is None else np.arange(new.shape[1])
        ran = self._run_step(state.sequence.labels, rows, inputs, wanted, None)
        state = self._after(state, ran, np.where(new >= 0, np.arange(new.shape[1]), -1))
        self.cache.commit()
        self.state, self.outputs = state, ran.outputs

    def draft(self, rows: list[list[Row]], fed: Fed, tree: DraftTree | None) -> Pass:
        """Runs rows of each item's present span, and changes nothing."""
        if self._may_guess:  # so that the next few drafts share one binding
            sequence = self.state.sequence.with_guess(self.state.cursors)
            self.state = replace(self.state, sequence=sequence)
        inputs = self._inputs(rows, fed)
        if tree:  # the sequence gets a row for each depth
            rows = [own[: depth.max() + 1] for own, depth in zip(rows, tree.depth, strict=True)]
        state, new = self._stepped(self.state, rows, fed), self.state.sequence.columns_for(rows)
        if state.long_rope and state.long_rope.switches(state.sequence.labels, new):
            raise BindError(
                f"LongRoPE changes all keys past {state.long_rope.threshold} tokens, which a draft "
                "cannot; `feed` the token there"
            )
        count = new.shape[1] if tree is None else tree.depth.shape[1]
        return self._run_step(state.sequence.labels, rows, inputs, np.arange(count), tree)

    def accept(self, moves: list[Move], fed: Fed, ran: Pass, last: Any) -> None:
        """Keeps the rows of the latest draft that lead up to the `last`."""
        rows = [own for _, own in moves]
        state = self._stepped(replace(self.state, cursors=[each for each, _ in moves]), rows, fed)
        state = self._after(state, ran, places_of(rows))
        self.cache.commit(last)
        self.state, self.outputs = state, ran.outputs

    def reorder(self, items: Tensor) -> None:
        self.cache.reorder(items)
        self.state = self.state.reordered(items)

    def fork(self) -> Self:
        fork = copy(self)
        fork.cache = self.cache.fork()
        own = {name: each.clone() for name, each in self.state.prediction.items()}
        fork.state = replace(self.state, prediction=own)  # callers edit logits in place
        return fork

    def _inputs(self, rows: list[list[Row]], fed: Fed) -> dict[str, Any]:
        ids = ids_of(rows)
        if any(map(is_of_pictures, fed.inputs)):  # the types of text would hide them
            for name in self.state.types.keys() - fed.inputs.keys():
                raise BindError(f"the model needs '{name}' to find a picture's tokens")
        inputs = {name: each.expand(ids.shape) for name, each in self.state.types.items()}
        if "inputs_embeds" not in fed.inputs:
            inputs["input_ids"] = torch.from_numpy(ids).to(self._device)
        if fed.inputs:
            inputs |= arranged(fed.inputs, fed.width, places_of(rows))
        return inputs

    def _stepped(self, state: State, rows: list[list[Row]], fed: Fed) -> State:
        """The state with these rows in its sequence."""
        before, types, long_rope = state.sequence, state.types, state.long_rope
        if fed.inputs.keys() - {"inputs_embeds"}:
            model, last = self.masked.base, places_of(rows).max(axis=1)
            sequence = with_pictures(model, before, rows, fed, self._inputs(rows, fed))
            later = types_after(model, token_types(fed.inputs, (len(rows), fed.width)), last)
            types = types | _unless_idle(last >= 0, later, types)
        else:
            sequence = before.extended(rows, fed.fields)
        if long_rope:
            is_plain = not fed.inputs and not self._fed_latents(rows).any()
            ids = ids_of(rows)
            long_rope = long_rope.extended(before.columns_for(rows), ids, is_plain)
        return replace(state, sequence=sequence, types=types, long_rope=long_rope)

    def _run_step(
        self,
        labels: Labels,
        rows: list[list[Row]],
        inputs: dict[str, Any],
        wanted: Array,
        tree: DraftTree | None,
    ) -> Pass:
        """Runs the rows that `labels` has beyond the present sequence, as a draft of the cache."""
        new = self.state.sequence.columns_for(rows)
        step = {"queries": torch.from_numpy(new), "parents": tree and tree.parents}
        items, learned = np.arange(len(new))[:, None], np.where(self._fed_latents(rows), -1, new)
        if tree:
            new, learned = new[items, tree.depth], learned[items, tree.depth]
        positions = np.where(new >= 0, labels.positions[..., items, new], 0)
        attend = self._attention(self.cache, **step)
        return self._run(labels.batch, inputs, positions, wanted, attend, learned)

    def _after(self, state: State, ran: Pass, rows: Array) -> State:
        """The state with its predictions. `rows` has the row of the pass for each new column."""
        last = rows.max(axis=1)
        prediction = ran.at(np.arange(len(rows)), np.maximum(last, 0))
        if (last < 0).any():
            prediction = _unless_idle(last >= 0, prediction, state.prediction)
        ends = state.span_ends
        if ends is not None:
            firsts = state.sequence.ends - (rows >= 0).sum(axis=1)
            ends = ends.with_pass(ran, state.sequence.so_far.batch, firsts, rows)
        return _with_fork_rows(replace(state, prediction=prediction, span_ends=ends))

    def _prefill(self, state: State, inputs: dict[str, Any], cache: KeyCache) -> None:
        sequence = state.sequence.so_far
        wanted = sequence.ends - 1
        if state.span_ends is not None:
            wanted = np.flatnonzero(span_ends(sequence.batch).any(axis=0))
        attend = self._attention(cache)
        ran = self._run(sequence.batch, inputs, sequence.positions, wanted, attend, None)
        columns = np.arange(sequence.batch.shape[1])
        state = self._after(state, ran, np.where(columns < sequence.ends[:, None], columns, -1))
        if not attend.commits:
            cache.commit()
        self.state, self.cache, self.outputs = state, cache, ran.outputs

    def _attention(self, cache: KeyCache, **step: Any) -> CachedAttention:
        weights = bool(self._options.get("output_attentions"))
        return CachedAttention(cache, self._owners, self.masked.backend, weights, **step)

    def _run(
        self,
        batch: Batch,
        inputs: dict[str, Any],
        positions: Array,
        wanted: Array,
        attend: CachedAttention,
        learned: Array | None,
    ) -> Pass:
        """The model's pass, with logits for at least the `wanted` rows."""
        inputs = self._options | inputs
        inputs["position_ids"] = torch.tensor(positions, device=self._device)
        with_logits = None
        if self._cuts_logits and positions.shape[-1] > 1:
            with_logits = np.unique(wanted)
            inputs["logits_to_keep"] = torch.from_numpy(with_logits).to(self._device)
        with torch.set_grad_enabled(self.cache.gradients and torch.is_grad_enabled()):
            outputs = self.masked.run(batch, inputs, attend, learned)
        attend.finish()
        if outputs.get("logits") is None:
            raise BindError(f"{type(self.masked.base).__name__} gives no logits to decode with")
        return Pass(outputs, with_logits)

    def _fed_latents(self, rows: list[list[Row]]) -> Array:
        """Bool [B, n]: the rows of latent segments that the caller feeds."""
        latents = self.masked.latents.lengths
        return table(rows, lambda row: row.place >= 0 and row.segment in latents, False)


def entering(cursors: list[Cursor], wanted: Any, anew: bool, **options: Any) -> list[Move]:
    """Each item's move into its segment. Unless it is to begin `anew`, it stays where it can."""
    segments = wanted if isinstance(wanted, list | tuple) else [wanted] * len(cursors)
    if len(segments) != len(cursors):
        raise BindError(f"there are {len(cursors)} item(s), but segments for {len(segments)}")
    moves: list[Move] = []
    for item, (cursor, segment) in enumerate(zip(cursors, segments, strict=True)):
        move: Move | None = cursor, []
        if segment is None:
            if not anew and not cursor.generates:
                move = cursor.onward()
        elif not isinstance(segment, str) or segment not in cursor.instance.segments:
            raise BindError(unknown("segment", segment, cursor.instance.segments))
        elif anew or cursor.segment != segment or not cursor.room:
            move = cursor.enter(segment, **options)
        if move is None:
            raise BindError(
                f"item {item}: the layout does not admit '{segment}' after {cursor.length} "
                f"token(s) of '{cursor.segment}'{cursor.missing_before(segment)}"
            )
        moves.append(move)
    return moves


def _cursors_after(masked: ModelWrapper, batch: Batch) -> list[Cursor]:
    cursors = []
    for item, end in enumerate(frontiers(batch.instance, batch.tokens)):
        if end is None:
            raise BindError(f"item {item} has no valid token to go on from")
        cursors.append(Cursor(masked.spec.instance, masked.latents.lengths, end.state, end.length))
    return cursors


def _with_fork_rows(state: State) -> State:
    if state.span_ends is None:
        return state
    return replace(state, prediction=state.span_ends.next_prediction(state.sequence, state.cursors))


def _unless_idle(moved: Array, new: dict[str, Tensor], old: dict[str, Tensor]) -> dict[str, Tensor]:
    """The new [B, n] values, but the old ones for each item that has not moved."""
    has_moved = torch.from_numpy(moved)[:, None]
    return {
        name: each.where(has_moved.to(each.device), old.get(name, each))
        for name, each in new.items()
    }
