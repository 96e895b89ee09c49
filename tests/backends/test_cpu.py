"""The fused CPU kernel, against attention by its definition in float64."""

import multiprocessing
import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import perceive_graph as pg
from perceive_graph.backends.cpu import machine_code, memory
from perceive_graph.backends.cpu.attention import attend, worthwhile
from perceive_graph.backends.cpu.kernel.call import Task
from perceive_graph.backends.cpu.plan import make_plan
from perceive_graph.backends.cpu.tasks import backward_tasks
from perceive_graph.conformance import cases
from perceive_graph.plugins import Scores
from tests.support.attention import assert_right, tensors, with_gradients

# Without AVX, a vector takes four registers of four floats, as it does with NEON.
OTHER_PROCESSORS = ["haswell", "nehalem"] if platform.machine() == "x86_64" else ["generic"]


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
        lambda x: torch.cat([x, x], 3)[..., 1:17],
        lambda x: x._neg_view(),
        lambda x: x[:1, :1].expand_as(x),
        lambda x: x[:, :, :1].expand_as(x),
        lambda x: x[..., :1].expand_as(x),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_strides(stored, dtype):
    batch = ragged(40, 30)
    inputs = [stored(each / 2) for each in inputs_for(batch, dtype, width=16)]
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
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_document_has_no_effect_on_its_neighbour(poison, softcap, which, dtype):
    document = (torch.arange(100) >= 37)[None].long()
    batch = pg.load("causal").bind_tokens(document * 0, document=document)
    inputs, path = inputs_for(batch, dtype, width=32), fused(batch, softcap=softcap)
    expected = with_gradients(path, *inputs)
    inputs[which][:, :, 30:37] = poison
    found = with_gradients(path, *inputs)
    assert_same_bits([each[:, :, 37:] for each in found], [each[:, :, 37:] for each in expected])
    if np.isnan(poison):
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


def test_bfloat16_is_rounded_only_once():
    batch = ragged()
    q, k, v, _ = inputs_for(batch, torch.bfloat16, width=16)
    assert torch.equal(
        fused(batch)(q, k, v), fused(batch)(q.float(), k.float(), v.float()).bfloat16()
    )


def test_a_gradient_without_memory():
    batch = ragged()
    *qkv, grad = inputs_for(batch, width=16)
    _, *gradients = with_gradients(lambda *qkv: fused(batch)(*qkv).sgn(), *qkv, grad)
    assert not any(each.any() for each in gradients)


def test_huge_pages(monkeypatch):
    monkeypatch.setattr(memory, "HUGE_BYTES", 0)
    batch = ragged()
    assert_right(fused(batch), mask_of(batch), inputs_for(batch), 0.3)


def strided(length, stride):
    rule = f"all sees all causally where key.pos % {stride} == query.pos % {stride}"
    return pg.loads(f"layout: [text]\nrules: ['{rule}']").bind(text=length)


def test_rows_that_see_alike_share_a_tile():
    batch = strided(1024, 8)
    assert make_plan(batch.visibility, 1).costs.sum() < 2 * mask_of(batch).sum()
    assert_right(fused(batch), mask_of(batch), inputs_for(batch, heads=(1, 1)), 0.3)


def test_a_plan_is_linear_in_the_length():
    def size(length):
        plan = make_plan(strided(length, 2).visibility, 1)
        return sum(each.nbytes for each in plan if isinstance(each, np.ndarray))

    assert size(8192) <= 8 * size(1024)


@pytest.mark.parametrize(("heads", "whole"), [(1, 0), (4, 4), (5, 4)])
def test_heads_are_split_only_to_fill_the_threads(heads, whole):
    plan = make_plan(strided(1024, 1).visibility, 1)
    tasks = Task(*backward_tasks(plan.mask(), plan.costs.sum(1), heads, 4).T)
    assert sum(tasks.writes_keys & tasks.writes_queries) == whole
    assert sum(tasks.writes_keys) >= 4
    assert sum(tasks.writes_queries) >= 4


def test_calls_from_several_threads(threads):
    threads(2)
    inputs = inputs_for(ragged())
    expected = with_gradients(fused(ragged()), *inputs)
    path = fused(ragged())
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: with_gradients(path, *inputs), range(12)):
            assert_same_bits(found, expected)


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_child_starts_threads_of_its_own(threads):
    threads(2)
    batch = ragged()
    inputs = inputs_for(batch, width=16)[:3]
    expected = fused(batch)(*inputs).numpy()

    def compare():
        sys.exit(0 if np.array_equal(fused(batch)(*inputs).numpy(), expected) else 1)

    child = multiprocessing.get_context("fork").Process(target=compare, daemon=True)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_small_calls_and_decode_steps_are_not_worth_the_kernel():
    def verdict(rows, keys, key_heads=8, dtype=torch.float32):
        q = torch.empty(2, 8, rows, 64, dtype=dtype)
        k = torch.empty(2, key_heads, keys, 64, dtype=dtype)
        return worthwhile(q, k)

    assert verdict(128, 128)
    assert verdict(4, 5000, key_heads=2)
    assert not verdict(64, 64)
    assert not verdict(4, 5000)
    assert not verdict(128, 128, dtype=torch.float64)


@pytest.mark.parametrize("name", OTHER_PROCESSORS)
def test_the_code_for_other_processors(monkeypatch, threads, name):
    monkeypatch.setattr(machine_code, "processor", lambda: machine_code.Processor(name, ""))
    test_every_kind_of_lane()
    for dtype in torch.float32, torch.bfloat16:
        test_head_sizes_and_dtypes(dtype, 72, 144)
        test_a_document_has_no_effect_on_its_neighbour(torch.nan, None, 2, dtype)
    test_scores_and_their_gradients(2.0, (2, 4, 165, 165), True)
    test_dropout_drops_the_same_weights_in_both_passes()
    test_no_bit_depends_on_the_number_of_threads(threads, (1, 1))


def test_a_later_process_neither_compiles_nor_imports_numba():
    machine_code.entry_point(machine_code.processor())
    program = """
import sys, torch, perceive_graph as pg
x = torch.ones(1, 1, 5, 4)
assert pg.attend(x, x, x, pg.load("causal").bind(text=5), "fused").allclose(x)
assert "numba" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "compiling" not in done.stderr


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The processors for which a stand-in for the compiler has run, with an empty cache."""
    targets = []

    def stand_in(target):
        targets.append(target.name)
        time.sleep(0.05)
        return target.name.encode()

    monkeypatch.setenv("PERCEIVE_GRAPH_CACHE", os.fspath(tmp_path / "cache"))
    monkeypatch.setattr(machine_code, "_compile", stand_in)
    return targets


def test_each_processor_is_compiled_for_once_and_that_is_announced(compiled, caplog):
    names = ["one", "two"] * 3
    with ThreadPoolExecutor(6) as pool:
        codes = pool.map(machine_code.code_for, [machine_code.Processor(n, "") for n in names])
    assert [code.decode() for code in codes] == names
    assert sorted(compiled) == ["one", "two"]
    assert caplog.text.count("compiling the CPU attention kernel") == 2


def test_a_damaged_file_is_compiled_again(compiled):
    target = machine_code.Processor("one", "")
    machine_code.code_for(target)
    file = machine_code.cache_file(target)
    file.write_bytes(file.read_bytes()[:-1])
    assert machine_code.code_for(target) == machine_code.code_for(target) == b"one"
    assert len(compiled) == 2


def test_a_cache_that_cannot_be_written(compiled, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert machine_code.code_for(machine_code.Processor("one", "")) == b"one"
    assert "PERCEIVE_GRAPH_CACHE" in caplog.text


def test_a_failed_compilation_gives_its_cause(monkeypatch, tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('a broken Numba')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PERCEIVE_GRAPH_CACHE", os.fspath(tmp_path))
    with pytest.raises(RuntimeError, match="a broken Numba"):
        machine_code.code_for(machine_code.processor())
    assert not list(tmp_path.glob("*.bin"))
