"""`attend` inside `torch.compile`, and the paths that compile kernels of their own."""

import gc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import perceive_graph as pg
from benchmarks.library import CASES, HARD_CASES
from tests.support.attention import assert_right, mask_of, tensors, with_gradients

LIBRARY = CASES | HARD_CASES


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def drawn(name, length, seed=0):
    return LIBRARY[name].bind(LIBRARY[name].draw(2, length, np.random.default_rng(seed)))


def floats(queries, keys, width=16, dtype=torch.float32, device="cpu"):
    return [each.to(device) for each in tensors(2, queries, keys, width=width, dtype=dtype)]


@pytest.mark.parametrize(("path", "compiler"), [("sdpa", "inductor"), ("dense", "aot_eager")])
def test_one_graph_serves_every_batch(path, compiler):
    counter = CompileCounterWithBackend(compiler)

    @torch.compile(fullgraph=True, backend=counter)
    def layer(q, k, v, batch):
        return pg.attend(q, k, v, batch, path, scale=0.3, layer=0)

    for seed, name in enumerate(["gist", "gist", "perceive_deliberate", "strided"]):
        batch = drawn(name, 200, seed)
        assert_right(partial(layer, batch=batch), mask_of(batch), floats(200, 200), scale=0.3)
    assert counter.frame_count == 2  # one with gradients, and one without


def test_new_lengths_share_a_dynamic_graph():
    layer = torch.compile(
        lambda *a: pg.attend(*a), fullgraph=True, backend="aot_eager", dynamic=True
    )
    for length in 100, 150, 333:
        batch, inputs = drawn("prefix_lm", length), floats(length, length)
        with torch.compiler.set_stance("default" if length == 100 else "fail_on_recompile"):
            assert_right(lambda *qkv, batch=batch: layer(*qkv, batch), mask_of(batch), inputs)


@pytest.mark.parametrize("queries", [slice(-20, None), "suffix", torch.arange(5, 25)], ids=type)
def test_rectangles_in_a_graph(queries):
    batch = pg.load("prefix_lm").bind(prefix=torch.ones(2, 30), suffix=20)
    layer = torch.compile(
        lambda *qkv: pg.attend(*qkv, batch, queries=queries, keys=slice(45)),
        fullgraph=True,
        backend="aot_eager",
    )
    assert_right(layer, pg.dense(batch, queries=queries)[:, 0, :, :45], floats(20, 45))


def test_autocast_in_a_graph():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(q, k, v, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return pg.attend(q, k, v, batch)

    batch = drawn("gist", 60)
    assert_right(partial(layer, batch=batch), mask_of(batch), floats(60, 60), dtype=torch.bfloat16)


def test_dropout_and_checkpointing_in_a_graph():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def layer(q, k, v, batch):
        return checkpoint(
            lambda *qkv: pg.attend(*qkv, batch, dropout_p=0.5), q, k, v, use_reentrant=False
        )

    attend = partial(layer, batch=drawn("gist", 60))
    q, k, v, grad = floats(60, 60, dtype=torch.float64)
    out, _, _, dv = with_gradients(attend, q, k, v, grad)
    # The output is linear in v, so this holds only if both passes dropped the same weights.
    torch.testing.assert_close((out * grad).sum(), (dv * v).sum())
    assert not torch.equal(out, with_gradients(attend, q, k, v, grad)[0])


def test_inductor_may_reuse_memory_and_run_the_backward_pass_twice():
    batch = drawn("gist", 60)

    def layers(q, k, v):
        for _ in range(2):
            q = pg.attend(q * 2, k + 1, v - 1, batch, "fused").sin() + q
        return q

    *inputs, grad = floats(60, 60)
    expected = with_gradients(layers, *inputs, grad)
    leaves = [each.requires_grad_() for each in inputs]
    with torch._functorch.config.patch(donated_buffer=False):
        out = torch.compile(layers, fullgraph=True)(*leaves)
        for _ in range(2):
            grads = torch.autograd.grad(out, leaves, grad, retain_graph=True)
            torch.testing.assert_close([out, *grads], expected, atol=1e-4, rtol=1e-4)


def test_a_graph_may_outlive_its_batch_and_does_not_keep_it():
    layer = torch.compile(lambda *a: pg.attend(*a), fullgraph=True, backend="aot_eager")
    q, k, v, grad = (each.requires_grad_() for each in floats(60, 60))
    layer(q, k, v, drawn("gist", 60))
    batch = drawn("gist", 60, seed=1)
    expected = with_gradients(partial(pg.attend, batch=batch), q, k, v, grad)[1]
    out, tokens = layer(q, k, v, batch), weakref.ref(batch.tokens)
    del batch
    gc.collect()
    torch.testing.assert_close(torch.autograd.grad(out, q, grad)[0], expected)
    del out
    gc.collect()
    assert tokens() is None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("path", "length"), [("flex", 150), ("triton", 30)])
def test_block_sparse_paths(path, length, device):
    if path == "triton" and device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is on only where there is no GPU")
    batch = drawn("prefix_lm", length)
    inputs = tensors(2, length, length, heads=(2, 1), width=32, dtype=torch.float32)
    inputs = [each.to(device) for each in inputs]
    attend = partial(pg.attend, batch=batch, backend=path, scale=0.2)
    assert_right(attend, mask_of(batch), inputs, scale=0.2)
    padding = ~batch.valid[:, None, :, None].to(device)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    found = with_gradients(compiled, *(each.masked_fill(padding, torch.nan) for each in inputs))
    torch.testing.assert_close(found, with_gradients(attend, *inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["auto", "dense", "sdpa", "triton", "hybrid"])
@pytest.mark.parametrize("name", LIBRARY)
def test_every_bundled_spec_on_a_gpu(name, path):
    batch = drawn(name, 1200)
    inputs = floats(1200, 1200, 128, torch.bfloat16, "cuda")
    assert_right(partial(pg.attend, batch=batch, backend=path), mask_of(batch), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["dense", "sdpa"])
def test_dropout_on_a_gpu(path):
    attend = partial(pg.attend, batch=drawn("gist", 900), backend=path, dropout_p=0.5)
    q, k, v, grad = floats(900, 900, 64, device="cuda")
    out, _, _, dv = with_gradients(attend, q, k, v, grad)
    torch.testing.assert_close((out * grad).sum(), (dv * v).sum(), atol=0.05, rtol=1e-3)
