"""The specs that cases are drawn from: random ones, plain ones and the bundled ones."""

import random
from functools import lru_cache
from typing import NamedTuple

import yaml

import perceive_graph as pg
from tests.support.oracle import LIBRARY, Oracle, bundled
from tests.support.random_specs import PARAMS, RandomSpec, random_params
from tests.support.rich_specs import RichSpec

_BUNDLED = sorted(path.stem for path in LIBRARY.glob("*.yaml"))
_BIG = 2**31 - 1
_OPERATORS = ["<", "<=", ">", ">=", "==", "==", "!="]
_VALUES = [
    *["{}.pos", "{}.pos", "{}.offset", "{}.index", "{}.pos // w", "{}.pos // 5", "{}.pos % 4"],
    *["{}.pos // -2", "{}.offset % w", "0 - {}.pos", "{}.pos * 7 % 5", "min({}.pos, 6)"],
    *["{}.index % 2", "{}.index + {}.offset", f"{{}}.pos // {_BIG}", f"{{}}.pos * {_BIG}"],
]
_ATTR_VALUES = ["{}.x"] * 6 + ["{}.x // -2", "{}.x % 3", "0 - {}.x", "{}.x // w", "{}.x * 8"]
_CLASSICS = [
    " where key.pos < query.pos",
    " causally",
    "",
    " causally where key.pos > query.pos - 3",
]
_POSITIONS = [
    *["count"] * 4,
    "span.start + 2 * token.offset",
    "span.start + span.index[{}]",
    "token.pos - span.index",
    "span.start + span.start // 2",
    ["span.start + token.offset // 2", "span.index[{}] + token.offset % 2"],
]
_HEADS = [
    ["wide", "slim"],
    ["slim", {"wide": 2}],
    [{"wide": 2}, {"slim": 2}],
    ["wide", "slim", "odd"],
]
_SHIFTS = [""] * 8 + [" - 1", " + 1", " - w", " + 3", " - 20", f" + {_BIG}", f" - {_BIG}"]


class Subject(NamedTuple):
    """One spec, as the compiler and the oracle each read it."""

    text: str
    params: dict
    spec: pg.Spec
    oracle: Oracle


@lru_cache(maxsize=1)
def subject(number):
    rng = random.Random(f"spec {number}")
    shares = {
        _over_the_language: 6,
        _rich: 6,
        _plain: 6,
        _with_heads: 3,
        _over_indices: 3,
        _over_nested_indices: 2,
        _over_attrs: 2,
        _from_the_library: 3,
    }
    draw = rng.choices(list(shares), shares.values())[0]
    turn, place = divmod(number, 25)
    written, params = _classic(turn) if place == 24 else draw(rng)
    text = yaml.safe_dump(written, sort_keys=False, width=1000)
    return Subject(text, params, pg.loads(text, **params), Oracle(written, **params))


def _comparisons(rng, with_attrs):
    """Mostly one value on both sides, since unlike values seldom split the keys."""
    values = _VALUES + _ATTR_VALUES * 2 if with_attrs else _VALUES
    comparisons, key = [], rng.choice(values)
    for _ in range(rng.choice([1, 1, 2, 2, 3])):
        if rng.random() < 0.5:  # or else one value gets several bounds
            key = rng.choice(values)
        query = key if rng.random() < 0.8 else rng.choice([*values, "2"])
        query += rng.choice(_SHIFTS)
        if query == f"2 + {_BIG}":  # a constant past the limit
            query = str(_BIG)
        sides = [key.replace("{}", "key"), query.replace("{}", "query")]
        rng.shuffle(sides)
        comparisons.append(f" {rng.choice(_OPERATORS)} ".join(sides))
    return " and ".join(comparisons)


class _WithMoreComparisons(RandomSpec):
    def _where(self, chance):
        if self.rng.random() < chance:
            return f" where {_comparisons(self.rng, self.with_attrs)}"
        return super()._where(chance)


def _over_the_language(rng):
    generator = _WithMoreComparisons(rng.random(), layered=True)
    if rng.random() < 0.15:
        _add_key_sets(generator.spec, generator.names, rng)
    return generator.spec, random_params(rng)


def _rich(rng):
    generator = RichSpec(rng.random(), mixes=rng.random() < 0.6)
    for name, options in generator.options.items():
        blocks = len(generator.counts_around[name])
        formulas, depth = rng.choice(_POSITIONS), rng.randrange(blocks or 1)
        if isinstance(formulas, list):
            options["positions"] = [each.format(depth) for each in formulas]
        else:
            options["positions"] = formulas.format(depth)
        options["advances"] = rng.choice([True, True, False, *["together"] * min(blocks, 2)])
    params = random_params(rng)
    if generator.nesting > 1:
        params["n"] = min(params["n"], 5 - generator.nesting)
    return generator.spec, params


def _over_nested_indices(rng):
    """Many narrow rules between spans at two depths."""
    inner = rng.choice(
        [{"repeat": "any", "of": ["b", "c"]}, {"mix": ["b", "c"]}, {"mix": [["b", "c"]]}]
    )
    outer = rng.choice([{"repeat": "any", "of": ["a", inner, "d"]}, {"mix": ["a", [inner, "d"]]}])
    written = {"params": PARAMS, "layout": [outer], "rules": []}
    forms = ["*", "{}", "{}", "{}", "{}-1", "<{}", ">={}", "!={}", "0"]
    for _ in range(rng.randint(2, 6)):
        index = f"[{rng.choice(forms).format('t')}, {rng.choice(forms).format('i')}]"
        names = rng.sample("abcd", rng.choice([1, 1, 2, 3]))
        keys = ", ".join(name + (index if name in "bc" else "[t]") for name in names)
        causally = rng.choice(["", " causally"])
        if rng.random() < 0.7:
            written["rules"].append(f"{rng.choice('bc')}[t, i] sees {keys}{causally}")
        else:
            bound = rng.choice(["t", "<t", "<=t", "t-1"])
            written["rules"].append(f"{rng.choice('ad')}[t] sees {names[0]}[{bound}]{causally}")
    return written, random_params(rng)


def _with_heads(rng):
    """Broad rules for each kind of head, whether or not the kinds share key heads."""
    written, params = _plain(rng)
    written["rules"] += rng.sample([f"all sees all{each}" for each in _CLASSICS], rng.randint(0, 2))
    written["heads"] = rng.choice(_HEADS)
    for at, rule in enumerate(written["rules"]):
        if rng.random() < 0.8:
            joint = " and " if " if " in rule else " if "
            written["rules"][at] = rule + joint + rng.choice(["wide", "slim", "not wide"])
    return written, params


def _add_key_sets(written, names, rng):
    """Each index is a set of keys, and more than 31 of those take a second word of bits."""
    queries = rng.sample(names, rng.randint(1, min(2, len(names))))
    indices = rng.sample(range(36), 36)
    rules = [f"{rng.choice(queries)} sees {rng.choice(names)}[{n}]" for n in indices]
    rules.append(f"{queries[0]} sees all where key.pos % 7 == query.pos % 5")  # and a band
    at = rng.choice([0, 28, 37])
    written["rules"] = rules[:at] + written["rules"] + rules[at:]


def _over_indices(rng):
    """Many narrow rules between spans, which lowering packs into shared lanes."""
    names = ["a", "b", "c", "d"]
    blocks = [
        {"mix": half} if rng.random() < 0.4 else {"repeat": "any", "of": half}
        for half in (names[:2], names[2:])
    ]
    written = {"params": PARAMS, "layout": blocks, "rules": []}
    for _ in range(rng.randint(4, 8)):
        index = rng.choice(["", "", "[i]", "[i-1]", "[<i]", "[>=i]", "[!=i]"])
        keys = ", ".join(name + index for name in rng.sample(names, rng.choice([1, 1, 2, 3])))
        causally = rng.choice(["", " causally"])
        written["rules"].append(f"{rng.choice(names)}[i] sees {keys}{causally}")
    if rng.random() < 0.3:
        _add_key_sets(written, names, rng)
    return written, random_params(rng)


def _classic(turn):
    """The masks that fast paths know best, and their near misses, each in its turn."""
    return {"layout": ["a"], "rules": [f"a sees a{_CLASSICS[turn % len(_CLASSICS)]}"]}, {}


def _over_attrs(rng):
    """One rule that reads an attr, so that no other rule's edges cover its mistakes."""
    key = rng.choice(["key.x", "key.x", "key.x * 8", "key.pos // 8"])
    where = f"{key} {rng.choice(_OPERATORS)} query.x"
    return {"layout": [{"a": {"attrs": ["x"]}}], "rules": [f"a sees a where {where}"]}, {}


def _plain(rng):
    """Few segments and broad rules, which give long runs of rows and whole blocks."""
    with_attrs = rng.random() < 0.5
    names = ["a", "b"][: rng.randint(1, 2)]
    layout = [{name: {"attrs": ["x"]}} if with_attrs else name for name in names]
    if rng.random() < 0.2:
        layout = [{"repeat": "any", "of": layout}]
    written = {"params": PARAMS, "layout": layout, "rules": [], "self_edges": rng.random() < 0.6}
    if rng.random() < 0.2:
        written["layers"] = ["near", {"far": 2}]
    for _ in range(rng.choice([1, 1, 2, 3])):
        rule = " sees ".join(rng.choices(["all", *names], k=2))
        if rng.random() < 0.6:
            rule += " causally"
        if rng.random() < 0.15:
            rule += f" where key.pos > query.pos - {rng.choice([2, 5, 20, 70])}"
        elif rng.random() < 0.1:  # only its self edge then shows a row its own key
            rule += " where key.pos < query.pos"
        elif rng.random() < 0.7:
            rule += f" where {_comparisons(rng, with_attrs)}"
        if "layers" in written:
            rule += rng.choice(["", " if near", " if far"])
        written["rules"].append(rule)
    return written, random_params(rng)


def _from_the_library(rng):
    """Less its checks, which would cost a proof, and with params that suit short sequences."""
    written = bundled(rng.choice(_BUNDLED))
    written.pop("checks", None)
    written.pop("unproved", None)
    written.pop("breaks", None)
    params = {}
    for name, entry in written.get("params", {}).items():
        entry = entry if isinstance(entry, dict) else {"default": entry}
        if isinstance(entry["default"], bool):
            params[name] = rng.random() < 0.5
        else:
            least = Oracle({"layout": []}, **params).value(entry.get("min", 0))
            most = Oracle({"layout": []}, **params).value(entry.get("max", least + 3))
            params[name] = rng.randint(least, min(most, least + 3))
    return written, params
