"""Says which segment each token is in, for inputs that come with no batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.binding.inputs import require_batch_fits, to_host
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arrays import Array, changes
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.chat.messages import chat_of, is_chat, read_chat, tokenised
from perceive_graph.models.chat.roles import LONGEST_MARKER, Roles
from perceive_graph.models.chat.template import tokenizer_of
from perceive_graph.models.collate import collate, with_labels
from perceive_graph.models.markers import Markers, Step
from perceive_graph.models.placing import Placing, Span, require_rounds_shown
from perceive_graph.models.rows import collate_rows, naming
from perceive_graph.models.seams import Seams


class Labelled(NamedTuple):
    batch: Batch
    source: Array | None
    """None if the batch has the caller's columns. Otherwise latents were put in, and this gives
    each of its columns the caller's, or -1 for a latent or for padding."""


class Labelling:
    """How a model's inputs get their segments. The arguments are those of `MaskedModel`.

    `bos` is the model's, by which `collate` knows spans that were each tokenised as a whole text.
    """

    def __init__(
        self,
        spec: Spec,
        latents: Mapping[str, int],
        markers: Mapping[str, Any] | None = None,
        processor: Any = None,
        roles: Mapping[str, str] | None = None,
        bos: int | None = None,
    ) -> None:
        if processor is not None and not hasattr(processor, "apply_chat_template"):
            raise BindError(f"processor= takes a tokenizer or a processor, not {processor!r}")
        if roles is not None and (processor is None or not isinstance(roles, Mapping)):
            raise BindError("roles= maps the roles of a chat to segments, and needs processor=")
        self.spec, self.latents, self.processor = spec, dict(latents), processor
        self._given_roles = None if roles is None else dict(roles)
        self.markers = None if markers is None else Markers(spec, latents, markers)
        self._roles = None if processor is None else Roles(spec, latents, processor, roles or {})
        self._seams = Seams(tokenizer_of(processor), bos)
        written = [name for name in spec.segments if name not in latents]
        self._only = written[0] if len(written) == 1 else None

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def settings(self) -> dict[str, Any]:
        """`markers` and `roles` in a form that JSON can hold."""
        return {"markers": self.markers and self.markers.options, "roles": self._given_roles}

    @property
    def reads_samples(self) -> bool:
        """Whether `after_sampling` can have anything to say."""
        has_template = bool(getattr(self.processor, "chat_template", None))
        return self.markers is not None or (has_template and not self._only)

    def after_sampling(self, tokens: Sequence[int]) -> Step:
        """What the last of an item's sampled tokens does, if `label` is to agree with decoding."""
        if self.markers:
            return self.markers.after_sampling(tokens)
        return Step(
            ends=bool(self.reads_samples and self._roles and self._roles.ends_reply(tokens))
        )

    @property
    def longest_marker(self) -> int:
        """In tokens."""
        return self.markers.longest if self.markers else LONGEST_MARKER

    def require_own_role(self, tokens: Sequence[int], segment: str) -> None:
        """In a chat, the last of these fed tokens must be one that `label` could give `segment`."""
        if self._roles and not self.markers and self.reads_samples:
            self._roles.require_own_role(tokens, segment)

    def label(self, input_ids: Tensor | None, valid: Tensor, document: Tensor | None) -> Labelled:
        """The batch of [B, L] ids. Without ids, only a spec of one segment can be labelled."""
        place = self._placer(has_ids=input_ids is not None)
        mask = to_host("valid", valid).astype(bool)
        ids = np.zeros(mask.shape, int) if input_ids is None else to_host("input_ids", input_ids)
        packing = np.zeros(mask.shape) if document is None else to_host("document", document)
        latents = self.markers.latents if self.markers else self.latents
        items = []
        for item, kept in enumerate(mask):
            (starts,) = changes(packing[item, kept]).nonzero()
            documents, placings = np.split(ids[item, kept], starts)[1:], []
            for number, own in enumerate(documents):
                placing = Placing(self.spec.instance, latents)
                try:
                    with naming(f"item {item}" + (f", document {number}" if number else "")):
                        place(own, placing)
                except BindError:
                    # TRL pads a packed row with one more document, and gives no attention mask.
                    if not (0 < number == len(documents) - 1 and (own == own[0]).all()):
                        raise
                    kept[kept.nonzero()[0][-len(own) :]] = False
                else:
                    placings.append(placing)
            items.append([each.finished(is_last=each is placings[-1]) for each in placings])
        return self._bound(items, mask)

    def collate(self, rows: Sequence[Any] | None, segments: Mapping[str, Any]) -> dict[str, Any]:
        """As `MaskedModel.collate`. With rows of messages, the keywords go to the template."""
        if rows is None:
            return collate(self.spec, self.latents, self._seams, segments)
        if "messages" not in self.spec.segments:
            if isinstance(rows, list | tuple) and any(map(is_chat, rows)):
                return self._collate_chats(rows, segments)
            if is_chat(rows) and "role" not in self.spec.segments:
                raise BindError("this is one chat; give a list of chats, as in collate([chat])")
        if segments:
            raise BindError("give collate either rows or keywords, not both")
        return collate_rows(self.spec, self.latents, self._seams, rows)

    def _placer(self, has_ids: bool) -> Callable[[Array, Placing], None]:
        if self.markers and has_ids:
            return self.markers.place
        if self._only and not self.markers:
            return self._place_only
        if self._roles and has_ids:
            roles = self._roles
            return lambda ids, placing: roles.place(own := ids.tolist(), roles.read(own), placing)
        advice = "or give the model markers= or processor=" if has_ids else "or pass input_ids"
        raise BindError(
            f"'batch' is missing, and nothing shows the tokens' segments: "
            f"take it from `collate`, `bind` or `bind_tokens`, {advice}"
        )

    def _place_only(self, ids: Sequence[int] | Array, placing: Placing) -> None:
        placing.require(str(self._only))
        placing.add(len(ids))

    def _collate_chats(self, rows: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
        if self._roles is None or not getattr(self.processor, "chat_template", None):
            raise BindError("rows of messages need the model's processor=, with a chat template")
        chats, items = [], []
        for item, row in enumerate(rows):
            with naming(f"item {item}"):
                chats.append(chat_of(row, options))
        inputs = tokenised(self.processor, chats)
        lengths = np.array([len(ids) for ids in inputs["input_ids"]])
        valid = np.arange(lengths.max()) < lengths[:, None]
        is_content = np.full(valid.shape, bool(self._only))
        for item, (chat, ids) in enumerate(zip(chats, inputs["input_ids"], strict=True)):
            placing = Placing(self.spec.instance, self.latents)
            with naming(f"item {item}"):
                if self._only:
                    self._place_only(ids, placing)
                else:
                    messages = read_chat(self._roles.form, chat, ids)
                    self._roles.place(ids, messages, placing)
                    for message in messages:
                        is_content[item, message.content : message.closer] = True
            items.append([placing.finished(is_last=True)])
        batch, source = self._bound(items, valid)

        def laid_out(values: Array) -> Tensor:
            if source is not None:
                values = np.take_along_axis(values, source, axis=1) * (source >= 0)
            return torch.from_numpy(values)

        for name, value in inputs.items():
            if name.endswith(("input_ids", "token_type_ids")):
                padded = np.zeros(valid.shape, np.int64)
                padded[valid] = np.concatenate(value)
                inputs[name] = laid_out(padded)
        inputs["attention_mask"] = batch.valid.long()  # TRL's SFTTrainer counts tokens by it
        return with_labels(inputs, batch, laid_out(is_content))

    def _bound(self, items: list[list[list[Span]]], valid: Array) -> Labelled:
        """Binds the spans of each item's documents. `valid` marks the caller's tokens."""
        documents = [spans for item in items for spans in item]
        spans = [span for own in documents for span in own]
        numbers = self.spec.definition.segment_ids
        segment = np.array([numbers[span.segment] for span in spans], np.int64)
        lengths = np.array([span.length for span in spans], np.int64)
        document = np.arange(len(documents)).repeat([len(own) for own in documents])
        opens = changes(document)
        index = np.array([span.indices for span in spans], np.int64)
        index = index.reshape(len(spans), self.spec.definition.nesting)
        require_rounds_shown(self.spec.instance, segment, index.T, opens)
        is_put_in = np.array([span.is_put_in for span in spans], bool).repeat(lengths)
        source = None
        if is_put_in.any():
            totals = np.array([sum(span.length for own in item for span in own) for item in items])
            require_batch_fits(len(items), int(totals.max()))
            columns = np.full(len(is_put_in), -1)
            columns[~is_put_in] = valid.nonzero()[1]
            valid = np.arange(totals.max()) < totals[:, None]
            source = _spread(columns, valid)
        segment, index, document = (
            _spread(each.repeat(lengths, axis=0), valid) for each in (segment, index, document)
        )
        labels: Any = segment, index, valid, document
        return Labelled(self.spec.bind_tokens(*labels, unfinished=True), source)


def _spread(values: Array, valid: Array) -> Array:
    """The values of the valid tokens in their columns, with -1 for padding."""
    spread = np.full((*valid.shape, *values.shape[1:]), -1)
    spread[valid] = values
    return spread
