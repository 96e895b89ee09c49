"""Stock trainers, pipelines and harnesses give what a plain model gives with a dense mask."""

import json

import peft
import pytest
import torch
import transformers as hf
import trl
from datasets import Dataset
from torch.testing import assert_close

import perceive_graph as pg
from perceive_graph.models import MaskedModel
from tests.models.chats import chat
from tests.models.tool_use import (
    CHATS,
    PROMPTS,
    RATE,
    REPLIES,
    after_a_step,
    greedy,
    ids_of,
    log_probs,
    logits_of,
    masked,
    one_step,
    plain,
    reply_log_probs,
    tokenizer,
)
from tests.support.processes import results_of_two_ranks

CLOSE = {"atol": 2e-4, "rtol": 1e-4}


@pytest.fixture
def settings(tmp_path):
    return one_step(tmp_path / "out")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """TRL loads a reference model from where the policy came from."""
    path = tmp_path_factory.mktemp("plain")
    plain().save_pretrained(path)
    return path


def policy(folder, lora):
    """The model and the trainer's keywords, with no LoRA, with TRL's, or with one of the user's."""
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    keywords = {"processing_class": tokenizer()}
    if lora == "by TRL":
        return masked(model), keywords | {"peft_config": config}
    if lora == "around":
        return peft.get_peft_model(masked(model), config), keywords
    if lora == "inside":
        return masked(peft.get_peft_model(model, config)), keywords
    return masked(model), keywords


def first_log(trainer):
    trainer.train()
    return trainer.state.log_history[0]


def require_step(model, reference, loss):
    expected = after_a_step(reference, loss)
    assert_close(dict(model.base.named_parameters()), expected, **CLOSE)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_the_trainer_on_chats(settings, micro_batches):
    settings |= {"per_device_train_batch_size": 4 // micro_batches}
    settings |= {"gradient_accumulation_steps": micro_batches, "remove_unused_columns": False}
    seen = []

    class Watching(hf.Trainer):
        def compute_loss(self, model, inputs, *args, **options):
            assert isinstance(inputs["batch"], pg.Batch)
            seen.append(int(inputs["batch"].where("tool").sum()))
            return super().compute_loss(model, inputs, *args, **options)

    model, reference = masked(), plain()
    rows = Dataset.from_dict({"messages": CHATS})
    trainer = Watching(model, hf.TrainingArguments(**settings), model.collate, rows, rows)
    loss = -torch.cat([reply_log_probs(reference, each) for each in CHATS]).mean()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert trainer.train().training_loss == pytest.approx(loss.item(), abs=1e-4)
    require_step(model, reference, loss)
    assert len(seen) == 1 + micro_batches
    assert all(seen)


@pytest.mark.parametrize(
    ("options", "lora"),
    [
        ({}, None),
        ({"loss_type": "nll"}, None),
        ({"packing": True, "max_length": 200}, None),
        ({"padding_free": True, "max_length": None}, None),
        ({"max_length": 50}, None),
        ({}, "by TRL"),
        ({"packing": True, "max_length": 200}, "inside"),
    ],
    ids=str,
)
def test_sft(settings, folder, options, lora):
    (model, keywords), reference = policy(folder, lora), plain()
    config = trl.SFTConfig(**settings, **options)
    rows = Dataset.from_dict({"messages": CHATS})
    trainer = trl.SFTTrainer(model, config, train_dataset=rows, **keywords)
    cut = [ids_of(each)[: config.max_length] for each in CHATS]
    loss = -torch.cat([log_probs(reference, ids) for ids in cut]).mean()
    assert trainer.train().training_loss == pytest.approx(loss.item(), abs=1e-4)
    if lora is None:
        require_step(model, reference, loss)


@pytest.mark.parametrize("options", [{}, {"loss_type": "nll"}], ids=str)
def test_sft_with_collate_as_its_collator(settings, options):
    model, reference, rows = masked(), plain(), Dataset.from_dict({"messages": CHATS})

    def trainer(**more):
        config = trl.SFTConfig(**settings, **options, **more)
        return trl.SFTTrainer(model, config, model.collate, rows, processing_class=tokenizer())

    with pytest.raises(pg.BindError, match="remove_unused_columns=False"):
        trainer().train()
    loss = -torch.cat([reply_log_probs(reference, each) for each in CHATS]).mean()
    found = trainer(remove_unused_columns=False).train().training_loss
    assert found == pytest.approx(loss.item(), abs=1e-4)
    require_step(model, reference, loss)


@pytest.mark.parametrize(
    ("options", "lora"),
    [
        ({}, None),
        ({"padding_free": True}, None),
        ({"precompute_ref_log_probs": True}, None),
        ({"sync_ref_model": True, "ref_model_sync_steps": 1}, None),
        ({}, "by TRL"),
        ({}, "around"),
        ({}, "inside"),
    ],
    ids=str,
)
def test_dpo(settings, folder, options, lora):
    (model, keywords), reference = policy(folder, lora), plain()
    replies = {"chosen": REPLIES, "rejected": REPLIES[::-1]}
    rows = Dataset.from_dict({"prompt": PROMPTS, **replies})
    config = trl.DPOConfig(**settings, **options)
    log = first_log(trl.DPOTrainer(model, args=config, train_dataset=rows, **keywords))
    for name, own in replies.items():
        starts = [len(ids_of(prompt, add_generation_prompt=True)) - 1 for prompt in PROMPTS]
        whole = [ids_of(prompt + reply) for prompt, reply in zip(PROMPTS, own, strict=True)]
        sums = [log_probs(reference, ids)[at:].sum() for ids, at in zip(whole, starts, strict=True)]
        assert log[f"logps/{name}"] == pytest.approx(sum(sums).item() / 4, abs=1e-3)
        # The reference has the policy's weights, so any reward would come from another mask.
        assert log[f"rewards/{name}"] == pytest.approx(0, abs=1e-4)


def first_rewards(model, rows, settings, **options):
    config = trl.DPOConfig(**settings, **options)
    trainer = trl.DPOTrainer(model, args=config, train_dataset=rows, processing_class=tokenizer())
    return first_log(trainer)["rewards/chosen"]


@pytest.mark.parametrize("by_path", [False, True])
def test_dpo_goes_on_from_a_saved_model(settings, tmp_path, by_path):
    masked(plain()).save_pretrained(path := str(tmp_path / "saved"))
    rows = Dataset.from_dict({"prompt": PROMPTS, "chosen": REPLIES, "rejected": REPLIES[::-1]})
    model = path if by_path else MaskedModel.from_pretrained(path)
    assert first_rewards(model, rows, settings) == pytest.approx(0, abs=1e-4)


def test_cached_reference_scores_are_those_of_the_same_spec(settings, tmp_path):
    rows = Dataset.from_dict({"prompt": PROMPTS, "chosen": REPLIES, "rejected": REPLIES[::-1]})
    rows.save_to_disk(tmp_path / "rows")
    for window in 99, 3:
        model = MaskedModel(plain(), pg.load("sliding_window", window=window))
        rows = Dataset.load_from_disk(tmp_path / "rows")
        rewards = first_rewards(model, rows, settings, precompute_ref_log_probs=True)
        assert rewards == pytest.approx(0, abs=1e-4)


def test_a_prompt_keeps_the_ends_of_its_turns_under_another_eos():
    prompt, model = torch.tensor([ids_of(PROMPTS[0], add_generation_prompt=True)]), masked(plain())
    options = {"max_new_tokens": 1, "eos_token_id": 5, "pad_token_id": tokenizer().eos_token_id}
    assert model.generate(prompt, **options)[0, -1] == model(prompt).logits[0, -1].argmax()


def grpo(model, keywords, settings, prompts, **options):
    """What GRPO sampled and scored in a step, and its log."""
    scored = []

    class Watching(trl.GRPOTrainer):
        def compute_loss(self, model, inputs, *args, **more):
            scored.append(inputs)
            return super().compute_loss(model, inputs, *args, **more)

    def reward(completion_ids, **_):
        return [float(ids[0] % 5) for ids in completion_ids]

    options = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1} | options
    config = trl.GRPOConfig(**settings, **options)
    rows = Dataset.from_dict({"prompt": prompts})
    log = first_log(Watching(model, reward, config, train_dataset=rows, **keywords))
    return scored[0], log


@pytest.mark.parametrize("lora", [None, "by TRL", "inside"])
def test_grpo_samples_and_scores_under_the_spec(settings, folder, lora):
    (model, keywords), reference = policy(folder, lora), plain()
    # With two steps for each sample, TRL keeps the policy's own log-probabilities too.
    scored, log = grpo(model, keywords, settings, PROMPTS[:2], top_k=1, num_iterations=2)
    for item in range(4):
        prompt = scored["prompt_ids"][item][scored["prompt_mask"][item].bool()].tolist()
        completion = scored["completion_ids"][item].tolist()
        assert completion == greedy(reference, prompt, 4)
        expected = log_probs(reference, prompt + completion)[-4:]
        assert_close(scored["old_per_token_logps"][item], expected, **CLOSE)
        assert_close(scored["ref_per_token_logps"][item], expected, **CLOSE)
    assert log["kl"] == pytest.approx(0, abs=1e-6)


def dialogue(folder):
    roles = {"user": "question", "assistant": "answer"}
    spec, model = (
        pg.load("perceive_dialogue", pairs=2),
        hf.AutoModelForCausalLM.from_pretrained(folder),
    )
    return MaskedModel(model, spec, ["look", "think"], processor=tokenizer(), roles=roles)


def dialogue_log_probs(model, ids):
    """One turn with no picture: the answer sees the text and each THINK, through a dense mask."""
    start = len(ids) - 1 - ids[::-1].index(tokenizer().convert_tokens_to_ids("<|im_start|>"))
    reference, length = plain(), len(ids) + 4
    text = reference.get_input_embeddings()(torch.tensor(ids))
    look, think = (model.latents[name].flatten(0, -2) for name in ("look", "think"))
    latents = torch.stack([look[0], think[0], look[-1], think[-1]])
    mask = torch.ones(length, length).tril().bool()
    mask[start + 2, start] = mask[start + 3, start : start + 2] = False
    mask[start + 4 :, [start, start + 2]] = False
    embeddings = torch.cat([text[:start], latents, text[start:]])
    logits = reference(inputs_embeds=embeddings[None], attention_mask=mask[None, None]).logits[0]
    rows = [*range(start - 1), *range(start + 3, length - 1)]
    return logits[rows].log_softmax(-1)[range(len(rows)), ids[1:]]


def test_sft_trains_latents_that_the_ids_have_no_rows_for(settings, folder):
    model = dialogue(folder)
    chats = [chat(("user", "the cat")) + REPLIES[0], chat(("user", "a")) + REPLIES[1]]
    loss = -torch.cat([dialogue_log_probs(model, ids_of(each)) for each in chats]).mean()
    look = model.latents["look"]
    expected = look.detach() - RATE * torch.autograd.grad(loss, look)[0]
    config = trl.SFTConfig(**settings, packing=True)
    rows = Dataset.from_dict({"messages": chats})
    trainer = trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer())
    assert trainer.train().training_loss == pytest.approx(loss.item(), abs=1e-4)
    assert_close(look, expected, **CLOSE)


def test_grpo_with_latents(settings, folder):
    model, prompts = dialogue(folder), [chat(("user", "the cat")), chat(("user", "a"))]
    settings["learning_rate"] = 0
    scored, log = grpo(model, {"processing_class": tokenizer()}, settings, prompts)
    for item in range(4):
        prompt = scored["prompt_ids"][item][scored["prompt_mask"][item].bool()].tolist()
        expected = dialogue_log_probs(model, prompt + scored["completion_ids"][item].tolist())
        assert_close(scored["ref_per_token_logps"][item], expected[-4:], **CLOSE)
    assert log["kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_pipeline(batch_size):
    generator = hf.pipeline("text-generation", masked(), tokenizer=tokenizer())
    options = {"max_new_tokens": 3, "do_sample": False, "return_tensors": True}
    results = generator(PROMPTS[:2], batch_size=batch_size, **options)
    for prompt, [result] in zip(PROMPTS, results, strict=False):
        expected = greedy(plain(), ids_of(prompt, add_generation_prompt=True), 3)
        assert result["generated_token_ids"][-3:] == expected


def test_the_evaluation_harness(tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    own, choices = tokenizer(), ["the mat", "no"]
    texts = own.apply_chat_template(PROMPTS[:3], tokenize=False, add_generation_prompt=True)
    data = tmp_path / "data.jsonl"
    data.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    task = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "doc_to_text": "text",
        "target_delimiter": "",
    }
    scoring = {"output_type": "multiple_choice", "doc_to_choice": choices, "doc_to_target": 0}
    writing = {"output_type": "generate_until", "doc_to_target": "no"}
    writing["generation_kwargs"] = {"max_gen_toks": 3, "until": ["never"]}
    results = simple_evaluate(
        HFLM(masked(), tokenizer=own, batch_size=2),
        tasks=[task | scoring | {"task": "scoring"}, task | writing | {"task": "writing"}],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )["samples"]
    reference = plain()
    for text, scored, written in zip(texts, results["scoring"], results["writing"], strict=True):
        # The harness moves a context's last whitespace into its continuation.
        start = len(own.encode(text.rstrip())) - 1
        sums = [
            log_probs(reference, own.encode(text + each))[start:].sum().item() for each in choices
        ]
        assert [score for score, _ in scored["filtered_resps"]] == pytest.approx(sums, abs=1e-3)
        expected = own.decode(greedy(reference, own.encode(text), 3), skip_special_tokens=True)
        assert written["filtered_resps"] == [expected]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return results_of_two_ranks("tests.models.two_processes", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("job", ["streamed", "sft"])
def test_trainers_under_ddp(ranks, job):
    reference = plain()
    if job == "sft":
        scores = [log_probs(reference, ids_of(each)) for each in CHATS]
    else:
        scores = [reply_log_probs(reference, CHATS[number]) for number in (0, 1, 2, 0)]
    loss = -torch.cat(scores).mean()
    expected = loss.item(), after_a_step(reference, loss)
    for results in ranks:
        assert_close(results[job], expected, **CLOSE)


def test_fsdp2(ranks):
    reference = plain()
    losses = [-reply_log_probs(reference, each).mean() for each in CHATS[:2]]
    expected = after_a_step(reference, sum(losses) / 2)
    for results, loss in zip(ranks, losses, strict=True):
        assert_close(results["sharded"], (loss.item(), expected), **CLOSE)


def test_generation_stops_where_scoring_would_see_another_message():
    own = tokenizer()
    forced, prompt = (
        own.encode("a<|im_start|>user\nbcd"),
        ids_of(PROMPTS[0], add_generation_prompt=True),
    )
    options = {"max_new_tokens": len(forced), "eos_token_id": None}
    sequence = masked().generate(
        torch.tensor([prompt]),
        prefix_allowed_tokens_fn=lambda _, ids: [forced[len(ids) - len(prompt)]],
        **options,
    )
    assert own.decode(sequence[0, len(prompt) :]) == "a<|im_start|>user\n"


def test_an_item_that_is_stopped_early_ends_where_a_trainer_looks():
    own, prompt = tokenizer(), ids_of(PROMPTS[0], add_generation_prompt=True)
    stopped = own.encode("a<|im_start|>user\n")
    going_on = own.encode("b") * (len(stopped) + 3)
    forced, pad = [stopped + own.encode("c") * 3, going_on], own.encode("x")[0]
    sequences = masked().generate(
        torch.tensor([prompt] * 2),
        attention_mask=torch.ones(2, len(prompt)),
        prefix_allowed_tokens_fn=lambda item, ids: [forced[item][len(ids) - len(prompt)]],
        max_new_tokens=len(going_on),
        pad_token_id=pad,
    )
    ended = [*stopped, own.eos_token_id, pad, pad]
    assert sequences[:, len(prompt) :].tolist() == [ended, going_on]


def test_a_turn_that_is_fed_into_the_reply_is_refused():
    own, model = tokenizer(), masked()
    prompt = ids_of(PROMPTS[0], add_generation_prompt=True)
    reply, turn = own.encode("no<|im_end|>\n"), own.encode("<|im_start|>user\nWhy?<|im_end|>\n")
    decoding = model.start(torch.tensor([prompt]))
    with pytest.raises(pg.BindError, match="'user' within 'assistant'"):
        decoding.feed([reply + turn])
    decoding.draft([reply + turn])
    with pytest.raises(pg.BindError, match="'user' within 'assistant'"):
        decoding.accept()
    decoding.accept(last=len(reply) - 1)
    fork = decoding.fork()
    with pytest.raises(pg.BindError, match="'user' within 'assistant'"):
        [fork.feed([token]) for token in turn]
    decoding.enter("user")
    expected = logits_of(plain(), prompt + reply + turn)[-1]
    assert_close(decoding.feed([turn])[0], expected, **CLOSE)


def test_the_trainer_is_stopped_if_collate_can_label_nothing(settings):
    model = MaskedModel(plain(), pg.load("shared_prefix"))
    arguments = hf.TrainingArguments(**settings, remove_unused_columns=False)
    rows = [{"prompt": [3, 4], "branch": [[5, 6], [7]]}] * 4
    with pytest.raises(pg.BindError, match="no token of this step has a label"):
        hf.Trainer(model, arguments, model.collate, rows).train()
