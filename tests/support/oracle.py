"""A naive reading of the language, token by token. It shares no code with the compiler.

Specs are plain dicts here, and Python itself evaluates their expressions.
"""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import yaml

LIBRARY = Path(__file__).parents[2] / "specs"
_RULE = re.compile(r"(.+?) sees (.+?)( causally)?(?: where (.+?))?(?: if (.+))?")
_CHECK = re.compile(
    r"(.+?) (never sees|never reaches|reaches) (later )?(.+?)(?: except via (.+?))?"
    r"(?: within (.+?) layers?)?(?: where (.+?))?(?: if (.+))?"
)
_TERM = re.compile(r"(\w+)(?:\[(<=|>=|!=|<|>)?(.+)\])?((?:\.!?\w+)*)")
_compiled = {}


@dataclass
class Token:
    segment: str
    index: int = 0
    valid: bool = True
    document: int = 0
    fields: dict = field(default_factory=dict)


def bundled(name):
    """A bundled spec as one dict, with `extends` and `drop` applied."""
    own = yaml.safe_load((LIBRARY / f"{name}.yaml").read_text())
    merged = bundled(own.pop("extends")) if "extends" in own else {}
    for entry in own.pop("drop", []):
        merged["rules"] = [rule for rule in merged["rules"] if rule != entry]
        merged.get("checks", {}).pop(entry, None)
    for key, value in own.items():
        if key == "rules":
            value = merged.get(key, []) + value
        merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
    return merged


def python(text, **names):
    if text not in _compiled:
        _compiled[text] = compile(str(text).strip(), "<spec>", "eval")
    return eval(_compiled[text], {"true": True, "false": False, **names})


@cache
def _terms(text):
    parts = re.split(r",\s*(?![^\[]*\])", text)
    return [_TERM.fullmatch(term.strip()).groups() for term in parts if term]


class Oracle:
    def __init__(self, spec, **params):
        self.spec = spec
        self.params = {
            name: entry["default"] if isinstance(entry, dict) else entry
            for name, entry in spec.get("params", {}).items()
        } | params
        self.options = {}
        self._picked = {}
        self.blocks = []  # (kind, count or None, names)
        for item in spec["layout"]:
            if isinstance(item, dict) and "repeat" in item:
                count = None if item["repeat"] == "any" else self.value(item["repeat"])
                self.blocks.append(("repeat", count, [self._declare(s) for s in item["of"]]))
            elif isinstance(item, dict) and "mix" in item:
                self.blocks.append(("mix", None, [self._declare(s) for s in item["mix"]]))
            else:
                self.blocks.append(("single", 1, [self._declare(item)]))
        self.layers = [
            kind
            for item in spec.get("layers", [])
            for kind, count in (item if isinstance(item, dict) else {item: 1}).items()
            for _ in range(count)
        ]

    def _declare(self, entry):
        name, options = next(iter(entry.items())) if isinstance(entry, dict) else (entry, {})
        is_options = isinstance(options, dict) and not options.keys() & {"min", "max"}
        self.options[name] = options if is_options else {"length": options}
        return name

    def value(self, text, **names):
        return python(text, **self.params, **names)

    def length_range(self, segment):
        length = self.options[segment].get("length", {})
        if not isinstance(length, dict):
            return self.value(length), self.value(length)
        longest = self.value(length["max"]) if "max" in length else None
        return self.value(length.get("min", 0)), longest

    def random_spans(self, rng, most_repeats=3):
        """The (segment, index) of each span in a random document."""
        spans = []
        for kind, count, names in self.blocks:
            if kind == "mix":
                order = [rng.choice(names) for _ in range(rng.randint(0, 2 * most_repeats))]
                spans += [(name, order[:at].count(name)) for at, name in enumerate(order)]
            else:
                count = rng.randint(0, most_repeats) if count is None else count
                spans += [(name, index) for index in range(count) for name in names]
        return spans

    def random_span(self, rng, segment, index, longest=3, width=None, document=0):
        """The tokens of one span, padded at random places up to `width`."""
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

    def views(self, tokens):
        """Each token with everything that a rule can read of it."""
        views, in_document, in_span = [], Counter(), Counter()
        for column, token in enumerate(tokens):
            span = token.document, token.segment, token.index
            options = self.options[token.segment]
            fields = dict.fromkeys(options.get("tags", []) + options.get("attrs", []), 0)
            facts = vars(token) | fields | token.fields
            facts["tags_"] = tuple(facts[tag] for tag in options.get("tags", []))
            pos, offset = in_document[token.document], in_span[span]
            views.append(SimpleNamespace(**facts, column=column, pos=pos, offset=offset))
            in_document[token.document] += token.valid
            in_span[span] += token.valid
        return views

    def selects(self, selector, token, i, lasts):
        included, _, excluded = selector.partition(" except ")

        def any_term(terms):
            return any(self._term_selects(term, token, i, lasts) for term in _terms(terms))

        return any_term(included) and not any_term(excluded)

    def _term_selects(self, term, token, i, lasts):
        name, op, index, tags = term
        if name in self.spec.get("groups", {}):
            if not self.selects(self.spec["groups"][name], token, i, lasts):
                return False
        elif name not in ("all", token.segment):
            return False
        if index:
            test = f"index_ {op or '=='} ({index})"
            if not self.value(test, index_=token.index, i=i, last=lasts[token.segment]):
                return False
        return all(
            bool(token.fields.get(tag.lstrip("!"))) != tag.startswith("!")
            for tag in tags.split(".")[1:]
        )

    def lasts(self, spans=()):
        """Each segment's highest index, from its fixed count or else from the spans."""
        return {
            name: max((i for s, i in spans if s == name), default=-1)
            if count is None
            else count - 1
            for _, count, names in self.blocks
            for name in names
        }

    def mask(self, tokens, layer=None):
        """Rows of booleans, padding included."""
        views = self.views(tokens)
        flags = {kind: kind == layer for kind in self.layers}
        own = self.spec.get("self_edges", True)
        mask = [[own and query is key for key in views] for query in views]
        for rule in self.spec.get("rules", []):
            queries, keys, causal, where, guard = _RULE.fullmatch(rule).groups()
            holds = python(f"lambda query, key, i: {where or True}", **self.params)
            keys_at = {}  # by the query's index
            for query in views:
                i = query.index
                if not self._picks(queries, query, i):
                    continue
                if guard and not self.value(guard, i=i, **flags):
                    continue
                if i not in keys_at:
                    keys_at[i] = [k for k in views if k.valid and self._picks(keys, k, i)]
                for key in keys_at[i]:
                    in_time = key.column <= query.column or not causal
                    if in_time and key.document == query.document and holds(query, key, i):
                        mask[query.column][key.column] = True
        return mask

    def _picks(self, selector, view, i):
        """`selects` for a rule, remembered by all that a selector can read of a token."""
        question = selector, i, view.segment, view.index, view.tags_
        if question not in self._picked:
            self._picked[question] = self.selects(selector, view, i, self.lasts())
        return self._picked[question]

    def violations(self, checks, tokens, spans):
        """The names of the checks that one document without padding breaks."""
        masks = {kind: self.mask(tokens, kind) for kind in self.layers or [None]}
        edges = {
            kind: [{key for key, seen in enumerate(row) if seen} for row in mask]
            for kind, mask in masks.items()
        }
        views, lasts = self.views(tokens), self.lasts(spans)
        return {name for name, text in checks.items() if self._breaks(text, views, edges, lasts)}

    def _breaks(self, text, views, edges, lasts):
        sources, claim, later, targets, via, within, where, guard = _CHECK.fullmatch(text).groups()
        step = [set().union(*rows) for rows in zip(*edges.values(), strict=True)]
        if claim == "never reaches":
            for view in views[1:]:
                if self.options[view.segment].get("generated"):
                    step[view.column].add(view.column - 1)
        indices = range(max(lasts.values()) + 5) if re.search(r"\bi\b", text) else [0]
        for i, source in itertools.product(indices, views):
            if not self.selects(sources, source, i, lasts) or (
                guard and not self.value(guard, i=i)
            ):
                continue
            wanted = {
                key.column
                for key in views
                if key is not source
                and self.selects(targets, key, i, lasts)
                and (not later or key.column > source.column)
                and (not where or self.value(where, query=source, key=key, i=i))
            }
            if not wanted:
                continue
            reached = {source.column}
            if claim == "never sees":
                reached = step[source.column]
            elif within:
                for layer in reversed(range(self.value(within, i=i))):
                    rows = edges[self.layers[layer % len(self.layers)] if self.layers else None]
                    reached = reached.union(*(rows[row] for row in reached))
            else:
                cut = {v.column for v in views if via and self.selects(via, v, i, lasts)}
                for _ in views:
                    passing = (reached - cut) | {source.column}
                    reached = reached.union(*(step[row] for row in passing))
            if bool(reached & wanted) != (claim == "reaches"):
                return True
        return False
