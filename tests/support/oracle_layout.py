"""The oracle's reading of a layout: its segments, random documents, and which ones it admits.

A span is a segment and an index. The index is an integer, or a tuple where blocks nest.
"""

from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, pairwise
from typing import NamedTuple

MOST_INDICES = 4


@cache
def indices_of(index):
    given = index if isinstance(index, tuple) else (index,)
    return given + (0,) * (MOST_INDICES - len(given))


def index_of(indices):
    """The index of a span, from one number for each block around it."""
    return tuple(indices) if len(indices) > 1 else sum(indices)


@dataclass
class Token:
    segment: str
    index: int | tuple = 0
    valid: bool = True
    document: int = 0
    fields: dict = field(default_factory=dict)

    @property
    def indices(self):
        return indices_of(self.index)


class Block(NamedTuple):
    kind: str  # "single", "repeat" or "mix"
    count: int | None
    entries: list  # segments' names and blocks; in a mix also lists of those

    @property
    def units(self):
        if self.kind != "mix":
            return [self.entries]
        return [entry if isinstance(entry, list) else [entry] for entry in self.entries]


def segments_in(entry):
    if isinstance(entry, str):
        return [entry]
    inner = entry.entries if isinstance(entry, Block) else entry
    return [name for each in inner for name in segments_in(each)]


@cache
def _compiled(text):
    return compile(str(text).strip(), "<spec>", "eval")


def python(text, **names):
    return eval(_compiled(text), {"true": True, "false": False, **names})


class Layout:
    def __init__(self, spec, **params):
        self.spec = spec
        self.params = {
            name: entry["default"] if isinstance(entry, dict) else entry
            for name, entry in spec.get("params", {}).items()
        } | params
        self.options = {}  # by segment, with its tags and attrs as lists of names
        self.facts = {}  # by segment and field
        self._top = [self._read(item) for item in spec["layout"]]
        self.blocks = [
            Block("single", 1, [entry]) if isinstance(entry, str) else entry for entry in self._top
        ]
        self.around = dict(_surroundings(self._top))
        self.nesting = max([1, *map(len, self.around.values())])

    def _read(self, entry):
        if isinstance(entry, list):
            return [self._read(each) for each in entry]
        if isinstance(entry, dict) and "mix" in entry:
            return Block("mix", None, self._read(entry["mix"]))
        if isinstance(entry, dict) and "repeat" in entry:
            count = None if entry["repeat"] == "any" else self.value(entry["repeat"])
            return Block("repeat", count, self._read(entry["of"]))
        name, options = next(iter(entry.items())) if isinstance(entry, dict) else (entry, {})
        is_options = isinstance(options, dict) and not options.keys() & {"min", "max"}
        self.options[name] = options = dict(options) if is_options else {"length": options}
        self.facts[name] = {}
        for sort in "tags", "attrs":
            if isinstance(options.get(sort), dict):
                self.facts[name] |= {key: facts for key, facts in options[sort].items() if facts}
                options[sort] = list(options[sort])
        return name

    def value(self, text, **names):
        return python(text, **self.params | names)

    def fields(self, segment):
        return self.options[segment].get("tags", []) + self.options[segment].get("attrs", [])

    def length_range(self, segment):
        length = self.options[segment].get("length", {})
        if not isinstance(length, dict):
            return self.value(length), self.value(length)
        longest = self.value(length["max"]) if "max" in length else None
        return self.value(length.get("min", 0)), longest

    @property
    def has_mix(self):
        return any(block.kind == "mix" for around in self.around.values() for block, _ in around)

    def random_spans(self, rng, most_repeats=3):
        """The (segment, index) of each span in a random document."""
        return list(self._random_round(self._top, (), rng, most_repeats))

    def _random_round(self, entries, outer, rng, most_repeats):
        for entry in entries:
            if isinstance(entry, str):
                yield entry, index_of(outer)
                continue
            units = entry.units
            if entry.kind == "mix":
                order = [rng.choice(units) for _ in range(rng.randint(0, 2 * most_repeats))]
            else:
                order = units * (
                    rng.randint(0, most_repeats) if entry.count is None else entry.count
                )
            inner_repeats = min(most_repeats, rng.choice([1, 2, 2])) if _nests(entry) else 0
            for at, unit in enumerate(order):
                indices = *outer, order[:at].count(unit)
                yield from self._random_round(unit, indices, rng, inner_repeats)

    def random_span(self, rng, segment, index, longest=3, width=None, document=0):
        """The tokens of one span, padded at random places up to `width`. It knows no facts."""
        low, high = self.length_range(segment)
        length = rng.randint(low, low + longest if high is None else min(high, low + longest))
        options = self.options[segment]
        tokens = []
        for _ in range(length):
            fields = {tag: rng.random() < 0.5 for tag in options.get("tags", [])}
            fields |= {attr: rng.randint(-2, 6) for attr in options.get("attrs", [])}
            tokens.append(Token(segment, index, True, document, fields))
        while width is not None and len(tokens) < width:
            tokens.insert(rng.randint(0, len(tokens)), Token(segment, index, False, document))
        return tokens

    def lasts(self, spans=(), unseen_rounds=0):
        """A function that gives `last` for a segment within some outer rounds.

        A round that holds no span leaves no trace in `spans`, so each open block whose rounds can
        be like that is taken to end in `unseen_rounds` of them.
        """

        @cache
        def last(segment, outer):
            depth = len(outer)
            if depth >= len(self.around[segment]):
                return 0
            block, unit = self.around[segment][depth]
            if block.count is not None:
                return block.count - 1
            members = segments_in(unit)
            own = [indices_of(index) for name, index in spans if name in members]
            seen = max((each[depth] for each in own if each[:depth] == outer), default=-1)
            return seen + (unseen_rounds if self._fits(unit, [], depth + 1, True) else 0)

        return last

    def fits(self, tokens, spans=None):
        """Whether the layout admits one document's valid tokens, and `spans` as all its spans."""
        labels = [(token.segment, token.indices) for token in tokens]
        runs = [(*label, len(list(run))) for label, run in groupby(labels)]
        if spans is None:
            return self._fits(self._top, runs, 0, False)
        listed = [(name, indices_of(index)) for name, index in spans]
        listed = [(*label, labels.count(label)) for label in listed]
        return [run for run in listed if run[2]] == runs and self._fits(self._top, listed, 0, True)

    def _fits(self, entries, runs, depth, lists_empty_spans):
        """Whether runs of (segment, indices, length) are one round of `entries`."""
        place = {name: at for at, entry in enumerate(entries) for name in segments_in(entry)}
        if any(place[one[0]] > place[other[0]] for one, other in pairwise(runs)):
            return False
        for at, entry in enumerate(entries):
            own = [run for run in runs if place[run[0]] == at]
            fits = self._fits_segment if isinstance(entry, str) else self._fits_block
            if not fits(entry, own, depth, lists_empty_spans):
                return False
        return True

    def _fits_segment(self, segment, runs, depth, lists_empty_spans):
        low, high = self.length_range(segment)
        if not runs:
            return low == 0 and not lists_empty_spans
        _, indices, length = runs[0]
        in_range = low <= length and (high is None or length <= high)
        return len(runs) == 1 and not any(indices[depth:]) and in_range

    def _fits_block(self, block, runs, depth, lists_empty_spans):
        units = block.units
        unit_of = {name: at for at, unit in enumerate(units) for name in segments_in(unit)}
        by_round = groupby(runs, lambda run: (unit_of[run[0]], run[1][depth]))
        rounds = [(at, number, list(own)) for (at, number), own in by_round]
        for at, unit in enumerate(units):
            numbers = [number for its_unit, number, _ in rounds if its_unit == at]
            count = max(numbers, default=-1) + 1 if block.count is None else block.count
            if any(one >= other for one, other in pairwise([-1, *numbers, count])):
                return False
            if len(numbers) < count and not self._fits(unit, [], depth + 1, lists_empty_spans):
                return False
        return all(
            self._fits(units[at], own, depth + 1, lists_empty_spans) for at, _, own in rounds
        )

    def nested(self, segment, spans, values, outer=()):
        """The values of a segment's spans, given by indices, in the lists that `bind` takes."""
        if len(outer) == max(1, len(self.around[segment])):
            return values[indices_of(outer)]
        rounds = range(self.lasts(spans)(segment, outer) + 1)
        return [self.nested(segment, spans, values, (*outer, number)) for number in rounds]


def _nests(block):
    return any(isinstance(entry, Block) for unit in block.units for entry in unit)


def _surroundings(entries, outer=()):
    """Each segment, with the (block, unit) of each block around it, outermost first."""
    for entry in entries:
        if isinstance(entry, str):
            yield entry, outer
        else:
            for unit in entry.units:
                yield from _surroundings(unit, (*outer, (entry, unit)))
