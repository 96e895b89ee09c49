"""Each way into a MaskedModel's layers applies the spec or raises."""

import copy
import inspect
import pickle
import threading

import peft
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import perceive_graph as pg
from perceive_graph.models import MaskedModel
from tests.models.tiny import tiny

SPEC = pg.load("sliding_window", window=2)
IDS = torch.arange(3, 15).view(2, 6)
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def windowed(model):
    distance = torch.arange(6)[:, None] - torch.arange(6)
    mask = torch.where((distance >= 0) & (distance < 2), 0.0, -torch.inf).expand(2, 1, 6, 6)
    return model(IDS, attention_mask=mask).logits


def by_backbone(masked):
    return masked.lm_head(masked.base_model(IDS).last_hidden_state)


def by_replaced_forward(masked):
    masked.forward = lambda ids: masked.lm_head(masked.get_decoder()(input_ids=ids)[0])
    return masked(IDS)


def in_another_thread(masked):
    found = []
    thread = threading.Thread(target=lambda: found.append(by_backbone(masked)))
    thread.start()
    thread.join()
    return found[0]


def with_lora(masked):
    return peft.get_peft_model(masked, peft.LoraConfig(task_type="CAUSAL_LM"))(IDS).logits


ROUTES = [
    by_backbone,
    by_replaced_forward,
    in_another_thread,
    with_lora,
    lambda masked: masked(IDS, return_dict=False)[0],
    lambda masked: masked.model(IDS).logits,
    lambda masked: masked.model.forward(IDS).logits,
    lambda masked: masked(inputs_embeds=masked.get_input_embeddings()(IDS)).logits,
    lambda masked: copy.deepcopy(masked)(IDS).logits,
    lambda masked: copy.deepcopy(masked.model)(IDS).logits,
    lambda masked: pickle.loads(pickle.dumps(masked))(IDS).logits,
    lambda masked: torch.compile(masked, backend="eager")(IDS).logits,
    lambda masked: masked.model.generate(IDS, max_new_tokens=1, use_cache=False, **KEEP).logits[0],
]
KEEP = {"output_logits": True, "return_dict_in_generate": True}


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_applies_the_spec(route):
    model = tiny("llama")
    found, expected = route(MaskedModel(model, SPEC)), windowed(model)
    assert (expected - model(IDS).logits).abs().max() > 0.1
    assert_close(found, expected if found.ndim == 3 else expected[:, -1], **CLOSE)


def switched(masked):
    masked.config._attn_implementation = "sdpa"
    masked(IDS)


def one_layer(masked):
    states = masked.get_input_embeddings()(IDS)
    rope = masked.base_model.rotary_emb(states, torch.arange(6)[None])
    masked.base_model.layers[0](states, position_embeddings=rope)


@pytest.mark.parametrize(
    ("route", "reason"),
    [
        (switched, "would lose the spec"),
        (one_layer, "did not get the spec's mask"),
        (lambda masked: masked.base_model.forward(IDS), "did not get the spec's mask"),
        (lambda masked: masked.set_attn_implementation("eager"), "would lose the spec"),
        (lambda masked: masked.model.generate(IDS, max_new_tokens=2), "a cache of their own"),
    ],
)
def test_any_other_route_raises(route, reason):
    with pytest.raises(pg.BindError, match=reason):
        route(MaskedModel(tiny("llama"), SPEC))


def test_a_forward_that_was_bound_to_the_plain_model_is_refused():
    model = tiny("llama")
    own = model.forward
    model.forward = lambda *args, **keywords: own(*args, **keywords)
    with pytest.raises(pg.BindError, match="did not call the model's decoder"):
        MaskedModel(model, SPEC)(IDS)


def test_the_plain_model_stays_plain_while_the_other_runs():
    model, found = tiny("llama"), []
    expected, masked = model(IDS).logits, MaskedModel(model, SPEC)
    masked.base_model.norm.register_forward_hook(lambda *_: found.append(model(IDS).logits))
    assert_close(masked(IDS).logits, windowed(model), **CLOSE)
    assert found[0].equal(expected)
    assert {*masked.parameters()} == {*model.parameters()}


def test_an_interrupted_call_leaves_nothing_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = tiny("llama")
    masked = MaskedModel(model, SPEC)
    with masked.model.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        masked(IDS, attention_mask=IDS > 4)
    assert_close(by_backbone(masked), windowed(model), **CLOSE)


def test_a_model_under_one_spec_can_be_put_under_another():
    model = tiny("llama")
    masked = MaskedModel(model, SPEC)
    for each in masked, masked.model:
        assert_close(MaskedModel(each, pg.load("causal"))(IDS).logits, model(IDS).logits, **CLOSE)
    assert_close(masked(IDS).logits, windowed(model), **CLOSE)


def test_a_copy_has_weights_and_latents_of_its_own():
    masked = MaskedModel(tiny("llama"), pg.load("gist"), {"gist": 2})
    inputs, copied = masked.collate(prompt=[[3, 4]], output=[[5]]), copy.deepcopy(masked)
    expected = masked(**inputs).logits
    with torch.no_grad():
        for parameter in masked.parameters():
            parameter.mul_(2)
    assert copied(**inputs).logits.equal(expected)


@pytest.mark.parametrize("kind", ["llama", "qwen3-vl"])
def test_a_model_loaded_with_the_same_attention_takes_the_spec_and_the_latents(kind, tmp_path):
    model = tiny(kind)
    model.save_pretrained(tmp_path)
    masked = MaskedModel(model, pg.load("gist"), {"gist": 2})
    inputs = masked.collate(prompt=[[3, 4]], output=[[5]])
    expected = masked(**inputs).logits
    attention = masked.config._attn_implementation
    reference = type(model).from_pretrained(tmp_path, attn_implementation=attention)
    masked.latents["gist"].data.zero_()
    assert_close(reference(inputs["input_ids"], batch=inputs["batch"]).logits, expected)
    assert [p.shape for p in reference.parameters()] == [p.shape for p in masked.parameters()]


def test_frameworks_find_what_they_look_for(tmp_path):
    model = tiny("qwen3-vl")
    model.hf_device_map = {"model": 0, "lm_head": 1}
    masked = MaskedModel(model, SPEC)
    assert isinstance(masked, hf.PreTrainedModel)
    assert {"image_grid_thw", "labels", "batch"} < {*inspect.signature(masked.forward).parameters}
    assert masked._no_split_modules == model._no_split_modules
    assert hf.Trainer(masked, hf.TrainingArguments(tmp_path, use_cpu=True)).is_model_parallel
