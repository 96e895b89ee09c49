"""The model adapter on a small random Llama, where our own costs weigh the most.

The peer is the same model with SDPA and a hand-written 4-D mask. Both sides start from labels.
"""

from functools import cache, partial
from importlib import import_module
from inspect import signature
from pathlib import Path

import torch

import perceive_graph as pg
from benchmarks.variants import GENERATING, TAIL, VARIANTS
from benchmarks.workloads import Task, Workload
from benchmarks.workloads.tensors import draw, hand_written

WORDS, COMPLETIONS = 1000, 4
DRAFT, ACCEPTED, ROUNDS = 8, 4, 6


@cache
def llama(layers=6):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
    shape |= {"max_position_embeddings": 8192}
    config = LlamaConfig(vocab_size=WORDS, num_hidden_layers=layers, eos_token_id=None, **shape)
    return LlamaForCausalLM(config).eval()


def _masked(variant, length, **options):
    """The Llama is made now, so that it is no part of a first call."""
    return cache(partial(_wrapped, llama(), variant, length, **options))


def _wrapped(model, variant, length=0, **options):
    return import_module("perceive_graph.models").MaskedModel(
        model, VARIANTS[variant].spec(length), **options
    )


def _empty_cache():
    """The keyword for it differs by release."""
    from transformers import DynamicCache

    takes = signature(llama().forward).parameters
    return {"cache" if "cache" in takes else "past_key_values": DynamicCache()}


def _same(data, ours, theirs):
    torch.testing.assert_close(ours, theirs)


def training(variant, length, options):
    masked, ids = _masked(variant, length), torch.randint(WORDS, (2, length))

    def step(data, **inputs):
        model = masked() if "batch" in inputs else llama()
        loss = model(ids, labels=ids.where(data["valid"], -100), **inputs).loss
        torch.autograd.grad(loss, list(llama().parameters()))
        return loss.detach()

    def by_hand(data):
        return step(data, attention_mask=hand_written(variant, data), use_cache=False)

    return Task(
        lambda data: step(data, batch=masked().spec.bind_tokens(**data)),
        draw(variant, length, 2),
        {"dense mask": by_hand},
        _same,
        lambda: length**2,
    )


def generation(variant, length, options):
    """A prefill, and then `TAIL` - 1 greedy tokens."""
    masked, start = _masked(variant, length), length - TAIL + 1
    ids = torch.randint(WORDS, (1, start))

    def ours(data):
        labels = {name: each[:, :start] for name, each in data.items()}
        batch = masked().spec.bind_tokens(**labels, unfinished=True)
        return masked().generate(ids, batch, max_new_tokens=TAIL - 1, do_sample=False)[:, start:]

    @torch.no_grad()
    def by_hand(data):
        tokens, done, past = [ids], 0, _empty_cache()
        for stop in range(start, length):
            mask = hand_written(variant, data, slice(done, stop))[..., :stop]
            out = llama()(tokens[-1], attention_mask=mask, logits_to_keep=1, **past)
            tokens.append(out.logits.argmax(dim=-1))
            done = stop
        return torch.cat(tokens[1:], dim=1)

    return Task(
        ours,
        draw(variant, length, 2, 1),
        {"a bare loop, dense mask": by_hand},
        _same,
        lambda: length**2,
    )


@torch.no_grad()
def drafting(variant, length, options):
    """Rounds of a draft that is kept in part, after a prefill that is not timed."""
    (data,), start = draw(variant, length, 1, 1), length - DRAFT - (ROUNDS - 1) * ACCEPTED
    prompt, guess = torch.randint(WORDS, (1, start)), torch.randint(WORDS, (1, DRAFT))
    masked, past = _wrapped(llama(), variant), _empty_cache()
    labels = {name: each[:, :start] for name, each in data.items()}
    decoding = masked.start(prompt, masked.spec.bind_tokens(**labels, unfinished=True))
    mask = hand_written(variant, data, slice(start))[..., :start]
    llama()(prompt, attention_mask=mask, logits_to_keep=1, **past)
    (keys,) = past.values()

    def ours(data):
        own = decoding.fork()
        for _ in range(ROUNDS):
            logits = own.draft(guess)
            own.accept(last=ACCEPTED - 1)
        return logits

    @torch.no_grad()
    def by_hand(data):
        for done in range(start, start + ROUNDS * ACCEPTED, ACCEPTED):
            mask = hand_written(variant, data, slice(done, done + DRAFT))[..., : done + DRAFT]
            logits = llama()(guess, attention_mask=mask, **past).logits
            keys.crop(ACCEPTED - DRAFT)
        keys.crop(-ROUNDS * ACCEPTED)
        return logits

    return Task(ours, [data], {"dense mask": by_hand}, _same)


def sharing(variant, length, options):
    """A training step on rows that differ only in their last `TAIL` tokens."""
    ids = torch.randint(WORDS, (1, length)).repeat(COMPLETIONS, 1)
    ids[:, -TAIL:] = torch.randint(WORDS, (COMPLETIONS, TAIL))
    (item,) = draw(variant, length, 1, 1)
    data = {name: each.repeat(COMPLETIONS, 1) for name, each in item.items()}

    def step(masked, data):
        loss = masked()(ids, masked().spec.bind_tokens(**data), labels=ids).loss
        torch.autograd.grad(loss, list(llama().parameters()))
        return loss.detach()

    ours = partial(step, _masked(variant, length, share_prefixes=True))
    return Task(ours, [data], {"unshared": partial(step, _masked(variant, length))}, _same)


def wrapping(variant, layers, options):
    return Task(partial(_wrapped, variant=variant), [llama(layers)])


def saving(variant, layers, options):
    folder, model = Path(options.scratch, f"saved_{layers}"), llama(layers)
    masked = _wrapped(model, variant)
    peers = {"plain model": lambda _: model.save_pretrained(folder / "plain")}
    return Task(lambda _: masked.save_pretrained(folder / "masked"), peers=peers)


def loading(variant, layers, options):
    """With a pass over one token, since transformers reads a weight only when it is used."""
    folder, model = Path(options.scratch, f"loaded_{layers}"), llama(layers)
    masked, ids = _wrapped(model, variant), torch.tensor([[1]])
    masked.save_pretrained(folder / "masked")
    model.save_pretrained(folder / "plain")

    def ours(_):
        loaded = type(masked).from_pretrained(folder / "masked")
        return loaded(ids, loaded.spec.bind_tokens(torch.tensor([[0]]), unfinished=True)).logits

    peers = {"plain model": lambda _: type(model).from_pretrained(folder / "plain")(ids).logits}
    return Task(ours, peers=peers, agree=_same)


def probing(variant, length, options):
    model, ids = llama().model, torch.randint(WORDS, (1, length))

    def ours(data):
        batch = VARIANTS[variant].bind(data)
        return pg.probe(batch, model, ids, attention_mask=pg.dense(batch), use_cache=False)

    return Task(ours, draw(variant, length, 1, 1), job=lambda: length**2)


_with_heads = partial(Workload, "model adapter", variants=["tutor"])
WORKLOADS = [
    Workload("model adapter", "training step", training, (100, 300), variants=GENERATING),
    Workload("model adapter", "generate", generation, (100, 300), "1 x {:,}", GENERATING),
    _with_heads("draft", drafting, (100, 300), "1 x {:,}"),
    _with_heads("shared prefixes", sharing, (100, 200), f"{COMPLETIONS} x {{:,}}"),
    _with_heads("wrap", wrapping, (None, 6), "{} layers"),
    _with_heads("save", saving, (None, 6), "{} layers"),
    _with_heads("load", loading, (None, 6), "{} layers"),
    Workload("Python", "probe", probing, (None, 40), "1 x {:,}", ["passages"], memory_power=2),
]
