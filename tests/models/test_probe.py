import json

import pytest
import torch
import typer
from typer.testing import CliRunner

import perceive_graph as pg
from perceive_graph.cli.common import refusing
from perceive_graph.cli.probe import probe as verb
from perceive_graph.models import MaskedModel
from perceive_graph.probing.pretrained import probe_pretrained
from perceive_graph.probing.run import probe
from tests.models.tiny import IMAGE, ids, pictures, tiny

app = typer.Typer()
app.command()(refusing(verb))
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 16}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
LINEAR |= {"layer_types": ["full_attention", "linear_attention", "full_attention"]}


def run(spec, model, *more):
    return CliRunner().invoke(app, [spec, "--model", str(model), *more])


@pytest.fixture
def batch():
    visual = torch.tensor([[False, True, True]])
    return pg.load("perceive_deliberate", pairs=2).bind(
        prompt=3, question=2, answer=2, visual=visual
    )


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny("llama").save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "layers"), [("HuggingFaceTB/SmolLM2-135M-Instruct", 30), ("distilbert/distilgpt2", 6)]
)
def test_real_models_pass(name, layers):
    result = run(
        "perceive_deliberate", name, "--set", "pairs=2", "prompt=2", "question=2", "answer=2"
    )
    assert result.exit_code == 0, result.output
    assert result.output.count(f"through {layers} layer(s)") == 4


def test_linear_attention_is_caught_at_its_layer(tmp_path):
    tiny("qwen3_5_text", **LINEAR).save_pretrained(tmp_path)
    result = run("perceive_deliberate", tmp_path)
    assert result.exit_code == 1, result.output
    assert "leaks    clean_question" in result.output
    assert "first in layers.1 (Qwen3_5DecoderLayer)" in result.output
    assert "holds    no_future" in result.output


def test_a_convolution_that_bridges_only_a_short_span_is_caught(tmp_path):
    tiny("lfm2", layer_types=["full_attention", "conv", "full_attention"]).save_pretrained(tmp_path)
    assert run("gist", tmp_path, "gist=4").exit_code == 0
    result = run("gist", tmp_path)
    assert result.exit_code == 1
    assert "first in layers.1" in result.output


def test_a_boolean_mask_handed_to_eager_attention_is_caught(batch):
    model, tokens = tiny("llama"), torch.tensor(ids(11))
    model.set_attn_implementation("eager")
    findings = probe(batch, model, tokens, attention_mask=pg.dense(batch))
    assert {finding.layer for finding in findings.values()} == {"model.layers.0"}
    assert probe(batch, model, tokens, attention_mask=pg.dense(batch, dtype=torch.float32)).ok
    model.set_attn_implementation("sdpa")
    assert probe(batch, model, tokens, attention_mask=pg.dense(batch)).ok


def test_experts_are_no_leak(batch):
    model = tiny("mixtral", num_local_experts=4)
    model.set_attn_implementation("eager")
    findings = probe_pretrained(batch, model)
    assert findings.ok, str(findings)


def test_a_vision_language_model_under_the_adapter_passes():
    model = MaskedModel(
        tiny("qwen3-vl"), pg.load("perceive_deliberate", pairs=2), ["look", "think"]
    )
    prompt = pictures()
    visual = prompt["input_ids"] == IMAGE
    inputs = model.collate(prompt=prompt, visual=visual, question=ids(2, 2), answer=ids(2, 1))
    findings = probe(inputs["batch"], model, **inputs)
    assert findings.ok, str(findings)
    assert "(padding)" in findings


def test_each_layer_gets_the_mask_of_its_kind():
    spec = pg.loads(
        "layout: [a: 2, b: 2]\nlayers: [apart: 1, joined: 1]\nrules: [b sees a if joined]\n"
        "checks: {one_way: a never reaches b}"
    )
    # Only the second kind of layer mixes tokens, and a probe that sees no mixing does not pass.
    assert probe_pretrained(spec.bind(), tiny("llama")).ok
    assert not probe_pretrained(spec.bind(), tiny("llama", num_hidden_layers=1)).ok


def test_an_untested_claim_exits_2_and_says_what_to_change(llama):
    result = run("sliding_window", llama)
    assert result.exit_code == 2
    assert "untested bounded_cache" in result.output
    assert run("sliding_window", llama, "--set", "window=2").exit_code == 0


def test_a_models_own_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.C", "AutoModel": "own.M"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = CliRunner().invoke(app, ["causal", "--model", str(tmp_path)], input="y\n")
    assert result.exit_code == 2
    assert "cannot be loaded" in result.output
    assert not (tmp_path / "ran").exists()


def test_bad_input_exits_2(tmp_path, llama):
    assert "cannot be loaded" in run("causal", tmp_path).output
    assert "sees nothing" in run("media_cross_attention", llama).output
    tiny("gpt2", n_positions=4).save_pretrained(tmp_path)
    result = run("causal", tmp_path, "text=9")
    assert result.exit_code == 2
    assert "does not run on this sample" in result.output


def test_each_head_gets_the_mask_of_its_kind_and_another_depth_is_refused():
    model = tiny("llama").model
    model.set_attn_implementation("eager")
    text = """
        layout: [a: 2, b: 2, c: 2]
        heads: [far, near]
        rules: [b sees a if far, c sees b if near]
        checks: {apart: c never sees a, later: c never reaches a within 1 layer}
        """
    masks = []
    model.layers[0].register_forward_pre_hook(
        lambda _, args, keywords: masks.append(keywords["attention_mask"]), with_kwargs=True
    )
    assert probe_pretrained(pg.loads(text).bind(), model).ok
    pairs = model.config.num_attention_heads // 2
    assert (masks[0][0, :, 2, 0] == 0).tolist() == [True, False] * pairs
    with pytest.raises(pg.BindError, match="exactly 9 layers"):
        probe_pretrained(pg.loads(text + "layers: {once: [plain: 9]}").bind(), model)


def test_the_verb_takes_a_saved_masked_model(tmp_path):
    MaskedModel(tiny("llama"), pg.load("gist"), {"gist": 2}).save_pretrained(tmp_path)
    result = run("gist", tmp_path)
    assert result.exit_code == 0, result.output
    assert "holds" in result.output
