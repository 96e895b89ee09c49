"""Decodes a batch step by step, with a cache that drops dead keys."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError, unknown
from perceive_graph.models.cursor import Move, Row
from perceive_graph.models.markers import Step
from perceive_graph.models.sampling import require_safe_to_sample
from perceive_graph.models.steps.feeding import read_fed
from perceive_graph.models.steps.inputs import Fed
from perceive_graph.models.steps.predictions import Pass
from perceive_graph.models.steps.run import CachedRun, entering
from perceive_graph.runtime.cache.cache import KeyCache
from perceive_graph.runtime.cache.tree import DraftTree, kept_tokens, read_tree


class _Draft(NamedTuple):
    ids: Array
    valid: Array
    fed: Fed
    tree: DraftTree | None
    ran: Pass


class Decoding:
    """A sequence that grows. `MaskedModel.start` makes one. A call that raises changes nothing.

    >>> model = MaskedModel(llm, pg.load("prefix_lm"))
    >>> decoding = model.start(**model.collate(prefix=[[1, 2]]))
    >>> decoding.logits.shape
    torch.Size([1, 16])
    """

    def __init__(self, run: CachedRun) -> None:
        self._run = run
        self._labelling = run.masked.masking.labelling
        self._markers = self._labelling.markers
        self._recent: list[list[int]] = [[] for _ in run.state.cursors]  # for long markers
        self._draft: _Draft | None = None

    @property
    def logits(self) -> Tensor:
        """[B, vocabulary], from the row that predicts each item's next token."""
        return self._run.state.prediction["logits"]

    @property
    def hidden_state(self) -> Tensor:
        """[B, width]: the last hidden state of that row."""
        if "hidden_state" not in self._run.state.prediction:
            raise BindError("for hidden states, pass output_hidden_states=True to `start`")
        return self._run.state.prediction["hidden_state"]

    @property
    def outputs(self) -> Any:
        """The model's own output in its latest pass, be that a draft or not."""
        return self._run.outputs if self._draft is None else self._draft.ran.outputs

    @property
    def batch(self) -> Batch:
        """The sequence so far."""
        return self._run.state.sequence.so_far.batch

    @property
    def cache(self) -> KeyCache:
        """The keys of the sequence so far."""
        return self._run.cache

    @property
    def segments(self) -> list[str | None]:
        """The segment that takes each item's next token, or None if its span has no room."""
        return [cursor.segment if cursor.room else None for cursor in self._run.state.cursors]

    def enter(
        self, segment: str | list[str | None], depth: int | None = None, learned: bool = True
    ) -> Tensor:
        """Begins a new span, after the latents that come before it, and returns the new logits.

        Args:
            segment: Its segment. A list has one for each item, or None for an item that stays.
            depth: In a nested layout, the depth of a block that begins a new round with it, from 0
                for the outermost. By default it is the nearest span that the layout admits.
            learned: With False, a latent segment waits for `feed` in place of its learned rows.

        >>> model = MaskedModel(llm, pg.load("prefix_lm"))
        >>> decoding = model.start(**model.collate(prefix=[[1, 2]]), segment="prefix")
        >>> _ = decoding.enter("suffix")
        >>> decoding.segments
        ['suffix']
        """
        nesting = self._run.masked.spec.instance.definition.nesting
        if depth is not None and depth not in range(nesting):
            raise BindError(f"'depth' must lie between 0 and {nesting - 1}, not {depth!r}")
        cursors = self._run.state.cursors
        return self._append(entering(cursors, segment, True, depth=depth, learned=learned), Fed())

    def feed(
        self, tokens: Any = None, starts_after: Mapping[int, str] | None = None, **inputs: Any
    ) -> Tensor:
        """Appends tokens and returns the new logits. A full span leads into the next generated one.

        Args:
            tokens: [B] or [B, n] ids, a list for each item, or a tokenizer's or processor's output.
            starts_after: For a token, the segment that it leads into if the layout admits that.
                The model's own `markers` apply too.
            **inputs: The tokens' tags and attrs as [B, n], and inputs of the model such as
                `pixel_values`. In place of tokens, `inputs_embeds` as [B, width] or [B, n, width].

        >>> model = MaskedModel(llm, pg.load("prefix_lm"))
        >>> decoding = model.start(**model.collate(prefix=[[1, 2]]))
        >>> decoding.feed(decoding.logits.argmax(dim=-1)).shape
        torch.Size([1, 16])
        """
        segments = self._run.masked.spec.instance.segments
        for name in (starts_after or {}).values():
            if name not in segments:
                raise BindError(unknown("segment", name, segments))
        ids, valid, fed = read_fed(self._run.masked, len(self._run.state.cursors), tokens, inputs)
        moves = self._moves(ids, valid, starts_after or {}, "inputs_embeds" not in fed.inputs)
        self._require_safe(fed, [rows for _, rows in moves])
        return self._append(moves, fed)

    def draft(self, tokens: Any = None, parents: Any = None, **inputs: Any) -> Tensor:
        """[B, n, vocabulary]: the logits of all these tokens. Nothing changes until `accept`.

        Args:
            tokens, **inputs: As in `feed`. They must fit into each item's present span.
            parents: Makes them a tree: [n] or [B, n], the number of each token's parent, or -1 for
                a token that follows the sequence.

        >>> model = MaskedModel(llm, pg.load("prefix_lm"))
        >>> decoding = model.start(**model.collate(prefix=[[1, 2]]))
        >>> decoding.draft([[3, 4, 5]], parents=[-1, 0, 0]).shape
        torch.Size([1, 3, 16])
        """
        run, state = self._run, self._run.state
        ids, valid, fed = read_fed(run.masked, len(state.cursors), tokens, inputs)
        tree = None if parents is None else read_tree(parents, *ids.shape)
        if tree and (not valid.all() or fed.fields or fed.inputs.keys() - {"inputs_embeds"}):
            raise BindError("a tree takes as many tokens in each item, and no other inputs")
        if not ids.size or (valid[:, 1:] > valid[:, :-1]).any():
            raise BindError("a draft takes one or more tokens, with any padding on the right")
        counts = valid.sum(axis=1) if tree is None else tree.depth.max(axis=1) + 1
        for item, (cursor, count) in enumerate(zip(state.cursors, counts, strict=True)):
            if count > cursor.room:
                raise BindError(
                    f"item {item}: a draft must fit into the present span, and '{cursor.segment}' "
                    f"has room for {cursor.room} more token(s)"
                )
        self._draft = None
        rows = [
            [cursor.row(token, place) for place, token in enumerate(own[kept].tolist())]
            for cursor, own, kept in zip(state.cursors, ids, valid, strict=True)
        ]
        self._require_safe(fed, rows)
        if self._markers and "inputs_embeds" not in fed.inputs:
            self._require_no_marker(ids, valid, tree)
        ran = run.draft(rows, fed, tree)
        self._draft = _Draft(ids, valid, fed, tree, ran)
        logits: Tensor = ran.outputs.logits
        return logits.clone()  # `accept` reads them, and callers edit logits in place

    def accept(self, last: Any = None) -> Tensor:
        """Keeps the latest draft or a part of it, without running it again, and returns the logits.

        Args:
            last: For each item or for all, the number of the last token to keep, or -1 for none.
                The tokens before it are kept too, or in a tree its ancestors.

        >>> model = MaskedModel(llm, pg.load("prefix_lm"))
        >>> decoding = model.start(**model.collate(prefix=[[1, 2]]))
        >>> _ = decoding.draft([[3, 4, 5]], parents=[-1, 0, 0])
        >>> _ = decoding.accept(last=2)
        >>> decoding.batch.shape
        (1, 4)
        """
        if self._draft is None:
            raise BindError("there is no draft to accept; any step or `reorder` ends a draft")
        ids, valid, fed, tree, ran = self._draft
        kept = valid if last is None else kept_tokens(last, np.where(valid, 0, -1), tree)
        moves = [
            (
                replace(cursor, length=cursor.length + len(places)),
                [cursor.row(int(own[place]), place) for place in places.tolist()],
            )
            for cursor, own, places in zip(
                self._run.state.cursors, ids, map(np.flatnonzero, kept), strict=True
            )
        ]
        recent = self._recent_after(moves)
        self._run.accept(moves, fed, ran, last)
        self._recent = recent
        return self._append([cursor.past_full_span() for cursor, _ in moves], Fed())

    def reorder(self, items: Tensor | Sequence[int]) -> None:
        """Goes on with the [n] numbered `items`, in this order. One may be named several times.

        >>> model = MaskedModel(llm, pg.load("prefix_lm"))
        >>> decoding = model.start(**model.collate(prefix=[[1, 2]]))
        >>> decoding.reorder(torch.tensor([0, 0]))
        >>> decoding.batch.shape
        (2, 2)
        """
        items = torch.as_tensor(items)
        self._run.reorder(items)
        self._recent = [self._recent[item] for item in items.tolist()]
        self._draft = None

    def fork(self) -> Self:
        """A decoding that goes its own way from here. It shares the model, and copies the cache.

        >>> model = MaskedModel(llm, pg.load("prefix_lm"))
        >>> decoding = model.start(**model.collate(prefix=[[1, 2]]))
        >>> _ = decoding.fork().feed([3])
        >>> decoding.batch.shape
        (1, 2)
        """
        fork = type(self)(self._run.fork())
        fork._recent = self._recent
        return fork

    def __copy__(self) -> Self:
        return self.fork()

    def __deepcopy__(self, memo: Any) -> Self:
        return self.fork()

    def _append(self, moves: list[Move], fed: Fed) -> Tensor:
        recent = self._recent_after(moves)
        self._draft = None
        self._run.append(moves, fed)
        self._recent = recent
        return self.logits

    def _recent_after(self, moves: list[Move]) -> list[list[int]]:
        """Each item's last tokens. It refuses those that scoring would give another role."""
        recent = []
        for before, (_, rows) in zip(self._recent, moves, strict=True):
            tokens = [*before]
            for row in rows:
                if row.place >= 0:
                    tokens.append(row.token)
                    self._labelling.require_own_role(tokens, row.segment)
            recent.append(tokens[-self._labelling.longest_marker :])
        return recent

    def _moves(
        self, ids: Array, valid: Array, starts_after: Mapping[int, str], are_tokens: bool
    ) -> list[Move]:
        moves = []
        for item, cursor in enumerate(self._run.state.cursors):
            rows: list[Row] = []
            tokens = [*self._recent[item]]
            for place in np.flatnonzero(valid[item]).tolist():
                tokens.append(token := int(ids[item, place]))
                step = self._step(tokens, cursor.segment, cursor.length) if are_tokens else Step()
                cursor, before = (step.opens and cursor.enter(step.opens)) or (cursor, [])
                if not cursor.room:
                    raise BindError(f"item {item}: the layout has no room after '{cursor.segment}'")
                cursor, more = cursor.take(token, place, starts_after.get(token, step.then))
                rows += before + more
            moves.append((cursor, rows))
        return moves

    def _step(self, tokens: list[int], segment: str, place: int) -> Step:
        return self._markers.after_feeding(tokens, segment, place) if self._markers else Step()

    def _require_no_marker(self, ids: Array, valid: Array, tree: DraftTree | None) -> None:
        for item, cursor in enumerate(self._run.state.cursors):
            paths = {-1: self._recent[item]}
            for place in np.flatnonzero(valid[item]).tolist():
                parent = place - 1 if tree is None else int(tree.parents[item, place])
                paths[place] = [*paths[parent], int(ids[item, place])]
                depth = len(paths[parent]) - len(paths[-1])
                if any(self._step(paths[place], cursor.segment, cursor.length + depth)):
                    raise BindError(
                        f"item {item}: a draft must stay in its span, and token {place} is a "
                        "marker; `feed` it"
                    )

    def _require_safe(self, fed: Fed, rows: list[list[Row]]) -> None:
        """Nothing shows where an embedding comes from, so it counts as a state that is fed back."""
        if "inputs_embeds" in fed.inputs:
            segments = frozenset(row.segment for own in rows for row in own if row.place >= 0)
            require_safe_to_sample(self._run.masked.spec.instance, segments, "feeding states into")
