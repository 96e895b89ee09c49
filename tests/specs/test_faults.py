"""Faults that hand-written masks have shipped with. Each cannot happen here, or is caught."""

import pytest
import torch

import perceive_graph as pg


def with_rule(name, rule):
    return pg.loads(f"extends: {name}\nrules:\n  - {rule}")


def refuted(spec):
    return {
        result.name for result in spec.check(warnings=False).results if result.verdict == "refuted"
    }


def faults(batch, mask, layer=None):
    """What an audit finds in a hand-written mask that all items share."""
    audit = pg.audit(batch, mask.expand(batch.shape[0], 1, -1, -1), layer=layer)
    return {(mismatch.kind, mismatch.key) for mismatch in audit.mismatches}


def test_an_observation_that_sees_a_readout_is_caught():
    spec = with_rule("readouts", "observation[i] sees readout[i-1] where query.offset == 0")
    assert refuted(spec) == {"passive_readouts"}
    with pytest.raises(pg.BindError, match="passive_readouts"):
        spec.bind(task=1, observation=[2, 2], readout=[1, 1])


def test_images_that_see_later_images_are_caught():
    assert "no_later_image" in refuted(with_rule("bidirectional_images", "image sees image"))


def test_left_padding_moves_no_chunk():
    spec = pg.load("chunked", chunk=4)
    plain = pg.dense(spec.bind(text=9), layer="local")
    for pad in range(1, 5):
        batch = spec.bind(text=pg.from_lengths([9], 9 + pad, padding="left"))
        assert torch.equal(pg.dense(batch, layer="local")[..., pad:, pad:], plain)
    chunk = torch.arange(10) // 4
    by_column = (chunk[:, None] == chunk).tril() & (torch.arange(10) > 0)
    batch = spec.bind(text=pg.from_lengths([9], 10, padding="left"))
    assert faults(batch, by_column, "local") == {("extra", "text"), ("missing", "text")}


def test_padding_is_hidden_in_training_as_in_inference():
    spec, prefix = pg.load("prefix_lm"), pg.from_lengths([4, 2], padding="left")
    training = pg.dense(spec.bind(prefix=prefix, suffix=3))
    assert not training[1, 0, 2:, :2].any()
    unpadded = pg.dense(spec.bind(prefix=4, suffix=3))[0, 0]
    assert faults(spec.bind(prefix=prefix, suffix=3), unpadded) == {("extra", "padding")}
    for step in 1, 2, 3:
        row = pg.decode_mask(spec.bind(prefix=prefix, suffix=step))
        assert torch.equal(row[:, :, 0], training[:, :, 3 + step, : 4 + step])


@pytest.mark.parametrize(
    ("rule", "check"),
    [
        ("draft sees context where key.pos <= query.anchor", "targets_hidden"),
        ("draft[i] sees draft[<i]", "drafts_apart"),
    ],
)
def test_drafts_that_see_their_targets_are_caught(rule, check):
    assert refuted(with_rule("anchored_drafts", rule)) == {check}


def test_no_rule_joins_packed_documents():
    document = pg.documents(cu_seqlens=[0, 3, 4, 6])
    spec = pg.loads("layout: [text]\nrules: [all sees all]")
    batch = spec.bind_tokens(document * 0, document=document)
    assert torch.equal(pg.dense(batch)[0, 0], document == document.T)
    assert faults(batch, torch.ones(6, 6).bool()) == {("extra", "another document")}


@pytest.mark.parametrize("runs_on", [False, True])
def test_mrope_positions_restart_in_each_document(runs_on):
    spec = pg.loads("layout: [prompt: {positions: given}, answer]")
    prompt = torch.tensor([[0, 1, 1, 1, 1], [0, 1, 1, 2, 2], [0, 1, 2, 1, 2]])[:, None]
    alone = pg.positions(spec.bind(prompt=5, answer=2), prompt=prompt)
    segment, document = torch.tensor([([0] * 5 + [1] * 2) * 3]), torch.arange(21)[None] // 7
    given = alone.repeat(1, 1, 3) + runs_on * document * (alone.max() + 1)
    found = pg.positions(spec.bind_tokens(segment, document=document), prompt=given)
    assert torch.equal(found, alone.repeat(1, 1, 3))


def test_a_cache_trim_that_drops_visible_keys_is_caught():
    keeps_only_the_window = "text never sees text where key.pos <= query.pos - window"
    spec = pg.loads(f"extends: attention_sinks\nchecks:\n  trim: {keeps_only_the_window}")
    assert refuted(spec) == {"trim"}
