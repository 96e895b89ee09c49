"""Generated modules beside the library, from the caller's tensors to the result.

Each bundled spec gets ragged, labelled batches of 2 x 256 and 2 x 4,096 tokens; two more cases bind
side by side. A row shows the spec and function on which the module does worst: dense, block_mask,
positions or decode_mask. Attention is a forward and backward pass that includes binding and
planning. The target is at most 1.5 times the library's time. Rows "without NumPy" hide it from the
module.
"""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from types import ModuleType
from unittest.mock import patch

import numpy as np
import torch

import perceive_graph as pg
from benchmarks.harness import Options, Row, race
from benchmarks.library import CASES
from perceive_graph.codegen.module import Module

LENGTHS = 256, 4096
TARGET = 0.67
WITHOUT_NUMPY = "transition_conditioned", "sliding_window"


@cache
def generated(module: Module, with_numpy: bool) -> ModuleType:
    masks = ModuleType("generated")
    with nullcontext() if with_numpy else patch.dict(sys.modules, numpy=None):
        exec(compile(module.text, "generated.py", "exec"), vars(masks))
    return masks


def cases() -> Iterator[tuple[str, str, dict, dict, bool, str | None]]:
    """A label, a spec, its params, its inputs, whether those are labels, and a kind of layer."""
    rng = np.random.default_rng(0)
    for length in LENGTHS:
        for name, case in CASES.items():
            inputs = case.draw(2, length, rng)
            yield f"{name}, 2 x {length:,}", name, case.params(length), inputs, True, case.layer
        valid = torch.arange(length - 48) < torch.tensor([[length], [length // 2]])
        sides = {
            "transition_conditioned": {
                "prompt": valid,
                "visual": valid,
                "question": 24,
                "answer": 16,
            },
            "feature_pool": {"feature": valid},
        }
        for name, inputs in sides.items():
            yield f"{name}, side by side, 2 x {length:,}", name, {}, inputs, False, None


def slowest(case, functions, masks, spec, params, inputs, labels, seconds, target) -> Row:
    bind = spec.bind_tokens if labels else spec.bind
    rows = []
    for name, (ours, theirs) in functions.items():
        contenders = {
            "ours": lambda _, call=ours: call(masks, **inputs, **params),
            "theirs": lambda _, call=theirs: call(bind(**inputs)),
        }
        times = race(contenders, seconds=seconds, rounds=9)
        rows.append(Row(case, times["ours"], "the library", times["theirs"], target, note=name))
    return min(rows, key=lambda row: row.ratio)


def mask_functions(module: Module, shape: tuple[int, int], layer: str | None) -> dict:
    def pair(name, ours, theirs):
        return (
            lambda masks, **inputs: getattr(masks, name)(**inputs, **ours),
            partial(getattr(pg, name), **theirs),
        )

    ids = torch.arange(shape[1]).expand(shape)
    segments = module.spec.definition.segments
    given = {name: ids for name in segments if segments[name].positions == "given"}
    names = ["dense", "block_mask"] + ["decode_mask"] * (module.coverage.decodable is not None)
    functions = {name: pair(name, {"layer": layer}, {"layer": layer}) for name in names}
    return functions | {"positions": pair("positions", {"given": given}, given)}


def attention_functions(shape: tuple[int, int], layer: str | None) -> dict:
    tensors = [torch.randn(shape[0], 4, shape[1], 64, requires_grad=True) for _ in range(3)]

    def step(attend, *batch, **inputs):
        return torch.autograd.grad(attend(*tensors, *batch, layer=layer, **inputs).sum(), tensors)

    return {
        "attend": (lambda masks, **inputs: step(masks.attend, **inputs), partial(step, pg.attend))
    }


def run(options: Options) -> Iterator[Row]:
    worst: dict[str, Row] = {}
    for row in every_row(options):
        name, _, size = row.case.partition(", 2 x ")
        row = replace(row, case=f"2 x {size}", note=f"{row.note} of {name}")
        worst[row.case] = min(row, worst.get(row.case, row), key=lambda each: each.ratio)
    yield from worst.values()


def every_row(options: Options) -> Iterator[Row]:
    module_of = cache(lambda name, labels: Module(pg.load(name), labels, name in WITHOUT_NUMPY))
    for label, name, params, inputs, labels, layer in cases():
        if not options.wants(label):
            continue
        module = module_of(name, labels)
        spec = module.spec.with_params(**params)
        shape = (spec.bind_tokens if labels else spec.bind)(**inputs).shape
        functions = mask_functions(module, shape, layer)
        data = spec, params, inputs, labels, options.seconds / 6
        yield slowest(label, functions, generated(module, True), *data, TARGET)
        if module.attention and labels:
            attention = attention_functions(shape, layer)
            yield slowest(f"{label}, attention", attention, generated(module, True), *data, TARGET)
        if module.attention:
            masks = generated(module, False)
            yield slowest(f"{label}, without NumPy", functions, masks, *data, TARGET)
