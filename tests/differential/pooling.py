"""Holds pooling, with its gradients, to the formula in docs/pooling.md."""

import torch

import perceive_graph as pg
from tests.differential.masks import assert_same
from tests.differential.tensors import assert_close, in_float64, normal, results, some_of


def check_pool(case, rng):
    if not case.length:
        return False
    if rng.random() < 0.3:  # by default the last token is the query, and the others are features
        case = case.with_rectangle(slice(-1, None), slice(-1))
        pool = pg.lower(case.batch, "pool", layer=case.kind)
    else:
        case = case.with_rectangle(
            torch.randint(case.length, (case.size, 1)), torch.tensor(case.columns)
        )
        pool = pg.lower(case.batch, "pool", **case.view)
    seen = case.attended[:, 0]
    assert_same(pool.visible, seen, "what the pool sees")

    count = rng.choice([1, 5, 70]) if case.size == 1 else case.size  # one item serves any rows
    visible = torch.from_numpy(seen).expand(count, -1)
    dtype = rng.choice([torch.float64, torch.float32, torch.float32, torch.bfloat16])
    has_slots = rng.random() < 0.3
    features, width = rng.randint(1, 9) if has_slots else seen.shape[1], rng.choice([1, 4])
    inputs = {
        "gates": normal(visible.shape, dtype),
        "embeddings": normal((features, width), dtype),
        "query": normal((width,), dtype),
    }
    index = torch.arange(seen.shape[1]).expand(count, -1)
    given_index = None
    if has_slots:
        index = torch.randint(features, visible.shape)
        given_index = index.where(visible, rng.choice([-7, 99]))

    def by_definition(gates, embeddings, query):
        scores = gates * (embeddings[index] @ query) / width**0.5
        weights = scores.where(visible, -1e30).softmax(dim=1) * visible
        return ((weights * gates)[:, :, None] * embeddings[index]).sum(dim=1)

    grad = normal((count, width), dtype)
    learned = some_of(inputs, rng)
    expected = results(by_definition, in_float64(inputs), grad, learned)
    inputs["gates"] = inputs["gates"].where(visible, torch.nan)
    found = results(lambda **leaves: pool(**leaves, index=given_index), inputs, grad, learned)
    assert found["out"].dtype == dtype
    return assert_close(found, expected, dtype)
