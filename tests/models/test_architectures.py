"""A slice of the sweep, and the conventions that it does not reach."""

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import perceive_graph as pg
from perceive_graph.models import MaskedModel
from tests.models.architectures import build
from tests.models.sweep import CAUSAL, outcome
from tests.models.tiny import ids, tiny

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
WITH_WINDOWS = {
    "causal LM": "gemma2 gpt_oss llama4_text gemma4_text mistral qwen2 olmo3 cohere2 mixtral",
    "masked LM": "modernbert",
    "image-text": "gemma3 llama4 qwen2_5_vl",
}
OTHERS = {
    "causal LM": "roberta opt gpt2 gpt_neox deepseek_v3 whisper",
    "masked LM": "bert xlm-roberta albert distilbert",
    "image-text": "llava idefics3",
}


def cases(listed):
    return [(family, kind) for family, kinds in listed.items() for kind in kinds.split()]


@pytest.mark.parametrize(("family", "kind"), cases(WITH_WINDOWS))
def test_models_with_small_windows_equal_their_own(family, kind):
    result = outcome(family, kind, small_windows=True)
    assert result[0] == "equal", result


@pytest.mark.parametrize(("family", "kind"), cases(OTHERS))
def test_models_equal_their_own(family, kind):
    result = outcome(family, kind, small_windows=False)
    assert result[0] == "equal", result


def test_embeddings_that_read_their_neighbours_are_refused():
    with pytest.raises(pg.BindError, match="not its own"):
        MaskedModel(build("masked LM", "mobilebert"), CAUSAL)


class Shifted(torch.nn.Module):
    def forward(self, states):
        return states + states.roll(1, dims=1)


class Faint(torch.nn.Module):
    def forward(self, states):
        return states + states.roll(-1, dims=1) * (1e-5 if states.dtype == torch.float32 else 0.02)


class ByColumn(torch.nn.Module):
    def forward(self, states):
        return states * (1 + torch.arange(states.shape[1])[:, None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("part", [Shifted, Faint, ByColumn])
def test_the_trial_refuses_a_model_that_no_sweep_has_seen(part, dtype):
    model = tiny("llama").to(dtype)
    MaskedModel(model, CAUSAL)
    model.model.layers[1].post_attention_layernorm = part()
    with pytest.raises(pg.BindError, match=r"not its own|other than attention"):
        MaskedModel(model, CAUSAL)


def test_the_trial_draws_no_random_numbers_and_keeps_the_mode():
    model = tiny("gpt2").train()
    model.transformer.drop.eval()
    before = torch.get_rng_state()
    masked = MaskedModel(model, CAUSAL)
    assert torch.get_rng_state().equal(before)
    assert [m.training for m in masked.model.modules()] == [m.training for m in model.modules()]


def branches(model, spec, prompt, *others):
    """The logits of each branch after the prompt: packed under the spec, and run alone."""
    masked = MaskedModel(model, spec)
    packed = masked(**masked.collate([{"prompt": prompt, "branch": list(others)}])).logits[0]
    alone = [model(torch.tensor([prompt + each])).logits[0, len(prompt) :] for each in others]
    return packed[len(prompt) :], torch.cat(alone)


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt_oss", "llama4_text", "roberta"])
def test_branches_equal_separate_runs(kind):
    model = build("causal LM", kind, small_windows=kind != "roberta")
    rows = [[token + 4 for token in row] for row in ids(3, 6, 2, 5)]
    assert_close(*branches(model, pg.load("shared_prefix"), *rows), **CLOSE)


def adaptive(kind):
    if kind == "dynamic":
        rope = {"rope_type": "dynamic", "factor": 3.0, "rope_theta": 50.0}
        return tiny("llama", max_position_embeddings=8, rope_parameters=rope)
    rope = {"rope_type": "longrope", "rope_theta": 50.0, "original_max_position_embeddings": 8}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    sizes = {"max_position_embeddings": 32, "original_max_position_embeddings": 8}
    return tiny("phi3", rope_parameters=rope, **sizes)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_each_document_sets_its_own_rope(kind):
    rows = ids(14, 5, 8, 9, 11)
    alone = torch.cat([adaptive(kind)(torch.tensor([row])).logits[0] for row in rows])
    masked = MaskedModel(adaptive(kind), CAUSAL)
    positions = torch.cat([torch.arange(len(row)) for row in rows])
    packed = masked(torch.cat([torch.tensor(row) for row in rows])[None], position_ids=positions)
    assert_close(packed.logits[0], alone, **CLOSE)
    ragged = masked.collate(text=rows)
    assert_close(masked(**ragged).logits[ragged["batch"].valid], alone, **CLOSE)


def test_branches_past_the_length_at_which_rope_adapts_are_refused():
    spec = pg.load("shared_prefix")
    assert_close(*branches(adaptive("longrope"), spec, *ids(3, 5, 5, 4)), **CLOSE)
    with pytest.raises(pg.BindError, match="RoPE depends on the length"):
        branches(adaptive("longrope"), spec, *ids(3, 2, 7))


def test_a_stack_that_comes_once_refuses_another_depth():
    spec = pg.loads("layout: [text]\nlayers: {once: [low: 1, high: 1]}\nrules: [text sees text]")
    MaskedModel(tiny("llama", num_hidden_layers=2), spec)
    with pytest.raises(pg.BindError, match="3"):
        MaskedModel(tiny("llama"), spec)


def test_attention_weights_are_the_models_own():
    model = build("causal LM", "gpt_oss", small_windows=True)
    tokens = torch.tensor(ids(9, 9))
    found = MaskedModel(model, CAUSAL)(tokens, output_attentions=True)
    expected = model(tokens, output_attentions=True)
    assert_close(found.attentions, expected.attentions, **CLOSE)
    assert_close(found.logits, expected.logits, **CLOSE)


def test_a_classifier_reads_the_last_real_token():
    config = hf.LlamaConfig(**tiny("llama", pad_token_id=7).config.to_dict())
    model = hf.LlamaForSequenceClassification(config).eval()
    rows, labels = [[9, 10, 11, 12], [13, 14]], torch.tensor([0, 1])
    masked = MaskedModel(model, CAUSAL)
    found = masked(**masked.collate(text=rows) | {"labels": labels})
    alone = torch.cat([model(torch.tensor([row])).logits for row in rows])
    assert_close(found.logits, alone, **CLOSE)
    assert_close(found.loss, torch.nn.functional.cross_entropy(alone, labels))
