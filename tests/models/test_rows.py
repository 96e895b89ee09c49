"""`collate(rows)`: each item comes out as it would alone, whatever stands beside it."""

import numpy as np
import pytest
import torch

import perceive_graph as pg
from perceive_graph.models import MaskedModel
from tests.models.tiny import ids, pictures, tiny

PASSAGES = pg.loads("""
layout:
  - system
  - {repeat: any, of: [passage, summary: 2]}
  - question
  - answer: {generated: true}
rules:
  - all sees system causally
  - passage[i], summary[i] sees passage[i], summary[i] causally
  - question, answer sees summary, question, answer causally
""")
CHAT = pg.loads("""
layout: [system, mix: [user: {attrs: [rank]}, note: 1, reply: {generated: true}]]
rules:
  - all sees all except user causally
  - all sees user causally where key.rank > 0
""")


def test_items_with_different_numbers_of_spans_do_not_affect_each_other():
    masked = MaskedModel(tiny("llama"), PASSAGES, latents="summary")
    rows = [
        {"system": [1], "passage": [[2, 3], [4]], "question": [5], "answer": [6, 7]},
        {"system": torch.tensor([8, 9]), "passage": [np.array([10])], "question": [11]},
        {"system": [], "passage": {"input_ids": [[12], [13, 0]], "attention_mask": [[1], [1, 0]]}},
    ]
    inputs = masked.collate(rows)
    assert inputs["input_ids"].tolist() == [
        [1, 2, 3, 0, 0, 4, 0, 0, 5, 6, 7],
        [8, 9, 10, 0, 0, 11, 0, 0, 0, 0, 0],
        [12, 0, 0, 13, 0, 0, 0, 0, 0, 0, 0],
    ]
    assert inputs["batch"].where("summary").sum(1).tolist() == [4, 2, 4]
    assert (inputs["labels"] >= 0).nonzero().tolist() == [[0, 9], [0, 10]]
    logits = masked(**inputs).logits
    for item, row in enumerate(rows):
        alone = masked(**masked.collate([row])).logits[0]
        torch.testing.assert_close(logits[item, : len(alone)], alone, atol=1e-5, rtol=1e-4)


def test_an_empty_list_is_no_round_at_all():
    masked = MaskedModel(tiny("llama"), PASSAGES, latents="summary")
    assert masked.collate([{"system": [], "passage": [], "question": [5]}])["batch"].shape == (1, 1)


def test_a_row_may_list_its_spans_in_order():
    masked = MaskedModel(tiny("llama"), CHAT, latents=["note"])
    asked = ("user", {"input_ids": [3, 4], "rank": [1, 0]})
    inputs = masked.collate([[("system", [1]), asked, asked, "note", ("reply", [5])], [asked]])
    expected = CHAT.bind_tokens(
        torch.tensor([[0, 1, 1, 1, 1, 2, 3], [1, 1, -1, -1, -1, -1, -1]]),
        index=torch.tensor([[0, 0, 0, 1, 1, 0, 0], [0] * 7]),
        valid=pg.from_lengths([7, 2]),
        rank=torch.tensor([[0, 1, 0, 1, 0, 0, 0], [1, 0, 0, 0, 0, 0, 0]]),
    )
    assert torch.equal(pg.dense(inputs["batch"]), pg.dense(expected))
    assert inputs["batch"].where("user[1]").sum() == 2
    assert masked.generate(**inputs, max_new_tokens=2).shape == (2, 9)


def test_rows_with_pictures_give_what_the_batched_segments_give():
    masked = MaskedModel(tiny("qwen2.5-vl"), pg.load("perceive_deliberate"), ["look", "think"])
    prompt, question, answer = pictures(), ids(2, 3), ids(3, 1)
    patches = prompt["pixel_values"].split([24, 8])
    rows = [
        {
            "prompt": {name: each[[item]] for name, each in prompt.items()}
            | {"pixel_values": patches[item]},
            "question": question[item],
            "answer": answer[item],
        }
        for item in range(2)
    ]
    batched = masked.collate(prompt=prompt, question=question, answer=answer)
    torch.testing.assert_close(masked(**masked.collate(rows)).loss, masked(**batched).loss)


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ({"system": [1]}, "a list with a row"),
        ([[1, 2]], "item 0: a row is a dict"),
        ([{"system": [1]}, {"sytsem": [1]}], "item 1: unknown segment 'sytsem'"),
        ([{"system": {"input_ids": [1], "labels": [-100]}}], "comes with labels"),
        ([{"system": "hello"}], "not text"),
        ([{"system": [1.5]}], "must hold integers"),
        ([{"system": [[1], [2]]}], "has 1 span"),
        ([{"passage": [1]}], "'system' is missing before 'passage'"),
        ([{"system": [1], "summary": [1, 2]}], "latent"),
        ([[("question", [1]), ("system", [1])]], "cannot follow"),
        ([{"system": {"input_ids": [1], "attention_mask": [1, 1]}}], r"shape \[1\]"),
    ],
)
def test_rows_that_do_not_fit(rows, reason):
    with pytest.raises(pg.BindError, match=reason):
        MaskedModel(tiny("llama"), PASSAGES, latents=["summary"]).collate(rows)


def test_a_span_needs_the_attrs_that_rules_read():
    asked = ("user", {"input_ids": [3], "rank": [1]})
    with pytest.raises(pg.BindError, match="item 1: a rule or a fact reads 'rank'"):
        MaskedModel(tiny("llama"), CHAT).collate([[asked], [("user", [3])]])


def test_lists_that_could_run_over_items_or_over_spans_are_refused():
    masked = MaskedModel(tiny("llama"), PASSAGES, latents=["summary"])
    with pytest.raises(pg.BindError, match=r"collate\(rows\)"):
        masked.collate(system=[[1], [1]], passage=[[[10], [11]], [[20], [21]]])
