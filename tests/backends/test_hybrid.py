"""The default path of a GPU: what it asks of the device, and its values on a pretend one."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import perceive_graph as pg
from benchmarks.library import CASES, HARD_CASES
from perceive_graph.backends.planner import pieces
from perceive_graph.backends.planner.hybrid import require_recent_chip
from tests.support.accelerator import (
    FLASH_BACKWARD,
    FLASH_FORWARD,
    READ_BACK,
    UPLOAD,
    Computing,
    Counting,
    on_accelerator,
)
from tests.support.attention import TOLERANCE, by_definition, mask_of, tensors, with_gradients
from tests.support.block_lists import random_rectangle
from tests.support.random_specs import random_batch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Conversion of an array")

ALL_CASES = CASES | HARD_CASES
LOOK_THINK = (
    "perceive_deliberate",
    "transition_conditioned",
    "local_visual_chain",
    "final_pair_only",
)


def library_batch(name, size, length):
    return ALL_CASES[name].bind(ALL_CASES[name].draw(size, length, np.random.default_rng(0)))


def ragged(*lengths):
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def both_kinds():
    """Each item has an unmasked piece and a causal one, if pieces take 4 rows."""
    return pg.load("prefix_lm").bind(prefix=ragged(9, 5, 2), suffix=ragged(6, 8, 3))


def hybrid(batch, **options):
    return lambda q, k, v: pg.attend(q, k, v, batch, "hybrid", **options)


def on_meta(batch, dtype=torch.bfloat16, width=128):
    size, queries, keys = batch.visibility.shape
    shapes = (8, queries), (2, keys), (2, keys), (8, queries)
    return [torch.empty(size, *shape, width, dtype=dtype, device="meta") for shape in shapes]


def work_of(attend, q, k, v, grad):
    """What the forward pass, and then the backward pass, ask of the device."""
    inputs = [each.detach().requires_grad_() for each in (q, k, v)]
    with Counting() as forward:
        out = attend(*inputs)
    with Counting() as backward:
        torch.autograd.grad(out, inputs, grad)
    return forward.done, backward.done


def assert_right(attend, batch, mask, inputs=None, scale=None):
    """Against float64, with NaN in all padding. Gives the work that it took."""
    rows, keys = torch.tensor(batch.visibility.valid), torch.tensor(batch.visibility.valid_keys)
    mask = mask & rows[:, :, None]
    inputs = inputs or tensors(*mask.shape, heads=(2, 1), dtype=torch.float16)
    exact = partial(by_definition, mask=mask, scale=scale)
    expected = with_gradients(exact, *(each.double() for each in inputs))
    for tensor, valid in zip(inputs, (rows, keys, keys, rows), strict=True):
        tensor.masked_fill_(~valid[:, None, :, None], torch.nan)
    device = Computing()
    found = with_gradients(on_accelerator(attend, device), *inputs)
    tolerance = TOLERANCE[inputs[0].dtype]
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs, atol=tolerance, rtol=tolerance)
    assert not found[0].transpose(1, 2)[~mask.any(2)].any()
    assert READ_BACK not in device.done
    return device.done


@pytest.mark.parametrize(("size", "length"), [(4, 4096), (2, 20_000)])
@pytest.mark.parametrize("name", ALL_CASES)
def test_a_layer_takes_few_operations_and_no_transfers(name, size, length):
    batch = library_batch(name, size, length)
    first, _ = work_of(hybrid(batch), *on_meta(batch))
    forward, backward = work_of(hybrid(batch), *on_meta(batch))
    assert first[UPLOAD] <= 4
    assert READ_BACK not in first
    assert not {UPLOAD, READ_BACK} & {*forward, *backward}
    assert 0 < forward.total() + backward.total() <= 30
    assert not {"forward", FLASH_FORWARD} & {*backward}
    assert forward[FLASH_FORWARD] == backward[FLASH_BACKWARD] <= 2


@pytest.mark.parametrize("length", [7, 4096])
def test_plain_causal_attention_is_one_flash_call_and_no_copy(length):
    batch = pg.load("causal").bind(text=length)
    assert work_of(hybrid(batch), *on_meta(batch)) == ({FLASH_FORWARD: 1}, {FLASH_BACKWARD: 1})


@pytest.mark.parametrize("name", ["causal", "prefix_lm", "shared_prefix", "gist", *LOOK_THINK])
def test_most_rows_of_specs_with_long_plain_spans_go_to_flash(name):
    visibility = library_batch(name, 4, 8000).visibility
    rows = sum(len(piece.rows) for piece in pieces.large_pieces(visibility))
    assert rows > 0.75 * visibility.valid.sum()


def test_no_key_is_copied_often():
    found = pieces.large_pieces(library_batch("shared_prefix", 1, 30_000).visibility)
    assert np.bincount(np.concatenate([each.keys for each in found])).max() == pieces.MOST_COPIES


@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({}, {"dtype": torch.float32}),
        ({}, {"width": 20}),
        ({"softcap": 30.0}, {}),
        ({"dropout_p": 0.1}, {}),
        ({"scale": -1.0}, {}),
        ({"sinks": torch.empty(8, device="meta")}, {}),
        ({"bias": torch.empty(1, 8, 1, 2000, device="meta")}, {}),
    ],
)
def test_what_flash_cannot_do_goes_to_our_kernel(options, layout):
    batch = library_batch("prefix_lm", 2, 2000)
    forward, backward = work_of(hybrid(batch, **options), *on_meta(batch, **layout))
    assert forward["forward"] == backward["backward_keys"] == 1
    assert FLASH_FORWARD not in forward
    assert forward.total() + backward.total() <= 6


def test_auto_takes_this_path_and_the_busiest_layer_is_as_documented():
    batch = library_batch("prefix_lm", 4, 4096)
    attend = partial(pg.attend, batch=batch)
    work_of(attend, *on_meta(batch))
    forward, backward = work_of(attend, *on_meta(batch))
    assert (forward[FLASH_FORWARD], forward.total() + backward.total()) == (2, 23)


def test_chips_before_ampere_are_refused(monkeypatch):
    capabilities = (8, 0), (7, 5)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: capabilities[gpu.index])
    require_recent_chip(torch.device("cuda:0"))
    with pytest.raises(pg.BindError, match="needs an Ampere GPU"):
        require_recent_chip(torch.device("cuda:1"))


def test_a_ragged_decode_step_uploads_once_and_copies_nothing():
    step = library_batch("perceive_deliberate", 4, 8000).select(queries=slice(5000, 5001))
    q, k, v, _ = on_meta(step)
    with torch.inference_mode(), Counting() as device:
        for _layer in range(3):
            hybrid(step)(q, k, v)
    assert device.done == {UPLOAD: 1, "forward": 3, "merge_splits": 3}


def cells_of(piece, shape):
    cells = np.zeros(shape, bool)
    for back, row in enumerate(piece.rows[::-1]):
        count = len(piece.keys) - back if piece.kind == "causal" else len(piece.keys)
        assert count > 0
        cells[row, piece.keys[:count]] = True
    return cells[piece.rows]


def test_pieces_are_whole_rows_of_the_oracles_mask(monkeypatch):
    monkeypatch.setattr(pieces, "FEWEST_ROWS", 2)
    kinds = []
    for seed in range(150):
        batch, mask = random_batch(seed, longest=6)
        if seed % 3 == 0:
            batch, mask = random_rectangle(batch, mask, seed // 3)
        untaken = batch.visibility.valid.copy()
        for piece in pieces.large_pieces(batch.visibility):
            assert untaken[piece.item, piece.rows].all(), seed
            untaken[piece.item, piece.rows] = False
            assert len(set(piece.keys)) == len(piece.keys), seed
            assert (cells_of(piece, mask.shape[1:]) == mask[piece.item, piece.rows].numpy()).all()
            kinds.append(piece.kind)
    assert min(kinds.count("causal"), kinds.count("unmasked")) > 20


@pytest.mark.parametrize(
    ("rule", "part", "kind"),
    [
        ("text sees text causally", {}, "causal"),
        ("text sees text causally", {"queries": slice(3, None)}, "causal"),
        ("text sees text causally", {"queries": slice(5, None)}, "unmasked"),
        ("text sees text causally", {"queries": slice(3)}, None),
        ("text sees text causally", {"keys": slice(2, None)}, None),
        ("text sees text", {}, "unmasked"),
        ("text sees text", {"keys": torch.tensor([0, 1, -1])}, None),
        ("text sees text", {"queries": torch.tensor([0, 1, -1])}, None),
        ("text sees text where key.pos < query.pos", {"keys": slice(5)}, None),
        ("text sees text where key.pos % 2 == 0", {}, None),
        ("text sees text causally where key.pos > query.pos - 5", {}, None),
        ("text sees text causally where key.pos % 2 == query.pos % 2", {}, None),
    ],
)
def test_masks_that_are_one_piece_and_some_that_nearly_are(rule, part, kind):
    batch = pg.loads(f"layout: [text]\nrules: [{rule}]").bind(text=ragged(6, 6)).select(**part)
    assert pieces.kind_of_whole(batch.visibility) == kind
    work = assert_right(hybrid(batch), batch, pg.dense(batch)[:, 0])
    assert (FLASH_FORWARD in work) == (kind is not None)


@pytest.mark.parametrize("seed", range(12))
def test_random_specs_equal_the_oracle(seed, monkeypatch):
    monkeypatch.setattr(pieces, "FEWEST_ROWS", 2)
    for attempt in range(100):
        batch, mask = random_batch(f"{seed} {attempt}", longest=5)
        if seed % 3 == 0:
            batch, mask = random_rectangle(batch, mask, 1)
        if pieces.large_pieces(batch.visibility):
            break
    assert assert_right(hybrid(batch), batch, mask)[FLASH_FORWARD]


@pytest.mark.parametrize("batch", [both_kinds(), pg.load("causal").bind(text=ragged(9, 9))])
def test_strides_that_flash_cannot_read(batch, monkeypatch):
    monkeypatch.setattr(pieces, "FEWEST_ROWS", 4)
    q, k, v, grad = tensors(*batch.visibility.shape, dtype=torch.float16)
    inputs = q.mT.contiguous().mT, torch.cat([k, k], 3)[..., 3:11], v, grad.mT.contiguous().mT
    work = assert_right(hybrid(batch, scale=0.7), batch, mask_of(batch), inputs, scale=0.7)
    assert work[FLASH_BACKWARD] == len(
        {each.kind for each in pieces.large_pieces(batch.visibility)}
    )


@pytest.mark.parametrize("kept", [(), ("triton_attention", FLASH_FORWARD)])
def test_selective_checkpointing(kept, monkeypatch):
    def policy(context, operator, *args, **kwargs):
        is_kept = operator.overloadpacket.__name__ in kept
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    monkeypatch.setattr(pieces, "FEWEST_ROWS", 4)
    batch, contexts = both_kinds(), partial(create_selective_checkpoint_contexts, policy)
    attend = partial(checkpoint, hybrid(batch), use_reentrant=False, context_fn=contexts)
    work = assert_right(attend, batch, mask_of(batch))
    assert (work["forward"], work[FLASH_FORWARD]) == ((1, 2) if kept else (2, 4))


def test_a_plan_from_inference_serves_training_and_no_copy_is_kept():
    batch = library_batch("prefix_lm", 2, 4000)
    q, k, v, _ = on_meta(batch)
    with torch.inference_mode():
        hybrid(batch)(q, k, v)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        out = hybrid(batch)(q.requires_grad_(), k, v)
    large = [each for each in saved if each.dtype == q.dtype]
    assert list(map(id, large)) == list(map(id, (q, k, v, out)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["causal", "prefix_lm", "shared_prefix", "perceive_deliberate"])
@pytest.mark.parametrize("size", [1, 2])
def test_on_a_gpu_with_no_synchronization(name, size, dtype):
    batch = library_batch(name, size, 4000)
    mask = mask_of(batch).cuda()
    inputs = [each.cuda() for each in tensors(*mask.shape, width=64, dtype=dtype)]
    expected = with_gradients(partial(by_definition, mask=mask), *(x.double() for x in inputs))
    with_gradients(hybrid(batch), *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = with_gradients(hybrid(batch), *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for ours, theirs in zip(found, expected, strict=True):
        tolerance = TOLERANCE[dtype]
        torch.testing.assert_close(ours.double(), theirs, atol=tolerance, rtol=tolerance)
