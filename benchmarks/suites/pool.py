"""Masked attention pooling, forward and backward, at N=512, D=20,000 and H=128 in float32.

The peer is the plain torch formula with gradients for gates, embeddings and query. Masks differ
from step to step, so our time includes binding the mask and lowering the batch. The indexed form
has 200 slots a row, which is 1% of the features; it also meets the formula that gathers [N, K, H].
"""

import math
from collections.abc import Iterator

import torch

import perceive_graph as pg
from benchmarks.harness import Options, Row, race

ROWS, FEATURES, WIDTH, SLOTS = 512, 20_000, 128, 200


def plain(gates, embeddings, query, visible=None):
    scores = gates * (embeddings @ query / math.sqrt(len(query)))
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return (scores.softmax(dim=1) * gates) @ embeddings


def gathered(gates, embeddings, query, index):
    rows = torch.nn.functional.embedding(index, embeddings)
    scores = gates * (rows @ query) / math.sqrt(len(query))
    return ((scores.softmax(dim=1) * gates)[:, None] @ rows)[:, 0]


def run(options: Options) -> Iterator[Row]:
    torch.manual_seed(0)
    spec = pg.load("feature_pool")
    with torch.device(options.device):
        gates = torch.randn(ROWS, FEATURES)
        embeddings, query = torch.randn(FEATURES, WIDTH), torch.randn(WIDTH)
        draws = torch.rand(ROWS, FEATURES)
        index = draws.topk(SLOTS).indices
        few = torch.zeros(ROWS, FEATURES, dtype=torch.bool).scatter_(1, index, True)
        filled = torch.ones(ROWS, SLOTS, dtype=torch.bool)
    most, slots = draws < 0.7, gates.gather(1, index)

    def ours(feature):
        return lambda *inputs: pg.lower(spec.bind(feature=feature), "pool")(*inputs)

    def step(pool, its_gates, *extra):
        inputs = [each.detach().requires_grad_() for each in (its_gates, embeddings, query)]
        return lambda _: torch.autograd.grad(pool(*inputs, *extra).square().sum(), inputs)

    indexed = step(ours(filled), slots, index)
    cases = [
        ("dense, no mask", step(ours(FEATURES), gates), "plain formula", step(plain, gates), 1),
        (
            "dense, 70% visible",
            step(ours(most), gates),
            "plain formula",
            step(plain, gates, most),
            1,
        ),
        ("dense, 1% visible", step(ours(few), gates), "plain formula", step(plain, gates, few), 1),
        ("indexed, 1% visible", indexed, "plain formula", step(plain, gates, few), 3),
        ("indexed, 1% visible", indexed, "gathering formula", step(gathered, slots, index), None),
    ]
    for case, mine, peer, theirs, target in cases:
        if options.wants(case):
            torch.testing.assert_close(mine(None)[1:], theirs(None)[1:], atol=1e-3, rtol=1e-3)
            times = race(
                {"ours": mine, peer: theirs}, seconds=options.seconds, settle=options.settle
            )
            yield Row(case, times["ours"], peer, times[peer], target)
