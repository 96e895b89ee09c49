"""Softcap, bias, sinks and dropout on the paths "triton" and "sdpa", against float64 formulas."""

from functools import partial

import pytest
import torch

import perceive_graph as pg
from perceive_graph.backends.planner import calls
from perceive_graph.backends.triton import launches
from perceive_graph.backends.triton.kernels import INTERPRETED
from perceive_graph.plugins import Scores, attention_path
from tests.support.accelerator import on_accelerator
from tests.support.attention import mask_of, tensors

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Conversion of an array")

SCALE = 0.6
LENGTH = 40  # a full block and partial ones, in float32's tiles
VALID = torch.arange(LENGTH) < torch.tensor([[LENGTH], [11]])
PLACES = [
    ("sdpa", "cpu"),
    *(pytest.param((x, "cuda"), marks=pytest.mark.gpu) for x in ("sdpa", "triton")),
]
if INTERPRETED:
    PLACES.append(("triton", "meta"))


@pytest.fixture(params=PLACES, ids="-".join)
def run(request, monkeypatch):
    """Runs a path on CPU tensors: q, k, v, and then those of the scores' fields in `named`."""
    monkeypatch.setattr(calls, "BLOCK", (16, 8))
    path, device = request.param

    def run(batch, q, k, v, *extra, named=(), **numbers):
        def attend(q, k, v, *extra):
            scores = Scores(SCALE, **numbers, **dict(zip(named, extra, strict=True)))
            return attention_path(path)(q, k, v, batch.to(q.device), scores)

        if device == "meta":
            return on_accelerator(attend)(q, k, v, *extra)
        return attend(*(each.to(device) for each in (q, k, v, *extra))).cpu()

    return run


def by_formula(mask, q, k, v, *extra, named=(), softcap=None, factors=1):
    fields = dict(zip(named, extra, strict=True))
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * SCALE
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    weights = (scores + fields.get("bias", 0)).exp() * mask[:, None]
    total = weights.sum(3, keepdim=True)
    if "sinks" in fields:
        total = total + fields["sinks"].exp()[:, None, None]
    return (weights / total.where(total > 0, 1) * factors) @ v


def results(attend, inputs, grad):
    leaves = [each.clone().requires_grad_() for each in inputs]
    out = attend(*leaves)
    return [each.double() for each in (out, *torch.autograd.grad(out, leaves, grad.to(out)))]


def assert_right(run, batch, mask, fields, factors=1, softcap=None, **dropout):
    *inputs, grad = tensors(*mask.shape, heads=(2, 1), dtype=torch.float32)
    inputs += fields.values()
    exact = partial(by_formula, mask, named=fields, softcap=softcap, factors=factors)
    expected = results(exact, [each.double() for each in inputs], grad)
    rows, keys = torch.tensor(batch.visibility.valid), torch.tensor(batch.visibility.valid_keys)
    for tensor, valid in zip([*inputs[:3], grad], (rows, keys, keys, rows), strict=True):
        tensor.masked_fill_(~valid[:, None, :, None], torch.nan)
    found = results(partial(run, batch, named=fields, softcap=softcap, **dropout), inputs, grad)
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=5e-5)


def prefix_lm():
    return pg.load("prefix_lm").bind(prefix=VALID[:, :33], suffix=VALID[:, 33:])


@pytest.mark.parametrize("softcap", [1.5, 1e5])
def test_softcap(run, softcap):
    assert_right(run, batch := prefix_lm(), mask_of(batch), {}, softcap=softcap)


def test_sinks_far_from_the_scores_and_near_them(run):
    for sinks in [0.5, 90.0], [-torch.inf, -1.0]:
        assert_right(run, batch := prefix_lm(), mask_of(batch), {"sinks": torch.tensor(sinks)})


@pytest.mark.parametrize("shape", [(2, 2, LENGTH, LENGTH), (1, 2, 1, LENGTH), (2, 1, LENGTH, 1)])
def test_a_bias_that_broadcasts(run, shape):
    assert_right(run, batch := prefix_lm(), mask_of(batch), {"bias": torch.randn(shape)})


def test_a_bias_that_hides_whole_rows(run):
    bias = torch.randn(1, 2, LENGTH, LENGTH)
    bias[:, 0, 3] = bias[:, :, :, 5] = -torch.inf
    assert_right(run, batch := prefix_lm(), mask_of(batch), {"bias": bias}, softcap=3.0)


def test_all_fields_in_a_decode_step_with_split_keys(run, monkeypatch):
    monkeypatch.setattr(launches, "KEYS_PER_SPLIT", 13)
    rows = torch.tensor([10, 39])
    fields = {"bias": torch.randn(1, 2, 2, LENGTH), "sinks": torch.tensor([1.0, -1.0])}
    step, mask = prefix_lm().select(queries=rows), mask_of(prefix_lm())[:, rows]
    assert_right(run, step, mask, fields, softcap=2.0)


def test_dropout_follows_the_seed_alone_in_both_passes(run):
    batch = prefix_lm()
    mask = mask_of(batch)

    def kept(seed):  # with one-hot values, the output is the weights
        q, k = torch.zeros(2, 2, LENGTH, 8), torch.zeros(2, 1, LENGTH, 8)
        v = torch.eye(LENGTH).expand(2, 1, -1, -1)
        return run(batch, q, k, v, dropout_p=0.3, seed=seed) > 0

    state, first = torch.get_rng_state(), kept(2**40 + 5)
    assert torch.equal(state, torch.get_rng_state())
    assert first.sum() / (2 * mask.sum()) == pytest.approx(0.7, abs=0.03)
    # Two independent draws agree with a chance of 0.58.
    full = first[0, 0, :32, :32]
    for other in kept(6)[0, 0, :32, :32], first[0, 1, :32, :32], full.roll(16, 0), full.roll(1, 1):
        assert (full == other).float().mean() == pytest.approx(0.58, abs=0.07)
    assert not torch.equal(first[0, :, :11, :11], first[1, :, :11, :11])
    fields = {"sinks": torch.tensor([0.0, 1.0])}
    assert_right(run, batch, mask, fields, factors=first / 0.7, dropout_p=0.3, seed=2**40 + 5)
