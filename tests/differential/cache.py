"""Holds the key cache, over a random split into steps, to attention over the whole sequence."""

from itertools import product

import numpy as np
import pytest
import torch

import perceive_graph as pg
from tests.differential.attention import Takes, by_definition, random_call
from tests.differential.cases import filled
from tests.differential.tensors import assert_close, in_float64
from tests.support.labelled import labels_of

_MOST_STEPS = 6
_TAKES = Takes(dtypes=(torch.float32,), head_sizes=((4, 4), (5, 3)))


def check_cache(case, rng):
    if not case.length:
        return False
    layers = range(case.layer_number, case.layer_number + rng.choice([1, 1, 2]))
    if case.oracle.once:
        layers = range(layers.start, min(layers.stop, len(case.oracle.layers)))
    case = case.with_all_heads()
    tensors, options = random_call(rng, case, (case.size, case.length, case.length), _TAKES)
    expected = {}
    for layer in layers:
        heads = case.kinds_of_heads(tensors["q"].shape[1])
        masks = [case.whole_mask(case.kind_of(layer), head) for head in heads]
        mask = torch.from_numpy(np.stack(masks, axis=1) & case.valid[:, None, :, None])
        expected[layer] = by_definition(**in_float64(tensors), mask=mask, **options)
    for name in "qkv":
        tensors[name] = tensors[name].where(torch.tensor(case.valid)[:, None, :, None], torch.nan)

    cache, is_free = pg.KeyCache(drop_dead=rng.random() < 0.85), _cuts_no_edge(case)
    backend = rng.choice(["auto", "dense", "dense", "fused", "sdpa"])
    order, done = np.arange(case.size), np.zeros(case.size, int)  # by the cache's items
    batch, grows = case.batch, rng.random() < 0.5

    def attend(batch, layer, ends):
        columns = torch.from_numpy(filled([range(*pair) for pair in zip(done, ends, strict=True)]))
        step = _at(tensors, order, columns, batch.shape[1])
        out = cache.attend(
            **step, **options, batch=batch, backend=backend, layer=layer, queries=columns
        )
        wanted = expected[layer][order].take_along_dim(columns.clamp(min=0)[:, None, :, None], 2)
        return {"out": out}, {"out": wanted * (columns >= 0)[:, None, :, None]}

    for steps_left in reversed(range(_MOST_STEPS)):
        ends = np.full(len(order), case.length)
        if steps_left:
            ends = _next_ends(is_free[order], done, rng)
        if (ends == done).all():
            continue
        if grows or batch is None:
            batch = _bound(case, order, ends.max() if grows else case.length)
        bad_cuts = np.argwhere(~is_free[order] & (np.arange(case.length + 1) > done[:, None]))
        if len(bad_cuts) and not grows and rng.random() < 0.3:
            item, cut = rng.choice(bad_cuts)
            with pytest.raises(pg.BindError, match="must come in one step"):
                attend(batch, layers[0], np.where(np.arange(len(order)) == item, cut, ends))
        for layer in layers:
            assert_close(*attend(batch, layer, ends), torch.float32)
        done = ends
        if rng.random() < 0.1:
            picked = rng.choices(range(len(order)), k=rng.randint(1, 4))
            cache.reorder(torch.tensor(picked))
            order, done, batch = order[picked], done[picked], None
    return True


def _cuts_no_edge(case):
    """Bool [B, L + 1]: whether no valid token before a column sees one from that column on."""
    kinds = product(set(case.oracle.layers) or {None}, set(case.oracle.heads) or {None})
    seen = np.any([case.whole_mask(*kind) for kind in kinds], axis=0) & case.valid[:, :, None]
    reach = np.maximum.accumulate((seen * np.arange(case.length)).max(axis=2), axis=1)
    return np.pad(reach <= np.arange(case.length), ((0, 0), (1, 0)), constant_values=True)


def _next_ends(is_free, done, rng):
    """Where each item's next step ends: after a token or after many, together or apart."""
    length = is_free.shape[1] - 1
    stride = rng.choice([1, 1, 2, length // 3 + 1])
    if rng.random() < 0.5:
        is_free = np.broadcast_to(is_free.all(axis=0), is_free.shape)
        wanted = np.full(len(done), done.max() + stride)
    else:
        wanted = done + [rng.randint(0, 2 * stride) for _ in done]
    return (is_free & (np.arange(length + 1) >= wanted.clip(max=length)[:, None])).argmax(axis=1)


def _bound(case, order, length):
    """The sequences so far, as generation would bind them."""
    labels = labels_of(case.oracle, [case.items[item][:length] for item in order])
    if "x" in labels:  # padding gets its segment back here, where a huge attr could overflow
        labels["x"] = labels["x"] * labels["valid"]
    return case.subject.spec.bind_tokens(**labels, unfinished=bool(length < case.length))


def _at(tensors, order, columns, length):
    """The step's part of each tensor. A filler gets the first token's, which must not matter."""
    step, places = dict(tensors), columns.clamp(min=0)[:, None, :, None]
    for name in tensors.keys() - {"sinks"}:
        whole = tensors[name][order] if len(tensors[name]) > 1 else tensors[name]
        step[name] = whole.take_along_dim(places, 2) if whole.shape[2] > 1 else whole
        step[name] = step[name].expand(len(order), -1, columns.shape[1], -1)
    if "bias" in step:
        step["bias"] = step["bias"][..., :length]
    return step
