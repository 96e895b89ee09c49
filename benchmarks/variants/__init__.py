"""Variants that are not in the library, each with its data and a hand-written `mask_mod`."""

from collections.abc import Callable
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.by_hand import same, same_span
from benchmarks.library import Case, Row, Span, in_order, mixed, nested, rounds, spans

TAIL = 32  # a variant that generates ends in at least so many generated tokens


def _case(name: str, row: Callable[..., Row], sees: Callable[..., Any], **options: Any) -> Case:
    return Case(str(Path(__file__).with_name(f"{name}.yaml")), row, sees, **options)


def _joined(*parts: Row) -> Row:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _turns(length: int, rng: np.random.Generator) -> Row:
    turns = mixed(40, 120, 60)(length - length // 10 - TAIL, rng)
    replies = turns["index"][turns["segment"] == 2].max(initial=-1) + 1
    turns["segment"] += 1
    return _joined(spans([0], length // 10, [0]), turns, spans([3], TAIL, [replies]))


def _agent(d: Any, b: Any, q: Any, k: Any) -> Any:
    query, key = d.segment[b, q], d.segment[b, k]
    replies = (key == 3) & (query == 1)
    return (k <= q) & ((key < 2) | (query == 3) | replies | same_span(d, b, q, k))


def _retrieved(length: int, rng: np.random.Generator) -> Row:
    return _joined(rounds([30], [150, 4], [30])(length - TAIL, rng), spans([3], TAIL, [0]))


def _passages(d: Any, b: Any, q: Any, k: Any) -> Any:
    query, key = d.segment[b, q], d.segment[b, k]
    own = (query < 3) & same(d.index, b, q, k)
    return (k <= q) & ((key == 0) | own | ((query == 3) & (key > 1)))


def _stream(d: Any, b: Any, q: Any, k: Any) -> Any:
    remembers, ahead = d.segment[b, q] == 1, d.index[b, k] - d.index[b, q]
    sound = (remembers & (ahead == 0)) | (~remembers & (ahead >= -2) & (ahead <= 1))
    memory = (ahead < 0) | (remembers & (ahead == 0))
    return ((d.segment[b, k] == 0) & sound) | ((d.segment[b, k] == 1) & memory)


def _marked(length: int, rng: np.random.Generator) -> Row:
    return spans([0], length) | {"landmark": rng.random(length) < 0.01}


def _landmarks(d: Any, b: Any, q: Any, k: Any) -> Any:
    near = (k >= q - 128) & (k <= q + 128) & (k % 2 == q % 2)
    return near | d.landmark[b, q] | d.landmark[b, k]


def _frames(length: int, rng: np.random.Generator) -> Row:
    patches = 2 * isqrt(length)
    count = length // patches
    return spans([0] * count, patches, np.arange(count))


def _axial(d: Any, b: Any, q: Any, k: Any) -> Any:
    patches = 2 * isqrt(d.valid.shape[1])
    return same(d.index, b, q, k) | ((k < q) & (k % patches == q % patches))


def _relays(d: Any, b: Any, q: Any, k: Any) -> Any:
    return (k <= q) & ((k // 64 == q // 64) | (k % 64 >= 60))


def _permuted(length: int, rng: np.random.Generator) -> Row:
    return spans([0], length) | {"turn": rng.permutation(length)}


def _shuffled(d: Any, b: Any, q: Any, k: Any) -> Any:
    return d.turn[b, k] <= d.turn[b, q]


def _dialogue(length: int, rng: np.random.Generator) -> Row:
    row = rounds([60], [25], [])(length, rng)
    return row | {"speaker": rng.integers(4, size=length)[row["index"]]}


def _speakers(d: Any, b: Any, q: Any, k: Any) -> Any:
    heard = ((k <= q) & same(d.speaker, b, q, k)) | (d.index[b, k] == d.index[b, q] - 1)
    return (d.segment[b, k] == 0) | ((d.segment[b, q] == 1) & heard)


def _meeting(rng: np.random.Generator) -> list[Span]:
    return [(0, 0, 20), *((1, number, 25) for number in range(rng.integers(2, 12))), (2, 0, 30)]


def _remarks(length: int, rng: np.random.Generator) -> Row:
    row = nested([], _meeting)(length, rng)
    speakers = rng.integers(4, size=row["index"].max(axis=0) + 1)
    seconds = rng.integers(2, size=length).cumsum()
    return row | {"second": seconds, "speaker": speakers[tuple(row["index"].T)]}


def _meetings(d: Any, b: Any, q: Any, k: Any) -> Any:
    query, key = d.segment[b, q], d.segment[b, k]
    heard = (d.second[b, k] > d.second[b, q] - 60) | same(d.speaker, b, q, k)
    within = (key == 0) | (query == 2) | ((query == 1) & heard)
    return (k <= q) & ((key == 2) | (within & same(d.index[..., 0], b, q, k)))


def _lesson(length: int, rng: np.random.Generator) -> Row:
    row = rounds([30], [30, 120], [])(length - TAIL, rng)
    return _joined(row, spans([2], TAIL, row["index"][-1:]))


def _tutor(d: Any, b: Any, q: Any, k: Any, h: Any) -> Any:
    is_far, far = h % 4 == 3, (d.segment[b, k] < 2) | same_span(d, b, q, k)
    return (k <= q) & ((is_far & far) | (~is_far & (k > q - 96)))


# Only generated `dense` and `attend`, and drafts, have been tuned to `relays`, `speakers`,
# `meetings` and `tutor`.
# Add another whenever one of them is tuned to.
VARIANTS = {
    "relays": _case("relays", in_order(1), _relays),
    "shuffled": _case("shuffled", _permuted, _shuffled),
    "speakers": _case("speakers", _dialogue, _speakers),
    "agent": _case("agent", _turns, _agent),
    "passages": _case("passages", _retrieved, _passages),
    "stream": _case("stream", rounds([], [24, 2], []), _stream),
    "landmarks": _case("landmarks", _marked, _landmarks),
    "axial": _case("axial", _frames, _axial, ragged=False),
    "meetings": _case("meetings", _remarks, _meetings),
    "tutor": _case("tutor", _lesson, _tutor, heads=4),
}
NESTED_OR_HEADS = "meetings", "tutor"
FLAT = tuple(name for name in VARIANTS if name not in NESTED_OR_HEADS)
GENERATING = "relays", "agent", "passages"
