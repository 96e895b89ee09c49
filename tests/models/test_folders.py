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


def from_disk(folder):
    tiny("llama").save_pretrained(folder / "plain")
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
    if name == "merged":  # peft leaves all frozen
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
