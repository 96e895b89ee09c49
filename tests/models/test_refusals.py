import peft
import pytest
import torch
import transformers as hf

import perceive_graph as pg
from perceive_graph.compiler.checks import never
from perceive_graph.compiler.checks.verdicts import Result
from perceive_graph.models import MaskedModel
from tests.models.tiny import ids, padded, pictures, tiny

CAUSAL, GIST = pg.load("causal"), pg.load("gist")
_LINEAR = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "head_dim": 16}


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("qwen3_5_text", _LINEAR, "layer 0 is 'linear_attention'"),
        ("lfm2", {"full_attn_idxs": [0, 2]}, "layer 1 is 'conv'"),
        ("mamba", {}, "bypasses"),
        ("rwkv", {}, "mix tokens without"),
        ("bloom", {}, "AttentionInterface"),
    ],
)
def test_models_that_would_lose_the_mask_or_a_feature(kind, changes, reason):
    def run():
        masked = MaskedModel(tiny(kind, **changes), CAUSAL)
        masked(**masked.collate(text=ids(4)))

    with pytest.raises(pg.BindError, match=reason):
        run()


def test_encoder_decoders_and_plain_modules():
    config = hf.T5Config(vocab_size=8, d_model=8, d_ff=8, d_kv=4, num_layers=1, num_heads=1)
    with pytest.raises(pg.BindError, match="cross-attention"):
        MaskedModel(hf.T5ForConditionalGeneration(config), CAUSAL)
    with pytest.raises(pg.BindError, match="expected a transformers model"):
        MaskedModel(torch.nn.Linear(1, 1), CAUSAL)


def test_a_layer_that_mixes_tokens_by_itself():
    class Averaging(torch.nn.Module):
        def forward(self, hidden_states, **_):
            return hidden_states.cumsum(1), None

    model = tiny("llama")
    model.model.layers[1].self_attn = Averaging()
    with pytest.raises(pg.BindError, match="layer 1 called attention 0 times"):
        MaskedModel(model, CAUSAL)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"batch": torch.ones(1, 4)}, "attention_mask= and others by name"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, "it marks padding"),
        ({"attention_mask": torch.tensor([[1, 1, 2, 2]])}, "must hold 0 and 1"),
        ({"is_causal": False}, "'is_causal'"),
        ({"batch": None, "cu_seq_lens_q": torch.tensor([0, 2, 4])}, "needs position_ids"),
        ({"batch": GIST.bind(prompt=1, gist=1, output=2)}, "another spec"),
        ({"batch": CAUSAL.bind(text=5)}, r"\[1, 5\], like the batch"),
        ({"batch": CAUSAL.bind(text=4).select(keys=slice(2))}, "whole batch"),
        ({"attention_mask": torch.tensor([[0, 1, 1, 1]])}, "differs from the padding"),
        ({"position_ids": torch.tensor([[0, 1, 0, 1]])}, "differ from the spec's"),
        ({"labels": torch.zeros(1, 3)}, "'labels' must have shape"),
        ({"use_cache": True}, "cache of their own"),
    ],
)
def test_inputs_that_do_not_fit(change, reason):
    masked = MaskedModel(tiny("llama"), CAUSAL)
    with pytest.raises(pg.BindError, match=reason):
        masked(**masked.collate(text=ids(4)) | change)


@pytest.mark.parametrize(
    ("latents", "reason"),
    [
        (["gist"], "length of 'gist' is open"),
        ({"gist": 0}, "does not admit"),
        (["gst"], "gist"),
        ({"output": 1}, "is generated"),
    ],
)
def test_bad_latents(latents, reason):
    with pytest.raises(pg.BindError, match=reason):
        MaskedModel(tiny("llama"), GIST, latents)


def test_bad_segments():
    masked = MaskedModel(tiny("qwen3-vl"), GIST, {"gist": 2})
    with pytest.raises(pg.BindError, match="must be token ids"):
        masked.collate(prompt="text")
    with pytest.raises(pg.BindError, match="'prompt' is missing"):
        masked.collate(output=ids(2))
    with pytest.raises(pg.BindError, match="more than one segment"):
        masked.collate(prompt=pictures(), output=pictures())
    with pytest.raises(pg.BindError, match="has embeddings for 1 span"):
        masked(torch.ones(1, 5, dtype=torch.int64), GIST.bind(prompt=2, gist=3, output=0))
    with pytest.raises(pg.BindError, match="needs 'mm_token_type_ids'"):
        masked(**masked.collate(prompt=pictures()) | {"mm_token_type_ids": None})


def test_a_trainer_loss_that_would_not_shift_the_labels(tmp_path):
    masked = MaskedModel(tiny("llama"), CAUSAL)
    gapped = padded([1, 0, 1])
    arguments = hf.TrainingArguments(
        tmp_path, label_smoothing_factor=0.1, remove_unused_columns=False, use_cpu=True
    )
    trainer = hf.Trainer(masked, arguments, lambda _: masked.collate(text=gapped), ids(3, 4))
    with pytest.raises(pg.BindError, match="wrong rows"):
        trainer.train()


def test_a_batch_whose_rules_read_the_same_but_mean_another_mask_is_refused():
    text = "layout: [a, b, c]\ngroups: {{shown: {}}}\nrules: [c sees shown]"
    masked = MaskedModel(tiny("llama"), pg.loads(text.format("a")))
    ids = torch.zeros(1, 3, dtype=torch.int64)
    masked(ids, pg.loads("\n" + text.format("a")).bind(a=1, b=1, c=1))
    with pytest.raises(pg.BindError, match="another spec"):
        masked(ids, pg.loads(text.format("b")).bind(a=1, b=1, c=1))


AGENT = """
layout: [mix: [result, scratch, reply: {generated: GENERATED}]]
rules: [reply sees all causally, scratch sees scratch causally]
checks: {clean: scratch never reaches result}
"""


@pytest.mark.parametrize(
    ("generated", "options"),
    [("true", {"segment": "scratch"}), ("true", {"starts_after": {"scratch": 5}}), ("false", {})],
)
def test_sampling_that_no_proof_covers(generated, options):
    spec = pg.loads(AGENT.replace("GENERATED", generated))
    assert spec.check()["clean"].verdict == "proved"
    masked = MaskedModel(tiny("llama"), spec)
    with pytest.raises(pg.BindError, match=r"(?s)as generated.*is sampled from result"):
        masked.generate(**masked.collate([[("result", [1, 2])]]), max_new_tokens=2, **options)


def test_sampling_into_an_unmarked_segment_is_allowed_where_the_checks_survive_it():
    spec = pg.loads(AGENT.replace("GENERATED", "true").replace("never reaches", "never sees"))
    masked = MaskedModel(tiny("llama"), spec)
    inputs = masked.collate([[("result", [1, 2])]])
    assert masked.generate(**inputs, segment="scratch", max_new_tokens=2).shape == (1, 4)


def test_items_enter_segments_of_their_own():
    masked = MaskedModel(tiny("llama"), pg.loads(AGENT.replace("GENERATED", "true")))
    decoding = masked.start(**masked.collate([[("reply", [1])]] * 2))
    decoding.enter(["result", None])
    decoding.feed([3, 4])
    assert decoding.batch.where("result").tolist() == [[False, True], [False, False]]


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda model, ids, batch: MaskedModel(model, "causal"), "pg.load"),
        (lambda model, ids, batch: MaskedModel(model, CAUSAL)(batch, ids), "in that order"),
        (lambda model, ids, batch: MaskedModel(model, CAUSAL)(ids.numpy(), batch), "not ndarray"),
        (lambda model, ids, batch: MaskedModel(model, CAUSAL)(ids, batch, [[1]]), "not list"),
        (lambda model, ids, batch: MaskedModel(model.model, CAUSAL)(ids, batch, ids), "no loss"),
    ],
)
def test_arguments_of_the_wrong_kind(call, reason):
    with pytest.raises(ValueError, match=reason):
        call(tiny("llama"), torch.ones(1, 4, dtype=torch.int64), CAUSAL.bind(text=4))


def test_positions_past_a_learned_table():
    masked = MaskedModel(tiny("gpt2", n_positions=3), CAUSAL)
    with pytest.raises(pg.BindError, match="position id of 3, but the model has 3"):
        masked(**masked.collate(text=[[1, 2, 3, 4]]))


def test_the_models_checks_hold_whichever_spec_bound_the_batch():
    text = AGENT.replace("GENERATED", "true")
    batch = pg.loads(text.partition("checks")[0]).bind_tokens(torch.zeros(1, 2, dtype=torch.int64))
    with pytest.raises(pg.BindError, match="as generated"):
        MaskedModel(tiny("llama"), pg.loads(text)).generate(
            torch.tensor([[1, 2]]), batch, segment="scratch", max_new_tokens=2
        )


def test_a_check_with_no_proof_is_tried_on_the_last_token_too(monkeypatch):
    monkeypatch.setattr(never.Never, "decide", lambda self: Result(self.check, "bounded", None, 1))
    spec = pg.loads(
        "layout: [prompt, answer: {generated: true}]\nrules: [all sees all causally]\n"
        "checks: {apart: answer never reaches prompt}"
    )
    masked = MaskedModel(tiny("llama"), spec)
    inputs = masked.collate(prompt=ids(4))
    with pytest.raises(pg.BindError, match="fails on this batch"):
        masked.generate(**inputs, max_new_tokens=1)


def test_a_misspelt_input_of_start():
    masked, tokens = MaskedModel(tiny("llama"), pg.load("causal")), torch.tensor([[9, 0]])
    with pytest.raises(pg.BindError, match=r"attention_masks.*attention_mask"):
        masked.start(tokens, attention_masks=tokens > 0)


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
        peft.PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
        peft.LoraConfig(alora_invocation_tokens=[1], task_type="CAUSAL_LM"),
        peft.PolyConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"),
    ],
    ids=lambda config: type(config).__name__,
)
def test_adapters_that_do_not_act_on_each_token_by_itself(config):
    with pytest.raises(pg.BindError, match=r"adapter.* cannot run under a spec"):
        MaskedModel(peft.get_peft_model(tiny("llama"), config), pg.load("causal"))
    with pytest.raises(pg.BindError, match=r"adapter.* cannot run under a spec"):
        peft.get_peft_model(MaskedModel(tiny("llama"), pg.load("causal")), config)


def test_adapters_that_come_later_or_by_row():
    masked = MaskedModel(tiny("llama"), pg.load("causal"), share_prefixes=True)
    model = peft.get_peft_model(masked, peft.LoraConfig(task_type="CAUSAL_LM")).eval()
    tokens = torch.tensor([[9], [3]])
    with pytest.raises(pg.BindError, match="adapter_names"):
        model.generate(tokens, adapter_names=["default", "__base__"], max_new_tokens=1)
    model.add_adapter("late", peft.LoraConfig(alora_invocation_tokens=[1], task_type="CAUSAL_LM"))
    with pytest.raises(pg.BindError, match="the adapter 'late'"):
        model(tokens)


def test_an_adapter_that_comes_later_inside_is_refused_on_every_route():
    inner = peft.get_peft_model(tiny("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))
    masked = MaskedModel(inner, pg.load("causal"))
    activated = peft.LoraConfig(alora_invocation_tokens=[9], task_type="CAUSAL_LM")
    masked.model.add_adapter("late", activated)
    for route in masked, masked.model, masked.base:
        with pytest.raises(pg.BindError, match="the adapter 'late'"):
            route(input_ids=torch.tensor([[9, 3]]))


def test_a_forgotten_latent_is_named():
    markers = {"starts_at": {"output": 5}}
    masked = MaskedModel(tiny("llama"), pg.load("gist"), markers=markers)
    with pytest.raises(pg.BindError, match=r"'gist' comes first.*latents="):
        masked(torch.tensor([[1, 5, 2]]))
    with pytest.raises(pg.BindError, match=r"'gist' comes first.*latents="):
        masked.start(**masked.collate(prompt=[[1]]), segment="output")


def test_a_segment_for_feed_and_one_chat_for_collate_get_advice():
    masked = MaskedModel(tiny("llama"), pg.load("causal"))
    with pytest.raises(pg.BindError, match="call `enter`"):
        masked.start(torch.tensor([[1]])).feed([2], segment="text")
    with pytest.raises(pg.BindError, match="a list of chats"):
        masked.collate([{"role": "user", "content": "Hello?"}])
