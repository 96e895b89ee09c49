"""SmolLM2-135M under LOOK/THINK, beside the same model with SDPA and a dense 4-D mask.

The spec is perceive_deliberate with 4 pairs, a question of 64 tokens and an answer of 32, in
float32 on the CPU and bfloat16 on a GPU. The peer gets its masks, positions and embeddings
ready-made, while our times include binding, positions and planning. Both compute logits only for
the rows that need them, and their results are compared.

- Decoding: the peer is the faster of transformers' dynamic and static caches. A step costs the
  same whatever the tokens are, so both sides prefill one item and copy it four times. Our cache's
  size includes its spare room; the peer's has none.
- Training: forward and backward through all weights, with no optimizer. At 4,200 tokens on the
  CPU a step takes about a minute, so it is timed once, as is the prefill.
- TRL: `SFTTrainer.training_step` on one chat under tool_chat, from plain ids, so labelling is
  included. Here the peer is the plain model with its own causal attention.
"""

from collections.abc import Iterator
from functools import partial
from tempfile import TemporaryDirectory

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import perceive_graph as pg
from benchmarks.harness import Options, Row, race
from perceive_graph.models import MaskedModel

MODEL, PEER = "HuggingFaceTB/SmolLM2-135M-Instruct", "dense mask"
QUESTION, PAIRS, ANSWER, ITEMS = 64, 4, 32, 4
SHORT, LONG = 300, 4200
TRL_STEP = f"training step through TRL, 1 x {SHORT}"
_STEPS = 24


class Work:
    """One item, and what the peer needs to run it."""

    def __init__(self, masked, model, prompt, answer):
        self.masked, self.model = masked, model
        device = self.model.device
        lengths = {"prompt": prompt, "question": QUESTION, "answer": answer}
        self.parts = {
            name: torch.randint(9, 9000, (1, n), device=device) for name, n in lengths.items()
        }
        inputs = masked.collate(**self.parts)
        self.ids, self.batch = inputs["input_ids"], inputs["batch"]
        self.mask = pg.dense(self.batch, dtype=self.model.dtype)
        self.settle = torch.cuda.synchronize if device.type == "cuda" else lambda: None
        self.tolerance = 1e-2 if self.model.dtype == torch.float32 else 1.0

    def dense(self, **options):
        embeddings = self.masked.latents.writer(self.batch)(
            self.model.get_input_embeddings()(self.ids)
        )
        return self.model(inputs_embeds=embeddings, attention_mask=self.mask, **options)

    def compare(self, results):
        torch.testing.assert_close(results["ours"], results[PEER], atol=self.tolerance, rtol=0)


def training(masked, model, prompt):
    work, losses = Work(masked, model, prompt, ANSWER), {}

    def ours():
        return masked(**masked.collate(**work.parts), logits_to_keep=ANSWER + 1).loss

    def dense():
        logits = work.dense(logits_to_keep=ANSWER + 1, use_cache=False).logits
        return cross_entropy(logits[0, :-1].float(), work.parts["answer"][0])

    def step(name, forward, _):
        loss = forward()
        loss.backward()
        losses[name] = loss.detach()

    contenders = {"ours": partial(step, "ours", ours), PEER: partial(step, PEER, dense)}
    once = prompt == LONG and work.ids.is_cpu
    rounds = {"rounds": 1, "warm_up": 0} if once else {"rounds": 5}
    times = race(contenders, masked.zero_grad, 0, settle=work.settle, **rounds)
    work.compare(losses)
    masked.zero_grad()
    target = 1.4 if prompt == LONG else 1
    yield Row(f"training step, 1 x {prompt:,}", times["ours"], PEER, times[PEER], target)


def trl_step(model, options):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    masked = MaskedModel(model, pg.load("tool_chat"), processor=tokenizer)
    roles = ["user", "assistant", "tool", "assistant"] * 3
    messages = [{"role": role, "content": "The cat sat on the mat. " * 3} for role in roles]
    rows = Dataset.from_dict({"messages": [messages]})
    contenders = {}
    with TemporaryDirectory() as folder:
        for name, each in ("ours", masked), ("plain", model):
            config = SFTConfig(
                folder, max_length=SHORT, bf16=False, use_cpu=model.device.type == "cpu"
            )
            trainer = SFTTrainer(each, config, train_dataset=rows, processing_class=tokenizer)
            trainer.current_gradient_accumulation_steps = 1  # as `train` would set it
            inputs = next(iter(trainer.get_train_dataloader()))
            assert inputs["input_ids"].shape == (1, SHORT)
            contenders[name] = partial(_trainer_step, trainer, inputs)
        times = race(contenders, model.zero_grad, 0, rounds=9, settle=options.settle)
    model.zero_grad()
    model.eval()
    yield Row(TRL_STEP, times["ours"], "plain model", times["plain"], 0.97)


def _trainer_step(trainer, inputs, _):
    trainer.training_step(trainer.model, dict(inputs))


@torch.no_grad()
def decoding(masked, model, prompt):
    work, made = Work(masked, model, prompt, 0), {}
    device, length = work.ids.device, work.ids.shape[1]
    prefills = {
        "ours": lambda _: made.update(ours=masked.start(**masked.collate(**work.parts))),
        PEER: lambda _: made.update(peer=work.dense(logits_to_keep=1, use_cache=True)),
    }
    rounds = {"rounds": 1, "warm_up": 0} if prompt == LONG and work.ids.is_cpu else {}
    times = race(prefills, seconds=0, settle=work.settle, **rounds)
    yield Row(f"prefill, 1 x {prompt:,}", times["ours"], PEER, times[PEER])

    ours, dynamic = made["ours"], made["peer"].past_key_values
    ours.reorder(torch.zeros(ITEMS, dtype=torch.int64))
    dynamic.batch_repeat_interleave(ITEMS)
    size = sum(layer.keys.nbytes + layer.values.nbytes for layer in dynamic.layers)
    case, target = f"{ITEMS} x {prompt:,}", 25 if prompt == LONG else None
    yield Row(
        f"cache after the prefill, {case}",
        ours.cache.nbytes / 1e6,
        "full cache",
        size / 1e6,
        target,
        "MB",
    )

    total = length + _STEPS + 1
    static = StaticCache(model.config, max_cache_len=total)
    for number, layer in enumerate(dynamic.layers):
        static.update(layer.keys, layer.values, number)
    whole = masked.spec.bind(prompt=prompt, question=QUESTION, answer=_STEPS + 1, device=device)
    rows = pg.dense(whole, dtype=model.dtype, queries="answer").expand(ITEMS, -1, -1, -1)
    token, logits = torch.full((ITEMS, 1), 9, device=device), {}

    def steps_of(cache):
        for step in range(_STEPS + 1):
            mask = rows[:, :, step, None, : total if cache is static else length + step + 1]
            where = {"attention_mask": mask, "position_ids": torch.full_like(token, length + step)}
            logits[PEER] = model(token, past_key_values=cache, **where).logits[:, 0]
            yield

    peers = {"dynamic cache": steps_of(dynamic), "static cache": steps_of(static)}
    contenders = {name: partial(next, steps) for name, steps in peers.items()}
    contenders["ours"] = lambda _: logits.update(ours=ours.feed(token))
    times = race(contenders, seconds=0, rounds=_STEPS, settle=work.settle)
    work.compare(logits)
    best, other = sorted(peers, key=times.get)
    target, note = 2 if prompt == LONG else 1, f"{other}: {times[other]:.0f} ms"
    yield Row(
        f"decode step, {case}", times["ours"], f"{PEER}, {best}", times[best], target, note=note
    )


def run(options: Options) -> Iterator[Row]:
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, attn_implementation="sdpa")
    spec = pg.load("perceive_deliberate", pairs=PAIRS)
    torch.manual_seed(0)
    masked = MaskedModel(model.to(options.device), spec, latents=["look", "think"])
    for prompt in SHORT, LONG:
        cases = f"prefill, 1 x {prompt:,}", f"decode step, {ITEMS} x {prompt:,}"
        if any(map(options.wants, (*cases, f"cache after the prefill, {ITEMS} x {prompt:,}"))):
            yield from decoding(masked, model, prompt)
        if options.wants(f"training step, 1 x {prompt:,}"):
            yield from training(masked, model, prompt)
    if options.wants(TRL_STEP):
        yield from trl_step(model, options)
