import re

import pytest
import torch

import perceive_graph as pg


def ids(*rows):
    return torch.tensor([[ord(char) for char in row] for row in rows])


def digits(labels):
    return ["".join("_" if label < 0 else str(label) for label in row) for row in labels.tolist()]


def test_lengths_become_masks():
    assert digits(pg.from_lengths([2, 0, 3]).int()) == ["110", "000", "111"]
    left = pg.from_lengths(torch.tensor([2, 1]), 4, padding="left")
    assert left.dtype == torch.bool
    assert digits(left.int()) == ["0011", "0001"]


def test_documents_from_boundaries():
    bounds = torch.tensor([0, 2, 2, 3, 5], dtype=torch.int32)
    assert digits(pg.documents(cu_seqlens=bounds)) == ["00233"]
    assert digits(pg.documents(cu_seqlens=bounds, shape=(2, 3))) == ["002", "334"]
    valid = torch.tensor([[0, 1, 1, 1], [0, 0, 1, 1]])
    assert pg.documents(cu_seqlens=bounds, valid=valid)[valid == 1].tolist() == [0, 0, 2, 3, 3]


def test_documents_from_position_ids():
    positions = torch.tensor([[0, 1, 0, 0, 1], [2, 3, 4, 2, 3]])
    assert digits(pg.documents(position_ids=positions)) == ["00122", "00011"]
    valid = torch.tensor([[1, 1, 0, 1, 1]])
    assert digits(pg.documents(position_ids=torch.tensor([[0, 1, 0, 2, 0]]), valid=valid)) == [
        "00001"
    ]
    mrope = torch.tensor(
        [[[0, 0, 0, 0, 2, 0, 1]], [[0, 0, 1, 1, 2, 0, 1]], [[0, 1, 0, 1, 2, 0, 1]]]
    )
    assert digits(pg.documents(position_ids=mrope)) == ["0000011"]


def test_delimiters_and_placeholders():
    spec, tokens = pg.load("perceive_deliberate", pairs=2), ids("xii?xLTLTxx", "..i?LTLTx..")
    labels = pg.label_tokens(
        spec,
        tokens,
        starts_at={"question": ord("?")},
        placeholders={"look": ord("L"), "think": [ord("T")]},
        starts_after={"answer": ord("T")},
        valid=tokens != ord("."),
    )
    assert digits(labels.segment) == ["00011232344", "__0123234__"]
    mask = pg.dense(spec.bind_tokens(*labels))
    assert torch.equal(mask[:1], pg.dense(spec.bind(prompt=3, question=2, answer=2)))
    assert torch.equal(mask[1:, :, 2:9, 2:9], pg.dense(spec.bind(prompt=1, question=1, answer=1)))


def test_delimiters_part_spans_that_touch():
    spec = pg.load("bidirectional_images")
    marks = {"starts_at": {"image": ord("<")}, "starts_after": {"text": ord(">")}}
    labels = pg.label_tokens(spec, ids("x<i><i>x"), **marks)
    assert (digits(labels.segment), digits(labels.index)) == (["01111110"], ["00001111"])


def test_each_document_begins_afresh():
    spec, document = pg.load("shared_prefix"), torch.tensor([[0, 0, 0, 0, 1, 1], [0] * 6])
    labels = pg.label_tokens(
        spec, ids("x|x|x|", "xx|x|x"), starts_after={"branch": ord("|")}, document=document
    )
    assert digits(labels.segment) == ["001100", "000111"]
    assert digits(labels.index) == ["000000", "000001"]
    assert digits(pg.positions(spec.bind_tokens(*labels))) == ["012301", "012343"]


def test_text_may_come_before_the_first_segment_of_the_layout():
    spec = pg.load("media_cross_attention")
    labels = pg.label_tokens(spec, ids("xiixix"), first="text", placeholders={"image": ord("i")})
    mask = pg.dense(spec.bind_tokens(*labels), queries="text", keys="image")
    assert digits(mask[0, 0].int()) == ["000", "110", "001"]


def label(**options):
    return pg.label_tokens(pg.load("gist"), ids("abc"), **options)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: pg.from_lengths([1, -1]), "item 1 has -1"),
        (lambda: pg.from_lengths([3], 2), "between 0 and 2, but item 0 has 3"),
        (lambda: pg.from_lengths([1.5]), "must hold integers"),
        (lambda: pg.from_lengths([[1]]), "one dimension"),
        (lambda: pg.from_lengths([2**40]), "at most"),
        (lambda: pg.from_lengths([1], padding="top"), "'left' or 'right'"),
        (pg.documents, "either cu_seqlens or position_ids"),
        (lambda: pg.documents(cu_seqlens=[1, 2]), "start at 0"),
        (lambda: pg.documents(cu_seqlens=[0, 3, 2]), "never decrease"),
        (lambda: pg.documents(cu_seqlens=[0, 5], shape=(1, 4)), "only 4 tokens"),
        (lambda: pg.documents(cu_seqlens=[0, 1, 4], shape=(2, 2)), "item 0, token 1: this doc"),
        (lambda: pg.documents(position_ids=torch.arange(3)), "[B, L] or [axes, B, L]"),
        (lambda: label(starts_at={"gists": 1}), "did you mean 'gist'"),
        (lambda: label(starts_at={"gist": 1, "output": {2, 1}}), "token 1 is listed for both"),
        (lambda: label(valid=torch.ones(1, 2)), "'valid' must have shape [1, 3]"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises(pg.BindError, match=re.escape(cause)):
        call()


CHAT = pg.loads("layout: [system, mix: [user, reply]]")


def test_a_marker_may_be_several_tokens():
    opener, user, reply = 7, 8, 9
    ids = torch.tensor([[opener, 1, user, opener, user, 2, opener, reply, 3, opener], [user] * 10])
    markers = {"user": [[opener, user]], "reply": [[opener, reply]]}
    labels = pg.label_tokens(CHAT, ids, starts_at=markers)
    assert labels.segment.tolist() == [[0, 0, 0, 1, 1, 1, 2, 2, 2, 2], [0] * 10]
    labels = pg.label_tokens(CHAT, ids, starts_after=markers)
    assert labels.segment.tolist() == [[0, 0, 0, 0, 0, 1, 1, 1, 2, 2], [0] * 10]


def test_a_marker_inside_a_longer_one_does_not_count():
    markers = {"user": [[1, 7]], "reply": 7}
    labels = pg.label_tokens(CHAT, torch.tensor([[3, 1, 7, 4, 7]]), starts_at=markers)
    assert labels.segment.tolist() == [[0, 1, 1, 1, 2]]


@pytest.mark.parametrize(
    ("marker", "reason"), [([7, 8], r"write \[\[7, 8\]\]"), ("<user>", "takes token ids")]
)
def test_markers_that_could_be_misread_are_refused(marker, reason):
    with pytest.raises(pg.BindError, match=reason):
        pg.label_tokens(CHAT, torch.tensor([[7, 8]]), starts_at={"user": marker})
