"""Dead keys under nested layouts, facts and heads."""

from itertools import product

import pytest
import torch

import perceive_graph as pg
from perceive_graph.compiler.analysis.liveness import describe
from tests.support.labelled import labels_of, packed_items
from tests.support.oracle import Oracle
from tests.support.random_specs import random_params
from tests.support.rich_specs import RichSpec


def test_no_key_that_a_later_row_sees_is_dead_in_random_specs():
    dropped = 0
    for seed in range(80):
        generator = RichSpec(f"liveness {seed}")
        params = random_params(generator.rng)
        spec, oracle = generator.load(**params), Oracle(generator.spec, **params)
        [item] = packed_items(oracle, generator.rng, size=1, most_documents=1, padding=0)
        item = item[:40]
        labels = {
            name: each.repeat_interleave(len(item), dim=0)
            for name, each in labels_of(oracle, [item]).items()
        }
        labels["valid"] = labels["valid"].tril()  # item n is cut after token n
        labels |= {
            name: labels[name] * labels["valid"] for name in labels.keys() & spec.definition.tags
        }
        batch = spec.bind_tokens(**labels, unfinished=True)
        for layer, head in product(set(oracle.layers) or [None], set(oracle.heads) or [None]):
            mask = torch.tensor(oracle.mask(item, layer, head))
            dead = batch.valid & ~pg.live_keys(batch.head(head), layer)
            seen_later = torch.ones_like(mask).triu(1).float() @ mask.float() > 0
            assert not (dead & seen_later).any(), (generator.spec, item)
            dropped += int(dead.sum())
    assert dropped > 2000


def live(batch):
    return pg.live_keys(batch)[0].nonzero()[:, 0].tolist()


def test_an_inner_round_dies_though_the_next_outer_round_has_its_index():
    spec = pg.loads("""
        layout: [{repeat: any, of: [{repeat: any, of: [step: 1]}]}]
        rules: ['step[t, i] sees step[t, i-1]']
    """)
    assert live(spec.bind(step=[[1, 1], [1, 1, 1]])) == [4]


@pytest.mark.parametrize(
    ("fact", "expected"),
    [
        ("{}", [0, 1, 2, 3]),
        ("{rising: true}", [2, 3]),
        ("{min: 3}", [1, 2, 3]),
        ("{per: span}", [2, 3]),
    ],
)
def test_facts_bound_the_attrs_of_later_tokens(fact, expected):
    spec = pg.loads(f"""
        layout: [past: {{attrs: [time]}}, now: {{attrs: {{time: {fact}}}}}]
        rules: [now sees all causally where key.time >= query.time - 1]
    """)
    assert (
        live(spec.bind(past=3, now=1, time=[torch.tensor([[0, 2, 4]]), torch.tensor([[5]])]))
        == expected
    )


def test_describe_names_the_kind_of_head():
    spec = pg.loads("""
        layout: [text: {generated: true}]
        heads: [far: 1, near: 1]
        rules:
          - text sees text causally if far
          - text sees text causally where query.pos - key.pos < 4
    """)
    assert describe(spec.instance) == ["dies during decoding in near heads: text"]
