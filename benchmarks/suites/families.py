"""Every bundled family.

Families: one item of 16,000 tokens, with new data for every call. Ours is `bind_tokens` plus
`block_mask`. The peer is compiled `create_block_mask` with the hand-written `mask_mod` of
benchmarks/by_hand.py, which is tested to be the same mask; its compilation is not timed.
`streaming_heads` has a row for one kind of head, and one for a mask with a head axis.

Spans: the same work on ten times the spans, at the same length and at ten times the length. The
ratio is ten times the smaller case's time over the larger one's, so 1 is linear.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask

import perceive_graph as pg
from benchmarks import by_hand
from benchmarks.harness import Options, Row, race
from benchmarks.library import CASES, HARD_CASES, Case, Data

LENGTH = 16_000
HEADS = 4  # the fewest that hold the pattern of `streaming_heads`


def run(options: Options) -> Iterator[Row]:
    for name, case in (CASES | HARD_CASES).items():
        if options.wants(name):
            yield _family(name, case, options)
    if options.wants(name := f"streaming_heads, {HEADS} heads"):
        yield _by_head(name, options)
    yield from _scaling(options)


def _race(contenders: dict[str, Any], fresh: Callable[[], Any], options: Options) -> list[float]:
    return list(race(contenders, fresh, options.seconds, settle=options.settle).values())


def _family(name: str, case: Case, options: Options) -> Row:
    rng = np.random.default_rng(0)
    torch.compiler.reset()  # or the ninth mask_mod would run uncompiled
    create = torch.compile(create_block_mask, dynamic=False)

    def fresh() -> Data:
        return {key: each.to(options.device) for key, each in case.draw(1, LENGTH, rng).items()}

    contenders = {
        "ours": lambda data: pg.block_mask(case.bind(data)),
        "peer": lambda data: create(case.mask_mod(data), 1, None, LENGTH, LENGTH, options.device),
    }
    ours, theirs = _race(contenders, fresh, options)
    return Row(name, ours, "compiled create_block_mask", theirs, target=100)


def _by_head(name: str, options: Options) -> Row:
    spec = CASES["streaming_heads"].spec(LENGTH)
    torch.compiler.reset()
    create = torch.compile(create_block_mask, dynamic=False)
    text = torch.zeros(1, LENGTH, dtype=torch.int64, device=options.device)

    def mask_mod(b: Any, h: Any, q: Any, k: Any) -> Any:
        return torch.where(h % HEADS == 0, k <= q, by_hand.streaming(None, b, q, k))

    contenders = {
        "ours": lambda _: pg.block_mask(spec.bind_tokens(text), heads=HEADS),
        "peer": lambda _: create(mask_mod, 1, HEADS, LENGTH, LENGTH, options.device),
    }
    ours, theirs = _race(contenders, lambda: None, options)
    return Row(name, ours, "compiled create_block_mask", theirs, target=100)


def _scaling(options: Options) -> Iterator[Row]:
    causal, diffusion = pg.load("causal"), pg.load("block_diffusion")

    def packed(spans: int, length: int) -> Callable[[Any], Any]:
        document = torch.arange(length, device=options.device)[None] * spans // length
        text = torch.zeros_like(document)
        return lambda _: pg.block_mask(causal.bind_tokens(text, document=document))

    def blocks(spans: int, length: int) -> Callable[[Any], Any]:
        spec = diffusion.with_params(block=length // spans)
        segment = torch.arange(length, device=options.device)[None] * 2 // length
        return lambda _: pg.block_mask(spec.bind_tokens(segment))

    for kind, work in ("documents", packed), ("diffusion blocks", blocks):
        for shorter in LENGTH, LENGTH // 10:
            case = f"8,000 {kind}, against 800 in {shorter:,} tokens"
            if options.wants(case):
                contenders = {"many": work(8000, LENGTH), "few": work(800, shorter)}
                many, few = _race(contenders, lambda: None, options)
                yield Row(case, many, "ten times ours", 10 * few, target=1)
