import itertools
import re
from types import SimpleNamespace

import pytest
import torch
import yaml

import perceive_graph as pg
from tests.support.labelled import labels_of, packed_items
from tests.support.oracle import Oracle
from tests.support.random_specs import RandomSpec, random_params, side_by_side
from tests.support.standalone import generated

MODES = [
    "count",
    "count",
    "slots",
    "given",
    "span.start",
    "token.x + span.start - span.index",
    "token.pos + w",
    "span.start + span.start // 2 - token.offset",
    "max(span.start, token.x)",
    "7 - span.start",
    ["span.start + token.offset // 2", "token.x % 3"],
    3,
]


def expected_ids(oracle, tokens, given):
    """Two axes of ids, token by token."""
    ids, start, document = [], 0, None
    by_span = itertools.groupby(oracle.views(tokens), lambda t: (t.document, t.segment, t.index))
    for (its_document, segment, index), span in by_span:
        start, document = start if its_document == document else 0, its_document
        options, span = oracle.options[segment], list(span)
        mode, facts = options["positions"], SimpleNamespace(start=start, index=index)
        for slot, token in enumerate(span):
            if mode == "given":
                ids.append(given[:, token.column].tolist())
            elif mode in ("count", "slots"):
                ids.append([start + (slot if mode == "slots" else token.offset * token.valid)] * 2)
            else:
                formulas = mode if isinstance(mode, list) else [mode] * 2
                ids.append([oracle.value(each, token=token, span=facts) for each in formulas])
        if options["advances"]:
            start = max([start] + [max(ids[token.column]) + 1 for token in span if token.valid])
    return ids


@pytest.mark.parametrize("seed", range(240))
def test_equals_a_reading_token_by_token(seed):
    packed = seed % 2
    generator = RandomSpec(seed, kinds=("single", "repeat", "any", *["mix"] * packed))
    rng, params = generator.rng, random_params(generator.rng)
    for block in generator.spec["layout"]:
        for entry in block.get("of") or block.get("mix") or [block]:
            options = next(iter(entry.values()))
            options |= {"positions": rng.choice(MODES), "advances": rng.random() < 0.8}
            options["attrs"] = ["x"]
    spec, oracle = generator.load(**params), Oracle(generator.spec, **params)
    if packed:
        items = packed_items(oracle, rng, size=rng.randint(1, 2))
        batch = spec.bind_tokens(**labels_of(oracle, items))
    else:
        items, inputs = side_by_side(oracle, rng)
        if not items[0]:
            return
        batch = spec.bind(**inputs)
    given = torch.randint(-3, 30, (2, *batch.shape), generator=torch.Generator().manual_seed(seed))
    names = [name for name, options in oracle.options.items() if options["positions"] == "given"]
    for item, tokens in enumerate(items):
        taken = [(t.document, at) for at, t in enumerate(tokens) if t.valid and t.segment in names]
        given[:, item, list(dict(reversed(taken)).values())] = 0  # so that no document runs on
    found = pg.positions(batch, **dict.fromkeys(names, given)).expand(2, -1, -1)
    for item, tokens in enumerate(items):
        expected = torch.tensor(expected_ids(oracle, tokens, given[:, item]))
        documents = {token.document for token in tokens if token.valid}
        kept = [not packed or token.document in documents for token in tokens]
        assert torch.equal(found[:, item].T[kept], expected[kept])


def load(layout):
    return pg.loads(yaml.safe_dump({"layout": yaml.safe_load(layout)}))


def test_the_three_modes():
    mask = torch.tensor([[0, 1, 0, 1]])
    batch = load("[a: {positions: given}, b, c: {positions: slots}]").bind(a=mask, b=mask, c=mask)
    found = pg.positions(batch, a=torch.tensor([[99, 5, 99, 2]]))
    assert found.tolist() == [[99, 5, 99, 2, 6, 6, 6, 7, 8, 9, 10, 11]]


def test_ids_for_a_repeated_segment_are_a_list_or_one_tensor():
    batch = load("[{repeat: 2, of: [a: {positions: given}, b: 1]}]").bind(a=[1, 2])
    ids = torch.tensor([[[4, 9, 7]], [[5, 0, 1]]])
    for given in ids, [ids[..., :1], ids[..., 1:]]:
        assert pg.positions(batch, a=given).tolist() == [[[4, 6, 9, 7, 10]], [[5, 6, 0, 1, 10]]]


def test_the_result_is_new_and_on_the_batch_device():
    ids = torch.arange(3)[None]
    batch = load("[a: {positions: given}]").bind(a=3)
    pg.positions(batch, a=ids).zero_()
    assert ids.tolist() == [[0, 1, 2]]
    assert pg.positions(batch.to("meta"), a=ids).is_meta


def test_formulas_that_do_more_than_add_the_start():
    batch = load("[{repeat: 5, of: [a: {length: 1, positions: 2 * span.start}]}]").bind()
    assert pg.positions(batch).tolist() == [[0, 2, 6, 14, 30]]


IDS = torch.zeros(1, 2, dtype=torch.long)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "missing position ids: 'a'"),
        ({"a": IDS, "b": IDS}, "'b' does not have `positions: given`"),
        ({"a": IDS, "z": IDS}, "unknown segment 'z'"),
        ({"a": IDS[:, :1]}, "must have shape [1, 2] or [1, 3]"),
        ({"a": IDS[0]}, "must have shape [B, n] or [axes, B, n]"),
        ({"a": 3}, "must be a tensor"),
        ({"a": IDS.float()}, "must hold integers"),
        ({"a": IDS.expand(3, 1, 2)}, "number of axes: 'b' has 2, 'a' has 3"),
        ({"a": [IDS, IDS[None]]}, "differ in axes or items"),
    ],
)
def test_refusals(given, cause):
    batch = load("[a: {positions: given}, b: {positions: [0, 1]}]").bind(a=2, b=1)
    with pytest.raises(pg.BindError, match=re.escape(cause)):
        pg.positions(batch, **given)


def test_ids_that_would_overflow_are_refused():
    batch = load("[{repeat: 70, of: [a: {length: 1, positions: 2 * span.start}]}]").bind()
    with pytest.raises(pg.BindError, match="overflow"):
        pg.positions(batch)


def test_a_formula_needs_its_attr():
    batch = load("[a: {attrs: [x], positions: token.x}]").bind(a=2)
    with pytest.raises(pg.BindError, match="this needs 'x'"):
        pg.positions(batch)


def packed_positions(documents, ids, filler):
    """By the library and by a generated module, for documents that are spelt as "ttggv"."""
    spec = load("[t, g: {positions: given}, a, v: {positions: given}]")
    segment = torch.tensor([["tgav".index(each) for each in "".join(documents)]])
    document = torch.tensor([[number for number, each in enumerate(documents) for _ in each]])
    given = dict.fromkeys("gv", torch.tensor([ids]))
    if filler is not None:
        given = {name: given[name].where(segment == "tgav".index(name), filler) for name in "gv"}
    masks = generated(spec, labels=True)
    return (
        lambda: pg.positions(spec.bind_tokens(segment, document=document), **given),
        lambda: masks.positions(masks.bind(segment=segment, document=document), given=given),
    )


@pytest.mark.parametrize("filler", [None, 0, -100, 9])
@pytest.mark.parametrize(
    ("documents", "ids", "expected"),
    [
        (["tga", "tga"], [0, 1, 2, 0, 1, 2], [0, 1, 2, 0, 1, 2]),
        (["ta", "gga"], [0, 1, 0, 1, 2], [0, 1, 0, 1, 2]),
        (["ga", "gggav"], [0, 1, 2, 2, 2, 3, 4], [0, 1, 0, 0, 0, 1, 2]),
        (["gg", "gg"], [2, 3, 4, 5], [2, 3, 2, 3]),
        (["gg", "gg"], [5, 6, 0, 1], [5, 6, 0, 1]),
        (["ttg", "tg"], [0, 1, 50, 0, 50], [0, 1, 50, 0, 50]),
    ],
)
def test_packed_ids_restart_whatever_other_columns_hold(documents, ids, expected, filler):
    for positions in packed_positions(documents, ids, filler):
        assert positions().tolist() == [expected]


@pytest.mark.parametrize(
    ("documents", "expected"),
    [(["tga", "ttga"], [0, 1, 2, 0, 1, 2, 3]), (["ta", "tga"], [0, 1, 0, 1, 2])],
)
def test_ids_run_on_after_other_segments_only_if_those_have_ids_too(documents, expected):
    ids = list(range(len(expected)))
    for positions in packed_positions(documents, ids, filler=None):
        assert positions().tolist() == [expected]
    for positions in packed_positions(documents, ids, filler=0):
        with pytest.raises(ValueError, match="number each document from 0"):
            positions()


@pytest.mark.parametrize("documents", [["ta", "tg"], ["tg", "tg"]])
def test_packed_ids_that_may_or_may_not_run_on_are_refused(documents):
    for positions in packed_positions(documents, [0, 1, 0, 50], filler=None):
        with pytest.raises(ValueError, match="number each document from 0"):
            positions()
