import dataclasses

import numpy as np
import pytest
import torch

import perceive_graph as pg
from perceive_graph import perceive
from perceive_graph.perceive import PerceiveDeliberateLayout as Layout
from perceive_graph.perceive import build_answer_decode_mask as build_step
from perceive_graph.perceive import build_perceive_deliberate_mask as build_mask
from perceive_graph.perceive import build_perceive_deliberate_positions as build_positions
from tests.data.record_perceive import INPUTS, RECORD, SCENES, VARIANTS, combinations, outputs

LAYOUT = Layout(4, 3, 2, 2)
PROMPT, QUESTION, ANSWER = torch.tensor([[1, 1, 1, 0]] * 2), torch.ones(2, 3), torch.ones(2, 2)
IDS = torch.arange(24).view(3, 2, 4)
ARGUMENTS = {
    "layout": LAYOUT,
    "multimodal_attention_mask": PROMPT,
    "question_attention_mask": QUESTION,
    "answer_input_attention_mask": ANSWER,
}
TRANSITION = {"transition_conditioned": True, "multimodal_visual_mask": PROMPT}
CHAIN = {"local_visual_chain": True, "multimodal_visual_mask": PROMPT}


@pytest.mark.parametrize("scene", range(len(SCENES)))
def test_equals_the_recorded_outputs_under_every_flag(scene):
    with np.load(RECORD) as record:
        recorded = {name[2:]: record[name] for name in record if name.startswith(f"{scene}.")}
    found = outputs(perceive, SCENES[scene], recorded)
    assert found.keys() == recorded.keys() - set(INPUTS)
    for name, ours in found.items():
        if name.startswith("step") and name != "step0":
            recorded[name][..., -1] = True  # the one difference: padding keeps its self edge
        np.testing.assert_array_equal(ours, recorded[name], err_msg=name, strict=True)


@pytest.mark.parametrize("flags", list(combinations(VARIANTS)))
def test_a_decode_row_is_a_row_of_the_full_mask(flags):
    question, answer = torch.tensor([[1, 0, 1], [0, 1, 1]]), torch.tensor([[1, 0], [0, 1]])
    full = build_mask(LAYOUT, PROMPT, question, answer, multimodal_visual_mask=PROMPT, **flags)
    for step in 1, 2:
        row = LAYOUT.answer_start + step - 1
        found = build_step(LAYOUT, question, answer[:, :step], **flags)
        assert torch.equal(found, full[:, :, row : row + 1, : row + 1])


@pytest.mark.parametrize("scene", range(len(SCENES)))
def test_the_spec_itself_gives_the_recorded_positions(scene):
    with np.load(RECORD) as record:
        inputs = {name: record[f"{scene}.{name}"] for name in [*INPUTS, "positions"]}
    ids, expected = inputs.pop("ids"), inputs.pop("positions")
    batch = pg.load("perceive_base", pairs=SCENES[scene][2]).bind(**inputs)
    np.testing.assert_array_equal(pg.positions(batch, prompt=ids), expected)


def test_the_layout_names_its_rows():
    assert (LAYOUT.question_start, LAYOUT.latent_start, LAYOUT.answer_start) == (4, 7, 11)
    assert (LAYOUT.num_latent_tokens, LAYOUT.sequence_length) == (4, 13)
    assert (LAYOUT.question_slice, LAYOUT.answer_slice) == (slice(4, 7), slice(11, 13))
    assert (LAYOUT.look_indices, LAYOUT.think_indices) == ((7, 9), (8, 10))
    assert dataclasses.replace(LAYOUT, answer_input_length=0) == Layout(4, 3, 2)


@pytest.mark.parametrize("sizes", [(0, 1, 1), (1, 0, 1), (1, 1, 0), (1, 1, 1, -1)])
def test_the_layout_refuses_sizes_that_are_too_small(sizes):
    with pytest.raises(ValueError, match="must be at least"):
        Layout(*sizes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"multimodal_attention_mask": PROMPT[0]}, "multimodal_attention_mask must have shape"),
        ({"multimodal_attention_mask": QUESTION}, "multimodal_attention_mask must have shape"),
        ({"question_attention_mask": QUESTION[0]}, "question_attention_mask must have shape"),
        ({"question_attention_mask": QUESTION[:1]}, "question_attention_mask must have shape"),
        ({"answer_input_attention_mask": None}, "answer_input_attention_mask is required"),
        ({"answer_input_attention_mask": QUESTION}, "answer_input_attention_mask must have shape"),
        ({"layout": Layout(4, 3, 2)}, "the layout has no answer"),
        ({"transition_conditioned": True}, "multimodal_visual_mask is required"),
        ({"transition_conditioned": True, "final_pair_only": True}, "visual_mask is required"),
        ({"local_visual_chain": True}, "multimodal_visual_mask is required"),
        (TRANSITION | {"multimodal_visual_mask": QUESTION}, "visual_mask must have shape"),
        (TRANSITION | {"multimodal_visual_mask": PROMPT + 1}, "set on padding"),
        (TRANSITION | {"multimodal_visual_mask": PROMPT + 1, "final_pair_only": True}, "padding"),
        (TRANSITION | {"question_visible_through_pair": 0}, "between 1 and 2"),
        (CHAIN | {"question_visible_through_pair": 3}, "between 1 and 2"),
    ],
)
def test_mask_refusals(changes, cause):
    with pytest.raises(ValueError, match=cause):
        build_mask(**ARGUMENTS | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"multimodal_visual_mask": torch.ones(9)},
        {"question_visible_through_pair": 99},
        {"multimodal_attention_mask": PROMPT * 7},
        {"multimodal_attention_mask": PROMPT.bfloat16() * -0.5},
        {"layout": Layout(*np.array([4, 3, 2, 2]))},
    ],
)
def test_mask_inputs_that_make_no_difference(changes):
    assert torch.equal(build_mask(**ARGUMENTS | changes), build_mask(**ARGUMENTS))


def test_no_answer_is_none_or_any_empty_tensor():
    expected = build_mask(**ARGUMENTS)[..., :11, :11]
    for answer in None, torch.ones(0):
        assert torch.equal(build_mask(Layout(4, 3, 2), PROMPT, QUESTION, answer), expected)


def test_positions_broadcast_masks_and_never_read_the_answer():
    expected = build_positions(LAYOUT, IDS, PROMPT, QUESTION, ANSWER)
    found = build_positions(LAYOUT, IDS.int(), PROMPT, QUESTION[:1], torch.zeros(9))
    assert found.dtype == torch.int64
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: build_positions(LAYOUT, IDS[0], PROMPT, QUESTION, ANSWER), "position_ids must"),
        (lambda: build_positions(LAYOUT, IDS[:2], PROMPT, QUESTION, ANSWER), "position_ids must"),
        (lambda: build_positions(LAYOUT, IDS[..., 1:], PROMPT, QUESTION, ANSWER), "ids must"),
        (lambda: build_positions(LAYOUT, IDS, PROMPT, QUESTION), "is required"),
        (lambda: build_positions(LAYOUT, IDS, QUESTION, QUESTION, ANSWER), "mask must have shape"),
        (lambda: build_step(LAYOUT, QUESTION, ANSWER[0]), "generated_attention_mask must"),
        (lambda: build_step(LAYOUT, PROMPT, ANSWER), "question_attention_mask must"),
    ],
)
def test_position_and_decode_refusals(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
