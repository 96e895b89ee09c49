"""Seeded random specs, claims and data, with flat layouts. `rich_specs.py` has the rest."""

import random

import torch
import yaml

import perceive_graph as pg
from tests.support.labelled import inputs_of
from tests.support.oracle import Oracle
from tests.support.oracle_facts import fit_facts

PARAMS = {"n": {"default": 2, "min": 0}, "w": {"default": 2, "min": 1}, "f": True, "g": False}
_LENGTHS = [{}, {}, 1, 1, 2, {"min": 1}, {"max": 2}, {"min": 1, "max": 3}, "w"]
_WHERE = [
    "key.pos > query.pos - w",
    "key.pos > query.pos - 2",
    "key.pos < query.pos",
    "key.pos < 2",
    "key.pos // 2 == query.pos // 2",
    "key.pos // w == query.pos // w",
    "key.pos % 2 == query.pos % 2",
    "key.offset == query.offset",
    "key.offset != query.offset",
    "key.offset <= query.offset and key.pos >= query.pos - 4",
    "key.offset == 0",
    "query.offset > 0",
    "key.pos == query.pos + 1",
]
_WHERE_ATTR = ["key.pos < query.x", "key.x == query.x", "key.x // -2 >= query.x % -3"]


def random_params(rng):
    flags = {name: rng.random() < 0.5 for name in "fg"}
    return {"n": rng.randint(0, 4), "w": rng.randint(1, 3), **flags}


class RandomSpec:
    """`kinds` limits the blocks of the layout; `layered` allows kinds of layer."""

    def __init__(self, seed, kinds=("single", "single", "repeat", "any", "mix"), layered=False):
        self.rng = rng = random.Random(seed)
        self.names, self.tagged, self.open_ended = [], [], set()
        self.with_attrs = rng.random() < 0.2
        layout = [self._block(rng.choice(kinds)) for _ in range(rng.randint(1, 3))]
        self.spec = {"params": PARAMS, "layout": layout}
        self.guards = ["f", "g", "not f", "f or g", "n > 2"]
        self.layer_guards = []
        if layered and rng.random() < 0.2:
            self.spec["layers"] = [{"near": rng.randint(1, 2)}, "far"]
            self.layer_guards = ["near", "far"] * 3
        self.members = rng.sample(self.names, min(2, len(self.names)))
        self.spec["groups"] = {"pair": ", ".join(self.members)}
        self.spec["rules"] = [self._rule() for _ in range(rng.randint(1, 6))]
        self.spec["self_edges"] = rng.random() < 0.85

    def load(self, checks=None, **params):
        return pg.loads(self.text(checks), **params)

    def text(self, checks=None):
        return yaml.safe_dump({**self.spec, "checks": checks or {}}, sort_keys=False)

    def forms(self, claim=""):
        """The forms that the spec or a claim has, of those that a long run counts."""
        return set()

    def _block(self, kind):
        segments = [
            self._segment() for _ in range(1 if kind == "single" else self.rng.randint(1, 2))
        ]
        if kind in ("any", "mix"):
            self.open_ended.update(self.names[-len(segments) :])
        if kind == "single":
            return segments[0]
        if kind == "mix":
            return {"mix": segments}
        count = "any" if kind == "any" else self.rng.choice(["n", "n", "n + 1", 2])
        return {"repeat": count, "of": segments}

    def _segment(self):
        name = "abcdeh"[len(self.names)]
        self.names.append(name)
        length = self.rng.choice(_LENGTHS)
        options = {"length": length} if length else {}
        if self.rng.random() < 0.3:
            options["tags"] = ["t"]
            self.tagged.append(name)
        if self.with_attrs:
            options["attrs"] = ["x"]
        if self.rng.random() < 0.15:
            options["generated"] = True
        return {name: options}

    def _term(self, indices, allow_last):
        rng = self.rng
        name = rng.choice([*self.names, *self.names, "pair", "all"])
        members = {"pair": self.members, "all": self.names}.get(name, [name])
        if allow_last or not self.open_ended.intersection(members):
            indices = [*indices, "[last]", "[<last]"] if "" in indices else indices
        has_tag = set(members) & set(self.tagged) and rng.random() < 0.4
        return name + rng.choice(indices) + (rng.choice([".t", ".!t"]) if has_tag else "")

    def selector(self, relative=False, allow_last=False):
        indices = [""] * 12 + ["[0]", "[1]", "[>0]", "[<2]", "[>=3]", "[!=1]"]
        if relative:
            indices += ["[i]", "[i-1]", "[<i]", "[<=i]", "[!=i]", "[i+1]", "[>i]", "[i-2]"] * 4
        terms = [self._term(indices, allow_last) for _ in range(self.rng.choice([1, 1, 1, 2]))]
        excluded = f" except {self._term(indices, allow_last)}" * (self.rng.random() < 0.12)
        return ", ".join(terms) + excluded

    def _where(self, chance):
        comparison = self.rng.choice(_WHERE + _WHERE_ATTR * 3 * self.with_attrs)
        return f" where {comparison}" * (self.rng.random() < chance)

    def _rule(self):
        rng = self.rng
        relative = rng.random() < 0.4
        queries = self._term(["[i]"], False) if relative else self.selector()
        guards = self.guards + self.layer_guards + ["i > 1", "i % 2 == 0"] * relative
        return (
            f"{queries} sees {self.selector(relative)}{' causally' * (rng.random() < 0.5)}"
            f"{self._where(0.25)}{f' if {rng.choice(guards)}' * (rng.random() < 0.3)}"
        )

    def claim(self):
        rng = self.rng
        relative = rng.random() < 0.3
        source = self._term(["[i]"], True) if relative else self.selector(allow_last=True)
        target, via = (self.selector(relative, allow_last=True) for _ in range(2))
        form = rng.choice(
            [
                f"never sees {target}",
                f"never reaches {target}",
                f"never reaches {target} except via {via}",
                f"never reaches later {target}",
                f"reaches {target}",
                f"reaches {target} within {rng.randint(1, 4)} layers",
            ]
        )
        guard = f" if {rng.choice(self.guards)}" * (rng.random() < 0.2)
        return f"{source} {form}{self._where(0.1)}{guard}"


def side_by_side(oracle: Oracle, rng, size=2, longest=3, spare=1):
    """Ragged items with padding anywhere, as token lists and as the keywords of `bind`."""
    spans, parts = oracle.random_spans(rng), []
    for segment, index in spans:
        width = oracle.length_range(segment)[0] + longest + rng.randint(0, spare)
        parts.append([oracle.random_span(rng, segment, index, longest, width) for _ in range(size)])
    items = [[token for part in parts for token in part[item]] for item in range(size)]
    for item in items:
        fit_facts(oracle, rng, item)
    return items, inputs_of(oracle, spans, parts)


def random_batch(seed, size=2, longest=3):
    """A batch of a random spec, and the oracle's mask for it as bool [B, L, L]."""
    generator = RandomSpec(seed, kinds=("single", "single", "repeat", "any"))
    params = random_params(generator.rng)
    oracle = Oracle(generator.spec, **params)
    items, inputs = side_by_side(oracle, generator.rng, size, longest)
    if not items[0]:
        return random_batch(f"{seed}+", size, longest)
    expected = torch.tensor([oracle.mask(item) for item in items])
    return generator.load(**params).bind(**inputs), expected
