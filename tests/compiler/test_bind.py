import pickle
import re

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import perceive_graph as pg

SPEC = pg.loads("""
params: {n: 2}
layout:
  - a: {tags: [t]}
  - repeat: n
    of: [b: {min: 1, max: 2}, c: 1]
  - d: {attrs: [x]}
rules: [all sees a.t, d sees d where key.x == query.x]
""")
MASK = torch.tensor([[1, 1, 0], [0, 1, 1]])
INPUTS = {"a": MASK, "t": MASK, "b": [1, MASK], "d": 3, "x": MASK}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"a": MASK[0]}, "'a' must have shape [B, n], not [3]; add an axis"),
        ({"a": MASK[None]}, "'a' must have shape [B, n], not [1, 2, 3]"),
        ({"a": "text"}, "'a' must be a [B, n] tensor, not str"),
        ({"a": 2.5}, "'a' must be a [B, n] tensor, not float"),
        ({"a": None}, "missing input 'a'"),
        ({"t": None}, "missing input 't'"),
        ({"aa": 1}, "unknown input 'aa'; did you mean 'a'?"),
        ({"n": 3}, "'n' is a param; set params with pg.load"),
        ({"d": MASK.to("meta")}, "devices differ: 'a' is on cpu, 'd' on meta"),
        ({"a": MASK.to("meta")}, "'a' is on the meta device"),
        ({"d": MASK[:1]}, "batch sizes differ: 'a' has 2, 'd' has 1"),
        ({"a": MASK * 2}, "'a' must hold only 0 and 1, but item 0 has 2 at token 0"),
        ({"a": MASK / MASK}, "'a' must hold only 0 and 1, but item 0 has nan at token 2"),
        ({"t": 1 - MASK}, "the tag 't' is set on padding: item 0, token 2"),
        ({"t": MASK[:, :2]}, "'t' must have shape [2, 3]"),
        ({"t": {"d": MASK}}, "'t' must have one entry for each of: a"),
        ({"x": MASK.float()}, "'x' must hold integers"),
        ({"x": MASK * 2**62}, "between -2**61 and 2**61"),
        ({"d": -1}, "the length of 'd' must lie between 0 and"),
        ({"d": True}, "the length of 'd' must lie between 0 and"),
        ({"d": 2**28}, "a batch may hold at most"),
        ({"b": MASK}, "'b' has 2 spans, so give a list"),
        ({"b": [1]}, "'b' has 2 span(s), but its list has 1 entries"),
        ({"b": [1, 3]}, "'b[1]' must have 1 to 2 valid tokens, but has 3"),
        ({"c": [1, 0]}, "'c[1]' must have exactly 1 valid tokens, but has 0"),
        ({"c": [1, 0], "unfinished": True}, "'c[1]' must have exactly 1"),
        ({"b": [1], "unfinished": True}, "missing input 'b[1]'"),
    ],
)
def test_refusals(changes, cause):
    with pytest.raises(pg.BindError, match=re.escape(cause)):
        SPEC.bind(**INPUTS | changes)


def test_open_ended_layouts_need_lists_or_labels():
    with pytest.raises(pg.BindError, match="use bind_tokens"):
        pg.load("noised_splits").bind(text=1)
    with pytest.raises(pg.BindError, match="give a list"):
        pg.load("shared_prefix").bind(prompt=1, branch=2)


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.bool,
        torch.Tensor.byte,
        torch.Tensor.half,
        torch.Tensor.bfloat16,
        torch.Tensor.numpy,
        lambda mask: mask.float().requires_grad_(),
        lambda mask: mask.T.contiguous().T,
    ],
)
def test_masks_of_any_type(convert):
    batch = SPEC.bind(**INPUTS | {"a": convert(MASK), "t": convert(MASK)})
    assert torch.equal(pg.dense(batch), pg.dense(SPEC.bind(**INPUTS)))


def test_a_length_is_a_mask_without_padding():
    batch = SPEC.bind(**INPUTS | {"d": torch.ones(2, 3)})
    assert torch.equal(pg.dense(batch), pg.dense(SPEC.bind(**INPUTS | {"d": np.int32(3)})))


@pytest.mark.parametrize(
    ("inputs", "length"),
    [({}, 3), ({"b": [2]}, 6), ({"b": [2], "c": []}, 5), ({"b": [1, 1], "c": [1, 0]}, 6)],
)
def test_an_unfinished_sequence_stops_before_its_first_missing_span(inputs, length):
    assert SPEC.bind(a=MASK, t=MASK, **inputs, unfinished=True).shape == (2, length)
    with pytest.raises(pg.BindError):
        SPEC.bind(a=MASK, t=MASK, **inputs)


def test_a_batch_keeps_nothing_of_its_inputs():
    mask, attr = MASK.bool(), MASK.clone()
    batch = SPEC.bind(**INPUTS | {"a": mask, "t": mask, "x": attr})
    mask.zero_(), attr.zero_()
    assert torch.equal(pg.dense(batch), pg.dense(SPEC.bind(**INPUTS)))


def test_results_go_to_the_device_that_is_asked_for():
    batch = SPEC.bind(**INPUTS)
    for moved in batch.to("meta"), SPEC.bind(**INPUTS, device="meta"):
        results = pg.dense(moved), pg.positions(moved), moved.valid, moved.where("a.t")
        assert all(result.is_meta for result in results)
        assert torch.equal(pg.dense(moved.to("cpu")), pg.dense(batch))


LAYERED = pg.loads("""
layout: [a]
layers: [near: 2, far]
rules: [a sees a causally if far, a sees a where key.pos == query.pos - 1 if near]
""")


def test_layers_by_number_or_kind():
    batch, far = LAYERED.bind(a=4), torch.ones(4, 4).tril().bool()
    for layer in "far", 2, 5:
        assert torch.equal(pg.dense(batch, layer=layer)[0, 0], far)
    for layer in "near", 0, 1, 3:
        assert torch.equal(pg.dense(batch.layer(layer))[0, 0], far.triu(-1))
    assert torch.equal(pg.dense(pg.load("causal").bind(text=4), layer=7)[0, 0], far)


@pytest.mark.parametrize(
    ("layer", "cause"), [(None, "with layer="), ("nearr", "did you mean 'near'"), (-1, "from 0")]
)
def test_layer_refusals(layer, cause):
    with pytest.raises(pg.BindError, match=cause):
        pg.dense(LAYERED.bind(a=4), layer=layer)


def collate(lengths):
    valid = pg.from_lengths(lengths, padding="left")
    packed = pg.documents(cu_seqlens=np.cumsum([0, *lengths]))
    return LAYERED.bind(a=valid), LAYERED.bind_tokens(torch.zeros_like(packed), document=packed)


def test_loader_workers_build_batches():
    lengths = [3, 1, 4, 2, 5, 2]
    loaded = list(DataLoader(lengths, batch_size=2, collate_fn=collate, num_workers=2))
    assert len(loaded) == 3
    for at, batches in enumerate(loaded):
        for theirs, ours in zip(batches, collate(lengths[2 * at : 2 * at + 2]), strict=True):
            assert torch.equal(pg.dense(theirs, layer="near"), pg.dense(ours, layer="near"))
            assert torch.equal(pg.positions(theirs), pg.positions(ours))


def test_unpickled_batches_share_one_instance():
    batch = SPEC.bind(**INPUTS)
    first, second = (pickle.loads(pickle.dumps(batch)) for _ in range(2))
    assert first.instance is second.instance
    assert torch.equal(pg.dense(first, queries="d"), pg.dense(batch, queries="d"))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda spec: spec.bind(text=torch.eye(2).to_sparse()), "'text' must be a dense tensor"),
        (lambda spec: spec.bind(text=torch.eye(2).to(torch.float8_e5m2)), "'text' has the dtype"),
        (lambda spec: spec.bind(text=2, device="nope"), "'nope' is no device"),
        (lambda spec: spec.bind(text=2).to("nope"), "'nope' is no device"),
        (lambda spec: spec.bind(text=2).select(slice(None, None, 0)), "no step of 0"),
        (lambda spec: spec.bind(text=2).select(slice(1.5, 3)), "must hold integers"),
        (lambda spec: spec.bind(text=2).select(torch.ones(1).byte()), "int32 or int64"),
        (lambda spec: spec.bind(text=2).select(torch.arange(2).to_sparse()), "a dense tensor"),
        (lambda spec: pg.dense(spec.bind(text=2), dtype=torch.float8_e8m0fnu), "cannot hide"),
    ],
)
def test_odd_arguments_are_refused_with_their_cause(call, cause):
    with pytest.raises(pg.BindError, match=cause):
        call(pg.load("causal"))
