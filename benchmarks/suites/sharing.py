"""Training with shared prefixes, beside the plain model with SDPA's causal kernel.

- The small Llama has 4 layers of width 512, 8 query and 2 key heads, and a vocabulary of 2,048.
  A step is forward and backward with no optimizer, and both sides compute logits only after the
  prompt. Our times include labelling, finding the tree and planning. The losses are compared.
- The note has the same `MaskedModel` without sharing, which tells our kernel's part in the gain.
- Activation memory is what autograd keeps for the backward pass, less the weights.
- The agent's rollouts have a prompt of 256, and four turns of 96 that each fork in two.
- The GRPO step is TRL's own on SmolLM2-135M: generation, rewards, backward and the optimizer.
"""

import time
from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, TrainerCallback

import perceive_graph as pg
from benchmarks.harness import Options, Row, figure, race
from perceive_graph.models import MaskedModel

MODEL, PEER = "HuggingFaceTB/SmolLM2-135M-Instruct", "plain model"
VOCABULARY = 2048
GRPO_PROMPT, GRPO_COMPLETION, GRPO_GROUP = 256, 16, 8


def rollouts(prompt, turn, forks):
    """Rows that fork at each turn into so many, and the length of their prompt."""
    ids = torch.randint(VOCABULARY, (1, prompt))
    for count in forks:
        ids = ids.repeat_interleave(count, dim=0)
        turns = torch.randint(VOCABULARY, (len(ids), turn))
        turns[:, 0] = torch.arange(len(ids))  # so that no two branches begin alike by chance
        ids = torch.cat([ids, turns], dim=1)
    return ids, prompt


def unrelated():
    ids = torch.randint(VOCABULARY, (4, 1152))
    ids[:, 0] = torch.arange(len(ids))
    return ids, 1024


# Each has its rows, and the targets for time and for memory.
CASES = {
    "prompt of 1,024, 8 completions of 128": (partial(rollouts, 1024, 128, [8]), 4, 3),
    "prompt of 1,024, 2 completions of 128": (partial(rollouts, 1024, 128, [2]), 1.7, None),
    # The tree has 3,136 of the 10,240 tokens, and the target is 85% of that gain.
    "agent, 16 rollouts of four turns": (partial(rollouts, 256, 96, [2] * 4), 2.78, None),
    "nothing to share, 4 x 1,152": (unrelated, 0.97, None),
}


def small_llama(dtype):
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=512,
        intermediate_size=1408,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        use_cache=False,
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")


def loss_of(model, ids, prompt):
    logits = model(input_ids=ids, logits_to_keep=ids.shape[1] - prompt + 1).logits
    return cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, prompt:].flatten())


def activation_megabytes(model, ids, prompt):
    kept = {}

    def note(tensor):
        storage = tensor.untyped_storage()
        kept[storage.data_ptr()] = storage  # held, so that no address is used twice

    with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
        loss_of(model, ids, prompt)
    for weight in model.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in kept.values()) / 1e6


def training(case, models, options):
    rows, time_target, memory_target = CASES[case]
    ids, prompt = rows()
    ids, losses = ids.to(options.device), {}

    def step(name, _):
        loss = loss_of(models[name], ids, prompt)
        loss.backward()
        losses[name] = loss.detach()

    if options.wants(name := f"step, {case}"):
        contenders = {side: partial(step, side) for side in models}
        times = race(contenders, models[PEER].zero_grad, options.seconds, settle=options.settle)
        torch.testing.assert_close(losses["ours"], losses[PEER], atol=1e-2, rtol=0)
        note = f"unshared: {figure(times['unshared'])} ms"
        yield Row(name, times["ours"], PEER, times[PEER], time_target, note=note)
    if options.wants(name := f"activations, {case}"):
        ours, theirs = (activation_megabytes(models[side], ids, prompt) for side in ("ours", PEER))
        yield Row(name, ours, PEER, theirs, memory_target, "MB")


class StepClock(TrainerCallback):
    def __init__(self, settle):
        self.settle, self.milliseconds = settle, []

    def on_step_begin(self, *_, **__):
        self.start = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.settle()
        self.milliseconds.append((time.perf_counter() - self.start) * 1e3)


def grpo_milliseconds(model, options):
    """The second step of a stock trainer, since the first compiles and allocates."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    words = tokenizer(" ".join(map(str, range(GRPO_PROMPT))))["input_ids"][:GRPO_PROMPT]
    settings = GRPOConfig(
        str(options.scratch),
        max_steps=2,
        per_device_train_batch_size=GRPO_GROUP,
        num_generations=GRPO_GROUP,
        max_completion_length=GRPO_COMPLETION,
        generation_kwargs={"min_new_tokens": GRPO_COMPLETION},
        gradient_checkpointing=False,
        bf16=options.device != "cpu",
        use_cpu=options.device == "cpu",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    clock = StepClock(options.settle)
    GRPOTrainer(
        model,
        reward_funcs=distinct_characters,
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": [tokenizer.decode(words)] * 2}),
        processing_class=tokenizer,
        callbacks=[clock],
    ).train()
    return clock.milliseconds[-1]


def distinct_characters(completions, **_):
    return [float(len(set(text))) for text in completions]


def grpo(options):
    name = f"GRPO step, prompt of {GRPO_PROMPT}, {GRPO_GROUP} completions of {GRPO_COMPLETION}"
    if options.wants(name):
        load = partial(AutoModelForCausalLM.from_pretrained, MODEL, dtype=torch.float32)
        ours = grpo_milliseconds(
            MaskedModel(load(), pg.load("causal"), share_prefixes=True), options
        )
        yield Row(name, ours, PEER, grpo_milliseconds(load(), options))


def run(options: Options) -> Iterator[Row]:
    torch.manual_seed(0)
    plain = small_llama(torch.float32 if options.device == "cpu" else torch.bfloat16)
    plain = plain.to(options.device).train()
    masked = partial(MaskedModel, plain, pg.load("causal"))
    models = {"ours": masked(share_prefixes=True), "unshared": masked(), PEER: plain}
    for case in CASES:
        yield from training(case, models, options)
    yield from grpo(options)
