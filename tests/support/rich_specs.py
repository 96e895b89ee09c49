"""Seeded random specs and claims that add nesting, facts, heads and the stronger claims."""

import random
import re

from tests.support.random_specs import PARAMS, RandomSpec

_NAMES = "abcdehmopqsuv"
_ENOUGH_SEGMENTS = 5
_LENGTHS = [{}, {}, 1, 1, 1, 2, {"min": 1}, {"max": 2}, {"min": 1, "max": 3}, "w"]
_INDEX_NAMES = ["ijkl", "rikl", "rjkl"]  # by depth
_CONSTANT = ["0", "0", "1", ">0", "<2", ">=2", "!=1"]
_RELATIVE = ["{}", "{}", "{}", "{}-1", "<{}", "<={}", "!={}", "{}+1", ">{}"]
# All bounds admit 1, so that a value can rise through any series of segments.
_BOUNDS = [
    {},
    {"min": 0},
    {"min": 1},
    {"max": "w"},
    {"min": 0, "max": 3},
    {"min": -1, "max": "w + 1"},
]
_DIFFERENCES = [
    "abs(query.pos - key.pos) <= w",
    "abs(key.pos - query.pos) < 2",
    "abs(query.offset - key.offset) > 0",
    "abs(query.index - key.index) <= 1",
    "abs(query.pos - key.pos) == 2",
    "w < abs(key.pos + 1 - query.pos)",
    "query.pos - key.pos < w",
    "query.pos - key.pos >= 1",
    "key.index - query.index == -1",
    "0 <= query.pos - key.pos <= 2",
    "query.offset + key.offset == 1",
    "abs(key.pos - 2) <= query.offset",
]
_ON_INNER_INDICES = [
    "key.index[1] == query.index[1]",
    "key.index[1] < query.index[1] and key.index[0] == query.index",
    "key.index[1] != query.index",
    "key.index[1] % 2 == 0",
]
_ON_FACTS = [
    *[f"key.x {op} query.x" for op in ("<", "<=", "==", "!=", ">=", ">")],
    *["key.x < 0", "key.x > w", "query.x < 1", "key.x > 3", "key.pos < query.x"],
    *["key.x > query.x and key.pos < query.pos", "key.x != query.x and key.index == query.index"],
]
_ON_TREES = [
    *["key.{enter} <= query.{enter} and key.exit >= query.exit"] * 3,
    *["key.exit >= query.{enter}", "key.exit < query.{enter}", "key.exit < query.exit"],
    *["key.depth >= query.depth", "key.depth < query.depth", "key.{enter} > query.{enter}"],
    "key.{enter} < query.{enter} and key.exit >= query.exit",
]
_CONDITIONS = ["offset % 2 == 1", "offset == 0", "pos < 3", "pos >= w and offset < 2", "index > 0"]
_IN_TEXT = {
    "index names": r"\[(?:[^\]]*, )?[rjkl][,\]]",
    "*": r"\[[^\]]*\*[,\]]",
    "inner last": r", <?last",
    "inner index": r"\.index\[1\]",
    "abs": r"abs\(",
    "differences": r"(query|key)\.\w+ [-+] (query|key)\.",
    "conditions in groups": r"\bsome\b",
    "every": r"reaches every",
    "never within": r"never reaches .* within",
}


class RichSpec(RandomSpec):
    """With `mixes=False`, `bind` takes the layout."""

    def __init__(self, seed, mixes=True):
        self.rng = rng = random.Random(f"rich {seed}")
        self.names, self.tagged, self.counts_around, self.options = [], [], {}, {}
        self._kinds = ["repeat", "any", "any", "mix", "mix"] if mixes else ["repeat", "any"]
        self._most_depth = rng.choices([1, 2, 3, 4], [35, 50, 13, 2])[0]
        self._tree, self._facts = None, rng.random() < 0.3
        if rng.random() < 0.15:
            self._tree = {"enter": rng.choice(["enter", "enter", "pos", "index"]), "exit": "exit"}
            if rng.random() < 0.7:
                self._tree["depth"] = "depth"
        self.with_attrs, self.in_tree = self._facts or rng.random() < 0.1, []
        self._forms = set()
        self.spec = {"params": PARAMS, "layout": self._layout()}
        self.nesting = max([1, *map(len, self.counts_around.values())])
        self.guards = ["f", "g", "not f", "f or g", "n > 2"]
        self.layer_guards = self._stack()
        self.members = rng.sample(self.names, min(2, len(self.names)))
        self.spec["groups"] = {"pair": ", ".join(self.members)}
        if rng.random() < 0.25:
            condition = rng.choice(_CONDITIONS + ["x >= 1"] * 2 * self.with_attrs)
            self.spec["groups"]["some"] = f"pair where {condition}"
        self.spec["rules"] = [self._rule() for _ in range(rng.randint(1, 5))]
        self.spec["self_edges"] = rng.random() < 0.85

    def forms(self, claim=""):
        """The forms that the spec or a claim has, beyond those of a `RandomSpec`."""
        text = "\n".join([*self.spec["rules"], claim])
        return self._forms | {form for form, sign in _IN_TEXT.items() if re.search(sign, text)}

    def _layout(self):
        layout = [self._entry(()) for _ in range(self.rng.choice([0, 0, 1]))]
        layout += [self._entry((), least_depth=self._most_depth * (self._most_depth > 1))]
        return layout + self._entries((), self.rng.choice([0, 0, 1]))

    def _entries(self, counts, number):
        return [self._entry(counts) for _ in range(number) if len(self.names) < _ENOUGH_SEGMENTS]

    def _entry(self, counts, least_depth=0):
        """A segment or a block. `counts` has those of the blocks around it."""
        rng = self.rng
        may_nest = len(counts) < self._most_depth
        if len(counts) >= least_depth and not (may_nest and rng.random() < 0.35):
            return self._rich_segment(counts)
        kind = rng.choice(self._kinds)
        count = rng.choice(["n", "n", "n + 1", 2]) if kind == "repeat" else "any"
        counts = (*counts, count)
        if len(counts) > 1:
            self._forms.add("nesting")
        entries = self._entries(counts, rng.choice([0, 1]) * (len(self.names) < 3))
        entries += [self._entry(counts, least_depth), *self._entries(counts, rng.choice([0, 0, 1]))]
        if kind != "mix":
            return {"repeat": count, "of": entries}
        if len(entries) > 1 and rng.random() < 0.5:
            self._forms.add("lists in a mix")
            entries = [entries[:2], *entries[2:], *self._entries(counts, 1)]
        return {"mix": entries}

    def _rich_segment(self, counts):
        rng, name = self.rng, _NAMES[len(self.names)]
        self.names.append(name)
        self.counts_around[name] = counts
        length = rng.choice(_LENGTHS)
        options = {"length": length} if length else {}
        if rng.random() < 0.3:
            self.tagged.append(name)
            options["tags"] = {"t": self._order_facts()} if self._facts else ["t"]
        attrs = {"x": {}} if self.with_attrs else {}
        if self._facts:
            attrs["x"] = rng.choice(_BOUNDS) | self._order_facts()
            if attrs["x"].keys() & {"min", "max"}:
                self._forms.add("min and max")
        if self._tree:
            attrs |= {"enter": {}, "exit": {}, "depth": {}}
            # The indices of several segments need not rise from one token to the next.
            if not self.in_tree or (self._tree["enter"] != "index" and rng.random() < 0.6):
                self.in_tree.append(name)
                self._forms.add("tree")
                options["tree"] = dict(self._tree)
        if attrs:
            options["attrs"] = attrs if self._facts else list(attrs)
        if rng.random() < 0.2:
            options["generated"] = True
        self.options[name] = options
        return {name: options}

    def _order_facts(self):
        facts = {}
        if self.rng.random() < 0.35:
            facts["per"] = "span"
            self._forms.add("per span")
        if self.rng.random() < 0.55:
            facts["rising"] = True
            self._forms.add("rising")
        return facts

    def _stack(self):
        """Draws kinds of layer and of head, and gives conditions on them."""
        rng, guards = self.rng, []
        if rng.random() < 0.4:
            pattern = [{"near": rng.randint(1, 2)}, "far", "near"][: rng.choice([2, 2, 3])]
            self.spec["layers"] = pattern
            guards += ["near", "far"] * 3
            if rng.random() < 0.6:
                self.spec["layers"] = {"once": pattern}
                self._forms.add("once")
        if rng.random() < 0.25:
            self.spec["heads"] = rng.choice([["wide", "slim"], ["wide", {"slim": 2}]])
            self._forms.add("heads")
            guards += ["wide", "slim", "not wide"] * 2 + ["slim and near", "wide or far"] * bool(
                guards
            )
        return guards

    def _name(self):
        """A segment or group, and the counts around each of its members."""
        name = self.rng.choice([*self.names * 2, *self.in_tree * 3, *self.spec["groups"], "all"])
        members = [name] if name in self.names else self.names if name == "all" else self.members
        return name, members

    def _tag(self, members):
        has_tag = set(members) & set(self.tagged) and self.rng.random() < 0.35
        return self.rng.choice([".t", ".!t"]) if has_tag else ""

    def _depth(self, members):
        return max([1, *(len(self.counts_around[name]) for name in members)])

    def _index(self, members, depth, names, allow_last):
        """What a term says of one depth. `names` has the index names that it may read, by depth."""
        rng = self.rng
        if names and rng.random() < 0.75:
            name = names.get(depth) if rng.random() < 0.85 else rng.choice(list(names.values()))
            return rng.choice(_RELATIVE).format(name) if name else "*"
        is_open = any(self.counts_around[name][depth : depth + 1] == ("any",) for name in members)
        lasts = ["last", "last", "<last"] if allow_last or not is_open else []
        return rng.choice([*_CONSTANT, *lasts, "*", "*", "*"])

    def _rich_term(self, names, allow_last):
        name, members = self._name()
        depth = self.rng.randint(1, self._depth(members))
        if self.rng.random() < (0.25 if names else 0.6):
            depth = 0
        indices = [self._index(members, each, names, allow_last) for each in range(depth)]
        return _term_text(name, indices) + self._tag(members)

    def _left_side(self, chance_of_names, allow_last):
        """A selector, and the index names that it gives by depth."""
        rng = self.rng
        if rng.random() >= chance_of_names:
            return self.selector({}, allow_last), {}
        (name, members), spelling = self._name(), rng.choice(_INDEX_NAMES)
        depth = rng.choice([self._depth(members), rng.randint(1, self._depth(members))])
        names = {at: spelling[at] for at in range(depth) if at == depth - 1 or rng.random() < 0.8}
        indices = [names.get(at) or self._index(members, at, {}, allow_last) for at in range(depth)]
        return _term_text(name, indices) + self._tag(members), names

    def selector(self, names=None, allow_last=False):
        terms = [self._rich_term(names, allow_last) for _ in range(self.rng.choice([1, 1, 1, 2]))]
        if self.rng.random() < 0.1:
            return f"{', '.join(terms)} except {self._rich_term(names, allow_last)}"
        return ", ".join(terms)

    def _where(self, chance):
        rng = self.rng
        if self._tree and rng.random() < 0.6:
            return f" where {rng.choice(_ON_TREES).format(**self._tree)}"
        if self._facts and rng.random() < 0.45:
            return f" where {rng.choice(_ON_FACTS)}"
        if rng.random() < 0.8 * chance:
            return f" where {rng.choice(_DIFFERENCES + _ON_INNER_INDICES * (self.nesting > 1) * 2)}"
        return super()._where(0.5 * chance)

    def _guard(self, guards, names, chance):
        guards = guards + [
            test.format(name) for name in names.values() for test in ("{} > 0", "{} % 2 == 0")
        ]
        return f" if {self.rng.choice(guards)}" if self.rng.random() < chance else ""

    def _rule(self):
        queries, names = self._left_side(0.5, allow_last=False)
        causally = self.rng.choice(["", " causally"])
        guard = self._guard(
            self.guards + self.layer_guards, names, 0.55 if self.layer_guards else 0.2
        )
        return f"{queries} sees {self.selector(names)}{causally}{self._where(0.25)}{guard}"

    def claim(self):
        return self._claim_on_a_rule() if self.rng.random() < 0.2 else self._free_claim()

    def _claim_on_a_rule(self):
        """A claim that one rule makes true or nearly so, since a free `every` is seldom close."""
        rng = self.rng
        rule, _, guard = rng.choice(self.spec["rules"]).partition(" if ")
        rule, _, where = rule.partition(" where ")
        queries, keys = rule.removesuffix(" causally").split(" sees ")
        if (self._tree or self._facts) and rng.random() < 0.5:
            return f"{queries} never {rng.choice(['sees', 'reaches'])} {keys}{self._where(1)}"
        tests = [where, "key.pos < query.pos" if rule.endswith(" causally") else ""]
        tests = " and ".join(test for test in tests if test and rng.random() < 0.85)
        claim = f"{queries} reaches every {keys}"
        claim += rng.choice(["", " within 1 layer", " within 2 layers"])
        claim += f" where {tests}" if tests else ""
        return f"{claim} if {guard}" if guard and guard not in self.layer_guards else claim

    def _free_claim(self):
        rng = self.rng
        source, names = self._left_side(0.4, allow_last=True)
        target, via = (self.selector(names, allow_last=True) for _ in range(2))
        within = f"within {rng.choice([1, 1, 2, 2, 3, 4])} layers"
        narrower = rng.choice([f"later {target}", f"{target} except via {via}"])
        form = rng.choice(
            [
                f"never sees {target}",
                f"never reaches {target}",
                f"never reaches {target} except via {via}",
                f"never reaches later {target}",
                f"never reaches {target} {within}",
                f"never reaches {narrower} {within}",
                f"reaches {target}",
                f"reaches {target} {within}",
                f"reaches every {target}",
                f"reaches every {target} {within}",
            ]
        )
        return f"{source} {form}{self._where(0.12)}{self._guard(self.guards, names, 0.15)}"


def _term_text(name, indices):
    while indices and indices[-1] == "*":
        indices = indices[:-1]
    return f"{name}[{', '.join(indices)}]" if indices else name
