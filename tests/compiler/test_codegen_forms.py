"""Generated modules of specs with nested layouts, facts, heads, `once` and `breaks`."""

from itertools import product

import pytest
import torch

import perceive_graph as pg
from perceive_graph.codegen.coverage import FailedCheckError
from tests.support.standalone import generated

ABLATION = """
params: {n: 2}
layout: [a, b]
rules: [b sees a if n > 1]
checks: {apart: b never sees a, forward: a never sees b}
breaks: [apart]
"""


def refuses(bind, **inputs):
    try:
        bind(**inputs)
    except ValueError:
        return True
    return False


def test_a_check_that_is_broken_on_purpose_is_not_claimed():
    masks = generated(pg.loads(ABLATION, n=2))
    claimed, _, broken = masks.__doc__.partition("breaks these checks on purpose")
    assert "- proved forward" in claimed
    assert "apart" not in claimed
    assert "- apart: b never sees a" in broken
    assert "proved" not in broken
    assert masks.dense(a=1, b=1)[0, 0, 1, 0]


def test_a_check_under_breaks_that_holds_generates_nothing():
    with pytest.raises(FailedCheckError, match="apart"):
        generated(pg.loads(ABLATION, n=1))


def test_a_stack_that_stands_once_has_no_further_layer():
    text = "layout: [a]\nlayers: {once: [early: 2, late: 1]}\nrules: [a sees a if late]"
    masks = generated(pg.loads(text))
    assert [bool(masks.dense(a=2, layer=n).all()) for n in range(3)] == [False, False, True]
    with pytest.raises(masks.BindError, match="from 0 to 2"):
        masks.dense(a=2, layer=3)


@pytest.mark.parametrize(
    ("heads", "cause"),
    [(None, "heads=COUNT"), (0, "heads=COUNT"), (True, "heads=COUNT"), (1, "of each kind")],
)
def test_masks_by_head_need_a_head_of_each_kind(heads, cause):
    masks = generated(pg.load("streaming_heads"))
    with pytest.raises(masks.BindError, match=cause):
        masks.dense(text=3, heads=heads)


@pytest.mark.parametrize("backend", ["sdpa", "flex"])
def test_attend_reads_the_heads_from_q(backend):
    masks = generated(pg.load("streaming_heads", window=40, sinks=3), attention=True)
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, heads, 300, 16, generator=generator) for heads in (6, 1, 1))
    query, key, head = torch.arange(300)[:, None], torch.arange(300), torch.arange(6)[:, None, None]
    seen = (key <= query) & ((head % 4 == 0) | (query - key < 40) | (key < 3))
    scores = (q.double() @ k.double().mT / 4).masked_fill(~seen, -torch.inf)
    expected = (scores.softmax(-1) @ v.double()).float()
    torch.testing.assert_close(masks.attend(q, k, v, backend=backend, text=300), expected)


@pytest.mark.parametrize(
    "layout",
    [
        "[{repeat: any, of: [a: {min: 1}, mix: [b: 1, c]]}]",
        "[{repeat: any, of: [{repeat: 2, of: [a: 1, b]}, c]}]",
        "[{repeat: 2, of: [{repeat: 2, of: [a, b]}, c: 2]}]",
        "[mix: [a: 2, [b, {repeat: any, of: [c: 1]}]]]",
        "[mix: [a: 2, [b, c]]]",
    ],
)
def test_all_short_rows_of_labels_are_read_as_by_the_library(layout):
    rule = "all sees all where key.index == query.index"
    if "repeat" in layout:
        rule += " and key.index[1] == query.index[1]"
    spec = pg.loads(f"layout: {layout}\nrules: ['{rule}']")
    masks, admitted = generated(spec, labels=True), 0
    for row, unfinished in product(product(range(3), repeat=4), (False, True)):
        labels = {"segment": torch.tensor([row]), "unfinished": unfinished}
        if refuses(spec.bind_tokens, **labels):
            assert refuses(masks.bind, **labels), labels
        else:
            admitted += 1
            assert torch.equal(masks.dense(**labels), pg.dense(spec.bind_tokens(**labels))), labels
    assert admitted


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("{attrs: {x: {min: 1}}}", "`min`"),
        ("{attrs: {x: {max: n - 1}}}", "`max`"),
        ("{attrs: {x: {per: span}}}", "`per: span`"),
        ("{attrs: {x: {rising: true}}}", "`rising: true`"),
        ("{attrs: [x], tree: {enter: pos, exit: x}}", "`tree`"),
    ],
)
@pytest.mark.parametrize("labels", [False, True])
def test_facts_are_judged_as_by_the_library(options, cause, labels):
    spec = pg.loads(f"params: {{n: 2}}\nlayout: [a: {options}]")
    masks, valid = generated(spec, labels), torch.tensor([[True, False, True, True]])
    inputs = {"segment": torch.zeros(1, 4, dtype=int), "valid": valid} if labels else {"a": valid}
    verdicts = set()
    for first, second, third in product(range(3), repeat=3):
        x = torch.tensor([[first, -9, second, third]])
        verdicts.add(refused := refuses(spec.bind_tokens if labels else spec.bind, **inputs, x=x))
        if refused:
            with pytest.raises(masks.BindError, match=cause):
                masks.bind(**inputs, x=x)
        else:
            masks.bind(**inputs, x=x)
    assert verdicts == {False, True}
    with pytest.raises(masks.BindError, match="missing input 'x'"):
        masks.bind(**inputs)


@pytest.mark.parametrize("name", ["causal", "sliding_window"])
@pytest.mark.parametrize(("queries", "height"), [(None, 4), (slice(1, 3), 2)])
def test_a_batch_of_no_items_has_an_empty_mask(name, queries, height):
    mask = generated(pg.load(name)).dense(text=torch.ones(0, 4).bool(), queries=queries)
    assert mask.shape == (0, 1, height, 4)
