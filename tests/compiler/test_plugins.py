import importlib
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_mask
from torch.nn.functional import scaled_dot_product_attention
from typer.testing import CliRunner

import perceive_graph as pg
from perceive_graph import conformance
from perceive_graph.cli import app
from perceive_graph.compiler import registry
from perceive_graph.conformance import attended_keys, cases, check_attention, check_backend
from perceive_graph.distributed import Shard
from perceive_graph.models import MaskedModel
from perceive_graph.plugins import Scores, attention_path
from tests.models.tiny import tiny
from tests.support.attention import assert_right, mask_of, tensors

EXAMPLE = Path(__file__).parents[2] / "examples/numpy_backend"


@pytest.fixture
def on_path(monkeypatch):
    def forget():
        registry._installed.cache_clear()
        registry.load_entry.cache_clear()

    def add(folder):
        monkeypatch.syspath_prepend(folder)
        forget()

    yield add
    forget()


@pytest.fixture
def plug_in(tmp_path, on_path):
    def install(package, entries, source=None):
        info = tmp_path / f"{package}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[{registry.BACKENDS.name}]\n{entries}\n")
        if source is not None:
            (tmp_path / f"{package}.py").write_text(source)
        sys.modules.pop(package, None)
        on_path(tmp_path)

    return install


@pytest.fixture
def batch():
    return pg.load("gist").bind(prompt=pg.from_lengths([3, 2]), gist=1, output=2)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A folder in which the example package is installed."""
    folder = tmp_path_factory.mktemp("example")
    source, target = shutil.copytree(EXAMPLE, folder / "source"), folder / "target"
    pip = "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", target, source
    done = subprocess.run([sys.executable, "-m", "pip", *pip], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return target


def test_the_example_package_installs_and_conforms(target, on_path, batch):
    on_path(target)
    assert check_attention("textbook") == len(list(cases()))
    assert {"numpy", "numpy_attention", "dense"} <= set(pg.backend_names())
    assert check_backend("numpy") == len(list(cases()))
    check_backend("numpy_attention", attended_keys, blind_padding=True)
    assert sys.modules["perceive_graph_numpy"].__file__.startswith(f"{target}{os.sep}")

    q, k, v = torch.randn(3, 2, 2, 6, 4, dtype=torch.float64)
    expected = scaled_dot_product_attention(q, k, v, pg.dense(batch), scale=0.3)
    found = pg.lower(batch, "numpy_attention", scale=0.3)(q.numpy(), k.numpy(), v.numpy())
    np.testing.assert_allclose(found, expected * batch.valid[:, None, :, None], atol=1e-12)
    built = CliRunner().invoke(app, ["build", "causal", "text=4", "-b", "numpy"])
    assert "built   numpy: a ndarray" in built.output


@pytest.fixture
def calls(target, on_path, monkeypatch):
    """The example's path is installed, and this list has the shape of each `q` that it is given."""
    on_path(target)
    module, shapes = importlib.import_module("perceive_graph_numpy"), []
    path = module.path
    monkeypatch.setattr(module, "path", lambda q, *rest: shapes.append(q.shape) or path(q, *rest))
    return shapes


def test_a_plug_in_serves_attend_and_compiled_graphs_with_one_forward_call(calls, batch):
    attend = partial(pg.attend, batch=batch, backend="textbook")
    for run in attend, torch.compile(attend, fullgraph=True, backend="aot_eager"):
        calls.clear()
        assert_right(run, mask_of(batch), tensors(2, 6, 6))
        assert len(calls) == 2  # one without gradients, and one with
    with pytest.raises(pg.BindError, match="'textbook' path takes no softcap"):
        attend(*tensors(2, 6, 6)[:3], softcap=1.0)


def test_a_plug_in_serves_the_cache(calls, batch):
    cache, x = pg.KeyCache(), torch.randn(2, 1, 6, 4)
    steps = [
        cache.attend(*[x[:, :, new]] * 3, batch, "textbook", layer=0, queries=new)
        for new in (slice(5), slice(5, 6))
    ]
    torch.testing.assert_close(torch.cat(steps, dim=2), pg.attend(x, x, x, batch))
    assert len(calls) == 2


def test_a_plug_in_serves_a_shard_with_or_without_a_graph(calls, batch, tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        shard = Shard(batch)
        *qkv, _ = tensors(2, 6, 6)
        scores = {"softcap": 2.0, "bias": torch.randn(6, 6), "sinks": torch.randn(4)}
        for attend in shard.attend, torch.compile(shard.attend, backend="aot_eager"):
            assert_right(partial(attend, backend="textbook"), mask_of(batch), tensors(2, 6, 6))
            torch.testing.assert_close(attend(*qkv, **scores), pg.attend(*qkv, batch, **scores))
    finally:
        torch.distributed.destroy_process_group()
    assert len(calls) == 4


def test_a_plug_in_serves_a_model(calls):
    model, spec = tiny("llama"), pg.load("prefix_lm")
    logits = []
    for backend in "textbook", "dense":
        masked = MaskedModel(model, spec, backend=backend)
        logits.append(
            masked(**masked.collate(prefix=[[1, 2, 3], [4]], suffix=[[5], [6, 7]])).logits
        )
    torch.testing.assert_close(*logits)
    assert len(calls) == model.config.num_hidden_layers


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (None, "ModuleNotFoundError: No module named 'faulty'"),
        ("import a_missing_library", "No module named 'a_missing_library'"),
        ("raise SystemExit('no accelerator')", "SystemExit: no accelerator"),
        ("def broken(:", "SyntaxError"),
        ("other = 1", "has no attribute 'build'"),
        ("build = 1", "is not a function"),
    ],
)
def test_a_broken_plug_in_fails_only_when_used(plug_in, batch, source, reason):
    plug_in("faulty", "mine = faulty:build", source)
    assert "mine" in pg.backend_names()
    assert pg.dense(batch).shape == (2, 1, 6, 6)
    with pytest.raises(pg.BindError, match=rf"'mine' \(faulty:build, from faulty\).*{reason}"):
        pg.lower(batch, "mine")


def test_malformed_entry_points_spoil_no_other_back_end(plug_in, batch):
    plug_in("garbled", "mine garbled")
    assert pg.dense(batch).shape == (2, 1, 6, 6)
    with pytest.raises(pg.BindError, match="entry points of garbled are unreadable"):
        pg.lower(batch, "mine")


def test_a_missing_back_end_is_named_with_the_nearest(batch):
    with pytest.raises(pg.BindError, match="unknown back end 'dens'; did you mean 'dense'"):
        pg.lower(batch, "dens")


def test_a_built_in_keeps_its_name(plug_in, batch):
    expected = pg.dense(batch)
    plug_in("rival", "dense = rival:build", "def build(batch, **options): return None")
    with pytest.warns(UserWarning, match="'dense' is a built-in back end; ignoring rival:build"):
        assert torch.equal(pg.dense(batch), expected)
    assert "rival" not in sys.modules


def test_two_plug_ins_cannot_share_a_name(plug_in, batch):
    for package in "first", "second":
        plug_in(package, f"mine = {package}:build", "def build(batch): return 1")
    with pytest.raises(pg.BindError, match=r"ambiguous: first:build.* or second:build"):
        pg.lower(batch, "mine")


def test_flex_and_attention_conform():
    def by_mask_mod(mask, batch):
        size, queries, keys = batch.visibility.shape
        if not keys:
            return torch.zeros(size, *mask.seq_lengths, dtype=torch.bool)
        return create_mask(mask.mask_mod, size, 1, queries, keys, device="cpu")

    assert check_backend("flex", by_mask_mod, block_size=16)
    assert check_backend("attention", attended_keys, blind_padding=True)


def tiled(visibility):
    return visibility.tile(slice(None), slice(None))


def with_lanes(change):
    def build(batch):
        visibility = batch.visibility
        return tiled(replace(visibility, lanes=tuple(map(change, visibility.lanes))))

    return build


def scribbling(batch):
    mask = tiled(batch.visibility)
    for lane in batch.visibility.lanes:
        lane.wants[:] = 0
    return mask


def first_items(lane):
    return lane.map(lambda column: column[:1], lambda column: column)


WRONG = {
    "no bands": (with_lanes(lambda lane: lane._replace(bands=())), "bands.*sees a hidden key"),
    "one key too far": (with_lanes(lambda lane: lane._replace(stop=lane.stop + 1)), "hidden"),
    "no start": (with_lanes(lambda lane: lane._replace(start=lane.start * 0)), "packed"),
    "visible padding": (with_lanes(lambda lane: lane._replace(bits=lane.bits | 1)), "padding"),
    "few bits": (with_lanes(lambda lane: lane._replace(bits=lane.bits & 0xFFFF)), "many key sets"),
    "int8 columns": (with_lanes(lambda lane: lane._replace(stop=lane.stop.astype("i1"))), "long"),
    "first item only": (with_lanes(first_items), "packed"),
    "no self edges": (lambda b: tiled(replace(b.visibility, own=b.visibility.own - 999)), "misses"),
    "always a diagonal": (
        lambda b: tiled(b.visibility) | np.eye(*b.visibility.shape[1:], dtype=bool),
        "rectangle",
    ),
    "additive": (lambda b: pg.dense(b, dtype=torch.float32), "expected bool"),
    "writes to the batch": (scribbling, "changed the batch"),
    "raises": (lambda batch: 1 / 0, "causal, one item: ZeroDivisionError"),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_back_end_fails(fault):
    build, message = WRONG[fault]
    with pytest.raises(AssertionError, match=message):
        check_backend(build)


def test_attention_that_only_dampens_hidden_keys_fails():
    def dampening(batch):
        return lambda q, k, v: scaled_dot_product_attention(q, k, v, ~pg.dense(batch) * -30.0)

    with pytest.raises(AssertionError, match="equal share"):
        check_backend(dampening, attended_keys)


WRONG_PATHS = {
    "misses a visible key": lambda q, k, v, batch, scores: (q, k, v * 0, batch, scores),
    "dq is off": lambda q, k, v, batch, scores: (q.detach() + q * 0, k, v, batch, scores),
    "the output is off": lambda q, k, v, batch, scores: (q, k, v, batch, Scores(scores.scale)),
}


@pytest.mark.parametrize("message", WRONG_PATHS)
def test_a_wrong_path_fails(message):
    def path(*arguments):
        return attention_path("dense")(*WRONG_PATHS[message](*arguments))

    with pytest.raises(AssertionError, match=message):
        check_attention(path, softcap=True)


def dense_with(**fields):
    return lambda *given: attention_path("dense")(*given[:4], given[4]._replace(**fields))


def reseeding(*given):
    torch.manual_seed(0)
    return dense_with()(*given)


def leaking(q, k, v, batch, scores):
    keys = torch.tensor(batch.visibility.valid_keys)[:, None, :, None]
    return dense_with()(q, k, v, batch, scores) + 0 * v.where(keys, 0).sum()


def seeded_by_the_call():
    seeds = iter(range(10**6))
    return lambda *given: dense_with(seed=next(seeds))(*given)


BROKEN_PROMISES = {
    "not multiplied by `scores.scale`": dense_with(scale=0.125),
    "has the dtype torch.float64": lambda *given: dense_with()(*given).double(),
    "nan in a valid key reaches a row": leaking,
    "drops 0% of the weights": dense_with(dropout_p=0.0),
    "does not divide": lambda *given: dense_with()(*given) * (1 - given[4].dropout_p),
    "another seed drops the same": dense_with(seed=1),
    "the same seed drops other": seeded_by_the_call(),
    "touches the global generator": reseeding,
}


@pytest.fixture
def causal_cases(monkeypatch):
    monkeypatch.setattr(conformance, "_SPECS", {"causal": conformance._SPECS["causal"]})


@pytest.mark.parametrize("message", BROKEN_PROMISES)
def test_a_path_that_breaks_a_promise_fails(message, causal_cases):
    with pytest.raises(AssertionError, match=message):
        check_attention(BROKEN_PROMISES[message], dropout=True)


@pytest.mark.parametrize("path", ["dense", "sdpa", "fused"])
def test_built_in_paths_keep_the_promises(path, causal_cases):
    assert check_attention(path, dropout=True) == 8
