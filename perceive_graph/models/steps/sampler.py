"""Puts sampled tokens into the layout, and knows which items can take no more."""

from collections.abc import Callable

import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.label_tokens import TokenIds, markers
from perceive_graph.compiler.layout.automaton import automaton_of
from perceive_graph.compiler.proof.decoding import require_decodable
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.context import guards_the_past
from perceive_graph.models.cursor import Cursor, Move
from perceive_graph.models.markers import Step, ending
from perceive_graph.models.sampling import as_generated, require_safe_to_sample
from perceive_graph.models.steps.inputs import Fed
from perceive_graph.models.steps.run import CachedRun
from perceive_graph.models.wrapper import ModelWrapper


class Sampler:
    """Methods take `sampled`, the [items, n] tokens that were sampled so far, the newest last."""

    run: CachedRun

    def __init__(
        self,
        masked: ModelWrapper,
        prefill: Callable[[], CachedRun],
        has_segment: bool,
        starts_after: TokenIds,
        has_beams: bool,
    ) -> None:
        require_decodable(masked.spec.instance)
        self._masked, self._prefill, self._has_segment = masked, prefill, has_segment
        self._labelling = masked.masking.labelling
        self._markers = markers(masked.spec, starts_after)
        self._reads_samples = bool(self._markers) or self._labelling.reads_samples
        # A beam's tokens are chosen by the scores of later ones, which no proof follows.
        self._stays_in_span = has_beams and guards_the_past(masked.spec.definition)
        self._sampled_into: set[str] = set()
        self.stopped: list[bool] = []
        self.stopped_after: dict[int, int] = {}  # new tokens, by item; beams leave it meaningless

    def start(self, items: Tensor) -> None:
        """One prefill, which then serves as each of these `items`."""
        self.run = self._prefill()
        cursors = self.run.state.cursors
        for item, cursor in enumerate(cursors):
            if not (cursor.room if self._has_segment else cursor.generates):
                raise BindError(
                    f"item {item}: no generated span can follow '{cursor.segment}'. Is a segment "
                    "missing? List it in latents=, or to sample it too, name it with segment="
                )
        self._require_safe({*(cursor.segment for cursor in cursors), *self._markers.values()})
        self.stopped = [False] * len(cursors)
        if len(items) > len(cursors):
            self.reorder(items)

    def reorder(self, items: Tensor) -> None:
        self.run.reorder(items)
        self.stopped = [self.stopped[item] for item in items.tolist()]

    def feed(self, sampled: Tensor) -> None:
        steps = [self._step(item, own) for item, own in enumerate(self._recent(sampled))]
        self.run.append([move for move, _ in steps], Fed(), even_if_idle=True)
        self.stopped = [stops for _, stops in steps]
        for item, stopped in enumerate(self.stopped):
            if stopped:
                self.stopped_after.setdefault(item, sampled.shape[1])

    def idle(self) -> None:
        """A pass without rows, for a rank that must keep step with others."""
        self.run.append([(cursor, []) for cursor in self.run.state.cursors], Fed(), True)

    def upcoming(self) -> tuple[Batch, Array]:
        """A batch that holds each item's next token too, and the [B, 1] columns of those."""
        state = self.run.state
        pairs = zip(state.cursors, self.stopped, strict=True)
        rows = [[] if stopped else [cursor.row()] for cursor, stopped in pairs]
        return state.sequence.extended(rows, {}).labels.batch, state.sequence.columns_for(rows)

    @property
    def may_stop(self) -> bool:
        """Whether the next token could be some item's last."""
        return self._reads_samples or any(cursor.room <= 1 for cursor in self.run.state.cursors)

    def stops(self, sampled: Tensor, items: list[int]) -> Tensor:
        """Bool [n]: whether each of these `items` would stop with its newest token."""
        pairs = zip(items, self._recent(sampled), strict=True)
        return torch.tensor([self._step(*pair)[1] for pair in pairs], device=sampled.device)

    def _recent(self, sampled: Tensor) -> list[list[int]]:
        return (sampled if self._reads_samples else sampled[:, -1:]).tolist()

    def _step(self, item: int, tokens: list[int]) -> tuple[Move, bool]:
        """The item's move by the last of its tokens, and whether it stops there."""
        start = self.run.state.cursors[item]
        step = self._labelling.after_sampling(tokens) if self._reads_samples else Step()
        if self.stopped[item] or step.ends:
            return (start, []), True
        cursor, before = (step.opens and start.enter(step.opens)) or (start, [])
        if not cursor.room:
            return (start, []), True
        then = ending(self._markers, tokens)[0] or step.then
        opened, (cursor, rows) = cursor, cursor.take(tokens[-1], 0, then)
        if not cursor.room:
            return (start, []), True
        if cursor.state != start.state:
            self._require_may_enter(opened, cursor)
        return (cursor, before + rows), False

    def _require_may_enter(self, *cursors: Cursor) -> None:
        if self._stays_in_span:
            raise BindError(
                "with 'num_beams', later tokens choose earlier ones, which this spec's checks "
                f"allow only within one span; a beam has gone on to '{cursors[-1].segment}'"
            )
        self._require_safe({cursor.segment for cursor in cursors})

    def _require_safe(self, segments: set[str]) -> None:
        """The checks must hold with all segments that have had a sampled token marked together."""
        instance = self._masked.spec.instance
        if not instance.definition.generated:
            segments = _from_here_on(instance, segments)
        self._sampled_into |= segments - self._masked.latents.lengths.keys()
        require_decodable(as_generated(instance, frozenset(self._sampled_into)))
        require_safe_to_sample(instance, frozenset(self._sampled_into), "sampling into")


def _from_here_on(instance: Instance, segments: set[str]) -> set[str]:
    """Where no segment is marked, a full span leads into whichever comes next."""
    automaton, ids = automaton_of(instance), instance.definition.segment_ids
    first = min(ids[name] for name in segments)
    return segments | {name for name in ids if not automaton.comes_too_late(first, ids[name])}
