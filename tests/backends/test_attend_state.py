"""Nothing of one batch reaches another: not through a saved program, a handle or a thread."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import perceive_graph as pg
from perceive_graph.compiler.binding.handle import handle_to, value_of
from perceive_graph.runtime.dispatch import choice, self_check
from tests.support.attention import assert_right, mask_of, tensors, with_gradients


class Layer(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, x):
        return self.attend(x, x, x)


def with_fake_tensors(layer, inputs):
    with FakeTensorMode() as mode:
        layer(mode.from_tensor(*inputs))


TRACERS = {
    "export": partial(torch.export.export, strict=False),
    "strict export": partial(torch.export.export, strict=True),
    "jit.trace": torch.jit.trace,
    "make_fx": lambda layer, inputs: make_fx(layer)(*inputs),
    "make_fx before dispatch": lambda layer, inputs: make_fx(layer, pre_dispatch=True)(*inputs),
    "symbolic make_fx": lambda layer, inputs: make_fx(layer, tracing_mode="symbolic")(*inputs),
    "fake tensors": with_fake_tensors,
}
CALLERS = {
    "attend": lambda batch: partial(pg.attend, batch=batch),
    "lowered": lambda batch: pg.lower(batch, "attention"),
    "cache": lambda batch: partial(pg.KeyCache().attend, batch=batch, layer=0),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("tracer", TRACERS)
def test_tracing_is_refused_and_leaves_the_batch_usable(tracer, caller):
    batch = pg.load("causal").bind(text=pg.from_lengths([6, 4]))
    with pytest.raises(Exception, match="cannot be exported or traced"):
        TRACERS[tracer](Layer(CALLERS[caller](batch)), (torch.randn(2, 2, 6, 8),))
    assert_right(partial(pg.attend, batch=batch), mask_of(batch), tensors(2, 6, 6))


def test_the_copy_of_a_handle_stands_for_nothing_once_its_object_is_gone():
    handle = handle_to("first")
    copy = handle.clone()
    assert value_of(copy) == "first"
    del handle
    others = [handle_to(number) for number in range(100)]
    with pytest.raises(pg.BindError, match="is gone"):
        value_of(copy)
    assert [value_of(each) for each in others] == list(range(100))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_handle_of_a_forked_process_stands_for_nothing_here():
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        os.write(writer, handle_to("the child's").numpy().tobytes())
        os._exit(0)
    own, theirs = handle_to("the parent's"), os.read(reader, 64)
    os.waitpid(child, 0)
    os.close(reader)
    os.close(writer)
    assert len(theirs) == len(own)
    with pytest.raises(pg.BindError, match="another process"):
        value_of(torch.tensor(list(theirs), dtype=torch.uint8))


@pytest.mark.parametrize("path", ["auto", "dense", "sdpa"])
def test_dropout_is_right_in_threads(path):
    batch = pg.load("causal").bind(text=200)

    def mismatch(seed):
        q, k, v, grad = tensors(1, 200, 200, heads=(1, 1), seed=seed)
        attend = partial(pg.attend, batch=batch, backend=path, dropout_p=0.5)
        out, _, _, dv = with_gradients(attend, q, k, v, grad)
        return abs((out * grad).sum() - (dv * v).sum())  # the output is linear in v

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(mismatch, range(40))) < 1e-9


@pytest.mark.parametrize("path", ["auto", "dense", "sdpa", "fused"])
def test_dropout_follows_the_global_seed_and_takes_one_draw_from_it(path):
    self_check.known_objection.cache_clear()  # which must draw nothing
    batch, x = pg.load("causal").bind(text=400), torch.randn(1, 4, 400, 64)
    results = []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        results.append(pg.attend(x, x, x, batch, path, dropout_p=0.5))
        after = torch.get_rng_state()
        torch.manual_seed(seed)
        torch.randint(2**62, ())
        assert torch.equal(after, torch.get_rng_state())
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


def test_threads_share_the_rectangles_of_a_batch():
    batch, x = pg.load("causal").bind(text=30), torch.randn(1, 1, 30, 4)
    expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    def row(at):
        return pg.attend(x[:, :, at : at + 1], x, x, batch, queries=slice(at, at + 1))

    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(row, [*range(30)] * 5))
    assert_close(torch.cat(rows, dim=2), expected.repeat(1, 1, 5, 1))


@pytest.mark.parametrize("saved", [None, [torch.ops.aten.mm.default, torch.ops.aten.bmm.default]])
def test_the_first_use_of_a_path_may_be_under_checkpointing(saved):
    self_check.known_objection.cache_clear()
    batch = pg.load("causal").bind(text=pg.from_lengths([300, 200]))
    options = {"context_fn": partial(create_selective_checkpoint_contexts, saved)} if saved else {}

    def layer(q, k, v):
        return pg.attend(q, k, v, batch, softcap=1e4) @ torch.eye(64)

    attend = partial(checkpoint, layer, use_reentrant=False, **options)
    inputs = tensors(2, 300, 300, width=64, dtype=torch.float32)
    assert_close(with_gradients(attend, *inputs), with_gradients(layer, *inputs))


@pytest.mark.parametrize("path", ["dense", "sdpa", "fused"])
def test_selective_checkpointing_does_not_record_the_making_of_a_mask(path):
    batch = pg.load("causal").bind(text=16)
    saved = partial(create_selective_checkpoint_contexts, [torch.ops.aten.where.self])

    def layer(q, k, v):
        out = pg.attend(q, k, v, batch, path)
        return out.where(out > 0, out / 2).sin()

    attend = partial(checkpoint, layer, use_reentrant=False, context_fn=saved)
    inputs = tensors(1, 16, 16, width=16, dtype=torch.float32)
    assert_close(with_gradients(attend, *inputs), with_gradients(layer, *inputs))


def test_the_first_use_of_a_path_may_be_where_sdpa_has_no_kernel_for_the_host():
    self_check.known_objection.cache_clear()
    attention = pg.lower(pg.load("causal").bind(text=256), "attention")
    x = torch.randn(1, 8, 256, 64)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert attention.explain(x, x, x).path == "fused"


@pytest.mark.parametrize("path", ["sdpa", "fused"])
def test_no_derivative_is_silently_dropped(path):
    batch, x = pg.load("causal").bind(text=4), torch.randn(1, 1, 4, 8)
    attend = partial(pg.attend, k=x, v=x, batch=batch, backend=path)
    q = x.clone().requires_grad_()
    with pytest.raises(pg.BindError, match="second derivatives"):
        torch.autograd.grad(attend(q).sum(), q, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(pg.BindError, match="forward-mode"):
        attend(forward_ad.make_dual(x, x))
    with pytest.raises(pg.BindError, match="transforms"):
        torch.vmap(attend)(x[None])


@pytest.mark.parametrize("result", [None, torch.ones(1, 4, 2, 8), torch.ones(1, 2, 4, 8).half()])
def test_the_result_of_a_path_is_checked(result, monkeypatch):
    monkeypatch.setattr(choice, "attention_path", lambda name: lambda *arguments: result)
    x = torch.randn(1, 2, 4, 8)
    with pytest.raises(pg.BindError, match=r"'mine' must return torch.float32 \[1, 2, 4, 8\]"):
        pg.attend(x, x, x, pg.load("causal").bind(text=4), "mine")
