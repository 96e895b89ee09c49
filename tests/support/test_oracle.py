"""The oracle against cases worked out by hand, and its random data against its own judge."""

import random
from collections import Counter

import pytest
import yaml

from tests.support.oracle import Oracle, Token
from tests.support.rich_specs import RichSpec
from tests.support.soundness import random_document

CHAT = "layout: [s, {repeat: any, of: [u: 1, mix: [t, [h: 1, a]]]}]"
TURNS = "layout: [{repeat: any, of: [q, {repeat: 2, of: [l: 1]}]}]"


def read(text):
    return Oracle(yaml.safe_load(text))


def tokens_of(text):
    """Each word is a token: its segment's letter, and a digit for each index."""
    return [Token(word[0], tuple(map(int, word[1:]))) for word in text.split()]


@pytest.mark.parametrize(
    ("spec", "words", "admitted"),
    [
        (CHAT, "s s u0 h00 a00 t00 h01 u1 t10", True),
        (CHAT, "u0 t02", True),
        (CHAT, "u0 a00", False),
        (CHAT, "u0 h01", False),
        (CHAT, "u0 h00 t00 a00", False),
        (CHAT, "u0 t01 t00", False),
        (CHAT, "u1", False),
        (CHAT, "u01", False),
        (CHAT, "u0 s", False),
        (TURNS, "q0 l00 l01 l10 l11", True),
        (TURNS, "q0 l00 l01 q1", False),
        (TURNS, "q0 l00 l01 l02", False),
    ],
)
def test_what_a_layout_admits(spec, words, admitted):
    assert read(spec).admits(tokens_of(words)) == admitted


@pytest.mark.parametrize(
    ("facts", "values", "admitted"),
    [
        ("{min: 1, max: 2}", [1, 2, 1], True),
        ("{min: 1}", [1, 0, 1], False),
        ("{max: 2}", [1, 1, 3], False),
        ("{rising: true}", [1, 1, 2], True),
        ("{rising: true}", [1, 2, 1], False),
        ("{per: span}", [4, 4, 1], True),
        ("{per: span}", [4, 1, 1], False),
    ],
)
def test_what_a_fact_admits(facts, values, admitted):
    oracle = read(f"layout: [mix: [a: {{attrs: {{x: {facts}}}}}]]")
    tokens = [Token("a", at // 2, fields={"x": value}) for at, value in enumerate(values)]
    assert oracle.admits(tokens) == admitted


@pytest.mark.parametrize(
    ("nodes", "admitted"),
    [
        ([(0, 5, 0), (1, 2, 1), (3, 4, 1)], True),
        ([(0, 2, 0), (1, 1, 1), (2, 0, 2)], True),
        ([(0, 0, 0), (0, 0, 1)], True),
        ([(1, 2, 1), (0, 5, 0)], False),  # a child before its parent
        ([(0, 5, 0), (1, 2, 0)], False),  # as deep as its parent
        ([(0, 4, 0), (1, 5, 0), (2, 3, 1)], False),  # two parents
    ],
)
def test_what_a_tree_admits(nodes, admitted):
    oracle = read("layout: [a: {attrs: [x, y, z], tree: {enter: x, exit: y, depth: z}}]")
    tokens = [Token("a", fields=dict(zip("xyz", node, strict=True))) for node in nodes]
    assert oracle.admits(tokens) == admitted


@pytest.mark.parametrize(
    ("layers", "claim", "holds"),
    [
        ("[up, down]", "c reaches a", True),
        ("[up, down]", "c reaches a within 2 layers", False),
        ("[down, up]", "c reaches a within 2 layers", True),
        ("[up, down]", "c never reaches a within 2 layers", True),
        ("[up, down]", "c never reaches a within 3 layers", False),
        ("[up, down]", "c never reaches a except via b within 3 layers", True),
        ("{once: [up, down]}", "c never reaches a within 3 layers", True),
        ("{once: [up, down]}", "c reaches a", False),
        ("{once: [down, up]}", "c reaches every a, b", True),
        ("{once: [up, down]}", "c reaches every a, b", False),
        ("{once: [down, up]}", "d never reaches a", False),
        ("{once: [down, up]}", "d never reaches a within 2 layers", True),
    ],
)
def test_chains_fit_the_order_of_layers(layers, claim, holds):
    oracle = read(f"""
    layout: [a, b, c, d: {{generated: true}}]
    layers: {layers}
    rules: [c sees b if up, b sees a if down]
    """)
    assert bool(oracle.violations({"claim": claim}, tokens_of("a b c d"), [])) != holds


def test_random_documents_are_admitted_and_random_specs_have_every_form():
    forms = Counter()
    for seed in range(150):
        generator = RichSpec(seed)
        forms.update(generator.forms(generator.claim()))
        for _ in range(3):
            params, tokens, spans = random_document(generator)
            oracle = Oracle(generator.spec, **params)
            assert oracle.admits(tokens, spans), seed
            random.Random(seed).shuffle(tokens)
            forms["refused once shuffled"] += not oracle.admits(tokens)
    assert len(forms) == 18
    assert min(forms.values()) >= 2
