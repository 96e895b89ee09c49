"""Soft-capping, bias and sinks, against their formula in float64."""

from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import AuxOutput
from torch.testing import assert_close

import perceive_graph as pg
from perceive_graph.backends.attention import flex
from perceive_graph.plugins import Scores
from tests.support.attention import mask_of, tensors
from tests.support.random_specs import random_batch


def by_formula(q, k, v, mask, softcap=None, bias=None, sinks=None):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT / q.shape[3] ** 0.5
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    weights = (scores if bias is None else scores + bias).exp() * mask[:, None]
    total = weights.sum(3, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return weights / total.where(total > 0, 1) @ v


def assert_follows_formula(attend, mask, fields, dtype=torch.float64, width=8):
    *qkv, grad = tensors(*mask.shape, width=width)
    extras = {"bias": torch.randn(4, *mask.shape[1:]), "sinks": torch.randn(4)}
    given = dict(zip("qkv", qkv, strict=True)) | {n: extras[n] for n in fields if n in extras}
    softcap = 1.5 if "softcap" in fields else None
    results = []
    for run, as_dtype in (attend, dtype), (partial(by_formula, mask=mask), torch.float64):
        leaves = {name: x.to(as_dtype, copy=True).requires_grad_() for name, x in given.items()}
        out = run(**leaves, softcap=softcap)
        grads = torch.autograd.grad(out, list(leaves.values()), grad.to(as_dtype))
        results.append([each.double() for each in (out, *grads)])
    tolerance = 1e-9 if dtype == torch.float64 else 1e-4
    assert_close(*results, atol=tolerance, rtol=tolerance)


def cross(length):
    """Image rows see nothing, and neither do the second item's text rows."""
    spec = pg.loads("layout: [image, text]\nrules: [text sees image]\nself_edges: false")
    return spec.bind(image=pg.from_lengths([length, 0]), text=pg.from_lengths([5, 3]))


@pytest.mark.parametrize("fields", ["softcap", "bias", "sinks", "softcap bias sinks"])
def test_random_specs(fields):
    for seed in range(8):
        batch, mask = random_batch(seed, longest=4)
        mask = mask & batch.valid[:, :, None]
        assert_follows_formula(partial(pg.attend, batch=batch), mask, fields.split())
        last = partial(pg.attend, batch=batch, queries=slice(-1, None))
        assert_follows_formula(last, mask[:, -1:], fields.split())


def test_auto_on_a_large_call():
    batch = pg.load("prefix_lm").bind(prefix=pg.from_lengths([200, 90]), suffix=100)
    attend, fields = partial(pg.attend, batch=batch), ["softcap", "bias", "sinks"]
    assert_follows_formula(attend, mask_of(batch), fields, torch.float32, width=64)


@pytest.mark.parametrize("fields", ["sinks", "softcap bias sinks"])
def test_in_a_graph(fields):
    batch = cross(9)
    attend = torch.compile(partial(pg.attend, batch=batch), fullgraph=True, backend="aot_eager")
    assert_follows_formula(attend, mask_of(batch), fields.split())


def test_flex_takes_softcap_and_sinks():
    batch = cross(140)
    attend = partial(pg.attend, batch=batch, backend="flex")
    assert_follows_formula(attend, mask_of(batch), ["softcap", "sinks"], torch.float32, width=16)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_sinks_of_flex_on_an_accelerator(monkeypatch):
    """Only uncompiled FlexAttention gives the sums on the CPU, and it has no backward pass."""
    monkeypatch.setattr(flex, "_compiled", {})
    monkeypatch.setattr(flex, "_compile_copy", lambda: flex._flex)
    batch, sinks = cross(9), torch.randn(4)
    q, k, v, _ = tensors(2, 14, 14, dtype=torch.float32)
    found = flex._on_accelerator(q, k, v, batch, Scores(8**-0.5, 1.5, sinks=sinks))
    assert_close(found, by_formula(q, k, v, mask_of(batch), 1.5, sinks=sinks))


def test_flex_stays_compiled_past_the_limit_of_dynamo(monkeypatch):
    was_compiled = []

    def recording(q, k, v, *arguments, **options):
        flag = torch.compiler.is_dynamo_compiling()
        return torch.full_like(q, flag), AuxOutput()

    monkeypatch.setattr(flex, "flex_attention", recording)
    monkeypatch.setattr(flex, "_compiled", {})
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", dynamic=False))
    with torch._dynamo.config.patch(recompile_limit=2):
        for length, heads in (4, 1), (4, 2), (4, 3), (5, 3), (6, 3), (7, 3):
            x = torch.zeros(1, heads, length, 8)
            was_compiled.append(pg.attend(x, x, x, pg.load("causal").bind(text=length), "flex"))
    assert all(each.all() for each in was_compiled)
    assert len(flex._compiled) == 3


@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("path", ["dense", "sdpa", "fused"])
def test_the_bias_of_a_hidden_pair_has_no_effect(junk, softcap, path):
    batch = pg.load("prefix_lm").bind(prefix=pg.from_lengths([9, 4]), suffix=5)
    q, k, v, grad = tensors(2, 14, 14, dtype=torch.float32)
    results = []
    for fill in 0.0, junk:
        bias = torch.ones(2, 1, 14, 14).masked_fill(~mask_of(batch)[:, None], fill)
        leaves = [each.clone().requires_grad_() for each in (q, k, v, bias)]
        out = pg.attend(*leaves[:3], batch, path, bias=leaves[3], softcap=softcap)
        results.append([out, *torch.autograd.grad(out, leaves, grad)])
    assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("path", ["dense", "sdpa", "fused"])
def test_a_row_whose_bias_leaves_no_key_gives_zeros(softcap, path):
    batch, x = pg.load("causal").bind(text=4), torch.randn(1, 2, 4, 8, requires_grad=True)
    bias = torch.tensor([-torch.inf, 0, 0, 0])
    out = pg.attend(x, x, x, batch, path, bias=bias, softcap=softcap)
    assert_close(out, by_formula(x, x, x, mask_of(batch), softcap, bias))
    assert torch.autograd.grad(out.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("path", ["dense", "sdpa", "fused"])
@pytest.mark.parametrize("queries", [slice(None), slice(-1, None)])
def test_a_float32_bias_keeps_its_precision(dtype, path, queries):
    batch = pg.load("causal").bind(text=24)
    q, k, v, _ = (each.to(dtype) for each in tensors(1, 24, 24))
    bias = 1e5 + torch.arange(24.0)
    out = pg.attend(q[:, :, queries], k, v, batch, path, bias=bias, queries=queries)
    expected = by_formula(q.double(), k.double(), v.double(), mask_of(batch), bias=bias - 1e5)
    assert_close(out.double(), expected[:, :, queries], atol=0.04, rtol=0)


@pytest.mark.parametrize("option", ["scale", "softcap"])
def test_options_must_fit_float32(option):
    x = torch.randn(1, 1, 3, 8)
    with pytest.raises(pg.BindError, match=f"'{option}' must be a finite number .*in float32"):
        pg.attend(x, x, x, pg.load("causal").bind(text=3), **{option: 1e39})


@pytest.mark.parametrize("path", ["dense", "sdpa", "fused"])
def test_rows_may_overlap_in_memory(path):
    batch, x = pg.load("causal").bind(text=17), torch.randn(1, 2, 17 + 99).unfold(2, 100, 1)
    expected = by_formula(*[x.double()] * 3, mask_of(batch))
    assert_close(pg.attend(x, x, x, batch, path), expected.float(), atol=1e-4, rtol=1e-4)
