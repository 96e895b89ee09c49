"""Generated modules give the library's results and refusals, where it cannot be imported."""

import ast
import inspect
import random
import re
import subprocess
from functools import partial
from operator import attrgetter

import numpy as np
import pytest
import torch
import yaml

import perceive_graph as pg
from benchmarks.library import CASES, HARD_CASES
from perceive_graph.codegen.carried.host_functions import HostFunctions
from perceive_graph.codegen.module import Module
from tests.support.labelled import labels_of, packed_items
from tests.support.oracle import LIBRARY, Oracle, bundled
from tests.support.random_specs import RandomSpec, random_params, side_by_side
from tests.support.standalone import outcome, run_without

NAMES = sorted(path.stem for path in LIBRARY.glob("*.yaml"))
OPTIONS = {"dtype", "layer", "queries", "keys", "block_size", "steps", "backend"}
RANDOM_SPECS = 6
RARE_PATHS = """
layout:
  - a: {attrs: [x]}
  - repeat: any
    of: [b: {positions: span.start * 2 + token.offset}, c: 2]
  - d: {length: {min: 1, max: 3}, positions: [token.pos, span.start + token.offset // 2]}
rules:
  - a sees a where key.x * 2000000000 < query.x * 2000000000
  - all sees b causally
"""


class Library:
    """The library behind the functions of a generated module."""

    BindError, SpecError = pg.BindError, pg.SpecError

    def __init__(self, module):
        self.module, self.specs = module, {}

    def __getattr__(self, function):
        return partial(self.call, getattr(pg, function))

    def call(self, function, *arguments, given=None, **inputs):
        options = {name: inputs.pop(name) for name in OPTIONS & inputs.keys()}
        params = {name: inputs.pop(name) for name in self.module.params if name in inputs}
        if (key := repr(params)) not in self.specs:
            self.specs[key] = self.module.spec.with_params(**params)
        bind = self.specs[key].bind_tokens if self.module.labelled else self.specs[key].bind
        return function(*arguments, bind(**inputs), **options, **given or {})


def small_params(spec, rng):
    """Values within bounds, small enough for a few tokens to tell them apart."""
    while True:
        params = {
            name: rng.random() < 0.5 if isinstance(value, bool) else rng.randint(0, 4)
            for name, value in spec.params.items()
        }
        try:
            return spec.with_params(**params).params
        except pg.SpecError:
            continue


def spoiled(inputs, rng):
    """One input changed at random, which mostly takes the data out of the layout."""
    name = rng.choice(list(inputs))
    value = inputs[name]
    if isinstance(value, list):
        return inputs | {name: rng.choice([value[1:], value * 2, [0] * len(value), None])}
    if isinstance(value, int):
        return inputs | {name: rng.choice([-1, 2**31, 0.5, [1], 2**62])}
    value = value.clone()
    value.view(-1)[rng.randrange(value.numel())] += rng.choice([-1, 1, 2])
    return inputs | {name: value}


def mask_calls(module, inputs, shape, rng, block_size):
    spec = module.spec
    layer = {"layer": rng.choice(spec.definition.mask_kinds)}
    segments = spec.definition.segments
    given = {
        name: torch.randint(50, (3, *shape))
        for name in segments
        if segments[name].positions == "given"
    }
    sides = {side: rng.choice([*segments, *spec.definition.groups]) for side in ("queries", "keys")}
    yield "dense", (), inputs | layer
    yield "dense", (), inputs | layer | sides | {"dtype": torch.bfloat16}
    yield "block_mask", (), inputs | layer | {"block_size": block_size}
    yield "positions", (), inputs | {"given": given}
    if module.coverage.decodable == {}:  # at all params
        yield "decode_mask", (), inputs | layer | {"steps": 2, "unfinished": True}
        yield "decode_positions", (), inputs | {"given": given}


def random_calls(module, source, rng, params):
    oracle = Oracle(source, **params)
    if module.labelled:
        items = packed_items(oracle, rng)
        inputs = labels_of(oracle, items)
    else:
        items, inputs = side_by_side(oracle, rng)
    inputs |= params
    yield from mask_calls(module, inputs, (2, len(items[0])), rng, rng.choice([1, 2, (3, 4)]))
    layer = {"layer": 0}
    if module.labelled:
        yield "dense", (), inputs | layer | {"index": None}
    for _ in range(4):
        yield "dense", (), spoiled(inputs, rng) | layer


def large_calls(module, case, rng, length):
    inputs = case.draw(2, length, np.random.default_rng(rng.randrange(100))) | case.params(length)
    yield from mask_calls(module, inputs, (2, length), rng, rng.choice([2, 64]))
    inputs |= {"layer": case.layer}
    sides = {"queries": torch.randint(-1, length, (2, 20)), "keys": torch.arange(3, length, 7)}
    yield "dense", (), inputs | sides
    yield "sparsity_map", (), inputs | {"block_size": (2, 3)}
    for backend, size in ("auto", 8), ("dense", 8), ("sdpa", 256):
        yield "attend", tuple(torch.randn(3, 2, 2, length, size)), inputs | {"backend": backend}


def modules_with_calls():
    rng = random.Random(0)
    torch.manual_seed(0)
    for name in NAMES:
        module, source = Module(pg.load(name)), bundled(name)
        draws = [small_params(module.spec, rng) for _ in range(2)]
        yield module, [call for each in draws for call in random_calls(module, source, rng, each)]
    for name in "transition_conditioned", "block_diffusion":
        module = Module(pg.load(name), labels=True)
        draws = [small_params(module.spec, rng) for _ in range(3)]
        yield module, [c for each in draws for c in random_calls(module, bundled(name), rng, each)]
    for case in HARD_CASES["scattered tags"], HARD_CASES["strided"], CASES["draft_tree"]:
        module = Module(case.spec(1100), labels=True, attention=True)
        yield module, list(large_calls(module, case, rng, 1100))
    module, source = Module(pg.loads(RARE_PATHS)), yaml.safe_load(RARE_PATHS)
    yield module, [call for _ in range(5) for call in random_calls(module, source, rng, {})]
    for seed in range(RANDOM_SPECS):
        made = RandomSpec(f"codegen {seed}")
        module = Module(made.load(), labels=seed % 2 == 0)
        draws = [random_params(rng) for _ in range(2)]
        yield (
            module,
            [call for each in draws for call in random_calls(module, made.spec, rng, each)],
        )


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Every call, and the library's outcome for it."""
    folder = tmp_path_factory.mktemp("generated")
    calls, expected = [], []
    for number, (module, its_calls) in enumerate(modules_with_calls()):
        path = folder / f"{module.spec.name}_{number}.py"
        path.write_text(module.text)
        library = Library(module)
        calls += [(path, *call) for call in its_calls]
        expected += [outcome(library, *call) for call in its_calls]
    return calls, expected


def test_results_and_refusals_equal_those_of_the_library(recorded, tmp_path):
    calls, expected = recorded
    refusals = {each for each in expected if isinstance(each, str)}
    assert len(refusals) > 50
    assert sum(isinstance(each, list) for each in expected) > len(expected) / 2
    for blocked in ["perceive_graph", "triton"], ["perceive_graph", "triton", "numpy"]:
        found = run_without(blocked, calls, tmp_path)
        for (path, function, *_), ours, theirs in zip(calls, found, expected, strict=True):
            place = f"{function} in {path.name}, without {blocked}"
            if isinstance(theirs, str) or isinstance(ours, str):
                assert ours == theirs, place
            else:
                torch.testing.assert_close(ours, theirs, msg=lambda text, at=place: f"{at}: {text}")


def test_the_stand_in_takes_every_call_of_numpy():
    """Even those on branches that no input above takes."""
    calls = 0
    for labels in False, True:
        for node in ast.walk(ast.parse(Module(pg.load("causal"), labels, attention=True).text)):
            if isinstance(node, ast.Call) and re.fullmatch(r"np(\.\w+)+", ast.unparse(node.func)):
                function = attrgetter(ast.unparse(node.func)[3:])(HostFunctions())
                inspect.signature(function).bind_partial(
                    *node.args, **{k.arg: k for k in node.keywords}
                )
                calls += 1
    assert calls > 300


def test_modules_pass_ruff(recorded):
    ruff = pytest.importorskip("ruff.__main__").find_ruff_bin()
    folder, config = recorded[0][0][0].parent, LIBRARY.parent / "pyproject.toml"
    for options in ["check", "--config", config], ["check", "--isolated"], ["format", "--check"]:
        done = subprocess.run(
            [ruff, *options, "--no-cache", folder], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-4000:]
