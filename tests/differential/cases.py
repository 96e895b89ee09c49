"""A case: a spec, a batch, a layer and a rectangle, with the mask that the oracle gives them."""

import pickle
import random
from copy import copy
from functools import cached_property

import numpy as np
import torch

from tests.differential.data import Data
from tests.differential.specs import subject

CASES_PER_SPEC = 10  # loading a spec costs more than a case
LONG = 150  # the CPU kernel's tiles hold 64 tokens, and past 255 a block's number takes two bytes


def rough_length(seed):
    return random.Random(f"length {seed}").choices([4, 12, 30, LONG, 450], [25, 45, 25, 4, 1])[0]


class Case:
    """`mask` is bool [B, queries, keys] as in `dense`. In `attended`, padding sees nothing.

    Where the spec has heads, both are those of one kind of head, to which `batch` is narrowed.
    """

    def __init__(self, seed):
        self.seed, self.spec_number = seed, seed // CASES_PER_SPEC
        self.subject = subject(self.spec_number)
        self.oracle = oracle = self.subject.oracle
        rng = random.Random(f"case {seed}")
        length = rough_length(seed)
        sizes = {LONG: [1, 2, 3], 450: [1]}.get(length, [1, 1, 1, 2, 2, 2, 3, 3, 4, 5, 6, 7, 8])
        self.data = Data(oracle, rng, rng.choice(sizes), length)
        self.items = self.data.items
        self.valid = np.array([[token.valid for token in item] for item in self.items], bool)
        self.size, self.length = self.valid.shape

        self.layer_number = rng.randrange(len(oracle.layers) if oracle.once else 8)
        self.head = rng.choice(oracle.heads) if oracle.heads else None
        self.has_all_heads = False
        self.kind = self.kind_of(self.layer_number)
        self._masks = {}
        self._layer = rng.choice([self.layer_number, self.kind])
        self._cut_to(*self._rectangle(rng))

    def with_rectangle(self, queries, keys):
        other = copy(self)
        other._cut_to(queries, keys)
        return other

    def _cut_to(self, queries, keys):
        self.view = {"layer": self._layer, "queries": queries, "keys": keys}
        self.rows, self.columns = self._numbers(queries), self._numbers(keys)
        self.mask = self._mask_of(self.head)
        items = np.arange(self.size)[:, None]
        self.valid_rows = _with_filler(self.valid)[items, self.rows]
        self.valid_keys = _with_filler(self.valid)[items, self.columns]
        self.attended = self.mask & self.valid_rows[:, :, None]
        vars(self).pop("cut", None)

    def with_all_heads(self):
        """The case with a batch that is not narrowed to one kind of head."""
        other = copy(self)
        other.batch, other.has_all_heads = self.bound, bool(self.oracle.heads)
        vars(other).pop("cut", None)
        return other

    def kinds_of_heads(self, count):
        """The kind of each of so many heads, or a single kind where one serves them all."""
        pattern = self.oracle.heads
        return (
            [pattern[h % len(pattern)] for h in range(count)] if self.has_all_heads else [self.head]
        )

    def masks_by_head(self, count):
        """`mask` as [B, heads or 1, queries, keys]."""
        return np.stack([self._mask_of(head) for head in self.kinds_of_heads(count)], axis=1)

    def _mask_of(self, head):
        items, whole = np.arange(self.size), _with_filler(self.whole_mask(self.kind, head))
        return whole[items[:, None, None], self.rows[:, :, None], self.columns[:, None]]

    @cached_property
    def bound(self):
        spec = self.subject.spec
        batch = (spec.bind_tokens if self.data.labelled else spec.bind)(**self.data.inputs)
        is_from_a_worker = self.seed % 7 == 0
        return pickle.loads(pickle.dumps(batch)) if is_from_a_worker else batch

    @cached_property
    def batch(self):
        return self.bound.head(self.head)

    @cached_property
    def cut(self):
        """The batch as a back end gets it."""
        return self.batch.layer(self.view["layer"]).select(self.view["queries"], self.view["keys"])

    def kind_of(self, layer_number):
        layers = self.oracle.layers
        return layers[layer_number % len(layers)] if layers else None

    def whole_mask(self, kind, head):
        if (kind, head) not in self._masks:
            rows = [self.oracle.mask(item, kind, head) for item in self.items]
            mask = np.array(rows, bool).reshape(self.size, self.length, self.length)
            for item, column in self.data.unlabelled:
                mask[item, column] &= np.arange(self.length) == column
            self._masks[kind, head] = mask
        return self._masks[kind, head]

    def _numbers(self, chosen):
        """Queries or keys, in any form that `select` takes, as [B, n] with -1 for a filler."""
        if isinstance(chosen, str):
            return filled([self._selected(chosen, item) for item in range(self.size)])
        if isinstance(chosen, torch.Tensor):
            numbers = chosen.numpy()
        else:
            numbers = np.arange(self.length)[chosen or slice(None)]
        return np.broadcast_to(numbers, (self.size, numbers.shape[-1]))

    def _selected(self, selector, item):
        lasts = self.oracle.lasts()
        return [
            token.column
            for token in self.oracle.views(self.items[item])
            if (item, token.column) not in self.data.unlabelled
            and self.oracle.selects(selector, token, 0, lasts)
        ]

    def _rectangle(self, rng):
        form = rng.choices(["whole", "decode", "cut"], [5, 2, 3])[0]
        if form == "whole":
            return None, None
        if form == "decode":
            return slice(-rng.choice([1, 1, 1, 3]), None), None
        return self._side(rng, in_order=rng.random() < 0.5), self._side(rng, in_order=True)

    def _side(self, rng, in_order):
        form = rng.choice(["all", "slice", "selector", "shared", "by item", "by item"])
        if form == "all":
            return None
        if form == "slice":
            ends = sorted(rng.choices(range(self.length + 1), k=2))
            return slice(ends[0], ends[1] + 1, rng.choice([1, 1, 2]))
        if form == "selector":
            segment = rng.choice(list(self.oracle.options))
            inner = ["[*, 0]", "[1, >0]"] if len(self.oracle.around[segment]) > 1 else []
            return segment + rng.choice(["", "", "[0]", "[>0]", *inner])
        lists, count = [], rng.randint(1, self.length + 2)
        for _ in range(1 if form == "shared" else self.size):
            share = rng.choice([0.3, 0.9])
            rising = [column for column in range(self.length) if rng.random() < share]
            lists.append(rising if in_order else rng.choices(range(-1, self.length), k=count))
        numbers = torch.from_numpy(filled(lists, spare=rng.choice([0, 0, 2])))
        return numbers[0] if form == "shared" else numbers


def filled(lists, spare=0):
    """Lists of columns as one array, with -1 after the shorter ones."""
    width = max(map(len, lists)) + spare
    return np.array([[*each, *[-1] * (width - len(each))] for each in lists], np.int64)


def _with_filler(flags):
    """One more False along each axis of tokens, for the column -1 to read."""
    wider = np.zeros((len(flags), *(length + 1 for length in flags.shape[1:])), bool)
    wider[tuple(map(slice, flags.shape))] = flags
    return wider
