import itertools
import math
import random
import subprocess
import sys

import pytest
import torch

import perceive_graph as pg
from perceive_graph import live_keys
from perceive_graph.compiler.analysis.bounds import Bounds, bounds_of
from perceive_graph.compiler.analysis.liveness import describe
from perceive_graph.compiler.ir.expr import Var, condition, evaluate, make, number
from tests.support.oracle import Oracle, Token, bundled
from tests.support.random_specs import RandomSpec, random_params

SMALL = {
    "anchored_drafts": {"block": 2},
    "attention_sinks": {"window": 3, "sinks": 2},
    "bidirectional_images": {"window": 3},
    "block_diffusion": {"block": 2},
    "chunked": {"chunk": 3},
    "compressed_thoughts": {},
    "helper_images": {},
    "media_cross_attention": {},
    "noised_splits": {},
    "shared_prefix": {},
    "sliding_window": {"window": 3},
    "transition_conditioned": {"pairs": 3},
}


def random_item(oracle, rng, documents=1):
    item = []
    for document in range(documents):
        for segment, index in oracle.random_spans(rng):
            span = oracle.random_span(rng, segment, index, longest=4, document=document)
            if rng.random() < 0.2:
                span.insert(rng.randint(0, len(span)), Token(segment, index, False, document))
            item += span
    return item


def bind(spec, items):
    width = max(map(len, items))
    items = [item + [Token(spec.segments[0], valid=False)] * (width - len(item)) for item in items]

    def table(read):
        return torch.tensor([[read(token) for token in item] for item in items])

    fields = {
        name: table(lambda token, name=name: int(token.fields.get(name, 0)))
        for name in (*spec.definition.tags, *spec.definition.attrs)
    }
    labels = {
        name: table(lambda t, n=name: getattr(t, n)) for name in ("index", "valid", "document")
    }
    segment = table(lambda token: spec.segments.index(token.segment))
    return spec.bind_tokens(segment, **labels, **fields, unfinished=True)


def dropped_soundly(spec, oracle, rng):
    """Cuts a random sequence after every token, and counts the keys that are called dead."""
    item = random_item(oracle, rng, documents=rng.choice([1, 1, 2]))
    if not item:
        return 0
    batch = bind(spec, [item[:cut] for cut in range(1, len(item) + 1)])
    valid = torch.tensor([token.valid for token in item])
    dropped = 0
    for layer in set(oracle.layers) or [None]:
        mask = torch.tensor(oracle.mask(item, layer)) & valid[:, None]
        dead = batch.valid & ~live_keys(batch, layer)
        for last in range(len(item)):
            assert not (mask[last + 1 :].any(dim=0) & dead[last]).any(), (oracle.spec, item, last)
        dropped += int(dead.sum())
    return dropped


def random_case(seed):
    generator = RandomSpec(seed, layered=True)
    params = random_params(generator.rng)
    return generator.load(**params), Oracle(generator.spec, **params), generator.rng


def test_no_key_that_a_later_row_sees_is_dead_in_random_specs():
    cases = map(random_case, range(250))
    assert sum(dropped_soundly(*case) for case in cases for _ in range(2)) > 10_000


@pytest.mark.parametrize("name", SMALL)
def test_no_key_that_a_later_row_sees_is_dead_in_the_library(name):
    spec, oracle = pg.load(name, **SMALL[name]), Oracle(bundled(name), **SMALL[name])
    rng = random.Random(name)
    assert sum(dropped_soundly(spec, oracle, rng) for _ in range(12))


def test_bounds_hold_every_value():
    rng, names = random.Random(0), [Var("query", "a"), Var("query", "b")]

    def expression(depth):
        if not depth:
            return rng.choice([*names, rng.randint(-4, 4)])
        a, b = expression(depth - 1), expression(rng.randrange(depth))
        op = rng.choice(
            ["+", "-", "*", "//", "%", "min", "max", "<", ">=", "==", "!=", "all", "any"]
        )
        if op in ("all", "any"):
            return number(make(op, condition(a), make("not", condition(b))))
        if op in ("//", "%"):
            b = rng.choice([make("max", b, 1), make("min", b, -1), make("+", make("*", b, 2), 1)])
        return number(make(op, a, b))

    for _ in range(2000):
        expr = expression(3)
        ranges = [sorted(rng.choices(range(-4, 5), k=2)) for _ in names]
        loose = [
            Bounds(rng.choice([a, a, -math.inf]), rng.choice([b, math.inf])) for a, b in ranges
        ]
        low, high = bounds_of(expr, dict(zip(names, loose, strict=True)))
        for values in itertools.product(*(range(a, b + 1) for a, b in ranges)):
            assert low <= evaluate(expr, dict(zip(names, values, strict=True)).get) <= high


def live(name, params, layer=None, **inputs):
    batch = pg.load(name, **params).bind(**inputs, unfinished=True)
    return live_keys(batch, layer)[0].nonzero()[:, 0].tolist()


def test_what_stays_alive():
    task = {"prompt": 5, "question": 2, "visual": torch.ones(1, 5)}
    assert live("perceive_deliberate", {"pairs": 2}, **task) == [5, 6, 8, 10]
    assert live("transition_conditioned", {"pairs": 2}, **task, answer=1) == [5, 6, 10, 11]
    assert live("sliding_window", {"window": 3}, text=10) == [8, 9]
    assert live("attention_sinks", {"window": 3, "sinks": 2}, text=10) == [0, 1, 8, 9]
    assert live("chunked", {"chunk": 4}, "local", text=10) == [8, 9]
    assert live("chunked", {"chunk": 4}, "global", text=10) == list(range(10))
    assert live("chunked", {"chunk": 4}, text=10) == list(range(10))
    assert live("compressed_thoughts", {}, question=1, thought=[2, 2], summary=[1]) == [0, 3, 4, 5]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("perceive_deliberate", ["dead after the prefill: prompt, look"]),
        ("transition_conditioned", ["dead after the prefill: prompt, look, think[0..2]"]),
        ("gist", ["dead after the prefill: prompt"]),
        ("compressed_thoughts", ["dies during decoding: thought"]),
        ("sliding_window", ["dies during decoding: text"]),
        ("attention_sinks", ["dies during decoding: text (but for the first tokens)"]),
        ("chunked", ["dies during decoding in local layers: text"]),
        ("causal", ["no segment is certain to leave the cache"]),
        ("block_causal", []),
    ],
)
def test_describe(name, lines):
    assert describe(pg.load(name).instance) == lines


def test_describe_needs_no_torch():
    code = (
        "import sys, perceive_graph as pg;"
        "from perceive_graph.compiler.analysis.liveness import describe;"
        "assert describe(pg.load('gist').instance) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
