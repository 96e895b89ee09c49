"""Masks as one would write them for FlexAttention, over data `d`, item `b`, query and key."""

from collections.abc import Callable
from math import isqrt
from typing import Any

import torch

WINDOW, CHUNK, SINKS, KERNEL, PAIRS, FRAMES = 1024, 2048, 4, 7, 8, 4


def grid(length: int) -> dict[str, int]:
    return {"kernel": KERNEL, "height": length // isqrt(length), "width": isqrt(length)}


def same(column: torch.Tensor, b: Any, q: Any, k: Any) -> Any:
    return column[b, q] == column[b, k]


def same_span(d: Any, b: Any, q: Any, k: Any) -> Any:
    return same(d.segment, b, q, k) & same(d.index, b, q, k)


def perceive(latent_sees: Callable[..., Any], only_last: bool) -> Callable[..., Any]:
    """Segments: 0 prompt, 1 question, 2 look, 3 think, 4 answer."""

    def sees(d: Any, b: Any, q: Any, k: Any) -> Any:
        query, key = d.segment[b, q], d.segment[b, k]
        think = (key == 3) & (d.index[b, k] == PAIRS - 1) if only_last else key == 3
        latent = (query == 2) | (query == 3)
        own = (q == k) | (~latent & (query == key) & (k < q))
        seen = latent_sees(query == 2, d.index[b, q], key, d.visual[b, k], q - k)
        return own | ((query == 4) & ((key == 1) | think)) | (latent & seen)

    return sees


def original(look: Any, pair: Any, key: Any, visual: Any, distance: Any) -> Any:
    return (key == 1) | (look & (key == 0)) | (distance == 1)


def final(look: Any, pair: Any, key: Any, visual: Any, distance: Any) -> Any:
    return (pair == PAIRS - 1) & ((key == 1) | torch.where(look, key == 0, distance == 1))


def chain(look: Any, pair: Any, key: Any, visual: Any, distance: Any) -> Any:
    return visual | (look & (pair == 0) & (key == 1)) | (distance == 1)


def transition(look: Any, pair: Any, key: Any, visual: Any, distance: Any) -> Any:
    reads = (look & visual) | ((pair == 0) & ((key == 1) | (look & (key == 0))))
    return reads | ((key >= 2) & (distance > 0))


def gemma(d: Any, b: Any, q: Any, k: Any) -> Any:
    return (k > q - WINDOW) & ((k <= q) | ((d.segment[b, q] == 1) & same_span(d, b, q, k)))


def bagel(d: Any, b: Any, q: Any, k: Any) -> Any:
    key = d.segment[b, k]
    return ((k <= q) & (key != 2)) | ((key != 0) & same_span(d, b, q, k))


def octo(d: Any, b: Any, q: Any, k: Any) -> Any:
    return (d.segment[b, k] <= d.segment[b, q]) & (d.index[b, k] <= d.index[b, q])


def bd3lm(d: Any, b: Any, q: Any, k: Any) -> Any:
    earlier = (d.segment[b, k] == 1) & (d.index[b, k] < d.index[b, q])
    return earlier | same_span(d, b, q, k)


def dflash(d: Any, b: Any, q: Any, k: Any) -> Any:
    return (q == k) | (k < d.anchor[b, q]) | ((d.segment[b, k] == 1) & same_span(d, b, q, k))


def hidden_but_from_next(d: Any, b: Any, q: Any, k: Any) -> Any:
    """Causal, but segment 1 is seen only by itself and by segment 2, in its own round."""
    own_round = (d.segment[b, q] <= 2) & same(d.index, b, q, k)
    return (k <= q) & ((d.segment[b, k] != 1) | own_round)


def flamingo(d: Any, b: Any, q: Any, k: Any) -> Any:
    return (d.segment[b, q] > d.segment[b, k]) & same(d.index, b, q, k)


def medusa(d: Any, b: Any, q: Any, k: Any) -> Any:
    ancestor = (d.enter[b, k] <= d.enter[b, q]) & (d.exit[b, k] >= d.exit[b, q])
    return (k <= q) & ((d.segment[b, k] == 0) | ancestor)


def natten(d: Any, b: Any, q: Any, k: Any) -> Any:
    sides = grid(d.valid.shape[1])
    height, width, half = sides["height"], sides["width"], KERNEL // 2
    row, column = (
        (q // width).clamp(half, height - 1 - half),
        (q % width).clamp(half, width - 1 - half),
    )
    return ((row - k // width).abs() <= half) & ((column - k % width).abs() <= half)


def dialogue(d: Any, b: Any, q: Any, k: Any) -> Any:
    """Segments: 0 image, 1 question, 2 look, 3 think, 4 answer."""
    query, key = d.segment[b, q], d.segment[b, k]
    text = ((query == 1) | (query == 4)) & ((key == 1) | (key == 4))
    image = (key == 0) & ((query == 0) | (query == 2))
    latent = ((query == 2) | (query == 3)) & ((key == 1) | (q - k <= 1))
    in_turn = same(d.index[..., 0], b, q, k) & (image | latent)
    return (k <= q) & (text | in_turn | ((query == 4) & (key == 3)))


def tool_chat(d: Any, b: Any, q: Any, k: Any) -> Any:
    return (k <= q) & ((d.segment[b, k] != 2) | same(d.index[..., 0], b, q, k))


def cameras(d: Any, b: Any, q: Any, k: Any) -> Any:
    frame = d.index[..., 0]
    age = frame[b, q] - frame[b, k]
    return (d.segment[b, k] == 0) | ((d.segment[b, q] > 0) & (age >= 0) & (age < FRAMES))


def multiverse(d: Any, b: Any, q: Any, k: Any) -> Any:
    in_branches = (d.segment[b, q] == 1) & (d.segment[b, k] == 1)
    apart = in_branches & same(d.index[..., 0], b, q, k) & ~same(d.index[..., 1], b, q, k)
    return (k <= q) & ~apart


def streaming(d: Any, b: Any, q: Any, k: Any) -> Any:
    return (k <= q) & ((k > q - WINDOW) | (k < SINKS))


def packed(d: Any, b: Any, q: Any, k: Any) -> Any:
    return (k <= q) & same(d.document, b, q, k)
