import copy
import pickle

import peft
import pytest
import torch
import transformers as hf
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import perceive_graph as pg
from perceive_graph.models import MaskedModel, shift_labels
from tests.models.tiny import GEMMA_WINDOW, ids, oracle_mask, padded, pictures, tiny
from tests.support.oracle import bundled

NAME, PAIRS = "perceive_deliberate", 2
SPEC = pg.load(NAME, pairs=PAIRS)


def look_think(model):
    return MaskedModel(model, SPEC, latents=["look", "think"])


def segments(prompt=None):
    return {
        "prompt": prompt or padded([1] * 9, [0, 0, 0] + [1] * 6),
        "question": padded([1, 1, 0], [1, 1, 1]),
        "answer": padded([0, 1, 1, 1], [1, 1, 0, 0]),
    }


def reference(model, masked, parts):
    """Logits and loss of the plain model with a dense mask, with all else written out here."""
    prompt = parts["prompt"]
    question, answer = parts["question"], parts["answer"]
    size, width = prompt["input_ids"].shape
    ones = torch.ones(size, 2 * PAIRS, dtype=torch.int64)
    tokens = torch.cat([prompt["input_ids"], question["input_ids"], ones, answer["input_ids"]], 1)
    first = width + question["input_ids"].shape[1]
    last = first + 2 * PAIRS - 1
    extras = {k: v for k, v in prompt.items() if k not in ("input_ids", "attention_mask")}

    positions = (prompt["attention_mask"].cumsum(1) - 1).clamp(min=0)[None]
    if "image_grid_thw" in prompt:
        arguments = {name: value for name, value in prompt.items() if name != "pixel_values"}
        positions = model.model.get_rope_index(**arguments)[0]
    counted = torch.cat([question["attention_mask"], ones, answer["input_ids"] * 0 + 1], 1)
    later = positions.amax((0, 2))[:, None] + counted.cumsum(1)
    positions = torch.cat([positions, later.expand(len(positions), -1, -1)], 2).squeeze(0)
    extras.pop("mm_token_type_ids", None)

    embeddings = model.get_input_embeddings()(tokens).clone()
    embeddings[:, first : last + 1 : 2] = masked.latents["look"][:, 0]
    embeddings[:, first + 1 : last + 1 : 2] = masked.latents["think"][:, 0]
    batch = SPEC.bind(**{name: part["attention_mask"] for name, part in parts.items()})
    mask = oracle_mask(bundled(NAME), batch, pairs=PAIRS)
    if model.config.model_type == "gemma3_text":
        near = oracle_mask(bundled(NAME), batch, window=GEMMA_WINDOW, pairs=PAIRS)
        mask = {"full_attention": mask, "sliding_attention": near}
    logits = model(
        inputs_embeds=embeddings, attention_mask=mask, position_ids=positions, **extras
    ).logits
    scores, targets = [], []
    for item, valid in enumerate(answer["attention_mask"]):
        columns = (valid.nonzero()[:, 0] + last + 1).tolist()
        scores.append(logits[item, [last, *columns[:-1]]])
        targets.append(tokens[item, columns])
    return logits, cross_entropy(torch.cat(scores), torch.cat(targets))


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_matches_reference(model, parts, tolerance=2e-4):
    masked = look_think(model)
    inputs = masked.collate(**parts)
    outputs, valid = masked(**inputs), inputs["batch"].valid
    ours = gradients(masked, outputs.loss)
    logits, loss = reference(model, masked, parts)
    theirs = gradients(masked, loss)
    assert_close(outputs.logits[valid], logits[valid], atol=tolerance, rtol=tolerance)
    assert_close(outputs.loss, loss, atol=tolerance, rtol=0)
    assert ours.keys() == theirs.keys()
    assert theirs["latents.tables.0"].abs().max() > 0
    for name, expected in theirs.items():
        scale = max(expected.abs().max().item(), 1e-2)
        assert_close(ours[name], expected, atol=tolerance * scale, rtol=0, msg=name)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen2.5-vl", "qwen3-vl", "gpt2"])
def test_logits_and_gradients_equal_those_from_a_dense_mask(kind):
    assert_matches_reference(tiny(kind), segments(pictures() if "vl" in kind else None))


def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = {
        "prompt": ["The cat sat on the red mat all day.", "Rain fell."],
        "question": ["Who sat?", "What was the weather like?"],
        "answer": ["The cat", "Wet"],
    }
    parts = {k: tokenizer(v, padding=True, return_tensors="pt") for k, v in texts.items()}
    assert_matches_reference(model, parts, tolerance=2e-3)


def test_smolvlm():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = hf.AutoProcessor.from_pretrained(name, image_seq_len=4, do_image_splitting=False)
    model = hf.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    model.model.vision_model.encoder.requires_grad_(False)
    small = {"longest_edge": 128}
    torch.manual_seed(0)
    prompt = processor(
        text=["<image>", "Look at <image> now"],
        images=[[each] for each in torch.randint(256, (2, 3, 128, 128), dtype=torch.uint8)],
        size=small,
        max_image_size=small,
        padding=True,
        return_tensors="pt",
    )
    texts = {"question": ["Colour?", "What is it?"], "answer": ["Grey noise", "Dots"]}
    parts = {k: processor.tokenizer(v, padding=True, return_tensors="pt") for k, v in texts.items()}
    assert_matches_reference(model, {"prompt": prompt, **parts}, tolerance=2e-3)


@pytest.mark.parametrize("kind", ["qwen2.5-vl", "qwen3-vl", "mistral", "stablelm"])
def test_the_causal_spec_changes_nothing(kind):
    """The model keeps its M-RoPE grid and its window, though the spec speaks of neither."""
    model = tiny(kind, sliding_window=3) if kind == "mistral" else tiny(kind)
    text = pictures() if "vl" in kind else padded([1] * 9, [0, 0] + [1] * 7)
    masked = MaskedModel(model, pg.load("causal"))
    valid = text["attention_mask"].bool()
    ours = masked(**masked.collate(text=text)).logits
    assert_close(ours[valid], model(**text).logits[valid], atol=1e-4, rtol=1e-4)


def test_each_layer_gets_its_own_mask():
    spec = pg.load("chunked", chunk=3)
    kinds = ["sliding_attention"] * 3 + ["full_attention", "sliding_attention"]
    model = tiny("gemma3_text", num_hidden_layers=5, layer_types=kinds, sliding_window=99)
    masked = MaskedModel(model, spec)
    inputs = masked.collate(text=ids(10, 10))
    masks = {
        theirs: oracle_mask(bundled("chunked"), inputs["batch"], ours, chunk=3)
        for ours, theirs in [("local", "sliding_attention"), ("global", "full_attention")]
    }
    expected = model(inputs["input_ids"], attention_mask=masks).logits
    assert_close(masked(**inputs).logits, expected, atol=1e-4, rtol=1e-4)


def test_packed_documents_equal_separate_ones():
    spec = pg.load("gist")
    masked = MaskedModel(tiny("llama"), spec, latents={"gist": 2})
    apart = masked.collate(prompt=ids(3, 5), output=ids(4, 2))
    valid = apart["batch"].valid
    segment = torch.tensor(apart["batch"].tokens.segment).expand(2, -1)[valid]
    batch = spec.bind_tokens(segment[None], document=valid.nonzero()[None, :, 0])
    packed = masked(apart["input_ids"][valid][None], batch, apart["labels"][valid][None])
    expected = masked(**apart)
    assert_close(packed.logits[0], expected.logits[valid], atol=1e-4, rtol=1e-4)
    assert_close(packed.loss, expected.loss)


def test_labels_skip_padding_and_stop_at_documents():
    valid = torch.tensor([[0, 1, 0, 1, 1, 1, 0]])
    document = torch.tensor([[0, 0, 0, 0, 1, 1, 1]])
    batch = pg.load("causal").bind_tokens(valid * 0, valid=valid, document=document)
    shifted = shift_labels(torch.arange(7)[None], batch)
    assert shifted.tolist() == [[-100, 3, -100, -100, 5, -100, -100]]


def test_logits_to_keep_leaves_the_loss_alone():
    masked = look_think(tiny("llama"))
    inputs = masked.collate(**segments())
    assert_close(masked(**inputs, logits_to_keep=5).loss, masked(**inputs).loss)
    with pytest.raises(pg.BindError, match="leaves out rows"):
        masked(**inputs, logits_to_keep=4)


def test_the_router_loss_of_a_mixture_of_experts_counts():
    model = tiny(
        "mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0
    )
    masked, text = MaskedModel(model, pg.load("causal")), padded([1] * 6, [1] * 4 + [0] * 2)
    inputs = masked.collate(text=text)
    assert_close(masked(**inputs).loss, model(**text, labels=inputs["labels"]).loss)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3-vl"])
def test_gradient_checkpointing(kind, reentrant):
    masked = look_think(tiny(kind)).train()
    inputs = masked.collate(**segments(pictures() if "vl" in kind else None))
    expected = gradients(masked, masked(**inputs).loss)
    masked.gradient_checkpointing_enable({"use_reentrant": reentrant})
    runs = []
    masked.model.get_decoder().layers[0].self_attn.register_forward_hook(lambda *_: runs.append(1))
    assert_close(gradients(masked, masked(**inputs).loss), expected)
    assert len(runs) == 2


def test_checkpointing_from_outside():
    masked = look_think(tiny("llama"))
    inputs = masked.collate(**segments())
    expected = list(gradients(masked, masked(**inputs).loss).values())
    layers = masked.get_decoder().layers
    layers[1] = checkpoint_wrapper(layers[1])
    assert_close(list(gradients(masked, masked(**inputs).loss).values()), expected)


def test_the_model_is_left_as_it_was():
    model, prompt = tiny("qwen2.5-vl").train(), pictures()
    model.gradient_checkpointing_enable()

    def state():
        modules = [
            {k: copy.copy(v) if isinstance(v, dict) else v for k, v in vars(module).items()}
            for module in model.get_decoder().modules()
        ]
        configs = model.config, model.config.text_config, model.config.vision_config
        return modules, [config._attn_implementation for config in configs]

    logits = model(**prompt).logits
    before = state()
    masked = look_think(model)
    inputs = masked.collate(**segments(prompt))
    masked(**inputs).loss.backward()
    with pytest.raises(IndexError):
        masked(**inputs | {"input_ids": inputs["input_ids"] + 100})
    assert state() == before
    assert model(**prompt).logits.equal(logits)


def test_the_trainer_with_lora_and_checkpointing(tmp_path):
    def build():
        lora = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
        return look_think(peft.get_peft_model(tiny("llama", tie_word_embeddings=True), lora))

    def collator(rows):
        return masked.collate(rows)

    masked = build()
    before = copy.deepcopy(masked.state_dict())
    rows = [{"prompt": [n + 1] * (n + 2), "question": [9], "answer": [20 + n, 5]} for n in range(4)]
    first_loss = masked(**collator(rows)).loss.item()
    arguments = hf.TrainingArguments(
        tmp_path,
        max_steps=12,
        learning_rate=0.02,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        remove_unused_columns=False,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = hf.Trainer(masked, arguments, collator, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(first_loss, abs=1e-3)
    assert trainer.evaluate()["eval_loss"] < 0.8 * first_loss
    after = masked.state_dict()
    changed = {name for name in before if not before[name].equal(after[name])}
    assert {"latents.tables.0", "latents.tables.1"} < changed
    assert all("lora" in name or "latents" in name for name in changed)

    masked = build()
    hf.Trainer(masked, arguments, collator, train_dataset=rows).train(resume_from_checkpoint=True)
    assert_close(masked.state_dict(), after)
    build().load_state_dict(after, strict=True)


def test_a_batch_from_a_worker_is_accepted():
    masked = look_think(tiny("llama"))
    inputs = masked.collate(**segments())
    assert_close(masked(**pickle.loads(pickle.dumps(inputs))).loss, masked(**inputs).loss)


def test_nested_latents_have_a_row_for_each_round_of_the_fixed_counts():
    spec = pg.loads("""
        layout: [{repeat: 2, of: [{repeat: any, of: [text: 1, {repeat: 3, of: [note: 1]}]}]}]
        rules: [all sees all causally]
    """)
    masked = MaskedModel(tiny("llama"), spec, ["note"])
    batch = spec.bind(text=[[1, 1], [1]])
    tokens = torch.ones(batch.shape, dtype=torch.int64)
    embeddings = masked(tokens, batch, output_hidden_states=True).hidden_states[0]
    expected = masked.latents["note"][[0, 1, 2, 0, 1, 2, 3, 4, 5], 0]
    assert embeddings[batch.where("note")].equal(expected)
