"""Plans under many beliefs about cost, so that small masks reach every kind of call."""

import random
import tracemalloc

import numpy as np
import pytest
import torch

import perceive_graph as pg
from benchmarks.library import CASES, HARD_CASES
from perceive_graph.backends.attention import run
from perceive_graph.backends.attention.costs import Costs, costs_for
from perceive_graph.backends.attention.plan import Plan
from tests.support.attention import by_definition, tensors, with_gradients
from tests.support.random_specs import random_batch

CPU = torch.device("cpu")


def random_costs(seed):
    pick = random.Random(seed).choice
    return Costs(
        per_key=pick([0, 1, 8]),
        per_gather=pick([0, 4]),
        per_row=1,
        per_call=pick([0, 10, 1000]),
        causal_rows=pick([1, 2, 4]),
        masked_rows=pick([2, 100]),
        call_work=pick([300, 10**6]),
    )


def plan_of(name, size, length, device_type="cpu"):
    case = (CASES | HARD_CASES)[name]
    batch = case.bind(case.draw(size, length, np.random.default_rng(0)))
    return batch, Plan(batch.visibility, costs_for(device_type, 512), CPU)


@pytest.mark.parametrize("seed", range(250))
def test_any_plan_gives_the_same_attention(seed, monkeypatch):
    batch, mask = random_batch(seed, size=3, longest=7)
    mask &= batch.valid[:, :, None]
    monkeypatch.setattr("perceive_graph.backends.attention.group_keys._KEYS_AT_ONCE", 1 + seed % 40)
    plan = Plan(batch.visibility, random_costs(seed), CPU)
    q, k, v, grad = tensors(*mask.shape)
    expected = with_gradients(lambda *qkv: by_definition(*qkv, mask, 0.5), q, k, v, grad)
    if seed % 2:  # take the branches that an accelerator takes
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    settings = run.Settings(0.5)
    found = run.forward(plan, q, k, v, settings), *run.backward(plan, q, k, v, grad, settings)
    monkeypatch.undo()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["perceive_deliberate", "neighbourhood", "documents of 8"])
def test_plans_for_an_accelerator_read_no_padding(name):
    batch, plan = plan_of(name, 3, 700, "cuda")
    for call in plan.calls:
        for places in call.rows, call.keys:
            assert batch.tokens.valid[places.items[:, None], places.columns].all()


@pytest.mark.parametrize("name", ["causal", "prefix_lm", "block_causal", "shared_prefix"])
def test_large_full_and_causal_groups_take_no_mask(name):
    _, plan = plan_of(name, 2, 6000)
    assert sum(call.pairs for call in plan.calls if call.masked) < plan.pairs / 8


@pytest.mark.parametrize("name", CASES | HARD_CASES)
def test_few_hidden_pairs_are_computed(name):
    batch, plan = plan_of(name, 1, 4000)
    visible = int(torch.count_nonzero(pg.dense(batch)[:, 0] & batch.valid[:, :, None]))
    assert visible <= plan.pairs <= 1.1 * visible + 300 * 4000


def test_planning_under_a_narrow_band_takes_memory_for_the_seen_keys_only():
    spec = pg.loads(
        "layout: [text]\nrules: [text sees text where key.pos % 2000 == query.pos % 2000]"
    )
    visibility = spec.bind(text=16_000).visibility
    tracemalloc.start()
    Plan(visibility, costs_for("cpu", 512), CPU)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * 16_000


def test_many_small_spans_share_their_calls():
    assert len(plan_of("documents of 8", 1, 16_000)[1].calls) <= 20


def test_all_layers_share_one_plan():
    batch = pg.load("causal").bind(text=500)
    q = torch.zeros(1, 2, 500, 8)
    assert pg.lower(batch, "attention").plan(q) is pg.lower(batch, "attention", layer=3).plan(q)


def test_the_backward_pass_keeps_only_the_inputs():
    batch, _ = plan_of("block_diffusion", 1, 1000)
    q, k, v, _ = (each.requires_grad_() for each in tensors(1, 1000, 1000))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        pg.attend(q, k, v, batch, "sdpa")
    assert [each.data_ptr() for each in saved] == [each.data_ptr() for each in (q, k, v)]


@pytest.mark.parametrize(("name", "length"), [("causal", 4096), ("prefix_lm", 1024)])
def test_long_rows_and_lines_a_power_of_two_apart(name, length):
    inputs = {"text": length} if name == "causal" else {"prefix": 512, "suffix": 512}
    batch = pg.load(name).bind(**inputs)
    inputs = tensors(1, length, length, heads=(1, 1))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    expected = with_gradients(lambda *qkv: sdpa(*qkv, pg.dense(batch)), *inputs)
    found = with_gradients(lambda *qkv: pg.attend(*qkv, batch, "sdpa"), *inputs)
    torch.testing.assert_close(found, expected)
