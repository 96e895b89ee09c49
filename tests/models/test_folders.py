"""A saved folder holds all of a model under a spec, and never opens as a plain one."""

import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import perceive_graph as pg
from perceive_graph.models import MaskedModel
from tests.models.tiny import tiny

TEXT = """
extends: perceive_deliberate
rules: [answer sees question]
"""
ROWS = [{"prompt": [3, 4, 5], "question": [6], "answer": [7, 8]}] * 2


def wrap(model):
    return MaskedModel(model, pg.loads(TEXT, pairs=2, chain_links=False), ["look", "think"])


def lora(**options):
    options = {"target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options)


def from_disk(folder, **changes):
    tiny("llama", **changes).save_pretrained(folder / "plain")
    return hf.AutoModelForCausalLM.from_pretrained(folder / "plain")


def injected(_):
    model = tiny("llama")
    model.add_adapter(lora())
    return wrap(model)


def saved_before(folder):
    wrap(tiny("llama")).save_pretrained(folder / "before")
    return MaskedModel.from_pretrained(folder / "before")


def merged_before(folder):
    return peft.get_peft_model(wrap(from_disk(folder)), lora()).merge_and_unload()


def trained_before(folder):
    model = wrap(from_disk(folder))
    model.base.model.norm.weight.data.mul_(2)
    return wrap(model)


def resized(folder, **changes):
    model = from_disk(folder, **changes)
    model.resize_token_embeddings(70)
    return wrap(model)


def unloaded_inside(folder):
    model = wrap(peft.get_peft_model(tiny("llama"), lora()))
    model.model.merge_and_unload()
    with pytest.raises(pg.BindError, match=r"model\.model = model\.base"):
        model.save_pretrained(folder / "empty")
    model.model = model.base
    return model


def with_a_later_adapter(folder):
    model = peft.get_peft_model(wrap(from_disk(folder)), lora())
    model.add_adapter("later", lora())
    model.set_adapter("later")
    return model


MODELS = {
    "tied": lambda _: wrap(tiny("llama", tie_word_embeddings=True)),
    "bfloat16": lambda _: wrap(tiny("llama", dtype=torch.bfloat16)),
    "experts": lambda _: wrap(tiny("mixtral", num_local_experts=2)),
    "pictures": lambda _: wrap(tiny("qwen2.5-vl")),
    "LoRA inside": lambda _: wrap(peft.get_peft_model(tiny("llama"), lora())),
    "PiSSA inside": lambda _: wrap(
        peft.get_peft_model(
            tiny("llama"), lora(init_lora_weights="pissa", modules_to_save=["lm_head"])
        )
    ),
    "LoRA injected": injected,
    "LoRA around": lambda folder: peft.get_peft_model(wrap(from_disk(folder)), lora()),
    "LoRA around, no path": lambda _: peft.get_peft_model(wrap(tiny("llama")), lora()),
    "LoRA around a saved one": lambda folder: peft.get_peft_model(saved_before(folder), lora()),
    "LoRA around a merged one": lambda folder: peft.get_peft_model(merged_before(folder), lora()),
    "LoRA around a trained one": lambda folder: peft.get_peft_model(trained_before(folder), lora()),
    "LoRA around a resized one": lambda folder: peft.get_peft_model(resized(folder), lora()),
    "LoRA around a resized, tied one": lambda folder: peft.get_peft_model(
        resized(folder, tie_word_embeddings=True), lora()
    ),
    "LoRA around, with tokens": lambda folder: peft.get_peft_model(
        wrap(from_disk(folder)), lora(trainable_token_indices=[3, 7])
    ),
    "LoRA around, added later": with_a_later_adapter,
    "merged inside": unloaded_inside,
    "merged": lambda _: peft.get_peft_model(wrap(tiny("llama")), lora()).merge_and_unload(),
}


def logits(model):
    return model.eval()(**model.collate(ROWS)).logits


def trainer(model, folder, steps):
    arguments = hf.TrainingArguments(
        folder / "run",
        max_steps=steps,
        learning_rate=0.05,
        remove_unused_columns=False,
        use_cpu=True,
        disable_tqdm=True,
    )
    return hf.Trainer(model, arguments, model.collate, train_dataset=ROWS)


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_holds_all_of_the_model(name, tmp_path):
    model = MODELS[name](tmp_path)
    before = model.latents["look"].clone()
    if name.startswith("merged"):  # peft leaves all frozen
        model.requires_grad_(True)
    trainer(model, tmp_path, steps=1).train()
    assert not model.latents["look"].equal(before)
    folder = tmp_path / "run" / "checkpoint-1"

    again = MaskedModel.from_pretrained(folder)
    assert again.spec.params == model.spec.params
    assert_close(logits(again), logits(model))
    again.save_pretrained(tmp_path / "again")
    assert_close(logits(MaskedModel.from_pretrained(tmp_path / "again")), logits(model))
    resumed = MODELS[name](tmp_path)
    trainer(resumed, tmp_path, steps=1)._load_from_checkpoint(folder)
    assert_close(logits(resumed), logits(model))

    assert_close(logits(hf.AutoModelForCausalLM.from_pretrained(folder)), logits(model))
    with pytest.raises((OSError, ValueError), match=r"MaskedModel\.from_pretrained"):
        model.base.__class__.from_pretrained(folder, attn_implementation="sdpa")


def test_peft_does_not_put_the_adapters_on_a_plain_model(tmp_path):
    MODELS["LoRA around"](tmp_path).save_pretrained(tmp_path / "saved")
    assert sum(file.stat().st_size for file in (tmp_path / "saved").rglob("*.safetensors")) < 30_000
    with pytest.raises(ValueError, match=r"MaskedModel\.from_pretrained"):
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match=r"MaskedModel\.from_pretrained"):
        peft.PeftModel.from_pretrained(tiny("llama"), tmp_path / "saved")


def test_adapters_around_a_model_with_no_latents(tmp_path):
    spec, tokens = pg.load("sliding_window", window=2), torch.tensor([[3, 4, 5, 6]])
    model = peft.get_peft_model(MaskedModel(from_disk(tmp_path), spec), lora())
    model.save_pretrained(tmp_path / "saved")
    assert MaskedModel.from_pretrained(tmp_path / "saved").spec.name == "sliding_window"
    assert_close(
        MaskedModel.from_pretrained(tmp_path / "saved")(tokens).logits, model(tokens).logits
    )


def test_a_process_without_the_library_refuses_the_folder(tmp_path):
    wrap(tiny("llama")).save_pretrained(tmp_path)
    program = "import sys, transformers; transformers.AutoConfig.from_pretrained(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert done.returncode
    assert "perceive_graph" in done.stderr


def test_weights_in_several_files(tmp_path):
    model = wrap(tiny("llama"))
    model.save_pretrained(tmp_path, max_shard_size=20_000)
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_close(logits(MaskedModel.from_pretrained(tmp_path)), logits(model))


def test_bare_weights_are_a_plain_model_and_take_a_spec_again(tmp_path):
    plain = tiny("llama")
    model = wrap(plain)
    model.model.save_pretrained(tmp_path)
    torch.save(model.latents.state_dict(), tmp_path / "latents.pt")
    tokens = torch.tensor([[3, 4, 5]])
    bare = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(bare(tokens).logits, plain(tokens).logits)
    with pytest.raises(pg.BindError, match="holds a plain model"):
        MaskedModel.from_pretrained(tmp_path)
    again = MaskedModel.from_pretrained(tmp_path, model.spec, latents=["look", "think"])
    assert_close(logits(again), logits(model))


def test_a_later_format_is_refused(tmp_path):
    wrap(tiny("llama")).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["perceive_graph"]["format"] += 1
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(pg.BindError, match="update perceive-graph"):
        MaskedModel.from_pretrained(tmp_path)


def test_a_model_s_own_class_loads_a_folder(tmp_path):
    model = wrap(tiny("llama"))
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert type(loaded) is type(model)
    assert_close(logits(loaded), logits(model))


def test_another_spec_keeps_the_latents_and_the_labelling():
    markers = {"starts_at": {"question": 6, "answer": 7}}
    spec = pg.load("perceive_deliberate", pairs=2)
    model = MaskedModel(tiny("llama"), spec, ["look", "think"], markers=markers)
    model.latents["look"].data.mul_(3)
    ids = torch.tensor([[3, 4, 6, 7, 8]])
    for again in MaskedModel(model, spec), MaskedModel(model, spec, ["think", "look"]):
        assert again.latents["look"] is model.latents["look"]
        assert_close(again(ids).logits, model(ids).logits)
    with pytest.raises(pg.BindError, match=r"'look' have \[2, 1\].*needs \[3, 1\]"):
        MaskedModel(model, pg.load("perceive_deliberate", pairs=3))
    peft.get_peft_model(model, lora())
    with pytest.raises(pg.BindError, match="merge its adapters"):
        MaskedModel(model, spec)


def test_new_latents_do_not_depend_on_the_seed():
    """Or a resumed run, and each rank, would have a reference model of its own."""
    plain = tiny("llama")
    first = wrap(plain).latents
    torch.manual_seed(1)
    assert wrap(plain).latents["look"].equal(first["look"])
    assert not first["look"].equal(first["think"])


@pytest.mark.parametrize("merged", ["theirs", "ours"])
def test_an_adapter_that_one_twin_merges_counts_once_in_both(merged, tmp_path):
    theirs, ids = peft.get_peft_model(tiny("llama"), lora()), torch.tensor([[1, 2]])
    model = wrap(theirs)
    before = logits(model), theirs(ids).logits
    (theirs if merged == "theirs" else model.model).merge_adapter()
    assert_close((logits(model), theirs(ids).logits), before, atol=1e-4, rtol=0)
    with pytest.raises(pg.BindError, match="unmerge_adapter"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_merged_adapter_around_is_not_saved_beside_its_base(tmp_path):
    model = MODELS["LoRA around, no path"](tmp_path)
    model.merge_adapter()
    with pytest.raises(pg.BindError, match="unmerge_adapter"):
        model.save_pretrained(tmp_path / "saved")


def test_adapters_do_not_overwrite_their_base(tmp_path):
    base = saved_before(tmp_path)
    expected = logits(base)
    with pytest.raises(pg.BindError, match="base model"):
        peft.get_peft_model(base, lora()).save_pretrained(tmp_path / "before")
    assert_close(logits(MaskedModel.from_pretrained(tmp_path / "before")), expected)


def test_resized_embeddings_that_were_not_saved_are_missed(tmp_path):
    model = peft.get_peft_model(resized(tmp_path), lora())
    model.save_pretrained(tmp_path / "saved", save_embedding_layers=False)
    with pytest.raises(pg.BindError, match="no weights that fit"):
        MaskedModel.from_pretrained(tmp_path / "saved")


def test_latents_have_one_adapter_for_the_whole_batch(tmp_path):
    model = MODELS["LoRA around"](tmp_path).eval()
    with pytest.raises(pg.BindError, match=r"adapter_names.*latents"):
        model(**model.collate(ROWS), adapter_names=["__base__"] * 2)


@pytest.mark.parametrize("name", ["tied", "merged", "LoRA around a saved one"])
def test_options_reach_the_config(name, tmp_path):
    MODELS[name](tmp_path).save_pretrained(tmp_path / "saved")
    options = {"attention_dropout": 0.25, "dtype": torch.float64}
    again = MaskedModel.from_pretrained(tmp_path / "saved", **options)
    assert (again.config.attention_dropout, again.dtype) == (0.25, torch.float64)


def test_a_saved_language_model_gets_a_new_head(tmp_path):
    model = wrap(tiny("llama"))
    model.latents["look"].data.mul_(3)
    model.save_pretrained(tmp_path)
    options = {"architecture": hf.LlamaForSequenceClassification, "num_labels": 1}
    reward, inputs = MaskedModel.from_pretrained(tmp_path, **options), model.collate(ROWS)
    del inputs["labels"]
    states = model(**inputs, output_hidden_states=True).hidden_states[-1]
    assert_close(reward(**inputs).logits, reward.score(states[:, -1]))


@pytest.mark.parametrize("name", ["LoRA around", "LoRA around a resized one"])
def test_adapters_that_peft_saved_as_a_pickle(name, tmp_path):
    model = MODELS[name](tmp_path)
    model.save_pretrained(tmp_path / "saved", safe_serialization=False)
    assert_close(logits(MaskedModel.from_pretrained(tmp_path / "saved")), logits(model))
