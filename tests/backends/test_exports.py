import inspect
import runpy
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.pallas.ops.tpu.splash_attention import make_splash_mha_single_device

import perceive_graph as pg
from benchmarks.library import CASES, HARD_CASES
from perceive_graph.backends.exports.cudnn import endpoint_table
from perceive_graph.backends.exports.magi import slices
from perceive_graph.backends.exports.splash import IntervalMask
from perceive_graph.conformance import check_backend
from perceive_graph.plugins import Band, Lane, Visibility, limits
from tests.support.block_lists import HEADED, look_think
from tests.support.exports import read_cudnn, read_magi, read_splash

STRIDED = "{layout: [a], rules: [a sees a where key.pos % 2 == query.pos % 2]}"


def test_cudnn_conforms():
    def read(mask_func, batch):
        return read_cudnn(mask_func, batch.heads(3)[0].visibility.shape)

    assert check_backend("cudnn", read, blind_padding=True, heads=3)


def test_magi_conforms():
    def read(found, batch):
        return read_magi(found, batch.visibility.shape)

    assert check_backend("magi", read, blind_padding=True)


def test_splash_conforms():
    def read(mask, batch):
        kinds = batch.heads(2)
        assert mask.shape[0] == 2
        return read_splash(mask, kinds[0].visibility.shape)[:, : len(kinds)]

    assert check_backend("splash", read, blind_padding=True, heads=2)


@pytest.mark.parametrize("name", CASES | HARD_CASES)
def test_bundled_specs_equal_their_masks_by_hand(name):
    case = (CASES | HARD_CASES)[name]
    data = case.draw(2, 400, np.random.default_rng(0))
    batch, shape = case.bind(data), (2, 400, 400)
    item, query, key = map(torch.from_numpy, np.indices(shape, sparse=True))
    expected = (case.mask_mod(data)(item, 0, query, key) & data["valid"][:, :, None]).numpy()
    assert np.array_equal(read_cudnn(pg.lower(batch, "cudnn"), shape)[:, 0], expected)
    assert np.array_equal(read_magi(pg.lower(batch, "magi"), shape), expected)
    assert np.array_equal(read_splash(pg.lower(batch, "splash"), shape)[:, 0], expected)


def crossing_bounds(seed, length=24):
    """Lanes whose bounds and values stand or rise for long, so that they cross in every way."""
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, 3))

    def column(most, rises=True):
        cuts = np.sort([0, *rng.integers(length, size=rng.integers(3)), length])
        steps = rng.integers(1 + rises, size=3)
        parts = [
            rng.integers(most + 1) + step * (np.arange(n) - rng.integers(n + 1))
            for n, step in zip(np.diff(cuts), steps, strict=False)
        ]
        return np.concatenate(parts).clip(0, most).astype(np.int32)[None]

    def lane():
        bounds = np.sort([column(length), column(length)], axis=0)
        bits = np.concatenate([column(3, rises=False) for _ in range(size)])
        bands = [
            Band(column(16), *np.sort([column(17), column(17)], axis=0))
            for _ in range(rng.choice([0, 0, 1, 1, 2]))
        ]
        return Lane(*bounds, column(3, rises=False) | 1, bits, tuple(bands))

    lanes, valid = tuple(lane() for _ in range(rng.integers(1, 4))), np.ones((size, length), bool)
    return Visibility((size, length, length), lanes, column(length) - 1, valid, valid)


def assert_exports_equal_the_tile(mask):
    expected = mask.tile(slice(None), slice(None))
    table = torch.from_numpy(endpoint_table([mask]))
    assert np.array_equal(read_cudnn(table, mask.shape)[:, 0], expected)
    found = slices(SimpleNamespace(visibility=mask, device="cpu"))
    assert np.array_equal(read_magi(found, mask.shape), expected)
    assert np.array_equal(IntervalMask(mask)[3:20, 5:22], expected[0, 3:20, 5:22])


def test_bounds_that_cross():
    for seed in range(250):
        assert_exports_equal_the_tile(crossing_bounds(seed))


def test_plain_masks_take_the_fewest_endpoints_and_slices():
    causal, window = pg.load("causal").bind(text=5), pg.load("sliding_window", window=3)
    assert pg.lower(causal, "cudnn").tolist() == [[[1, 2, 3, 4, 5]]]
    assert [each.tolist() for each in pg.lower(causal, "magi").values()] == [[[0, 5]]] * 2 + [[1]]
    assert pg.lower(window.bind(text=99), "cudnn").shape == (1, 3, 99)
    assert pg.lower(window.bind(text=99), "magi")["attn_type_map"].tolist() == [1, 3]


@pytest.mark.parametrize("pairs", [1, 4, 64])
@pytest.mark.parametrize("scale", [1, 100])
def test_look_think_takes_slices_in_proportion_to_its_spans(pairs, scale):
    batch = look_think(3, 200 * scale, 20 * scale, 30 * scale, pairs=pairs)
    spans = 3 * (3 + 2 * pairs)
    assert len(pg.lower(batch, "magi")["q_ranges"]) <= 3 * spans


def test_magi_has_slices_for_each_kind_of_head():
    batch = pg.loads(HEADED).bind(text=100)
    with pytest.raises(pg.BindError, match="head"):
        pg.lower(batch, "magi")
    assert [len(each["q_ranges"]) for each in pg.lower(batch, "magi", heads=3)] == [1, 2, 1]


def test_results_are_on_the_batch_device_and_can_be_saved(tmp_path):
    batch = look_think(2, 30, 4, 6)
    assert pg.lower(batch.to("meta"), "cudnn").is_meta
    assert all(each.is_meta for each in pg.lower(batch.to("meta"), "magi").values())
    masks = {name: pg.lower(batch, name) for name in ("cudnn", "magi")}
    pg.save_masks(masks, tmp_path / "masks.pt")
    torch.testing.assert_close(pg.load_masks(tmp_path / "masks.pt"), masks)


@pytest.mark.parametrize("backend", ["cudnn", "magi", "splash"])
def test_scattered_keys_are_refused_before_they_are_listed(backend):
    with pytest.raises(pg.BindError, match="too scattered"):
        pg.lower(pg.loads(STRIDED).bind(a=100_000), backend)


def test_a_huge_mask_func_is_refused(monkeypatch):
    batch = pg.load("sliding_window", window=3).bind(text=100)
    monkeypatch.setattr(limits, "DENSE_BYTES", 3 * 100 * 4 - 1)
    with pytest.raises(pg.BindError, match="3 endpoints for each query, past the limit of 2"):
        pg.lower(batch, "cudnn")


def test_a_splash_mask_refuses_steps():
    with pytest.raises(pg.BindError, match="no step"):
        pg.lower(pg.load("causal").bind(text=4), "splash")[0, ::2, :]


def test_without_jax_splash_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.ops.tpu.splash_attention", None)
    with pytest.raises(ImportError, match=r"install perceive-graph\[splash\]"):
        runpy.run_path(inspect.getfile(IntervalMask))


@pytest.mark.parametrize(
    ("batch", "heads"),
    [
        (look_think(2, 80, 16, 24, pairs=4), None),
        (pg.loads(HEADED).bind(text=torch.arange(256)[None] < 100), 2),  # a block of padding
    ],
    ids=["LOOK/THINK", "heads"],
)
def test_the_splash_kernel_gives_attention_and_its_gradients(batch, heads):
    size, length = batch.shape
    valid = torch.tensor(batch.heads(heads)[0].visibility.valid)[:, None, :, None]
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad = torch.randn(4, size, 2, length, 128, generator=generator, dtype=torch.float64)
    leaves = [each.requires_grad_() for each in (q / 128**0.5, k, v)]
    scores = (leaves[0] @ k.mT).masked_fill(~pg.dense(batch, heads=heads), -torch.inf)
    out = (scores.softmax(3) @ v) * valid
    expected = out.detach(), *torch.autograd.grad(out, leaves, grad)

    def end_to_end(tensor):
        return jnp.asarray(tensor.detach().transpose(0, 1).flatten(1, 2).float().numpy())

    kernel = make_splash_mha_single_device(pg.lower(batch, "splash", heads=heads), interpret=True)
    out, backward = jax.vjp(
        lambda *qkv: jnp.where(end_to_end(valid), kernel(*qkv), 0), *map(end_to_end, leaves)
    )
    for found, wanted in zip((out, *backward(end_to_end(grad))), expected, strict=True):
        np.testing.assert_allclose(found, end_to_end(wanted), atol=1e-4, rtol=1e-4)
