"""Realistic inputs for each bundled spec, and the `mask_mod` that one would write by hand.

    data = CASES["gist"].draw(2, 4096, rng)     # about 4,096 tokens in each of 2 ragged items
    batch = CASES["gist"].bind(data)
    mask_mod = CASES["gist"].mask_mod(data)

A `mask_mod` equals the batch's dense mask on every valid row. It leaves out the self edges of
padding, which would only slow it down.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from math import isqrt
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import perceive_graph as pg
from benchmarks import by_hand
from benchmarks.by_hand import CHUNK, FRAMES, PAIRS, SINKS, WINDOW

Data = dict[str, torch.Tensor]  # the keywords of `bind_tokens`, each [B, L] or [B, L, depth]
Row = dict[str, np.ndarray]  # the same for the valid tokens of one item
Span = tuple[int, int, float]  # a segment, an inner index and a typical length; 0 is one token


@cache
def _load(source: str, **params: int) -> "pg.Spec":
    return pg.loads(source, **params) if "\n" in source else pg.load(source, **params)


@dataclass(frozen=True)
class Case:
    source: str  # a bundled name, a path, or a spec's text
    row: Callable[[int, np.random.Generator], Row]  # at most that many tokens
    sees: Callable[..., Any]  # (data, item, query, key)
    params: Callable[[int], dict[str, int]] = field(default=lambda length: {})
    layer: str | None = None
    ragged: bool = True
    head: str | None = None
    heads: int | None = None  # if masks have a head axis; `sees` then takes the head last

    def spec(self, length: int) -> "pg.Spec":
        return _load(self.source, **self.params(length))

    def draw(self, size: int, length: int, rng: np.random.Generator) -> Data:
        """Items padded on the right to `length`. The first is about full, the others shorter."""
        lengths = [length, *rng.integers(length * 0.7, length + 1, size - 1)]
        rows = [self.row(int(each) if self.ragged else length, rng) for each in lengths]
        rows = [{**row, "valid": np.ones(len(row["segment"]), bool)} for row in rows]
        return {
            name: torch.from_numpy(np.stack([_padded(row[name], length) for row in rows]))
            for name in rows[0]
        }

    def bind(self, data: Data) -> "pg.Batch":
        batch = self.spec(data["segment"].shape[1]).bind_tokens(**data)
        return batch.layer(self.layer).head(self.head)

    def mask_mod(self, data: Data) -> Callable[..., torch.Tensor]:
        columns = SimpleNamespace(**data)
        if self.heads:
            return lambda b, h, q, k: columns.valid[b, k] & self.sees(columns, b, q, k, h)
        return lambda b, h, q, k: columns.valid[b, k] & self.sees(columns, b, q, k)


def _padded(labels: np.ndarray, length: int) -> np.ndarray:
    padding = np.zeros((length - len(labels), *labels.shape[1:]), labels.dtype)
    return np.concatenate([labels, padding])


def spans(segments: Any, lengths: Any, indices: Any = None) -> Row:
    row = {"segment": np.repeat(segments, lengths)}
    return row if indices is None else row | {"index": np.repeat(indices, lengths, axis=0)}


def cut(total: int, shares: Any, rng: np.random.Generator) -> np.ndarray:
    """Lengths of at least 1 that add up to `total`, roughly in the given proportions."""
    weights = np.asarray(shares) * rng.uniform(0.5, 1.5, len(shares))
    return 1 + rng.multinomial(total - len(weights), weights / weights.sum())


def in_order(*shares: float) -> Callable[[int, np.random.Generator], Row]:
    return lambda length, rng: spans(range(len(shares)), cut(length, shares, rng))


def rounds(before: list[float], each: list[float], after: list[float]) -> Callable[..., Row]:
    """A layout with one `repeat: any`, given the typical lengths of its segments."""

    def row(length: int, rng: np.random.Generator) -> Row:
        count = max(2, int((length - sum(before) - sum(after)) / sum(each)))
        first, last = len(before), len(before) + len(each)
        segments = [
            *range(first),
            *list(range(first, last)) * count,
            *range(last, last + len(after)),
        ]
        indices = [0] * first + np.arange(count).repeat(len(each)).tolist() + [0] * len(after)
        return spans(segments, cut(length, before + each * count + after, rng), indices)

    return row


def mixed(*typical: float) -> Callable[[int, np.random.Generator], Row]:
    def row(length: int, rng: np.random.Generator) -> Row:
        segments = rng.integers(len(typical), size=max(4, int(length / np.mean(typical))))
        indices = [(segments[:at] == each).sum() for at, each in enumerate(segments)]
        return spans(segments, cut(length, np.take(typical, segments), rng), indices)

    return row


def nested(
    before: list[float], turn: Callable[[np.random.Generator], list[Span]]
) -> Callable[[int, np.random.Generator], Row]:
    """A `repeat: any` with a block inside. `turn` draws the spans of one round."""

    def row(length: int, rng: np.random.Generator) -> Row:
        found = [(segment, 0, 0, typical) for segment, typical in enumerate(before)]
        total, number = sum(before), 0
        while number < 2 or total < length:
            drawn = turn(rng)
            found += [(segment, number, inner, typical) for segment, inner, typical in drawn]
            total, number = total + sum(typical for _, _, typical in drawn), number + 1
        segments, outer, inner, shares = zip(*found, strict=True)
        return spans(segments, cut(length, shares, rng), np.stack([outer, inner], axis=1))

    return row


def _dialogue_turn(rng: np.random.Generator) -> list[Span]:
    latents = [(segment, pair, 0) for pair in range(PAIRS) for segment in (2, 3)]
    return [(0, 0, 576), (1, 0, 30), *latents, (4, 0, 100)]


def _chat_turn(rng: np.random.Generator) -> list[Span]:
    calls = rng.integers(4)
    steps = [[(3, call, 3), (4, call, 120), (2, call, 400)] for call in range(calls + 1)]
    return [(1, 0, 60), *[span for step in steps for span in step][:-1]]


def _frame(rng: np.random.Generator) -> list[Span]:
    return [
        (1, 0, 4),
        *((camera, 0, 64) for camera in rng.permutation([2, 3, 4])[: rng.integers(2, 4)]),
    ]


def _branches(rng: np.random.Generator) -> list[Span]:
    return [*((1, branch, 300) for branch in range(rng.integers(2, 6))), (2, 0, 100)]


def _look_think(scattered: bool) -> Callable[[int, np.random.Generator], Row]:
    def row(length: int, rng: np.random.Generator) -> Row:
        prompt, question, answer = cut(length - 2 * PAIRS, [40, 2, 6], rng)
        segments, lengths = [0, 1, *[2, 3] * PAIRS, 4], [prompt, question, *[1] * 2 * PAIRS, answer]
        column = np.arange(length)
        inside = (column >= prompt // 50) & (column < prompt - question // 2)
        visual = (rng.random(length) < 0.5) & (column < prompt) if scattered else inside
        indices = [0, 0, *np.arange(PAIRS).repeat(2), 0]
        return spans(segments, lengths, indices) | {"visual": visual}

    return row


def _documents(typical: int) -> Callable[[int, np.random.Generator], Row]:
    def row(length: int, rng: np.random.Generator) -> Row:
        lengths = cut(length, [1] * max(2, length // typical), rng)
        return spans([0], length) | {"document": np.arange(len(lengths)).repeat(lengths)}

    return row


def _diffusion(length: int, rng: np.random.Generator) -> Row:
    blocks = length // 8
    return spans(np.repeat([0, 1], blocks), 4, np.tile(np.arange(blocks), 2))


def _drafts(length: int, rng: np.random.Generator) -> Row:
    count = max(1, length // 32)
    context = length - 16 * count
    anchors = np.sort(rng.integers(context, size=count))
    row = spans([0] + [1] * count, [context] + [16] * count, [0, *range(count)])
    return row | {"anchor": np.r_[np.zeros(context, np.int64), anchors.repeat(16)]}


def _tree(length: int, rng: np.random.Generator) -> Row:
    nodes = min(256, length // 2)
    fields = np.zeros((3, length), np.int64)
    enter, leave, depth = fields[:, -nodes:]
    for node in range(nodes):  # in depth-first order
        depth[node] = rng.integers(1, min(5, depth[node - 1] + 1) + 1) if node else 0
    for node in range(nodes):
        enter[node] = node
        leave[node] = node + np.append(depth[node + 1 :] <= depth[node], True).argmax()
    names = dict(zip(["enter", "exit", "depth"], fields, strict=True))
    return spans([0, 1], [length - nodes, nodes]) | names


def _rollouts(length: int, rng: np.random.Generator) -> Row:
    """Each stretch of tokens goes on from the end of the one before, or of one above that."""
    end, depth = np.zeros((2, length), np.int64)
    path: list[slice] = []
    start = 0
    for count in cut(length, [1] * max(4, length // 400), rng):
        path = [*path[: rng.integers(1, 4)], slice(start, start + count)]
        depth[path[-1]] = sum(each.stop - each.start for each in path[:-1]) + np.arange(count)
        start += count
        for stretch in path:
            end[stretch] = start - 1
    return spans([0], length) | {"end": end, "depth": depth}


def _patches(length: int, rng: np.random.Generator) -> Row:
    return spans([0], length // isqrt(length) * isqrt(length))


def _fixed(**params: int) -> Callable[[int], dict[str, int]]:
    return lambda length: params


def _variant(name: str, latent_sees: Callable[..., Any], scattered: bool = False) -> Case:
    sees = by_hand.perceive(latent_sees, only_last=latent_sees is not by_hand.original)
    return Case(name, _look_think(scattered), sees, _fixed(pairs=PAIRS))


_text = in_order(1)
_CASES = [
    Case("causal", _text, lambda d, b, q, k: k <= q),
    Case(
        "sliding_window",
        _text,
        lambda d, b, q, k: (k <= q) & (k > q - WINDOW),
        _fixed(window=WINDOW),
    ),
    Case("attention_sinks", _text, by_hand.streaming, _fixed(window=WINDOW, sinks=SINKS)),
    Case(
        "chunked",
        _text,
        lambda d, b, q, k: (k <= q) & (k // CHUNK == q // CHUNK),
        _fixed(chunk=CHUNK),
        "local",
    ),
    Case("prefix_lm", in_order(3, 1), lambda d, b, q, k: (k <= q) | (d.segment[b, k] == 0)),
    Case(
        "block_causal",
        in_order(30, 3, 0.1, 3),
        lambda d, b, q, k: d.segment[b, k] <= d.segment[b, q].clamp(min=1),
    ),
    Case("bidirectional_images", mixed(300, 256), by_hand.gemma, _fixed(window=WINDOW), "local"),
    Case("noised_splits", mixed(150, 700, 700), by_hand.bagel),
    Case("readouts", rounds([16], [320, 4], []), by_hand.octo),
    Case("block_diffusion", _diffusion, by_hand.bd3lm),
    Case("anchored_drafts", _drafts, by_hand.dflash),
    Case(
        "gist",
        in_order(30, 0.2, 10),
        lambda d, b, q, k: (k <= q) & (d.segment[b, q] - d.segment[b, k] < 2),
    ),
    Case("compressed_thoughts", rounds([200], [200, 9], [100]), by_hand.hidden_but_from_next),
    Case("helper_images", rounds([600], [500, 8, 120], []), by_hand.hidden_but_from_next),
    Case("media_cross_attention", rounds([], [64, 200], []), by_hand.flamingo),
    Case("draft_tree", _tree, by_hand.medusa),
    Case(
        "shared_prefix",
        rounds([3000], [1500], []),
        lambda d, b, q, k: (k <= q) & ((d.segment[b, k] == 0) | by_hand.same(d.index, b, q, k)),
    ),
    Case(
        "denoising_groups",
        rounds([], [40], [300]),
        lambda d, b, q, k: (d.segment[b, k] == 1) | by_hand.same_span(d, b, q, k),
    ),
    Case("neighbourhood", _patches, by_hand.natten, by_hand.grid, ragged=False),
    _variant("perceive_deliberate", by_hand.original),
    _variant("transition_conditioned", by_hand.transition),
    _variant("local_visual_chain", by_hand.chain),
    _variant("final_pair_only", by_hand.final),
    Case("perceive_dialogue", nested([], _dialogue_turn), by_hand.dialogue, _fixed(pairs=PAIRS)),
    Case("tool_chat", nested([300], _chat_turn), by_hand.tool_chat),
    Case("multi_camera", nested([16], _frame), by_hand.cameras, _fixed(window=FRAMES)),
    Case("parallel_paths", nested([300], _branches), by_hand.multiverse),
    Case("prefix_tree", _rollouts, lambda d, b, q, k: (k <= q) & (d.end[b, k] >= q)),
    Case(
        "streaming_heads",
        _text,
        by_hand.streaming,
        _fixed(window=WINDOW, sinks=SINKS),
        head="streaming",
    ),
]
CASES: dict[str, Case] = {case.source: case for case in _CASES}

_STRIDED = """
layout: [text]
rules:
  - text sees text causally where key.pos > query.pos - 128
  - text sees text causally where key.pos % 128 == query.pos % 128
"""


HARD_CASES: dict[str, Case] = {
    "documents of 1,000": Case("causal", _documents(1000), by_hand.packed),
    "documents of 8": Case("causal", _documents(8), by_hand.packed),
    "scattered tags": _variant("local_visual_chain", by_hand.chain, scattered=True),
    "strided": Case(
        _STRIDED, _text, lambda d, b, q, k: (k <= q) & ((q - k < 128) | ((q - k) % 128 == 0))
    ),
}
