"""What `auto` takes, how it leaves a path that fails, and what `doctor` says of one."""

from functools import partial

import pytest
import torch
from typer.testing import CliRunner

import perceive_graph as pg
from perceive_graph.backends.attention import dense
from perceive_graph.cli import app
from perceive_graph.plugins import attention_path
from perceive_graph.runtime.dispatch import choice, self_check
from tests.support.attention import assert_right, mask_of, tensors

QUICK = "doctor", "--device", "cpu", "--length", "64", "--skip", "flex", "--skip", "triton"
QUICK += "--skip", "hybrid"


@pytest.fixture
def as_fused(monkeypatch):
    """Puts another function in the place of the CPU kernel."""

    def install(path):
        for module in choice, self_check:
            find = lambda name: path if name == "fused" else attention_path(name)  # noqa: E731
            monkeypatch.setattr(module, "attention_path", find)
        self_check.known_objection.cache_clear()

    yield install
    self_check.known_objection.cache_clear()


def chosen(queries, keys, dtype=torch.float32, device="cpu", **options):
    q, k = (torch.zeros(1, 8, n, 64, dtype=dtype, device=device) for n in (queries, keys))
    batch = pg.load("causal").bind(text=keys)
    return pg.lower(batch, "attention", queries=slice(-queries, None)).explain(q, k, k, **options)


def test_auto_on_the_cpu():
    assert str(chosen(2000, 2000)) == "fused: it is the default on cpu"
    assert chosen(2000, 2000, softcap=5.0, sinks=torch.zeros(8), dropout_p=0.1).path == "fused"
    assert chosen(2000, 2000, torch.float64).path == "sdpa"
    assert chosen(20, 20).path == chosen(1, 2000).path == "dense"


@pytest.mark.parametrize("length", [8, 4096])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_plain_causal_attention_gets_no_dense_mask_on_an_accelerator(length, dtype):
    expected = "sdpa" if dtype == torch.float64 else "hybrid"
    assert chosen(length, length, dtype, "meta").path == expected


def not_compiling(q, k, v, batch, scores):
    raise RuntimeError("no such instruction")


def with_wrong_scale(q, k, v, batch, scores):
    return dense.attend(q, k, v, batch, scores._replace(scale=scores.scale * 1.1))


def with_wrong_gradient(q, k, v, batch, scores):
    return dense.attend(q, k.detach() + (k - k.detach()) / 2, v, batch, scores)


def with_wrong_decode_steps(q, k, v, batch, scores):
    return (with_wrong_scale if q.shape[2] == 1 else dense.attend)(q, k, v, batch, scores)


def reading_padding(q, k, v, batch, scores):
    return dense.attend(q, k, v, batch, scores) + 0 * v.sum()


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        (not_compiling, "RuntimeError: no such instruction"),
        (with_wrong_scale, "the output is off by"),
        (with_wrong_decode_steps, "the output is off by"),
        (with_wrong_gradient, "dk is off by"),
        (reading_padding, "the output is off by nan"),
    ],
)
def test_a_path_that_fails_is_reported_and_left(as_fused, path, reason):
    as_fused(path)
    batch = pg.load("causal").bind(text=pg.from_lengths([300, 200]))
    inputs = tensors(2, 300, 300, width=64, dtype=torch.float32)
    with pytest.warns(UserWarning, match=f"'fused' is not used.*{reason}"):
        assert_right(partial(pg.attend, batch=batch), mask_of(batch), inputs)
    found = pg.lower(batch, "attention").explain(inputs[0].requires_grad_(), *inputs[1:3])
    assert found.path == "sdpa"
    assert reason in found.reason


def test_a_named_path_gives_way_only_on_an_accelerator(as_fused):
    as_fused(not_compiling)
    batch, x = pg.load("causal").bind(text=20), torch.zeros(1, 1, 20, 16)
    with pytest.raises(RuntimeError, match="no such instruction"):
        pg.attend(x, x, x, batch, "fused")
    with pytest.warns(UserWarning, match="'fused' is not used for torch.float32 on meta"):
        assert pg.attend(*[x.to("meta")] * 3, batch, "fused").shape == x.shape


def test_dropout_that_differs_between_the_passes_is_found(as_fused):
    def forgetful(q, k, v, batch, scores):
        other = dense.attend(q, k, v, batch, scores._replace(seed=scores.seed + 1))
        return dense.attend(q, k, v, batch, scores).detach() + other - other.detach()

    as_fused(forgetful)
    assert chosen(2000, 2000).path == "fused"
    with pytest.warns(UserWarning, match="drops other weights"):
        assert chosen(2000, 2000, dropout_p=0.1).path == "sdpa"


def test_doctor_prints_versions_checks_and_timings():
    result = CliRunner().invoke(app, QUICK)
    assert result.exit_code == 0, result.output
    assert f"torch {torch.__version__.split('+')[0]}" in result.output
    assert "| fused | bias, dropout | ok |" in result.output
    assert result.output.count(" ms | skipped |") == 4


def test_doctor_fails_on_a_wrong_path(as_fused):
    as_fused(with_wrong_gradient)
    result = CliRunner().invoke(app, [*QUICK, "--skip", "sdpa"])
    assert result.exit_code == 1
    assert "| fused | plain | FAILED: AssertionError: dk is off by" in result.output


@pytest.mark.parametrize("option", ["--device=gpu", "--device=meta", "--dtype=int8", "--skip=flx"])
def test_doctor_refuses_bad_options(option):
    result = CliRunner().invoke(app, ["doctor", option])
    assert result.exit_code == 2
    assert f"'{option.partition('=')[2]}'" in result.output


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_what_surrounds_the_first_call_is_not_held_against_a_path():
    self_check.known_objection.cache_clear()
    batch, x = pg.load("causal").bind(text=300), torch.randn(1, 8, 300, 64)
    with pytest.raises(pg.BindError, match=r"torch\.func"):
        torch.vmap(lambda x: pg.attend(x, x, x, batch))(x[None])
    with torch.autograd.detect_anomaly(), torch.inference_mode(), torch.device("meta"):
        found = pg.lower(batch, "attention").explain(x, x, x, softcap=3.0, dropout_p=0.1)
        assert torch.is_anomaly_enabled()
    assert found.path == "fused", found
