import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import perceive_graph as pg
from benchmarks.library import CASES, HARD_CASES
from tests.support.attention import assert_right, by_definition, mask_of, tensors, with_gradients
from tests.support.random_specs import random_batch

CAUSAL = "layout: [text]\nrules: [text sees text causally]"
CROSS = "layout: [image, text]\nrules: [text sees image]\nself_edges: false"
LIBRARY = CASES | HARD_CASES
paths = pytest.mark.parametrize("path", ["dense", "sdpa"])


def holed(length=40, size=2):
    """A causal batch with padding in front, inside and behind."""
    valid = torch.ones(size, length, dtype=torch.bool)
    valid[0, :3] = valid[0, 9] = valid[-1, -5:] = False
    return pg.loads(CAUSAL).bind(text=valid)


def drawn(name, length, size=2):
    return LIBRARY[name].bind(LIBRARY[name].draw(size, length, np.random.default_rng(0)))


@pytest.mark.parametrize(("seed", "longest"), [*((n, 3) for n in range(100)), (1, 90), (2, 90)])
def test_equals_the_definition_under_the_oracle_mask(seed, longest):
    batch, mask = random_batch(seed, longest=longest)
    for path in "dense", "sdpa":
        attend = partial(pg.attend, batch=batch, backend=path, scale=0.7)
        assert_right(attend, mask & batch.valid[:, :, None], tensors(*mask.shape), scale=0.7)


@pytest.mark.parametrize("name", LIBRARY)
def test_every_bundled_spec(name):
    batch = drawn(name, 450)
    mask = mask_of(batch)
    for path in "dense", "sdpa":
        attend = partial(pg.attend, batch=batch, backend=path)
        assert_right(attend, mask, tensors(*mask.shape, heads=(2, 1)))


@paths
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrow_dtypes(path, dtype):
    batch = holed(260)
    attend = partial(pg.attend, batch=batch, backend=path)
    assert_right(attend, mask_of(batch), tensors(2, 260, 260, dtype=dtype))


@pytest.mark.parametrize("name", ["causal", "perceive_deliberate", "block_diffusion"])
def test_bfloat16_is_as_exact_as_sdpa(name):
    batch = drawn(name, 450)
    mask = mask_of(batch)
    q, *others = tensors(*mask.shape, width=16, dtype=torch.bfloat16)
    inputs = 16 * q, *others  # scores this large would show it if they were rounded
    exact = with_gradients(partial(by_definition, mask=mask), *(x.double() for x in inputs))
    ours, theirs = (
        with_gradients(partial(pg.attend, batch=batch, backend=path), *inputs)
        for path in ("fused", "dense")
    )
    for found, peer, wanted in zip(ours, theirs, exact, strict=True):
        assert (found - wanted).norm() < 2 * (peer - wanted).norm()


@pytest.mark.parametrize("layout", ["token major", "fused", "odd", "expanded"])
def test_any_strides(layout):
    def stored(tensor):
        if layout == "token major":
            return tensor.transpose(1, 2).contiguous().transpose(1, 2)
        if layout == "expanded":
            return tensor[:1].expand_as(tensor)
        spare = tensor if layout == "fused" else tensor[..., :3]
        return torch.cat([spare, tensor], dim=-1)[..., -8:]

    batch = holed(300)
    inputs = [stored(each) for each in tensors(2, 300, 300)]
    assert_right(partial(pg.attend, batch=batch, backend="sdpa"), mask_of(batch), inputs)


@paths
def test_values_may_have_another_head_size(path):
    batch = pg.load("prefix_lm").bind(prefix=300, suffix=200)
    q, k, v, grad = tensors(1, 500, 500)
    attend = partial(pg.attend, batch=batch, backend=path)
    assert_right(attend, mask_of(batch), [q, k, v[..., :5], grad[..., :5]])


@pytest.mark.parametrize("seed", range(40))
def test_some_rows_against_some_keys(seed):
    batch, mask = random_batch(seed, longest=6)
    generator = torch.Generator().manual_seed(seed)
    size, length = batch.shape
    rows = torch.randint(-1, length, (size, 1 + seed % 4), generator=generator)
    keys = torch.rand(size, length, generator=generator).argsort()[:, : 1 + length // 2]
    keys = keys.sort().values
    keys[0, 1 + length // 3 :] = -1
    padded = torch.nn.functional.pad(mask & batch.valid[:, :, None], (0, 1, 0, 1))
    part = padded[torch.arange(size)[:, None, None], rows[:, :, None], keys[:, None]]
    for path in "auto", "sdpa":
        attend = partial(pg.attend, batch=batch, backend=path, queries=rows, keys=keys)
        assert_right(attend, part, tensors(*part.shape))


@paths
def test_columns_changed_in_place_are_read_again(path):
    batch, rows = holed(), torch.tensor([20])
    for _ in range(2):
        attend = partial(pg.attend, batch=batch, backend=path, queries=rows)
        assert_right(attend, mask_of(batch)[:, rows], tensors(2, 1, 40))
        rows += 7


def test_each_kind_of_layer_has_its_own_mask():
    spec = pg.loads(
        "layout: [text]\nlayers: [near, far]\nrules:\n"
        "- text sees text causally if far\n"
        "- text sees text causally where key.pos > query.pos - 3 if near"
    )
    distance = (torch.arange(20)[:, None] - torch.arange(20))[None]
    batch = spec.bind(text=20)
    for layer, window in (0, 3), (3, 20), ("near", 3):
        attend = partial(pg.attend, batch=batch, layer=layer)
        assert_right(attend, (distance >= 0) & (distance < window), tensors(1, 20, 20))


@paths
@pytest.mark.parametrize("junk", [torch.nan, torch.inf, 3e38])
@pytest.mark.parametrize("where", range(4), ids=["q", "k", "v", "grad"])
def test_what_padding_holds_has_no_effect(path, junk, where):
    batch = holed()
    attend = partial(pg.attend, batch=batch, backend=path)
    inputs = tensors(2, 40, 40, dtype=torch.float32)
    expected = with_gradients(attend, *inputs)
    padding = ~batch.valid[:, None, :, None]
    inputs[where] = inputs[where].masked_fill(padding, junk)
    assert torch.equal(attend(*inputs[:3]), expected[0])
    for found, wanted in zip(with_gradients(attend, *inputs), expected, strict=True):
        assert torch.equal(found, wanted)
        assert not found.masked_select(padding).any()


@paths
@pytest.mark.parametrize("huge", [1e4, 1e30, 3e38, torch.inf, torch.nan])
@pytest.mark.parametrize("length", [40, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hidden_key_has_exactly_no_effect(path, huge, length, dtype):
    attend = partial(pg.attend, batch=holed(length), backend=path)
    q, k, v, grad = tensors(2, length, length, dtype=dtype)
    expected, dq, _, _ = with_gradients(attend, q, k, v, grad)
    k[:, :, 30], v[:, :, 30] = huge, huge
    found, found_dq, _, _ = with_gradients(attend, q, k, v, grad)
    for out in found, attend(q, k, v):
        assert torch.equal(out[:, :, :30], expected[:, :, :30])
        assert not torch.allclose(out[:, :, 30:], expected[:, :, 30:])
    assert torch.equal(found_dq[:, :, :30], dq[:, :, :30])


@paths
def test_a_row_that_sees_nothing_gives_zeros(path):
    batch = pg.loads(CROSS).bind(image=torch.tensor([[1, 1], [0, 0]]), text=3)
    attend = partial(pg.attend, batch=batch, backend=path, queries="text", keys="image")
    for each in with_gradients(attend, *tensors(2, 3, 2)):
        assert each[0].all()
        assert not each[1].any()


@paths
@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 3)])
def test_batches_with_no_tokens(path, shape):
    batch = pg.loads(CAUSAL).bind(text=torch.zeros(shape))
    inputs = tensors(shape[0], shape[1], shape[1])
    found = with_gradients(partial(pg.attend, batch=batch, backend=path), *inputs)
    assert found[0].shape == inputs[0].shape
    assert not any(each.any() for each in found)


@paths
def test_autocast(path):
    batch = holed()

    def attend(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return pg.attend(q, k, v.bfloat16(), batch, path)

    inputs = tensors(2, 40, 40, dtype=torch.float32)
    assert_right(attend, mask_of(batch), inputs, dtype=torch.bfloat16)


@paths
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(path, reentrant):
    attend = partial(pg.attend, batch=holed(), backend=path, dropout_p=0.3)
    *inputs, grad = tensors(2, 40, 40)
    found = []
    for run in attend, partial(checkpoint, attend, use_reentrant=reentrant):
        torch.manual_seed(0)
        leaves = [each.clone().requires_grad_() for each in inputs]
        run(*leaves).backward(grad)
        found.append([each.grad for each in leaves])
    torch.testing.assert_close(*found)


@paths
def test_dropout_drops_weights_and_the_gradients_follow(path):
    batch = holed(260)
    mask = mask_of(batch)[:, None]
    q, k, _, _ = tensors(2, 260, 260, heads=(1, 1))
    identity = torch.eye(260, dtype=torch.float64).expand(2, 1, -1, -1)
    grad = tensors(2, 260, 260, heads=(1, 1), width=260)[3]
    attend = partial(pg.attend, batch=batch, backend=path, dropout_p=0.25)
    found = with_gradients(attend, q, k, identity, grad)
    kept = found[0] != 0
    assert kept.sum() / mask.sum() == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(attend(q, k, identity) != 0, kept)

    def same_drops(q, k, v):
        scores = (q @ k.mT / 8**0.5).masked_fill(~mask, -1e30)
        return (scores.softmax(-1) * (kept & mask).double() / 0.75) @ v

    torch.testing.assert_close(found, with_gradients(same_drops, q, k, identity, grad))


@paths
def test_a_batch_first_used_in_inference_mode_still_trains(path):
    batch, inputs = holed(), tensors(2, 40, 40)
    with torch.inference_mode():
        pg.attend(*inputs[:3], batch, path)
    assert_right(partial(pg.attend, batch=batch, backend=path), mask_of(batch), inputs)


@paths
def test_the_mask_follows_the_tensors_to_their_device(path):
    inputs = [each.to("meta") for each in tensors(2, 300, 300)]
    found = with_gradients(partial(pg.attend, batch=holed(300), backend=path), *inputs)
    assert [each.shape for each in found[1:]] == [each.shape for each in inputs[:3]]
    assert found[0].is_meta


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(2, 4, 39, 8)}, r"'q' must have shape \[2, heads, 40.*queries="),
        ({"v": torch.zeros(2, 40, 8)}, "'v' must have shape"),
        ({"k": torch.zeros(3, 2, 40, 8)}, "2 item.*'k' has 3"),
        ({"q": torch.zeros(2, 3, 40, 8)}, "have 3, 2 and 2"),
        ({"k": torch.zeros(2, 2, 40, 4)}, "head sizes differ"),
        ({"k": torch.zeros(2, 2, 40, 8, device="meta")}, "devices differ"),
        ({"k": torch.zeros(2, 2, 40, 8).half()}, "one floating dtype"),
        ({"k": None}, "'k' must be a tensor"),
        ({"batch": torch.ones(2, 40)}, "'batch' must come from bind"),
        ({"backend": "spda"}, "did you mean 'sdpa'"),
        ({"scale": torch.nan}, "'scale' must be a finite number"),
        ({"dropout_p": 1.5}, "'dropout_p' must be"),
        ({"backend": "flex", "dropout_p": 0.1}, "has no dropout"),
        ({"backend": "flex", "bias": torch.zeros(40)}, "takes no bias"),
        ({"softcap": 0}, "'softcap' must be a finite number above 0"),
        ({"sinks": torch.zeros(2)}, r"'sinks' must have shape \[4\]"),
        ({"sinks": [0.0] * 4}, "'sinks' must be a floating tensor, not list"),
        ({"bias": torch.ones(40, 40).bool()}, "'bias' must be a floating tensor, not torch.bool"),
        ({"bias": torch.zeros(2, 40, 40)}, r"'bias' must broadcast to \[2, 4, 40, 40\]"),
        ({"bias": torch.zeros(40, device="meta")}, "devices differ"),
        ({"queries": [1, 2]}, "give columns as"),
    ],
)
def test_refusals(change, message):
    arguments = dict(zip("qkv", tensors(2, 40, 40, dtype=torch.float32), strict=False))
    with pytest.raises(pg.BindError, match=message):
        pg.attend(**{**arguments, "batch": holed(), **change})


def test_a_batch_that_has_attended_is_freed_without_the_collector():
    batch, x = pg.load("causal").bind(text=torch.tensor([[1, 1, 0]])), torch.randn(1, 1, 3, 4)
    for _ in range(2):
        pg.attend(x, x, x, batch)
    alive = weakref.ref(batch)
    del batch
    assert alive() is None


def test_a_repeated_call_follows_its_own_arguments():
    batch, x = pg.load("causal").bind(text=5), torch.randn(1, 2, 5, 4)
    reference = torch.nn.functional.scaled_dot_product_attention
    for scale, y in [(None, x), (2.0, x), (2.0, x.double()), (2.0, x[:, :1]), (None, x)] * 2:
        expected = reference(y, y, y, is_causal=True, scale=scale)
        torch.testing.assert_close(pg.attend(y, y, y, batch, scale=scale), expected)
    with torch.autocast("cpu"):
        assert pg.attend(x, x, x, batch).dtype == torch.bfloat16
