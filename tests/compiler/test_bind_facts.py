import itertools
import random
import re
from contextlib import nullcontext

import pytest
import torch
import yaml

import perceive_graph as pg
from tests.support.labelled import labels_of, packed_items
from tests.support.oracle import Oracle, Token

TREE = "{attrs: [x, y, z], tree: {enter: x, exit: y, depth: z}}"
LAYOUTS = [
    "[a: {attrs: {x: {min: 0, max: 3}}}, b: {attrs: [x]}]",
    "[{repeat: any, of: [a: {attrs: {x: {per: span}}, tags: {t: {per: span}}}]}]",
    "[mix: [a: {attrs: {x: {rising: true}}}, b: {attrs: [x]}, c: {attrs: {x: {rising: true}}}]]",
    "[a: {tags: {t: {rising: true}}}]",
    f"[mix: [a: {TREE}, b, c: {TREE}]]",
    "[mix: [a: {attrs: [y], tree: {enter: pos, exit: y}}, b]]",
    "[{repeat: any, of: [a: {attrs: [y, z], tree: {enter: index, exit: y, depth: z}}]}]",
]


def loaded(layout):
    text = f"layout: {layout}"
    return pg.loads(text), Oracle(yaml.safe_load(text))


def require_verdict(spec, oracle, items, is_admitted):
    place_and_fact = r"^item \d, token \d+: .+, which breaks `.+` of '[a-c]'$"
    with nullcontext() if is_admitted else pytest.raises(pg.BindError, match=place_and_fact):
        spec.bind_tokens(**labels_of(oracle, items))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_just_the_data_that_meets_the_facts_is_admitted(layout):
    (spec, oracle), rng, verdicts = loaded(layout), random.Random(layout), set()
    for _ in range(60):
        items = packed_items(oracle, rng, padding=1)
        require_verdict(spec, oracle, items, is_admitted=True)
        if carriers := [token for item in items for token in item if token.fields]:
            fields = rng.choice(carriers).fields
            name = rng.choice(list(fields))
            fields[name] = not fields[name] if name == "t" else fields[name] + rng.randint(-3, 3)
        documents = (itertools.groupby(item, lambda token: token.document) for item in items)
        filled = [list(own) for item in documents for _, own in item]
        expected = all(map(oracle.admits, filled))
        require_verdict(spec, oracle, items, expected)
        verdicts.add(expected)
    assert verdicts == {False, True}


def test_every_order_of_leaving_five_nodes():
    spec, oracle = loaded("[a: {attrs: [y], tree: {enter: pos, exit: y}}]")
    forests = 0
    for exits in itertools.permutations(range(5)):
        tokens = [Token("a", fields={"y": each}) for each in exits]
        require_verdict(spec, oracle, [tokens], oracle.admits(tokens))
        forests += oracle.admits(tokens)
    assert forests == 42


@pytest.mark.parametrize(
    ("options", "fields", "cause"),
    [
        ("{attrs: {x: {min: 0}}}", {"x": [0, 1, -1]}, "token 3: 'x' is -1, which breaks `min: 0`"),
        ("{attrs: {x: {max: 1}}}", {"x": [0, 2, 1]}, "token 2: 'x' is 2, which breaks `max: 1`"),
        ("{attrs: {x: {per: span}}}", {"x": [4, 4, 5]}, "token 3: 'x' changes from 4 to 5 within"),
        ("{attrs: {x: {rising: true}}}", {"x": [1, 0, 2]}, "token 2: 'x' falls from 1 to 0"),
        (TREE, {"x": [1, 0, 3], "y": [1, 2, 3]}, "token 1: it stands before its parent, token 2"),
        (TREE, {"x": [0, 1, 2], "y": [4, 5, 3]}, "token 3: token 1 and token 2 are above it, but"),
        (
            TREE,
            {"x": [0, 1, 2], "y": [2, 1, 2], "z": [5, 6, 5]},
            "token 3: 'z' is 5 and that of its parent, token 1, is 5, which breaks `tree` of 'b'",
        ),
    ],
)
def test_a_refusal_names_item_token_and_fact(options, fields, cause):
    spec, _ = loaded(f"[a: 1, b: {options}]")
    inputs = {name: torch.tensor([values] * 2) for name, values in fields.items()}
    with pytest.raises(pg.BindError, match=re.escape(f"item 1, {cause}")):
        spec.bind(b=pg.from_lengths([0, 3]), **inputs)


def test_a_field_with_a_fact_must_be_given():
    with pytest.raises(pg.BindError, match="missing input 'x'"):
        loaded(LAYOUTS[0])[0].bind(a=1, b=1)
