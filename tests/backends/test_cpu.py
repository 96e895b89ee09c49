"""The fused CPU kernel, against attention by its definition in float64."""

from functools import partial

import pytest
import torch

import perceive_graph as pg
from perceive_graph.backends.cpu.attention import attend
from perceive_graph.conformance import cases
from perceive_graph.plugins import Scores
from tests.support.attention import assert_right, tensors, with_gradients


def fused(batch, scale=0.3, **scores):
    return partial(attend, batch=batch, scores=Scores(scale, **scores))


def inputs_for(batch, dtype=torch.float32, **shape):
    return tensors(*batch.visibility.shape, dtype=dtype, **shape)


def mask_of(batch):
    return pg.dense(batch)[:, 0] & torch.tensor(batch.visibility.valid)[:, :, None]


def ragged(prefix=90, suffix=75):
    valid = torch.arange(prefix) < torch.tensor([[prefix], [prefix // 2]])
    return pg.load("prefix_lm").bind(prefix=valid, suffix=suffix)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def by_formula(q, k, v, mask, softcap=None, bias=None, sinks=None, kept=1):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * 0.3
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    powers = scores.exp() * mask[:, None]
    total = powers.sum(-1, keepdim=True)
    if sinks is not None:
        total = total + sinks.exp()[:, None, None]
    return (powers / total.where(total > 0, 1) * kept) @ v


def assert_same_bits(found, expected):
    for ours, wanted in zip(found, expected, strict=True):
        assert torch.equal(ours, wanted)


def test_every_kind_of_lane():
    for number, (_, batch) in enumerate(cases()):
        if all(batch.visibility.shape):
            heads = [(2, 2), (3, 1), (4, 2)][number % 3]
            assert_right(fused(batch), mask_of(batch), inputs_for(batch, heads=heads), 0.3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("width", "value_width"), [(1, 3), (64, 64), (48, 32), (72, 144)])
def test_head_sizes_and_dtypes(dtype, width, value_width):
    batch = ragged()
    q, k, _, _ = inputs_for(batch, dtype, width=width)
    _, _, v, grad = inputs_for(batch, dtype, width=value_width, seed=1)
    assert_right(fused(batch, width**-0.5), mask_of(batch), (q, k, v, grad))


@pytest.mark.parametrize(
    "stored",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x[..., :1], x, x], 3)[..., 1:17],
        lambda x: x[:1, :1].expand_as(x),
        lambda x: x[:, :, :1].expand_as(x),
        lambda x: x[..., :1].expand_as(x),
    ],
)
def test_strides(stored):
    batch = ragged(40, 30)
    inputs = [stored(each) for each in inputs_for(batch, width=16)]
    assert_right(fused(batch), mask_of(batch), inputs, 0.3)


@pytest.mark.parametrize("rows", [1, 5, 17])
def test_the_last_rows(rows):
    batch = ragged().select(slice(-rows, None))
    assert_right(fused(batch), mask_of(batch), inputs_for(batch), 0.3)


@pytest.mark.parametrize(
    ("softcap", "bias_shape", "has_sinks"),
    [
        (1.5, None, False),
        (1e5, None, False),
        (None, (1, 4, 1, 165), False),
        (None, (2, 1, 165, 1), True),
        (None, None, True),
        (2.0, (2, 4, 165, 165), True),
    ],
)
def test_scores_and_their_gradients(softcap, bias_shape, has_sinks):
    batch = ragged()
    *qkv, grad = inputs_for(batch)
    given = dict(zip("qkv", qkv, strict=True))
    if bias_shape:
        given["bias"] = torch.randn(bias_shape)
    if has_sinks:
        given["sinks"] = torch.tensor([-torch.inf, -1, 0.5, 9])

    def results(function, dtype):
        leaves = {name: each.to(dtype).detach().requires_grad_() for name, each in given.items()}
        out = function(**leaves)
        return out, *torch.autograd.grad(out, list(leaves.values()), grad.to(dtype))

    def ours(q, k, v, **scores):
        return fused(batch, softcap=softcap, **scores)(q, k, v)

    expected = results(partial(by_formula, mask=mask_of(batch), softcap=softcap), torch.float64)
    found = results(ours, torch.float32)
    torch.testing.assert_close(found, expected, atol=3e-5, rtol=3e-5, check_dtype=False)


def kept_weights(batch, seed, dropout_p=0.25):
    """Bool [B, 4, L, L], read off equal scores and one-hot values."""
    size, length = batch.shape
    q, k = torch.zeros(size, 4, length, 1), torch.zeros(size, 2, length, 1)
    v = torch.eye(length).expand(size, 2, -1, -1)
    return fused(batch, dropout_p=dropout_p, seed=seed)(q, k, v) != 0


def test_dropout_drops_the_same_weights_in_both_passes():
    batch, state = ragged(), torch.get_rng_state()
    inputs = inputs_for(batch)
    formula = partial(by_formula, mask=mask_of(batch), kept=kept_weights(batch, 7) / 0.75)
    expected = with_gradients(formula, *(each.double() for each in inputs))
    found = with_gradients(fused(batch, dropout_p=0.25, seed=7), *inputs)
    torch.testing.assert_close(found, expected, atol=3e-5, rtol=3e-5, check_dtype=False)
    assert torch.equal(torch.get_rng_state(), state)


def test_dropout_is_independent_between_seeds_items_heads_rows_and_keys():
    batch = pg.load("prefix_lm").bind(prefix=torch.ones(2, 127, dtype=torch.bool), suffix=1)
    kept = torch.stack([kept_weights(batch, seed) for seed in (0, 1, 2**32)])[..., :127]
    assert kept.float().mean() == pytest.approx(0.75, abs=0.004)
    for dimension in range(5):
        both = kept & kept.roll(1, dimension)
        assert both.float().mean() == pytest.approx(0.75**2, abs=0.005)
    assert not kept_weights(batch, 0, dropout_p=1.0).any()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 3e38])
@pytest.mark.parametrize("scores", [{}, {"softcap": 5.0, "dropout_p": 0.1, "sinks": torch.ones(4)}])
def test_padding_may_hold_anything(poison, scores):
    batch = ragged()
    inputs = inputs_for(batch)
    poisoned = [each.where(batch.valid[:, None, :, None], poison) for each in inputs]
    path = fused(batch, **scores)
    assert_same_bits(with_gradients(path, *poisoned), with_gradients(path, *inputs))


@pytest.mark.parametrize("poison", [torch.nan, -torch.inf, 3e38])
@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("which", range(4), ids=["q", "k", "v", "grad"])
def test_a_document_has_no_effect_on_its_neighbour(poison, softcap, which):
    document = (torch.arange(100) >= 37)[None].long()
    batch = pg.load("causal").bind_tokens(document * 0, document=document)
    inputs, path = inputs_for(batch), fused(batch, softcap=softcap)
    expected = with_gradients(path, *inputs)
    inputs[which][:, :, 30:37] = poison
    found = with_gradients(path, *inputs)
    assert_same_bits([each[:, :, 37:] for each in found], [each[:, :, 37:] for each in expected])
    if poison != poison:
        assert found[1][:, :, 30:37].isnan().all()


def test_huge_scores_keep_their_gradients_finite():
    batch = ragged()
    q, k, v, grad = inputs_for(batch)
    found = with_gradients(fused(batch), q * 1e8, k * 1e8, v, grad)
    scores = q.double() @ k.double().repeat_interleave(2, 1).mT
    top = scores.masked_fill(~mask_of(batch)[:, None], -torch.inf).argmax(3, keepdim=True)
    expected = v.repeat_interleave(2, 1).take_along_dim(top, 2) * batch.valid[:, None, :, None]
    torch.testing.assert_close(found[0], expected)
    assert all(each.isfinite().all() for each in found)


@pytest.mark.parametrize("heads", [(1, 1), (6, 3)])
def test_no_bit_depends_on_the_number_of_threads(threads, heads):
    batch = ragged(200, 130)
    inputs, path = inputs_for(batch, heads=heads), fused(batch, dropout_p=0.1)
    threads(1)
    expected = with_gradients(path, *inputs)
    for count in 2, 5:
        threads(count)
        assert_same_bits(with_gradients(path, *inputs), expected)


def test_float64_is_refused():
    batch = ragged()
    with pytest.raises(pg.BindError, match="float64"):
        fused(batch)(*inputs_for(batch, torch.float64)[:3])
