import itertools
import pickle
import random
import re
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml

import perceive_graph as pg
from perceive_graph.compiler.layout.automaton import automaton_of
from tests.support.labelled import inputs_of, labels_of, packed_items
from tests.support.oracle import Oracle, Token

TURNS = "[{repeat: any, of: [a, {repeat: 2, of: [b: 1, c: 1]}, d]}]"
LAYOUTS = [
    TURNS,
    "[a, {repeat: any, of: [b: {min: 1}, mix: [c, [d: {min: 1}, e]]]}]",
    "[{repeat: any, of: [mix: [a, b: 1]]}, c]",
    "[{repeat: any, of: [{repeat: any, of: [a]}, b: {min: 1}]}]",
    "[{repeat: 2, of: [{repeat: 2, of: [a: 1, b]}, {repeat: any, of: [c: 2]}]}, d: 1]",
    "[mix: [a, {repeat: 2, of: [b: 1]}, [c, {repeat: any, of: [d: 1, e]}]]]",
    "[{repeat: any, of: [a, {repeat: 2, of: [b, {repeat: 2, of: [c: 1]}, mix: [d, e: 1]]}]}]",
    "[{repeat: any, of: [a, {repeat: 0, of: [b: 1]}, {repeat: 2, of: [c, d: {max: 1}]}]}]",
    "[a: 1, mix: [[b: 1, c], [d, e: {min: 1}]]]",
]


def loaded(layout, *rules):
    text = yaml.safe_dump({"layout": yaml.safe_load(layout), "rules": list(rules)})
    return pg.loads(text), Oracle(yaml.safe_load(text))


def random_documents(oracle, rng, count):
    for _ in range(count):
        spans = oracle.random_spans(rng, most_repeats=2)
        if tokens := [token for span in spans for token in oracle.random_span(rng, *span, 1)]:
            yield tokens


def spoiled(oracle, rng, tokens):
    """The tokens with a stretch cut out, doubled, or moved to another segment or index."""
    begin = rng.randrange(len(tokens))
    end = begin + rng.choice([1, 1, 2, len(tokens)])
    stretch, depth, step = tokens[begin:end], rng.randrange(oracle.nesting), rng.choice([-1, 1])
    shift = np.eye(4, dtype=int)[depth] * step
    changed = rng.choice(
        [
            [],
            stretch * 2,
            [replace(token, segment=rng.choice(list(oracle.options))) for token in stretch],
            [replace(token, index=tuple((shift + token.indices).tolist())) for token in stretch],
        ]
    )
    return tokens[:begin] + changed + tokens[end:] or tokens


def tokens_of(batch):
    names, tokens = list(batch.instance.segments), batch.tokens
    pairs = zip(tokens.segment[0], tokens.indices[:, 0].T.tolist(), strict=True)
    return [Token(names[segment], tuple(indices)) for segment, indices in pairs]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_exactly_the_layouts_documents_are_admitted(layout):
    (spec, oracle), rng, verdicts = loaded(layout), random.Random(layout), set()
    for whole in random_documents(oracle, rng, 25):
        spec.bind_tokens(
            **labels_of(oracle, [whole[: rng.randint(1, len(whole))]]), unfinished=True
        )
        for tokens in whole, *(spoiled(oracle, rng, whole) for _ in range(6)):
            is_admitted = oracle.admits(tokens)
            refusal = pytest.raises(pg.BindError, match=r"^item 0, token \d+: ")
            with nullcontext() if is_admitted else refusal:
                spec.bind_tokens(**labels_of(oracle, [tokens]))
            verdicts.add(is_admitted)
    assert verdicts == {False, True}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_without_an_index_labels_are_read_by_the_nearest_moves_or_an_index_is_asked_for(layout):
    (spec, oracle), rng = loaded(layout), random.Random(layout)
    automaton = automaton_of(spec.instance)
    for tokens in random_documents(oracle, rng, 40):
        try:
            batch = spec.bind_tokens(labels_of(oracle, [tokens])["segment"])
        except pg.BindError as error:
            if "give `index`" in str(error):
                continue
            raise
        assert oracle.admits(tokens_of(batch))
        state, spans = automaton.initial, batch.tokens.spans
        for segment, indices in zip(spans.segment, spans.indices.T.tolist(), strict=True):
            state = automaton.enter(state, segment)
            assert list(automaton.indices_of(state)) == indices


@pytest.mark.parametrize("layout", LAYOUTS)
def test_moves_and_the_spans_between_make_up_a_document(layout):
    (spec, oracle), rng = loaded(layout), random.Random(layout)
    automaton = automaton_of(spec.instance)
    for _ in range(30):
        state, spans = automaton.initial, []
        for segment in rng.choices(range(automaton.end), k=6):
            if moves := list(automaton.moves(state, segment)):
                entered = rng.choice(moves)
                spans += [
                    *automaton.between(state, entered),
                    (segment, automaton.indices_of(entered)),
                ]
                state = entered
                segments, indices = (np.array(column).T for column in zip(*spans, strict=True))
                found = automaton.state_after(segments, indices)
                for each in range(automaton.end):
                    assert _later(automaton, found, each) == _later(automaton, state, each)
        spans += automaton.between(state, automaton.final)
        named = [(automaton.names[segment], indices) for segment, indices in spans]
        tokens = [token for span in named for token in oracle.random_span(rng, *span)]
        assert oracle.admits(tokens, named), named


def _later(automaton, state, segment):
    return list(map(automaton.indices_of, automaton.moves(state, segment)))


def random_rule(oracle, rng):
    def index(depth):
        bound = rng.choice(["tuv"[depth]] * 4 + ["t", "1", f"{'tuv'[depth]} - 1"])
        return rng.choice([bound] * 4 + ["*", f"<{bound}", f">={bound}", f"!={bound}"])

    depths = range(rng.randint(1, oracle.nesting))
    deep = [name for name, around in oracle.around.items() if len(around) >= len(depths)]
    queries, keys = (rng.choice([*deep, "all", "all"]) for _ in range(2))
    last = rng.choice(depths)
    where = rng.choice(["", "", f" where key.index[{last}] > query.index[{last}] - 2"])
    names = ", ".join("tuv"[depth] for depth in depths)
    causally = rng.choice(["", " causally"])
    return f"{queries}[{names}] sees {keys}[{', '.join(map(index, depths))}]{causally}{where}"


@pytest.mark.parametrize("seed", range(72))
def test_masks_equal_the_oracles(seed):
    layout, rng = LAYOUTS[seed % len(LAYOUTS)], random.Random(seed)
    _, plain = loaded(layout)
    spec, oracle = loaded(layout, *(random_rule(plain, rng) for _ in range(2)))
    items = packed_items(oracle, rng, most_documents=2, longest=1, padding=seed % 2)
    expected = torch.tensor([oracle.mask(item) for item in items])
    assert torch.equal(pg.dense(spec.bind_tokens(**labels_of(oracle, items)))[:, 0], expected)
    if not oracle.has_mix:
        spans = oracle.random_spans(rng)
        parts = [[oracle.random_span(rng, *span, 1, width=3)] for span in spans]
        batch = spec.bind(**inputs_of(oracle, spans, parts))
        tokens = [token for (part,) in parts for token in part]
        assert pg.dense(batch)[0, 0].tolist() == oracle.mask(tokens)


def test_pinned_indices_are_intervals_and_lanes_do_not_grow():
    spec, _ = loaded(TURNS, "b[t, i] sees a[t], c[t, <i]", "c[t, i] sees b[t - 1, i]")
    few, many = (spec.bind(a=[2] * turns, d=1).visibility.lanes for turns in (3, 300))
    assert len(few) == len(many) == 2
    assert not any(lane.bands for lane in many)


def test_a_length_stands_for_all_that_lies_under_it():
    spec, _ = loaded("[{repeat: any, of: [a, {repeat: any, of: [b, c]}]}]")
    batch = spec.bind(a=1, b=[[1, 2], [], [1]], c=[1, [], [0]])
    assert [(token.segment, *token.index) for token in tokens_of(batch)] == [
        *[("a", 0, 0), ("b", 0, 0), ("c", 0, 0), ("b", 0, 1), ("b", 0, 1), ("c", 0, 1)],
        *[("a", 1, 0), ("a", 2, 0), ("b", 2, 0)],
    ]


def test_attrs_and_given_ids_may_nest_like_their_segment():
    spec, _ = loaded("[{repeat: 2, of: [{repeat: 2, of: [a: {attrs: [x], positions: given}]}]}]")
    values = torch.tensor([[3, 1, 4, 2]])
    nested = [list(half.split(1, dim=1)) for half in values.split(2, dim=1)]
    batch = spec.bind(a=1, x=nested)
    assert (
        batch.tokens.fields["x"].tolist()
        == pg.positions(batch, a=nested).tolist()
        == [[3, 1, 4, 2]]
    )


def test_an_unfinished_sequence_may_stop_inside_an_inner_block():
    batch = loaded(TURNS)[0].bind(a=[1, 1], b=[[1, 1], [1]], c=[1, []], d=[1], unfinished=True)
    assert "".join(token.segment for token in tokens_of(batch)) == "abcbcdab"


@pytest.mark.parametrize(
    ("layout", "inputs", "cause"),
    [
        (TURNS, {"a": [1], "b": [[1, 1, 1]], "d": 1}, "'b[0]' has 2 span(s), but its list has 3"),
        (TURNS, {"a": [1], "b": [[1, 2]], "d": 1}, "'b[0, 1]' must have exactly 1 valid tokens"),
        (TURNS, {"a": [1], "b": [torch.ones(1, 2)], "d": 1}, "'b[0]' has 2 spans, so give a list"),
        (TURNS, {"a": [[1]], "d": 1}, "'a[0]' must be a [B, n] tensor, not list"),
        (LAYOUTS[3], {"a": [1], "b": 1}, "'a[0]' repeats any number of times, so give a list"),
        (LAYOUTS[2], {"a": [[1]], "c": 1}, "differs per item, so use bind_tokens"),
        ("[{repeat: any, of: [a, {repeat: 1000000, of: [b: 1]}]}]", {"a": [1] * 999}, "at most"),
    ],
)
def test_refused_lists(layout, inputs, cause):
    with pytest.raises(pg.BindError, match=re.escape(cause)):
        loaded(layout)[0].bind(**inputs)


@pytest.mark.parametrize(
    ("layout", "row", "index", "cause"),
    [
        (TURNS, "abcd", None, "token 2: the labels show 1 of the 2 rounds of 'c'"),
        (TURNS, "a", [0], "'index' must have shape [B, L, 2]"),
        (TURNS, "a", [[0, 1]], "token 0: there is no 'a[0, 1]'"),
        (TURNS, "b", [[0, 2]], "there is no 'b[0, 2]': the layout has 2 of 'b' in each round"),
        (TURNS, "ba", [[0, 0], [0, 0]], "token 1: 'a[0]' cannot follow 'b[0, 0]'"),
        (TURNS, "bc", [[0, 0], [0, 1]], "token 1: a span of 'b' is missing before 'c[0, 1]'"),
        (LAYOUTS[1], "be", None, "token 1: a span of 'd' is missing before 'e[0, 0]'"),
        (LAYOUTS[2], "ab", None, "token 1: nothing shows where an outer round of 'b' ends"),
    ],
)
def test_refused_labels(layout, row, index, cause):
    segment = torch.tensor([["abcde".index(name) for name in row]])
    with pytest.raises(pg.BindError, match=re.escape(cause)):
        loaded(layout)[0].bind_tokens(segment, index and torch.tensor([index]))


@pytest.mark.parametrize(
    ("layout", "row", "outer", "inner"),
    [
        (TURNS, "abcbcbcbcd", "0000011111", "0001100110"),
        (LAYOUTS[1], "abcdecdbd", "000000011", "000001100"),
    ],
)
def test_indices_that_labels_imply(layout, row, outer, inner):
    batch = loaded(layout)[0].bind_tokens(torch.tensor([["abcde".index(name) for name in row]]))
    assert ["".join(map(str, index[0])) for index in batch.tokens.indices] == [outer, inner]


def test_without_an_index_padding_between_spans_sees_only_itself():
    spec, _ = loaded(LAYOUTS[1], "all sees all")
    batch = spec.bind_tokens(torch.tensor([[0, 1, 2]]), valid=torch.tensor([[1, 1, 0]]))
    assert pg.dense(batch)[0, 0, 2].tolist() == [False, False, True]


def test_label_tokens_gives_an_index_for_each_depth():
    spec, _ = loaded(LAYOUTS[3])
    ids, valid = torch.tensor([[7, 1, 7, 8, 0, 7, 8]]), torch.tensor([[1, 1, 1, 1, 0, 1, 1]])
    labels = pg.label_tokens(spec, ids, starts_at={"a": 7, "b": 8}, valid=valid)
    assert labels.index[0].T.tolist() == [[0, 0, 0, 0, -1, 1, 1], [0, 0, 1, 0, -1, 0, 0]]
    assert spec.bind_tokens(*labels).columns("a[0, 1]").tolist() == [[2]]
    with pytest.raises(pg.BindError, match="item 0, token 2: nothing shows where an outer round"):
        pg.label_tokens(loaded(LAYOUTS[2])[0], ids, starts_at={"a": 7})


def expected_ids(oracle, tokens):
    """For valid tokens, and segments that count or have a formula in `span.start`."""
    ids, past, earlier = [], 0, None
    for (document, segment, indices), span in itertools.groupby(
        oracle.views(tokens), lambda token: (token.document, token.segment, token.indices)
    ):
        options = oracle.options[segment]
        run = document, segment, indices[: len(oracle.around[segment]) - 1]
        if earlier and earlier[0] != document:
            past = 0
        if run != earlier or options.get("advances") != "together":
            start = past
        formula = options.get("positions", "span.start + token.offset")
        facts = type("Span", (), {"start": start, "index": indices})
        own = [oracle.value(formula, token=token, span=facts) for token in span]
        ids, past, earlier = ids + own, max(past, max(own) + 1), run
    return ids


@pytest.mark.parametrize(
    "layout",
    [
        "[a, {repeat: any, of: [{repeat: any, of: [b: {advances: together}]}, c]}]",
        "[{repeat: any, of: [a: {advances: together}, b]}, c]",
        "[{repeat: any, of: [mix: [a: {advances: together}, b: {advances: together}]]}]",
        """
        - repeat: 2
          of:
            - repeat: any
              of:
                - a:
                    advances: together
                    positions: 2 * span.start + span.index[1] - token.offset
        """,
    ],
)
def test_spans_that_advance_together_share_their_start(layout):
    (spec, oracle), rng = loaded(layout), random.Random(layout)
    for _ in range(15):
        items = packed_items(oracle, rng)
        batch = spec.bind_tokens(**labels_of(oracle, items))
        for ids, valid, item in zip(pg.positions(batch), batch.valid, items, strict=True):
            assert ids[valid].tolist() == expected_ids(oracle, [t for t in item if t.valid])


def test_positions_resume_after_the_longest_branch():
    spec, _ = loaded("[{repeat: any, of: [{repeat: any, of: [a: {advances: together}]}, b]}]")
    batch = spec.bind(a=[[1, 3, 2], [1, 1]], b=1)
    assert pg.positions(batch).tolist() == [[0, 0, 1, 2, 0, 1, 3, 4, 4, 5]]


HEADS = """
layout: [text]
layers: [low: 1, high: 1]
heads: [far: 1, near: 2]
rules:
  - text sees text causally if far and high
  - text sees text causally where key.pos > query.pos - 2 if near
"""


def test_each_head_of_each_layer_has_its_own_mask():
    oracle, tokens = Oracle(yaml.safe_load(HEADS)), [Token("text")] * 4
    batch = pickle.loads(pickle.dumps(pg.loads(HEADS).bind(text=4)))
    for layer in "low", "high":
        expected = [oracle.mask(tokens, layer, head) for head in ("far", "near", "near", "far")]
        assert pg.lower(batch, "dense", layer=layer, heads=4)[0].tolist() == expected
        assert pg.lower(batch, "dense", layer=layer, head=3)[0].tolist() == expected[3:]
        assert pg.dense(batch.head("near"), layer=layer)[0].tolist() == expected[1:2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "give the number of query heads as heads=COUNT"),
        ({"heads": 1}, "none of the kind 'near'"),
        ({"heads": 2.0}, "heads must be an integer"),
        ({"head": "nea"}, "did you mean 'near'"),
        ({"head": -1}, "there is no head -1"),
    ],
)
def test_refused_heads(options, cause):
    with pytest.raises(pg.BindError, match=re.escape(cause)):
        pg.lower(pg.loads(HEADS).bind(text=4), "dense", layer=0, **options)


def test_a_back_end_that_knows_no_heads_is_given_no_one_mask():
    with pytest.raises(pg.BindError, match=re.escape("each kind of head (far, near)")):
        _ = pg.loads(HEADS).bind(text=4).layer(0).visibility
