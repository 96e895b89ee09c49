"""The path "sdpa", with blocks so small that small masks reach every kind of call."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import perceive_graph as pg
from benchmarks.library import CASES
from perceive_graph.backends.planner import calls
from tests.support.accelerator import READ_BACK, UPLOAD, Computing, Counting, on_accelerator
from tests.support.attention import assert_right, by_definition, tensors, with_gradients
from tests.support.block_lists import random_rectangle
from tests.support.random_specs import random_batch


def library_batch(name, size, length):
    return CASES[name].bind(CASES[name].draw(size, length, np.random.default_rng(0)))


def sdpa(batch, **options):
    return lambda q, k, v: pg.attend(q, k, v, batch, "sdpa", **options)


def small_case(seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setattr(calls, "BLOCK", (pick([1, 2, 5]), pick([1, 3, 4])))
    monkeypatch.setattr(calls, "MOST_PAIRS", pick([0, 60, 10**6]))
    batch, mask = random_batch(seed, size=2, longest=6)
    if seed % 3 == 0:
        batch, mask = random_rectangle(batch, mask, seed // 3)
    return batch, mask & torch.tensor(batch.visibility.valid)[:, :, None]


@pytest.mark.parametrize("seed", range(60))
def test_any_plan_gives_the_same_attention(seed, monkeypatch):
    batch, mask = small_case(seed, monkeypatch)
    assert_right(sdpa(batch, scale=0.5), mask, tensors(*mask.shape), scale=0.5)


@pytest.mark.parametrize("seed", range(3))
def test_on_an_accelerator_padding_stays_hidden_and_nothing_is_read_back(seed, monkeypatch):
    batch, mask = small_case(seed, monkeypatch)
    inputs = tensors(*mask.shape)
    expected = with_gradients(lambda *qkv: by_definition(*qkv, mask), *inputs)
    rows, keys = torch.tensor(batch.visibility.valid), torch.tensor(batch.visibility.valid_keys)
    for tensor, valid in zip(inputs, (rows, keys, keys, rows), strict=True):
        tensor.masked_fill_(~valid[:, None, :, None], torch.nan)
    device = Computing()
    torch.testing.assert_close(
        with_gradients(on_accelerator(sdpa(batch), device), *inputs), expected
    )
    assert READ_BACK not in device.done


def test_later_layers_upload_nothing():
    batch = library_batch("perceive_deliberate", 2, 500)
    inputs = [each.to("meta") for each in tensors(2, 500, 500)]
    with_gradients(sdpa(batch), *inputs)
    with Counting() as device:
        with_gradients(sdpa(batch), *inputs)
    assert device.done
    assert not {UPLOAD, READ_BACK} & {*device.done}


@pytest.mark.parametrize("name", CASES)
def test_few_hidden_pairs_are_computed_and_no_call_is_large(name):
    batch = library_batch(name, 1, 6000)
    pairs = [np.prod(call.shape) for call in calls.plan_of(batch).calls]
    visible = int(torch.count_nonzero(pg.dense(batch)[:, 0] & batch.valid[:, :, None]))
    assert visible <= sum(pairs) <= 1.25 * visible + 6000**2 / 8
    assert max(pairs) <= calls.MOST_PAIRS


def test_rows_that_see_the_same_keys_share_a_call_without_a_mask():
    [whole] = calls.plan_of(pg.loads("layout: [a]\nrules: [a sees a]").bind(a=1024)).calls
    assert (whole.shape, whole.masked) == ((1, 1024, 1024), False)


def test_the_backward_pass_keeps_only_the_inputs():
    batch = library_batch("block_diffusion", 1, 1000)
    q, k, v, _ = (each.requires_grad_() for each in tensors(1, 1000, 1000))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        sdpa(batch)(q, k, v)
    assert [each.data_ptr() for each in saved] == [each.data_ptr() for each in (q, k, v)]


def test_threads_do_not_disturb_each_others_dropout():
    batch = pg.load("causal").bind(text=300)

    def mismatch(seed):  # the output is linear in v
        q, k, v, grad = tensors(1, 300, 300, heads=(1, 1), seed=seed)
        out, _, _, d_v = with_gradients(sdpa(batch, dropout_p=0.5), q, k, v, grad)
        return abs((out * grad).sum() - (v * d_v).sum())

    with ThreadPoolExecutor(2) as pool:
        assert max(pool.map(mismatch, range(20))) < 1e-9
