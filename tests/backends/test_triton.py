"""The kernels against SDPA in float64: in Triton's interpreter, and on a GPU where there is one."""

import io
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from triton.runtime.errors import OutOfResources

import perceive_graph as pg
from perceive_graph.backends.triton import launches
from perceive_graph.backends.triton.attention import attention, block_sizes
from perceive_graph.backends.triton.kernels import INTERPRETED
from tests.support.block_lists import look_think, random_rectangle
from tests.support.random_specs import random_batch

# NumPy warns of the overflows that the interpreter computes for hidden keys, then discards.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Conversion of an array")

CAUSAL = "layout: [text]\nrules: [text sees text causally]"
STRIDED = """
layout: [text]
rules:
  - text sees text causally where key.pos % 3 == query.pos % 3
  - text sees text where key.pos % 5 < query.pos % 4 and key.pos % 2 == 0
"""
TOLERANCE = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}


DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu)]
if INTERPRETED:
    DEVICES.append("cpu")


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


def inputs(batch, heads=1, key_heads=1, head_size=16, dtype=torch.float32):
    """q, k, v and a gradient for the output."""
    size, queries, keys = batch.visibility.shape
    generator = torch.Generator().manual_seed(0)
    shapes = (heads, queries), (key_heads, keys), (key_heads, keys), (heads, queries)
    drawn = (torch.randn(size, *shape, head_size, generator=generator) for shape in shapes)
    return [tensor.to(batch.device, dtype) for tensor in drawn]


def with_gradients(function, q, k, v, d_out):
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, d_out)


def assert_matches(function, batch, tensors, mask=None, scale=None):
    mask = pg.dense(batch) if mask is None else mask[:, None].to(batch.device)
    mask = mask & torch.tensor(batch.visibility.valid, device=batch.device)[:, None, :, None]
    live = mask.any(dim=-1, keepdim=True)

    def reference(q, k, v):
        sdpa = F.scaled_dot_product_attention
        return sdpa(q, k, v, mask | ~live, scale=scale, enable_gqa=True) * live

    expected = with_gradients(reference, *(tensor.double() for tensor in tensors))
    results = with_gradients(function, *tensors)
    tolerance = TOLERANCE[tensors[0].dtype]
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.dtype == tensors[0].dtype
        torch.testing.assert_close(ours.double(), theirs, atol=tolerance, rtol=tolerance)
    assert not (results[0] * ~live).any()


def over(batch, block_size=32, **options):
    sparsity = pg.sparsity_map(batch, block_size)
    return lambda q, k, v: attention(q, k, v, sparsity, **options)


@pytest.mark.parametrize("seed", range(16))
def test_random_specs_equal_the_oracle(device, seed):
    batch, mask = random_batch(seed, longest=5)
    if seed % 2:
        batch, mask = random_rectangle(batch, mask, seed // 2)
    batch = batch.to(device)
    block = random.Random(seed).choice([32, (16, 32), (32, 16), (24, 20)])
    assert_matches(over(batch, block), batch, inputs(batch), mask)


@pytest.mark.parametrize(
    ("dtype", "head_size"),
    [
        (torch.float32, 32),
        (torch.float32, 96),
        (torch.float16, 64),
        (torch.float16, 80),
        (torch.float16, 256),
        (torch.bfloat16, 128),
    ],
)
def test_dtypes_and_head_sizes_on_their_best_blocks(device, dtype, head_size):
    block = block_sizes(head_size, dtype)
    batch = pg.loads(CAUSAL).bind(text=2 * block[0] + 3).to(device)
    assert_matches(over(batch, block), batch, inputs(batch, head_size=head_size, dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("head_size", [32, 64, 80, 96, 128, 256])
def test_long_batches(dtype, head_size):
    batch = look_think(2, 1500, 200, 600).to("cuda")
    tensors = inputs(batch, 4, 2, head_size, dtype)
    assert_matches(over(batch, block_sizes(head_size, dtype)), batch, tensors)


@pytest.mark.parametrize("block", [16, 48, (7, 40), (64, 9)])
def test_any_block_size(device, block):
    batch = pg.loads(CAUSAL).bind(text=100 if block == 48 else 50).to(device)
    assert_matches(over(batch, block), batch, inputs(batch))


def test_comparisons_that_no_interval_expresses(device):
    batch = pg.loads(STRIDED).bind(text=50).to(device)
    assert sum(len(lane.bands) for lane in batch.visibility.lanes) > 1
    assert_matches(over(batch), batch, inputs(batch))


def test_grouped_heads_strides_and_scale(device):
    batch = look_think(2, 36, 6, 10).to(device)
    q, k, v, d_out = inputs(batch, heads=4, key_heads=2)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    k, v = k.mT.contiguous().mT, torch.stack([v, v], dim=-1)[..., 0]
    tensors = q, k, v, d_out[:1].expand_as(q)
    assert_matches(over(batch, (16, 32), scale=-0.4), batch, tensors, scale=-0.4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_padding_has_exactly_no_effect(device, dtype):
    valid = (torch.arange(70) % 37 != 3)[None]
    batch = pg.loads(CAUSAL).bind(text=valid).to(device)
    tensors = inputs(batch, dtype=dtype)
    before = with_gradients(over(batch), *tensors)
    for tensor in tensors:
        tensor[:, :, ~valid[0]] = torch.nan
    for old, new in zip(before, with_gradients(over(batch), *tensors), strict=True):
        assert torch.equal(old, new)
        assert not new[:, :, ~valid[0]].any()


def test_a_hidden_key_has_no_effect_however_large(device):
    batch = pg.loads(CAUSAL).bind(text=20).to(device)
    q, k, v, _ = inputs(batch)
    before = over(batch)(q, k, v)
    k[:, :, -1] = v[:, :, -1] = torch.finfo(k.dtype).max
    assert torch.equal(over(batch)(q, k, v)[:, :, :-1], before[:, :, :-1])


def test_values_of_another_head_size(device):
    batch = look_think(2, 20, 4, 6).to(device)
    tensors = [*inputs(batch, head_size=24)[:2], *inputs(batch, head_size=8)[2:]]
    assert_matches(over(batch), batch, tensors)


def test_few_rows_split_their_keys_among_programs(device, monkeypatch):
    monkeypatch.setattr(launches, "KEYS_PER_SPLIT", 20)
    batch = look_think(2, 70, 4, 6).select(queries=torch.tensor([3, -1, 40, 80])).to(device)
    mask = pg.dense(batch)[:, 0]
    assert_matches(over(batch, 16), batch, inputs(batch, heads=2), mask)


def test_tiles_shrink_until_they_fit_the_chip(device, monkeypatch):
    run, refused = launches.run, []

    def on_a_small_chip(kernel, grid, arguments, options, device):
        if options["ROWS"].tile * options["COLS"].tile > 32 * 16:
            refused.append(kernel)
            raise OutOfResources(2, 1, "shared memory")
        run(kernel, grid, arguments, options, device)

    monkeypatch.setattr(launches, "run", on_a_small_chip)
    monkeypatch.setattr(launches, "_fitted", {})
    batch = pg.loads(CAUSAL).bind(text=70).to(device)
    tensors = inputs(batch, dtype=torch.float16)
    assert_matches(over(batch, 64), batch, tensors)
    assert len(set(refused)) == 3
    refused.clear()
    over(batch, 64)(*tensors[:3])
    assert not refused


def test_addresses_past_32_bits(device):
    """Only the few pages that hold tokens are ever touched."""
    batch = pg.loads(CAUSAL).bind(text=torch.ones(3, 20)).to(device)
    tensors = inputs(batch, dtype=torch.float16)
    memory = torch.empty(2**31 + 2**20, dtype=torch.float16, device=device)
    for strides in (2**30, 0, 16, 1), (16, 0, 2**31 // 19 + 16, 1):
        tensors[1] = memory.as_strided(tensors[1].shape, strides).copy_(tensors[1].clone())
        assert_matches(over(batch), batch, tensors)


def test_more_programs_than_32_bits_count_are_refused(device, monkeypatch):
    monkeypatch.setattr(launches, "_MOST_COUNTED", 8)
    batch = pg.loads(CAUSAL).bind(text=9).to(device)
    with pytest.raises(pg.BindError, match="use larger blocks"):
        over(batch, 1)(*inputs(batch)[:3])


def test_full_blocks_never_read_the_columns(device):
    batch = pg.loads("layout: [text]\nrules: [text sees text]").bind(text=64).to(device)
    sparsity = pg.sparsity_map(batch, 32)
    sparsity.query_columns.fill_(-1)
    assert_matches(lambda *qkv: attention(*qkv, sparsity), batch, inputs(batch))


def test_a_mask_with_nothing_visible_gives_zeros(device):
    spec = pg.loads("layout: [image, text]\nrules: [text sees image]\nself_edges: false")
    batch = spec.bind(image=0, text=5).to(device)
    for part in batch, batch.select(keys="image"), batch.select(queries="image"):
        assert not any(each.any() for each in with_gradients(over(part), *inputs(part)))


def test_checkpointing(device):
    batch = look_think(1, 20, 4, 6).to(device)
    for reentrant in False, True:
        q, k, v, d_out = inputs(batch)
        expected = with_gradients(over(batch), q, k, v, d_out)
        leaves = [tensor.requires_grad_() for tensor in (q, k, v)]
        checkpoint(over(batch), *leaves, use_reentrant=reentrant).backward(d_out)
        assert all(map(torch.equal, (leaf.grad for leaf in leaves), expected[1:]))


def test_autocast(device):
    batch = look_think(1, 20, 4, 6).to(device)
    q, k, v, _ = inputs(batch)
    with torch.autocast(device, torch.float16):
        out = over(batch)(q, k, v.half())
    assert torch.equal(out, over(batch)(q.half(), k.half(), v.half()))


def test_inside_torch_compile_as_lengths_change(device):
    torch.compiler.reset()
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    for turn, prompt in enumerate([20, 55, 60]):
        batch = look_think(1, prompt, 4, 6).to(device)
        sparsity = pg.sparsity_map(batch, 32)
        with torch.compiler.set_stance("fail_on_recompile" if turn == 2 else "default"):
            assert_matches(lambda *qkv, s=sparsity: compiled(*qkv, s), batch, inputs(batch))


def test_a_saved_map_still_works(device):
    batch = look_think(2, 20, 4, 6).to(device)
    torch.save(pg.sparsity_map(batch, 32), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for sparsity in loaded, loaded._replace(valid_keys=None):  # as older files have it
        assert_matches(lambda *qkv, s=sparsity: attention(*qkv, s), batch, inputs(batch))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: (q[:, :, 1:], k, v), r"'q' must have shape \[1, heads, 9, "),
        (lambda q, k, v: (q, k[..., :8], v), "head sizes differ"),
        (lambda q, k, v: (q[0], k, v), "'q' must have shape"),
        (lambda q, k, v: (q[:, :3], k, v), "have 3, 2 and 2"),
        (lambda q, k, v: (q.half(), k, v), "one floating dtype"),
        (lambda *qkv: (each.double() for each in qkv), "not torch.float64"),
        (lambda *qkv: (each.repeat(1, 1, 1, 17) for each in qkv), "not 272"),
        (lambda q, k, v: (q, k.to("meta"), v), "devices differ"),
        (lambda *qkv: (each.to("meta") for each in qkv), "the map is on cpu"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(change, message):
    batch = pg.loads(CAUSAL).bind(text=9)
    with pytest.raises(pg.BindError, match=message):
        over(batch)(*change(*inputs(batch, 4, 2)[:3]))


def test_the_map_needs_no_triton():
    program = (
        "import sys; sys.modules['triton'] = None; import perceive_graph as pg; "
        f"print(pg.sparsity_map(pg.loads({CAUSAL!r}).bind(text=4), 2).forward.indices.tolist())"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "[0, 0, 1]\n", result.stderr
