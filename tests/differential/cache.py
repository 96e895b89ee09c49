"""Holds the key cache, over random steps, drafts, trees and forks, to attention without a cache."""

from copy import copy
from itertools import product

import numpy as np
import pytest
import torch

import perceive_graph as pg
from tests.differential.attention import Takes, by_definition, random_call
from tests.differential.cases import filled
from tests.differential.tensors import assert_close
from tests.support.labelled import labels_of

_MOST_MOVES = 5
_MOST_NODES = 5
_TAKES = Takes(dtypes=(torch.float32,), head_sizes=((4, 4), (5, 3)))


def check_steps(case, rng):
    return _decode(case, rng, [Decoding.step])


def check_drafts(case, rng):
    return _decode(case, rng, [Decoding.draft, Decoding.draft, Decoding.step])


def check_trees(case, rng):
    return _decode(case, rng, [Decoding.tree, Decoding.tree, Decoding.step])


def check_forks(case, rng):
    return _decode(case, rng, [Decoding.step, Decoding.draft, Decoding.tree], forks=True)


def _decode(case, rng, moves, forks=False):
    """Makes random moves, and then one step to the end. Says if it ever made the first of them."""
    if not case.length:
        return False
    decodings, made = [Decoding(case.with_all_heads(), rng)], set()
    fork_at = rng.randrange(1, _MOST_MOVES) if forks else None
    for number in range(_MOST_MOVES):
        if number == fork_at:
            decodings.append(decodings[0].fork())
        for decoding in rng.sample(decodings, len(decodings)):
            move = rng.choice(moves)
            if move(decoding):
                made.add(move)
            if rng.random() < 0.1:
                decoding.reorder()
    for decoding in decodings:
        decoding.step(np.full(len(decoding.done), case.length))
    return moves[0] in made


class Decoding:
    """A cache, beside all the keys and values that it was told to keep.

    Each pass has new random tensors in each layer, so a key from any other pass shows.
    """

    def __init__(self, case, rng):
        self.case, self.rng = case, rng
        layers = range(case.layer_number, case.layer_number + rng.choice([1, 1, 2]))
        if case.oracle.once:
            layers = range(layers.start, min(layers.stop, len(case.oracle.layers)))
        tensors, self.options = random_call(rng, case, (case.size, *[case.length] * 2), _TAKES)
        self.like = [tensors[name] for name in "qkv"]
        self.bias, self.sinks = tensors.get("bias"), tensors.get("sinks")
        self.masks = {layer: _mask(case, layer, self.like[0].shape[1]) for layer in layers}
        self.kept = {layer: [torch.zeros_like(tensors[n]) for n in "kv"] for layer in layers}

        self.cache = pg.KeyCache(drop_dead=rng.random() < 0.85, gradients=rng.random() < 0.2)
        self.backend = rng.choice(["auto", "dense", "dense", "fused", "sdpa"])
        self.batch, self.grows = case.batch, rng.random() < 0.5
        # By the cache's items: which of the case's each is, and how many columns it has had.
        self.order, self.done = np.arange(case.size), np.zeros(case.size, int)
        self.is_free = _cuts_no_edge(case)

    def step(self, ends=None):
        ends = _next_ends(self.is_free, self.done, self.rng) if ends is None else ends
        if (ends == self.done).all():
            return False
        if (bad := self._bad_ends(ends, self.case.length)) is not None:
            with pytest.raises(pg.BindError, match="must come in one step"):
                self._chain(bad, commit=True)
        self.kept, self.done = self._chain(ends, commit=True), ends
        return True

    def draft(self):
        """Keeps all of it, a part, or nothing."""
        rng, ends = self.rng, _next_ends(self.is_free, self.done, self.rng)
        ends = _next_ends(self.is_free, ends, rng) if rng.random() < 0.5 else ends
        if (ends == self.done).all():
            return False
        for _ in range(rng.choice([1, 1, 2])):
            drafted = self._chain(ends, commit=False)
        # What is refused leaves the draft as it was.
        if (bad := self._bad_ends(ends, ends[:, None])) is not None:
            with pytest.raises(pg.BindError, match="must come in one step"):
                self.cache.commit(bad - self.done - 1)
            with pytest.raises(pg.BindError, match="must come in one step"):
                self._chain(bad, commit=False)
        share = rng.choice(["all", "part", "part", "part", "none"])
        if share == "all":
            self.cache.commit()
            self.kept, self.done = drafted, ends
        elif share == "part":
            stretches = zip(self.is_free, self.done, ends, strict=True)
            counts = np.array(
                [rng.choice(free[a : b + 1].nonzero()[0]) for free, a, b in stretches]
            )
            self.cache.commit(counts - 1)
            self.kept, self.done = drafted, self.done + counts
        return True

    def tree(self):
        """Each item gets a tree of its own, over valid columns that see nothing after them."""
        rng, items = self.rng, np.arange(len(self.done))
        is_ahead = self.case.valid[self.order] & (np.arange(self.case.length) >= self.done[:, None])
        ahead = filled([row.nonzero()[0] for row in is_ahead], spare=1)
        is_usable = (ahead >= 0) & self.is_free[items[:, None], ahead + 1]
        if not (deepest := is_usable.all(axis=0).argmin()):
            return False
        count = rng.randint(1, _MOST_NODES)
        paths = [_random_paths(rng, count, deepest) for _ in items]
        parents = [[path[-2] if len(path) > 1 else -1 for path in own] for own in paths]
        depths = np.array([[len(path) - 1 for path in own] for own in paths])
        by_depth = ahead[:, : depths.max() + 1]
        columns = np.take_along_axis(by_depth, depths, axis=1)

        def on_paths(nodes):
            """`columns`, with -1 for all but the path to one node of each item."""
            chosen = np.full_like(columns, -1)
            for item, node in enumerate(nodes):
                if node >= 0:
                    chosen[item, paths[item][node]] = columns[item, paths[item][node]]
            return chosen

        self._bind(by_depth.max() + 1)
        last, kept = np.array([rng.randrange(-1, count) for _ in items]), {}
        for layer in self.masks:
            q, k, v = self._drawn(columns)
            found = self._attend(layer, q, k, v, columns, by_depth, commit=False, parents=parents)
            for node in range(count):
                keys = _placed(self.kept[layer], (k, v), on_paths([node] * len(items)))
                own = {name: each[:, :, [node]] for name, each in found.items()}
                self._compare(own, layer, q[:, :, [node]], *keys, columns[:, [node]])
            kept[layer] = _placed(self.kept[layer], (k, v), on_paths(last))
        if rng.random() < 0.8:
            self.cache.commit(last)
            self.kept, self.done = kept, np.where(last >= 0, columns[items, last] + 1, self.done)
        return True

    def fork(self):
        """Half of the time in the middle of a draft, which only the first cache may keep."""
        ends, drafted = _next_ends(self.is_free, self.done, self.rng), None
        if (ends > self.done).any() and self.rng.random() < 0.5:
            drafted = self._chain(ends, commit=False)
        fork = copy(self)
        fork.cache = self.cache.fork()
        with pytest.raises(pg.BindError, match="no draft"):
            fork.cache.commit()
        if drafted:
            self.cache.commit()
            self.kept, self.done = drafted, ends
        return fork

    def reorder(self):
        items = self.rng.choices(range(len(self.done)), k=self.rng.randint(1, 4))
        self.cache.reorder(torch.tensor(items))
        self.order, self.done, self.is_free = (
            each[items] for each in (self.order, self.done, self.is_free)
        )
        self.kept = {layer: [k[items], v[items]] for layer, (k, v) in self.kept.items()}
        self.batch = None

    def _bad_ends(self, ends, limit):
        """Now and then, `ends` with one item's moved to where it cuts an edge, before `limit`."""
        cuts = np.arange(self.case.length + 1)
        bad = np.argwhere(~self.is_free & (cuts > self.done[:, None]) & (cuts < limit))
        if not len(bad) or self.grows or self.rng.random() < 0.6:  # a short batch may lack the edge
            return None
        item, cut = self.rng.choice(bad)
        return np.where(np.arange(len(ends)) == item, cut, ends)

    def _chain(self, ends, commit):
        """Checks a pass up to `ends`. Returns what is kept, with the pass's keys and values."""
        self._bind(ends.max())
        columns = filled([range(*pair) for pair in zip(self.done, ends, strict=True)])
        whole = {}
        for layer in self.masks:
            q, k, v = self._drawn(columns)
            whole[layer] = _placed(self.kept[layer], (k, v), columns)
            found = self._attend(layer, q, k, v, columns, columns, commit=commit)
            self._compare(found, layer, q, *whole[layer], columns)
        return whole

    def _bind(self, length):
        if self.grows or self.batch is None:
            self.batch = _bound(self.case, self.order, length if self.grows else self.case.length)

    def _drawn(self, columns):
        """q, k and v for these columns, with NaN in padding and in fillers."""
        is_valid = self.case.valid[self.order[:, None], columns] & (columns >= 0)
        shapes = ((len(columns), x.shape[1], columns.shape[1], x.shape[3]) for x in self.like)
        is_valid = torch.from_numpy(is_valid)[:, None, :, None]
        return [torch.randn(shape).where(is_valid, torch.nan) for shape in shapes]

    def _attend(self, layer, q, k, v, columns, queries, **step):
        weights, bias = self.rng.random() < 0.15, self._bias_at(columns)
        step |= {"bias": None if bias is None else bias[..., : self.batch.shape[1]]}
        step |= {"queries": torch.from_numpy(queries), "sinks": self.sinks, "weights": weights}
        given = [each.clone() for each in (q, k, v)]
        found = self.cache.attend(
            *given, self.batch, self.backend, layer=layer, **step, **self.options
        )
        for each in given:  # as a caller may, who uses one buffer in all layers
            each.fill_(torch.nan)
        return dict(zip(["out", "weights"], found, strict=True)) if weights else {"out": found}

    def _compare(self, found, layer, q, k, v, columns):
        mask = _rows_of(self.masks[layer][self.order], columns)
        mask &= torch.from_numpy(columns >= 0)[:, None, :, None]
        q, k, v = (each.nan_to_num(0).double() for each in (q, k, v))
        options = self.options | {"bias": self._bias_at(columns), "sinks": self.sinks}
        expected = {"out": by_definition(q, k, v, mask, **options)}
        if "weights" in found:
            one_hot = torch.eye(k.shape[2], self.batch.shape[1]).to(k).expand(*k.shape[:2], -1, -1)
            expected["weights"] = by_definition(q, k, one_hot, mask, **options)
        assert_close(found, expected, torch.float32)

    def _bias_at(self, columns):
        if self.bias is None:
            return None
        bias = self.bias[self.order] if len(self.bias) > 1 else self.bias
        return _rows_of(bias, columns) if bias.shape[2] > 1 else bias


def _mask(case, layer, heads):
    """Bool [B, heads or 1, L, L], in which padding sees nothing."""
    masks = [case.whole_mask(case.kind_of(layer), head) for head in case.kinds_of_heads(heads)]
    return torch.from_numpy(np.stack(masks, axis=1) & case.valid[:, None, :, None])


def _rows_of(tensor, columns):
    return tensor.take_along_dim(torch.from_numpy(columns).clamp(min=0)[:, None, :, None], dim=2)


def _placed(wholes, parts, columns):
    """Copies of some [B, H, L, D] tensors, with each part's tokens at these columns."""
    items, places = (columns >= 0).nonzero()
    copies = [whole.clone() for whole in wholes]
    for whole, part in zip(copies, parts, strict=True):
        whole[items, :, columns[items, places]] = part[items, :, places]
    return copies


def _random_paths(rng, count, deepest):
    """For each node of a random tree, the nodes from its root to itself."""
    paths = []
    for node in range(count):
        paths.append([*rng.choice([[], *(path for path in paths if len(path) < deepest)]), node])
    return paths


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
