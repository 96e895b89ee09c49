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
from tests.support.random_specs import RandomSpec, random_params, side_by_side


def random_case(seed, **options):
    generator = RandomSpec(seed, **options)
    params = random_params(generator.rng)
    return generator.load(**params), Oracle(generator.spec, **params), generator.rng


@pytest.mark.parametrize("seed", range(200))
def test_packed_rows_equal_the_oracle(seed):
    spec, oracle, rng = random_case(seed, layered=True)
    items = packed_items(oracle, rng, size=rng.randint(1, 3), longest=2, padding=seed % 3)
    batch = spec.bind_tokens(**labels_of(oracle, items))
    for layer in dict.fromkeys(oracle.layers or [None]):
        expected = torch.tensor([oracle.mask(item, layer) for item in items])
        assert torch.equal(pg.dense(batch, layer=layer)[:, 0], expected)
    rectangle = pg.dense(batch, layer=layer, queries="pair", keys="a")[:, 0]
    for item, tokens in enumerate(items):
        rows = [at for at, t in enumerate(tokens) if t.segment in oracle.spec["groups"]["pair"]]
        keys = [at for at, t in enumerate(tokens) if t.segment == "a"]
        if all(token.valid for token in tokens):
            assert torch.equal(
                rectangle[item, : len(rows), : len(keys)], expected[item][rows][:, keys]
            )


@pytest.mark.parametrize("seed", range(100))
def test_the_labels_of_padding_change_nothing_for_valid_rows(seed):
    spec, oracle, rng = random_case(seed)
    items = packed_items(oracle, rng, longest=2)
    labels = labels_of(oracle, items)
    valid = labels["valid"].bool()
    tidy = spec.bind_tokens(**labels)
    generator = torch.Generator().manual_seed(seed)
    for name in "segment", "index", "document":
        noise = torch.randint(-1, 4, valid.shape, generator=generator)
        labels[name] = torch.where(valid, labels[name], noise)
    noisy = spec.bind_tokens(**labels)
    assert torch.equal(pg.dense(noisy)[:, 0][valid], pg.dense(tidy)[:, 0][valid])
    assert torch.equal(pg.positions(noisy)[valid], pg.positions(tidy)[valid])


@pytest.mark.parametrize("seed", range(60))
def test_labels_give_what_side_by_side_inputs_do(seed):
    spec, oracle, rng = random_case(seed, kinds=("single", "repeat"))
    items, inputs = side_by_side(oracle, rng)
    if items[0]:
        labelled, beside = spec.bind_tokens(**labels_of(oracle, items)), spec.bind(**inputs)
        assert torch.equal(pg.dense(labelled), pg.dense(beside))
        assert torch.equal(pg.positions(labelled), pg.positions(beside))


def admitted_rows(oracle, most):
    """The admitted rows of up to `most` tokens, and the prefixes of any, by brute force."""

    def orders(kind, count, names):
        if kind == "mix":
            lists = (o for n in range(5) for o in itertools.product(names, repeat=n))
            return [[(name, o[:at].count(name)) for at, name in enumerate(o)] for o in lists]
        counts = range(most + 1) if count is None else [count]
        return [[(name, index) for index in range(n) for name in names] for n in counts]

    whole, prefixes = set(), set()
    for blocks in itertools.product(*(orders(*block) for block in oracle.blocks)):
        rows = {()}
        for span in itertools.chain(*blocks):
            low, high = oracle.length_range(span[0])
            lengths = range(low, (low + most if high is None else high) + 1)
            rows = {(row + (span,) * n)[: most + 1] for row in rows for n in lengths}
        whole |= {row for row in rows if len(row) <= most}
        prefixes |= {row[:n] for row in rows for n in range(most + 1)}
    return whole, prefixes


LAYOUTS = [
    "[a: {min: 1}, b, c: {max: 1}]",
    "[a, {repeat: 2, of: [b: 1, c]}]",
    "[{repeat: 2, of: [a, b]}, c: 1]",
    "[{repeat: any, of: [a: {min: 1}, b: {max: 1}]}, c: 1]",
    "[{repeat: any, of: [a, b: 1, c: 1]}]",
    "[{repeat: any, of: [a: 1]}, {repeat: any, of: [b: 2]}, c]",
    "[{repeat: 0, of: [a: 1]}, b: 2, {repeat: 2, of: [c: {max: 2}]}]",
    "[a: 1, mix: [b: {min: 1}, c: 1]]",
    "[mix: [a, b: 2], c: {min: 1}]",
]


def spans_of(batch):
    names = list(batch.instance.segments)
    return tuple(
        zip([names[s] for s in batch.tokens.segment[0]], batch.tokens.index[0], strict=True)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_exactly_the_layouts_rows_and_prefixes_are_admitted(layout):
    text = f"layout: {layout}"
    spec, oracle = pg.loads(text), Oracle(yaml.safe_load(text))
    admitted = dict(zip([False, True], admitted_rows(oracle, 4), strict=True))
    spans = [(name, index) for name in "abc" for index in range(2)]
    rows = [row for n in range(1, 5) for row in itertools.product(spans, repeat=n)]
    for row, unfinished in itertools.product(rows, admitted):
        if layout.startswith("[mix") and len(set(row) | {("a", 0)}) > 4:
            continue  # it needs more spans than the brute force lists
        segment, index = torch.tensor([[["abc".index(s), i] for s, i in row]]).unbind(-1)
        try:
            found = spans_of(spec.bind_tokens(segment, index, unfinished=unfinished))
        except pg.BindError as error:
            found = re.match(r"item 0, token \d: ", str(error)) and "refused"
        assert found == (row if row in admitted[unfinished] else "refused"), (row, unfinished)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_without_an_index_the_reading_is_the_lowest_admitted_one(layout):
    text = f"layout: {layout}"
    spec, oracle = pg.loads(text), Oracle(yaml.safe_load(text))
    for unfinished, admitted in zip([False, True], admitted_rows(oracle, 4), strict=True):
        for names in (row for n in range(1, 5) for row in itertools.product("abc", repeat=n)):
            readings = [row for row in admitted if tuple(name for name, _ in row) == names]
            segment = torch.tensor([["abc".index(name) for name in names]])
            try:
                found = spans_of(spec.bind_tokens(segment, unfinished=unfinished))
            except pg.BindError as error:
                found = "asks" if "give `index`" in str(error) else None
            assert found in ("asks", min(readings, default=None)), (names, unfinished)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_document_is_admitted_on_its_own(layout):
    text, rng = f"layout: {layout}", random.Random(layout)
    spec, oracle = pg.loads(text), Oracle(yaml.safe_load(text))
    whole, prefixes = admitted_rows(oracle, 4)
    pools = [sorted(rows - {()}) for rows in (whole, whole, prefixes)]
    pools.append(sorted({row[1:] for row in whole if len(row) > 1} or whole))
    for unfinished in [False, True] * 60:
        first, second = (rng.choice(rng.choice(pools)) for _ in range(2))
        if any(index > 1 for _, index in first + second):
            continue  # it may need more spans than the brute force lists
        segment, index = torch.tensor([[["abc".index(s), i] for s, i in first + second]]).unbind(-1)
        document = torch.tensor([[0] * len(first) + [1] * len(second)])
        admitted = first in whole and second in (prefixes if unfinished else whole)
        with nullcontext() if admitted else pytest.raises(pg.BindError, match="item 0, token"):
            spec.bind_tokens(segment, index, None, document, unfinished=unfinished)


def bind(layout, row, **options):
    """Letters are tokens of a, b and c; capitals are padding with that label, and _ has none."""
    segment = torch.tensor([["abc".find(char.lower()) for char in row]])
    valid = torch.tensor([[char.islower() for char in row]])
    options = {k: torch.tensor([v]) if isinstance(v, list) else v for k, v in options.items()}
    return pg.loads(f"layout: {layout}").bind_tokens(segment, valid=valid, **options)


@pytest.mark.parametrize(
    ("layout", "row", "indices"),
    [
        ("[{repeat: any, of: [a, b]}]", "aBa_bba", "0000001"),
        ("[{repeat: any, of: [a, b]}]", "bab", "011"),
        ("[{repeat: any, of: [a: 2]}]", "aa_aAa", "000111"),
        ("[{repeat: 2, of: [a: 1, b]}]", "aab", "011"),
        ("[{repeat: 3, of: [a, b: 1]}]", "abAAbAb", "0011122"),
        ("[mix: [a, b], c]", "babAbaBc", "00111120"),
    ],
)
def test_indices_that_labels_imply(layout, row, indices):
    assert "".join(map(str, bind(layout, row).tokens.index[0])) == indices


@pytest.mark.parametrize(
    ("layout", "row", "options", "cause"),
    [
        ("[a, b]", "a_ba", {}, "item 0, token 3: 'a' cannot follow 'b'"),
        ("[a, b]", "abc", {}, "token 2: the label 2 is not one of the spec's 2 segments"),
        ("[a: 2, b]", "_aAb", {}, "token 1: 'a' must have exactly 2 valid tokens, but has 1"),
        ("[a, b: 1, c]", "aac", {}, "token 2: a span of 'b' is missing before 'c'"),
        ("[a, b: 1, c]", "aaB", {}, "token 1: a span of 'b' is missing after this token"),
        ("[a: 1, b]", "b", {}, "token 0: a span of 'a' is missing"),
        ("[a: 1, b]", "AB", {}, "item 0 has no valid tokens"),
        ("[{repeat: 2, of: [a: 1]}]", "aaa", {}, "token 2: there is no 'a[2]'"),
        ("[{repeat: 3, of: [a, b]}]", "abab", {}, "show 2 of the 3 rounds of 'b'; if some"),
        ("[a, {repeat: any, of: [b]}]", "abb", {}, "where one 'b' ends; give `index`"),
        ("[mix: [a: {max: 1}, b]]", "aa", {}, "if it is several spans, give `index`"),
        ("[mix: [a, b]]", "aba", {"index": [0, 0, 0]}, "token 2: 'a[0]' cannot follow 'a[0]'"),
        ("[mix: [a: 1, b]]", "aa", {"index": [0, 2]}, "a span of 'a' is missing before 'a[2]'"),
        ("[mix: [a, b]]", "a", {"index": [-1]}, "an index must lie between 0 and"),
        ("[a]", "aaa", {"document": [4, 2, 4]}, "token 2: document 4 resumes after another"),
        ("[a, b: 1]", "aab", {"document": [0, 1, 1], "unfinished": True}, "'b' is missing"),
        ("[a]", "aa", {"document": [0]}, "'document' must have shape [1, 2], like 'segment'"),
        ("[a]", "aa", {"index": [0.0, 0.0]}, "'index' must hold integers"),
        ("[a: {tags: [t]}, b]", "aA", {"t": [1, 1]}, "set on padding: item 0, token 1"),
        ("[a: {tags: [t]}, b]", "ab", {"t": [0, 1]}, "item 0, token 1: 'b' has no tag 't'"),
        ("[a: {tags: [t]}]", "a", {"t": [2]}, "only 0 and 1"),
        ("[a: {tags: [tag]}]", "a", {"tagg": [1]}, "did you mean 'tag'"),
        ("[a: {tags: [t]}]\nrules: [a sees a.t]", "a", {}, "missing input 't'"),
        ("[a]\nparams: {n: 1}", "a", {"n": 2}, "'n' is a param"),
    ],
)
def test_refusals(layout, row, options, cause):
    with pytest.raises(pg.BindError, match=re.escape(cause)):
        bind(layout, row, **options)


def test_a_refusal_names_a_later_item():
    with pytest.raises(pg.BindError, match="item 2, token 1: 'prefix' cannot follow 'suffix'"):
        pg.load("prefix_lm").bind_tokens(torch.tensor([[0, 1], [1, 1], [1, 0]]))


def test_a_batch_past_the_limit_is_refused_before_it_is_read():
    with pytest.raises(pg.BindError, match="at most"):
        pg.load("causal").bind_tokens(torch.zeros(1, 1, dtype=torch.long).expand(2**20, 2**20))


def test_skipped_indices_cost_nothing():
    spec = pg.load("shared_prefix")
    batch = spec.bind_tokens(torch.tensor([[0, 1, 1]]), torch.tensor([[0, 5, 2**31 - 1]]))
    assert pg.dense(batch)[0, 0].tolist() == [[1, 0, 0], [1, 1, 0], [1, 0, 1]]


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 3)])
def test_batches_without_valid_tokens(shape):
    zeros = torch.zeros(shape, dtype=torch.long)
    for document in None, zeros:
        batch = pg.load("sliding_window").bind_tokens(zeros, valid=zeros, document=document)
        assert torch.equal(pg.dense(batch), torch.eye(shape[1]).bool().repeat(shape[0], 1, 1, 1))
        assert torch.equal(pg.positions(batch), zeros)


def test_a_batch_keeps_nothing_of_its_inputs():
    text = "layout: [a: {tags: [t], attrs: [x]}]\nrules: [a sees a.t where key.x == query.x]"
    spec, oracle, rng = pg.loads(text), Oracle(yaml.safe_load(text)), random.Random(0)
    items = [[Token("a", fields={"t": rng.random() < 0.5, "x": at % 3}) for at in range(9)]]
    labels = labels_of(oracle, items)
    labels |= {"t": labels["t"].bool(), "valid": labels["valid"].bool()}
    batch = spec.bind_tokens(**labels)
    for tensor in labels.values():
        tensor.zero_()
    assert pg.dense(batch)[0, 0].tolist() == oracle.mask(items[0])
