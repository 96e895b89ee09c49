"""Decodes a batch step by step, with a cache that drops dead keys."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceive_graph.compiler.analysis.liveness import frontiers
from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.binding.inputs import Inputs, require_known
from perceive_graph.compiler.proof.decoding import require_decodable
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError, unknown
from perceive_graph.models.collate import padded
from perceive_graph.models.cursor import Cursor, Row
from perceive_graph.models.growing import GrowingBatch
from perceive_graph.models.numbering import numbering
from perceive_graph.models.wrapper import ModelWrapper
from perceive_graph.runtime.cache.cache import KeyCache


class Decoding:
    """`logits` is [B, vocabulary], from each item's last row. `MaskedModel.start` makes one.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> from perceive_graph.models import MaskedModel
    >>> config = LlamaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=1)
    >>> model = MaskedModel(LlamaForCausalLM(config), pg.load("prefix_lm"))
    >>> decoding = model.start(**model.collate(prefix=[[1, 2]]))
    >>> decoding.logits.shape
    torch.Size([1, 16])
    """

    logits: Tensor

    def __init__(
        self,
        masked: ModelWrapper,
        batch: Batch,
        inputs: dict[str, Any],
        segment: str | None,
        drop_dead: bool,
    ) -> None:
        require_decodable(batch.instance)
        self._masked = masked
        self._cuts_logits = "logits_to_keep" in inspect.signature(masked.base.forward).parameters
        self._device = inputs["attention_mask"].device
        self.cache = KeyCache(drop_dead)
        self._cursors: list[Cursor] = []
        for item, end in enumerate(frontiers(batch.instance, batch.tokens)):
            if end is None:
                raise BindError(f"item {item} has no valid token to go on from")
            latents = masked.latents.lengths
            self._cursors.append(Cursor(masked.spec.instance, latents, end.state, end.length))
        if segment is None:
            moves = [(each, []) if each.generates else each.onward() for each in self._cursors]
        else:
            moves = self._entering(segment, anew=False)
        self._sequence = GrowingBatch(masked.spec, batch, numbering(masked.base, batch, inputs))
        self.logits = self._run(self._sequence, None, inputs)
        self._append(moves, {})

    @property
    def batch(self) -> Batch:
        """The sequence so far."""
        return self._sequence.batch

    @property
    def segments(self) -> list[str | None]:
        """The segment that takes each item's next token, or None if the layout has no room."""
        return [cursor.segment if cursor.room else None for cursor in self._cursors]

    @property
    def generates(self) -> bool:
        """Whether every item's next token belongs to a generated segment."""
        return all(cursor.generates for cursor in self._cursors)

    def upcoming(self, running: list[bool]) -> tuple[Batch, Array]:
        """The batch as it would be with one more token in these items, and its [B, 1] columns."""
        pairs = zip(self._cursors, running, strict=True)
        rows = [[Row(cursor.segment, cursor.index)] if goes_on else [] for cursor, goes_on in pairs]
        longer, new = self._sequence.extended(rows, {})
        return longer.batch, new

    def enter(self, segment: str | list[str | None]) -> Tensor:
        """Begin a new span, after the latents that come before it.

        Args:
            segment: Its segment. A list has one for each item, or None for an item that stays.

        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from perceive_graph.models import MaskedModel
        >>> config = LlamaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=1)
        >>> model = MaskedModel(LlamaForCausalLM(config), pg.load("prefix_lm"))
        >>> decoding = model.start(**model.collate(prefix=[[1, 2]]), segment="prefix")
        >>> _ = decoding.enter("suffix")
        >>> decoding.segments
        ['suffix']
        """
        return self._append(self._entering(segment, anew=True), {})

    def feed(
        self, tokens: Any, starts_after: Mapping[int, str] | None = None, **fields: Tensor
    ) -> Tensor:
        """Append tokens and return the new logits. A full span leads into the next generated one.

        Args:
            tokens: [B] or [B, n] ids, or a list for each item.
            starts_after: For a token, the segment that it leads into.
            **fields: The tokens' tags and attrs, as [B, n].

        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from perceive_graph.models import MaskedModel
        >>> config = LlamaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=1)
        >>> model = MaskedModel(LlamaForCausalLM(config), pg.load("prefix_lm"))
        >>> decoding = model.start(**model.collate(prefix=[[1, 2]]))
        >>> decoding.feed(decoding.logits.argmax(dim=-1)).shape
        torch.Size([1, 16])
        """
        ids, lengths = padded("tokens", _by_item(tokens))
        if len(ids) != len(self._cursors):
            raise BindError(f"there are {len(self._cursors)} item(s), but tokens for {len(ids)}")
        definition = self._masked.spec.definition
        require_known(self._masked.spec.instance, fields, [*definition.tags, *definition.attrs])
        values = {name: Inputs().integers(name, each) for name, each in fields.items()}
        for name, each in values.items():
            if each.shape != ids.shape:
                raise BindError(f"'{name}' must have shape {list(ids.shape)}, like the tokens")
        moves = [
            _moved_by(cursor, row[:length], starts_after or {}, item)
            for item, (cursor, row, length) in enumerate(
                zip(self._cursors, ids.tolist(), lengths, strict=True)
            )
        ]
        return self._append(moves, values)

    def reorder(self, items: Tensor) -> None:
        """Go on with the [n] numbered `items`, in this order. One may be named several times.

        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from perceive_graph.models import MaskedModel
        >>> config = LlamaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=1)
        >>> model = MaskedModel(LlamaForCausalLM(config), pg.load("prefix_lm"))
        >>> decoding = model.start(**model.collate(prefix=[[1, 2]]))
        >>> decoding.reorder(torch.tensor([0, 0]))
        >>> decoding.batch.shape
        (2, 2)
        """
        self._sequence = self._sequence.reordered(items.numpy(force=True))
        self._cursors = [self._cursors[item] for item in items.tolist()]
        self.logits = self.logits[items]
        self.cache.reorder(items)

    def _entering(self, wanted: Any, anew: bool) -> list[tuple[Cursor, list[Row]]]:
        size = len(self._cursors)
        segments = wanted if isinstance(wanted, list | tuple) else [wanted] * size
        if len(segments) != size:
            raise BindError(f"there are {size} item(s), but segments for {len(segments)}")
        moves = []
        for item, (cursor, segment) in enumerate(zip(self._cursors, segments, strict=True)):
            if segment not in (None, *self._masked.spec.segments):
                raise BindError(unknown("segment", segment, self._masked.spec.segments))
            stays = not anew and cursor.segment == segment and cursor.room > 0
            move = (cursor, []) if stays or segment is None else cursor.enter(segment)
            if move is None:
                raise BindError(
                    f"item {item}: the layout does not admit '{segment}' after {cursor.length} "
                    f"token(s) of '{cursor.segment}', with only latents between"
                )
            moves.append(move)
        return moves

    def _append(self, moves: list[tuple[Cursor, list[Row]]], fields: Mapping[str, Array]) -> Tensor:
        rows = [each for _, each in moves]
        if any(rows):
            longer, new = self._sequence.extended(rows, fields)
            ids = [[row.token for row in each] + [0] * (new.shape[1] - len(each)) for each in rows]
            inputs = {"input_ids": torch.tensor(ids, device=self._device)}
            logits = self._run(longer, new, inputs)
            if not all(rows):
                idle = torch.tensor([not each for each in rows], device=logits.device)
                logits = torch.where(idle[:, None], self.logits, logits)
            self._sequence, self.logits = longer, logits
        self._cursors = [cursor for cursor, _ in moves]
        return self.logits

    @torch.no_grad()
    def _run(self, sequence: GrowingBatch, new: Array | None, inputs: dict[str, Any]) -> Tensor:
        """Runs the `new` columns, or all, and gives the logits of each item's last row."""
        masked, batch = self._masked, sequence.batch
        queries = None if new is None else torch.from_numpy(new)

        def in_layer(*arguments: Any, dropout_p: float, **options: Any) -> Tensor:
            options |= {"backend": masked.backend, "queries": queries}
            return self.cache.attend(*arguments, **options)

        if new is None:
            ids, last = sequence.numbering.ids(batch), sequence.ends - 1
        else:
            ids, last = sequence.positions(new), new.argmax(axis=1)
        inputs = inputs | {"position_ids": torch.tensor(ids, device=self._device)}
        if self._cuts_logits and ids.shape[-1] > 1:
            rows, last = np.unique(last, return_inverse=True)
            inputs["logits_to_keep"] = torch.from_numpy(rows).to(self._device)
        outputs = masked.run(batch, inputs, in_layer, new)
        logits: Tensor = outputs.logits[np.arange(len(last)), last]
        return logits


def _by_item(tokens: Any) -> Any:
    if isinstance(tokens, list | tuple):
        return [[each] if isinstance(each, int | np.integer) else each for each in tokens]
    return tokens[:, None] if getattr(tokens, "ndim", 0) == 1 else tokens


def _moved_by(
    cursor: Cursor, tokens: list[int], starts_after: Mapping[int, str], item: int
) -> tuple[Cursor, list[Row]]:
    """The cursor after one item's tokens, and the rows that they add, latents included.

    A delimiter that the layout does not admit at its place counts as any other token.
    """
    rows = []
    for place, token in enumerate(tokens):
        if not cursor.room:
            raise BindError(f"item {item}: the layout has no room after '{cursor.segment}'")
        rows.append(Row(cursor.segment, cursor.index, token, place))
        cursor = replace(cursor, length=cursor.length + 1)
        move = cursor.enter(starts_after[token]) if token in starts_after else None
        if move is None and not cursor.room:
            move = cursor.onward()
        if move is not None:
            cursor, latents = move
            rows += latents
    return cursor, rows
