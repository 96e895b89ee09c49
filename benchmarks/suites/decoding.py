"""Decoding with the cache after 4,200 tokens, in float32 on the CPU and bfloat16 on a GPU.

- Samples: SmolLM2-135M under perceive_deliberate. The peer is transformers' `generate`, with a hook
  that hands each pass its rows of a dense mask. Both sides include the prefill. The peer runs one
  for each sample, so it draws only half as many, to save minutes. Its time is a lower bound.
- Loops: one step of each, under a spec that drops no key. Their uncached form is a pass over the
  whole sequence. It is timed once, on the prompt alone and by our own attention, which is faster
  than a dense mask. So it is a lower bound, most of all for beams and trees, which need several.
- The turn with a picture: SmolVLM-256M in the third turn of a dialogue, each with one tile.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import perceive_graph as pg
from benchmarks.harness import Options, Row, race
from perceive_graph.models import MaskedModel

TEXT, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT, QUESTION, SAMPLES, NEW, BEAMS, BLOCK = 4200, 64, 8, 32, 4, 8
TREE = [-1, -1, -1, 0, 0, 0, 1, 1, 2, 3, 3, 4, 6, 9, 9, 13]


def _once(call, options):
    return race({"": lambda _: call()}, seconds=0, rounds=1, warm_up=0, settle=options.settle)[""]


def _ids(count, options, size=1):
    return torch.randint(9, 9000, (size, count), device=options.device)


def _rows(steps, uncached, options):
    """Each step's median beside one uncached pass."""
    steps = {case: step for case, step in steps.items() if options.wants(case)}
    theirs = _once(uncached, options) if steps else None
    for case, step in steps.items():
        ours = race({case: lambda _, step=step: step()}, seconds=0, settle=options.settle)[case]
        yield Row(case, ours, "one uncached pass", theirs, 10)


def samples(model, options):
    masked = MaskedModel(model, pg.load("perceive_deliberate"), ["look", "think"])
    inputs = masked.collate(prompt=_ids(PROMPT, options), question=_ids(QUESTION, options))
    whole = masked.spec.bind(prompt=PROMPT, question=QUESTION, answer=NEW, device=options.device)
    mask, done, results = pg.dense(whole, dtype=model.dtype), 0, {}
    embeddings = model.get_input_embeddings()(inputs["input_ids"])
    embeddings = masked.latents.writer(inputs["batch"])(embeddings)
    settings = {"do_sample": True, "output_logits": True}
    settings |= {"min_new_tokens": NEW, "max_new_tokens": NEW, "return_dict_in_generate": True}

    def with_mask(_, arguments, keywords):
        nonlocal done
        rows = slice(done, done := done + keywords["position_ids"].shape[1])
        return arguments, keywords | {"attention_mask": mask[:, :, rows, :done]}

    def timed(name, generate, count):
        torch.manual_seed(0)
        call = partial(generate, **settings, num_return_sequences=count)
        return _once(lambda: results.update({name: call().logits[0][0]}), options)

    ours = timed("ours", partial(masked.generate, **inputs), SAMPLES)
    with model.register_forward_pre_hook(with_mask, with_kwargs=True):
        theirs = timed("theirs", partial(model.generate, inputs_embeds=embeddings), SAMPLES // 2)
    if model.dtype == torch.float32:
        torch.testing.assert_close(results["ours"], results["theirs"], atol=1e-2, rtol=0)
    peer = f"generate, dense mask, only {SAMPLES // 2} samples"
    yield Row(f"{SAMPLES} samples of {NEW} tokens", ours, peer, theirs, 5)


def loops(model, options):
    masked, prompt = MaskedModel(model, pg.load("causal")), _ids(PROMPT, options)
    decoding, token = masked.start(prompt, output_hidden_states=True), _ids(1, options)
    beams = decoding.fork()
    beams.reorder(torch.zeros(BEAMS, dtype=torch.int64))

    def speculate(count, parents, last):
        decoding.draft(_ids(count, options), parents)
        decoding.accept(last)

    def retry():
        def fail(*_):
            raise MemoryError

        with masked.base.lm_head.register_forward_hook(fail), suppress(MemoryError):
            decoding.feed(token)
        decoding.feed(token)

    def search():
        beams.reorder(torch.randint(BEAMS, (BEAMS,)))
        beams.feed(_ids(1, options, BEAMS))

    steps = {
        "loop: a continuous thought": lambda: decoding.feed(inputs_embeds=decoding.hidden_state),
        f"loop: draft {BLOCK} tokens, accept 4": partial(speculate, BLOCK, None, 3),
        f"loop: draft a tree of {len(TREE)}, accept 4": partial(speculate, len(TREE), TREE, 13),
        "loop: fork, and feed a token": lambda: decoding.fork().feed(token),
        "loop: fail in the last layer, and retry": retry,
        f"loop: a step of {BEAMS} beams": search,
    }
    yield from _rows(steps, partial(masked, prompt, logits_to_keep=1), options)


def diffusion(model, options):
    spec, prompt = pg.load("block_diffusion", block=BLOCK), _ids(PROMPT, options)
    masked, batch = MaskedModel(model, spec), spec.bind(noisy=[], clean=[BLOCK] * (PROMPT // BLOCK))
    step = partial(masked.start(prompt, batch).draft, _ids(BLOCK, options))
    uncached = partial(masked, prompt, batch, logits_to_keep=BLOCK)
    yield from _rows({f"diffusion: a pass over a block of {BLOCK}": step}, uncached, options)


def picture(model, options):
    masked, side = MaskedModel(model, pg.load("causal")), model.config.vision_config.image_size
    turn = _ids(80, options)
    turn[:, 8:72] = model.config.image_token_id
    tiles = torch.randn(1, 3, 3, side, side, dtype=model.dtype, device=options.device)
    prompt = torch.cat([turn, _ids(PROMPT - 160, options), turn], dim=1)
    decoding = masked.start(prompt, pixel_values=tiles[:, :2])
    step = partial(decoding.feed, turn, pixel_values=tiles[:, 2:])
    uncached = partial(masked, torch.cat([prompt, turn], 1), pixel_values=tiles, logits_to_keep=1)
    tower = _once(partial(model.model.get_image_features, tiles[:, 2:]), options)
    for row in _rows({"picture: a turn of 80 tokens": step}, uncached, options):
        yield replace(row, note=f"the vision tower takes {tower:,.0f} ms for the new tile")


@torch.no_grad()
def run(options: Options) -> Iterator[Row]:
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    cases = {"samples": samples, "loop": loops, "diffusion": diffusion, "picture": picture}
    for name, rows in cases.items():
        if options.wants(name):
            kind, path = AutoModelForCausalLM, TEXT
            if rows is picture:
                kind, path = AutoModelForImageTextToText, VISION
            torch.manual_seed(0)
            model = kind.from_pretrained(path, dtype=dtype, attn_implementation="sdpa")
            yield from rows(model.to(options.device), options)
