"""Generated modules against the token-level oracle, and their refusals against the library's."""

import os
import random
from functools import cache

import pytest
import torch
import torch.nn.functional as F
import yaml

import perceive_graph as pg
from perceive_graph.codegen.module import Module
from tests.support.block_lists import assert_safe, exact_blocks, grid_of
from tests.support.labelled import labels_of, packed_items
from tests.support.oracle import LIBRARY, Oracle, bundled
from tests.support.random_specs import RandomSpec, random_params, side_by_side
from tests.support.rich_specs import RichSpec
from tests.support.standalone import for_module, generated

NAMES = sorted(path.stem for path in LIBRARY.glob("*.yaml"))
RANDOM_SPECS = 12
RICH_SPECS = int(os.environ.get("RICH_SPECS", "12"))  # with nesting, facts and heads
DRAWS = 3
SPOILED = 8  # for each draw
RARE = {
    "starts in turn": """
        layout:
          - a: {attrs: [x], tags: [t], positions: given}
          - repeat: any
            of: [b: {positions: span.start * 2 + token.offset}, c: {length: 2, positions: slots}]
          - d: {length: {min: 1, max: 3}, positions: [token.pos, span.start + token.offset // 2]}
        rules:
          - a sees a.t where key.x * 2000000000 < query.x * 2000000000
          - all sees b causally
    """,
    "shared starts among ids below 0": """
        layout:
          - a: {positions: span.start - 2}
          - repeat: any
            of: [b: {positions: given}, c: {positions: 20 - span.start, advances: together}]
          - d
    """,
    "flags as numbers": """
        params: {f: true, n: {default: 2, min: 0}}
        layout:
          - repeat: n
            of: [a: {positions: given}, b: {positions: 3 + span.start - span.index}]
          - mix: [c: 2, d: {advances: false}]
        rules:
          - all sees all where (f and key.pos) < query.pos - f
          - b[i] sees c, d where min(key.offset, 1) + (key.pos > n) >= max(n, query.pos) % 3
          - c sees a where key.pos < n if not f or n > 1
    """,
    "units in a mix": """
        layout:
          - {repeat: 2, of: [a, b: {advances: together}]}
          - mix: [c: {advances: together, positions: slots}, [d: 2, e: {positions: span.index}]]
        rules:
          - all[i] sees all[<=i]
    """,
    "rounds that may not fit": """
        params: {n: {default: 2, min: 0}}
        layout:
          - repeat: any
            of: [{repeat: n, of: [a: 1, b: {advances: together}]}, mix: [c: 2, d]]
        rules:
          - all sees all where key.index[1] < query.index[1] + query.index
    """,
    "one kind of head": """
        layout: [a]
        heads: [only]
        rules: [a sees a causally if only]
    """,
}
SOURCES = [*NAMES, *RARE, *range(RANDOM_SPECS + RICH_SPECS)]


@cache
def source_and_spec(name):
    if name in NAMES:
        return bundled(name), pg.load(name)
    if name in RARE:
        source = yaml.safe_load(RARE[name])
    elif name < RANDOM_SPECS:
        source = RandomSpec(name, layered=True).spec
    else:
        source = RichSpec(name, mixes=name % 2 == 0).spec | {"checks": {}}
    return source, pg.loads(yaml.safe_dump(source, sort_keys=False))


def small_params(name, spec, rng):
    """Values within bounds, small enough for a few tokens to tell them apart."""
    if isinstance(name, int):
        return random_params(rng)
    while True:
        params = {
            name: rng.random() < 0.5 if isinstance(value, bool) else rng.randint(0, 4)
            for name, value in spec.params.items()
        }
        try:
            return spec.with_params(**params).params
        except pg.SpecError:
            continue


def outcome(function, *arguments, **keywords):
    try:
        return function(*arguments, **keywords)
    except ValueError as error:
        return error


def assert_lists_hold(blocks, head, mask, block):
    def grid(name):
        lists = (getattr(blocks, f"{name}_{part}") for part in ("num_blocks", "indices"))
        return grid_of(*(each[:, head, None] for each in lists))

    assert_safe(grid("full_kv"), grid("kv"), mask, block)
    assert torch.equal(grid("q"), grid("kv").mT)
    assert torch.equal(grid("full_q"), grid("full_kv").mT)


def cells(mask_mod, head, shape):
    item, query, key = (torch.arange(size) for size in shape)
    return mask_mod(item[:, None, None], torch.tensor(head), query[:, None], key)


def columns_of(batch, chosen):
    """Column numbers, with -1 where an item has fewer."""
    if isinstance(chosen, slice):
        return torch.arange(batch.shape[1])[None, chosen]
    return batch.columns(chosen)


def all_heads(spec):
    """The keyword for one head more than the pattern has."""
    return {"heads": len(spec.definition.heads) + 1} if spec.definition.heads else {}


def check_masks(spec, masks, batch, theirs, oracle, items, rng):
    layer = rng.randrange(spec.definition.depth or 7)
    kind = oracle.layers[layer % len(oracle.layers)] if oracle.layers else None
    heads = [*oracle.heads, oracle.heads[0]] if oracle.heads else [None]
    heads = heads if len(set(heads)) > 1 else heads[:1]
    whole = torch.tensor([[oracle.mask(item, kind, head) for head in heads] for item in items])
    assert torch.equal(masks.dense(batch, layer=kind, **all_heads(spec)), whole)
    sides = [*oracle.options, "all", slice(1, None), slice(None, None, 2), slice(-1, None)]
    for queries, keys in (slice(None), slice(None)), rng.choices(sides, k=2):
        rows, columns = columns_of(theirs, queries), columns_of(theirs, keys)
        item = torch.arange(len(items))[:, None, None]
        by_head = F.pad(whole, (0, 1, 0, 1))[item, :, rows[..., None], columns[:, None]]
        by_head = by_head.movedim(3, 1)
        view = {"layer": layer, "queries": queries, "keys": keys} | all_heads(spec)
        assert torch.equal(masks.dense(batch, **view), by_head)
        additive = outcome(masks.dense, batch, dtype=torch.bfloat16, **view)
        if (by_head.any(3) | (rows[:, None] < 0)).all():
            assert torch.equal(additive, ~by_head * torch.finfo(torch.bfloat16).min)
        else:
            assert "must see some key" in str(additive)
        block = rng.choice([(1, 1), (2, 2), (3, 4)])
        blocks = masks.block_mask(batch, block, **view)
        assert blocks.shape == by_head.shape
        head = rng.randrange(len(heads))
        if (mask := by_head[:, head]).numel():
            assert_lists_hold(blocks, head, mask, block)
            assert torch.equal(cells(blocks.mask_mod, head, mask.shape), mask)
            assert torch.equal(cells(masks.mask_mod(batch, **view), head, mask.shape), mask)


def check_like_library(spec, masks, ours, theirs, rng):
    size, length = theirs.shape
    given = {
        name: torch.randint(-2, 50, rng.choice([(size, length), (2, size, length)]))
        for name, segment in spec.definition.segments.items()
        if segment.positions == "given"
    }
    view = {"layer": rng.choice(spec.definition.layer_kinds_or_none)} | all_heads(spec)
    assert torch.equal(masks.dense(ours, **view), pg.dense(theirs, **view))
    expected = outcome(pg.positions, theirs, **given)
    if isinstance(expected, ValueError):
        assert "cannot tell whether the position id" in str(expected)
        with pytest.raises(ValueError, match="number each document from 0"):
            masks.positions(ours, given=given)
    else:
        assert torch.equal(masks.positions(ours, given=given), expected)
    steps = rng.randint(0, 3)
    for found, expected in [
        (
            outcome(masks.decode_mask, ours, steps, **view),
            outcome(pg.decode_mask, theirs, steps, **view),
        ),
        (
            outcome(masks.decode_positions, ours, steps, given=given),
            outcome(pg.decode_positions, theirs, steps, **given),
        ),
    ]:
        if isinstance(found, ValueError):  # it was decided at the defaults, so it may be stricter
            assert isinstance(expected, ValueError) or "decod" in str(found)
        else:
            assert torch.equal(found, expected)


def spoiled_list(value, rng):
    at = rng.randrange(len(value) or 1)
    if value and isinstance(value[at], list) and rng.random() < 0.6:
        return [*value[:at], spoiled_list(value[at], rng), *value[at + 1 :]]
    shorter = [part[:, 1:] if torch.is_tensor(part) else part for part in value]
    return rng.choice([value[:-1], value * 2, shorter, [0] * len(value), 2])


def spoiled(inputs, rng):
    """Inputs changed at random, which often takes the data out of the layout."""
    inputs = inputs | {"unfinished": rng.random() < 0.3}
    if "index" in inputs:
        inputs |= {name: None for name in ("index", "document") if rng.random() < 0.4}
    for _ in range(rng.randint(0, 2)):
        name = rng.choice([name for name in inputs if name != "unfinished"])
        value = inputs[name]
        if isinstance(value, list):
            inputs[name] = rng.choice([*[spoiled_list(value, rng)] * 5, None])
        elif torch.is_tensor(value) and value.numel():
            inputs[name] = value = value.long().clone()
            at, step = rng.randrange(value.numel()), rng.choice([-1, 1, 1, 2, 2**40])
            value.view(-1)[at : at + rng.choice([1, 1, 3])] += step
    if "segment" in inputs and inputs["unfinished"]:
        end = rng.randint(1, inputs["segment"].shape[1])
        inputs = {name: x[:, :end] if torch.is_tensor(x) else x for name, x in inputs.items()}
    return inputs


def lowered(spec, labelled, inputs):
    batch = (spec.bind_tokens if labelled else spec.bind)(**inputs)
    for layer in spec.definition.layer_kinds_or_none:
        pg.dense(batch, layer=layer, **all_heads(spec))
    return batch


def check_spoiled(spec, masks, labelled, inputs, rng):
    theirs = outcome(lowered, spec, labelled, inputs)
    ours = outcome(masks.bind, **inputs, **spec.params)
    if isinstance(theirs, ValueError):
        assert isinstance(ours, ValueError), f"accepted, though {theirs}"
    elif isinstance(ours, ValueError):
        stricter = "give `index`, to show", "may overflow", "missing input"
        assert any(cause in str(ours) for cause in stricter), ours
    else:
        check_like_library(spec, masks, ours, theirs, rng)


@pytest.mark.parametrize("labels", [False, True], ids=["side by side", "labels"])
@pytest.mark.parametrize("name", SOURCES)
def test_results_and_refusals(name, labels):
    source, spec = source_and_spec(name)
    masks, rng = generated(spec, labels), random.Random(f"{name} {labels}")
    labels = Module(spec, labels).labelled
    torch.manual_seed(0)
    for _ in range(DRAWS):
        params = small_params(name, spec, rng)
        oracle, at_params = Oracle(source, **params), spec.with_params(**params)
        if labels:
            items = packed_items(oracle, rng, rng.randint(1, 3))
            inputs = labels_of(oracle, items)
        else:
            items, inputs = side_by_side(oracle, rng, rng.randint(1, 3))
            inputs = for_module(spec, inputs)
        theirs = outcome(lowered, at_params, labels, inputs)
        if items[0] and not isinstance(theirs, ValueError):
            batch = masks.bind(**inputs, **params)
            check_masks(spec, masks, batch, theirs, oracle, items, rng)
            check_like_library(at_params, masks, batch, theirs, rng)
        for _ in range(SPOILED):
            check_spoiled(at_params, masks, labels, spoiled(inputs, rng), rng)


@pytest.mark.parametrize("labels", [False, True])
def test_a_mask_of_several_strips(labels):
    spec = pg.load("gist")
    segment = torch.tensor([0, 1, 2]).repeat_interleave(torch.tensor([1100, 3, 600])).expand(2, -1)
    valid = (torch.rand(2, 1703, generator=torch.manual_seed(0)) < 0.9) | (segment == 1)
    inputs = dict(zip(spec.segments, valid.split([1100, 3, 600], dim=1), strict=True))
    mask = generated(spec, labels).dense(
        **{"segment": segment, "valid": valid} if labels else inputs
    )
    query, key, column = segment[:, :, None], segment[:, None], torch.arange(1703)
    seen = ((query < 2) | (key > 0)) & valid[:, None] & (column <= column[:, None])
    assert torch.equal(mask[:, 0], seen | (column == column[:, None]))


@pytest.mark.parametrize("name", ["causal", "sliding_window"])
def test_block_lists_hold_no_needless_block(name):
    masks = generated(pg.load(name))
    batch = masks.bind(text=1000, **({"window": 300} if name == "sliding_window" else {}))
    blocks = masks.block_mask(batch, 64)
    full, partial = exact_blocks(masks.dense(batch)[:, 0], (64, 64))
    assert torch.equal(grid_of(blocks.full_kv_num_blocks, blocks.full_kv_indices), full)
    assert torch.equal(grid_of(blocks.kv_num_blocks, blocks.kv_indices), partial)
