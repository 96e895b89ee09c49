"""The model adapter on a small random Llama, where our own costs weigh the most.

The peer is the same model with SDPA and a hand-written 4-D mask. Both sides start from labels.
"""

from functools import cache, partial
from importlib import import_module
from inspect import signature

import torch

import perceive_graph as pg
from benchmarks.variants import GENERATING, TAIL, VARIANTS
from benchmarks.workloads import Task, Workload
from benchmarks.workloads.tensors import draw, hand_written

WORDS = 1000


@cache
def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
    shape |= {"max_position_embeddings": 8192}
    config = LlamaConfig(vocab_size=WORDS, num_hidden_layers=6, eos_token_id=None, **shape)
    return LlamaForCausalLM(config).eval()


def _masked(variant, length):
    llama()  # which is no part of a first call
    return partial(_wrapped, variant, length)


@cache
def _wrapped(variant, length):
    return import_module("perceive_graph.models").MaskedModel(
        llama(), VARIANTS[variant].spec(length)
    )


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
        lambda data, ours, theirs: torch.testing.assert_close(ours, theirs),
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
        from transformers import DynamicCache

        tokens, done = [ids], 0
        takes = signature(llama().forward).parameters
        past = {"cache" if "cache" in takes else "past_key_values": DynamicCache()}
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
        lambda data, ours, theirs: torch.testing.assert_close(ours, theirs),
        lambda: length**2,
    )


def probing(variant, length, options):
    model, ids = llama().model, torch.randint(WORDS, (1, length))

    def ours(data):
        batch = VARIANTS[variant].bind(data)
        return pg.probe(batch, model, ids, attention_mask=pg.dense(batch), use_cache=False)

    return Task(ours, draw(variant, length, 1, 1), job=lambda: length**2)


WORKLOADS = [
    Workload("model adapter", "training step", training, (100, 300), variants=GENERATING),
    Workload("model adapter", "generate", generation, (100, 300), "1 x {:,}", GENERATING),
    Workload("Python", "probe", probing, (None, 40), "1 x {:,}", ["passages"], memory_power=2),
]
