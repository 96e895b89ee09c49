"""A naive reading of the language, token by token. It shares no code with the compiler.

Specs are plain dicts here, and Python itself evaluates their expressions.
"""

import itertools
import re
from collections import Counter
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import yaml

from tests.support.oracle_facts import meets_facts
from tests.support.oracle_layout import Layout, Token, python

__all__ = ["LIBRARY", "Oracle", "Token", "bundled"]

LIBRARY = Path(__file__).parents[2] / "specs"
_RULE = re.compile(r"(.+?) sees (.+?)( causally)?(?: where (.+?))?(?: if (.+))?")
_CHECK = re.compile(
    r"(.+?) (never sees|never reaches|reaches every|reaches) (later )?(.+?)(?: except via (.+?))?"
    r"(?: within (.+?) layers?)?(?: where (.+?))?(?: if (.+))?"
)
_TERM = re.compile(r"(\w+)(?:\[(.+)\])?((?:\.!?\w+)*)")
_INDEX = re.compile(r"(<=|>=|!=|<|>)?(.+)")


class _Index(int):
    """A token's `index` in an expression: the outermost, with the others by subscript."""

    def __getitem__(self, depth):
        return self.indices[depth]


@cache
def _as_index(indices):
    index = _Index(indices[0])
    index.indices = indices
    return index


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


class _Term(NamedTuple):
    name: str
    indices: list  # for each depth, a comparison or None, and an expression or "*"
    tags: list


@cache
def _terms(text):
    terms = []
    for part in filter(None, re.split(r",\s*(?![^\[]*\])", text)):
        name, indices, tags = _TERM.fullmatch(part.strip()).groups()
        indices = re.split(r",\s*(?![^(]*\))", indices) if indices else []
        terms.append(
            _Term(name, [_INDEX.fullmatch(i).groups() for i in indices], tags.split(".")[1:])
        )
    return terms


def _pattern(items):
    counts = [item if isinstance(item, dict) else {item: 1} for item in items]
    return [kind for item in counts for kind, count in item.items() for _ in range(count)]


class Oracle(Layout):
    def __init__(self, spec, **params):
        super().__init__(spec, **params)
        layers = spec.get("layers", [])
        self.once = isinstance(layers, dict)
        self.layers = _pattern(layers["once"] if self.once else layers)
        self.heads = _pattern(spec.get("heads", []))
        self._groups = {
            name: text.partition(" where ")[::2] for name, text in spec.get("groups", {}).items()
        }
        self._has_conditions = any(condition for _, condition in self._groups.values())
        self._fixed_lasts = self.lasts()
        self._picked = {}

    def admits(self, tokens, spans=None):
        """Whether the layout and the facts admit one document."""
        valid = [token for token in tokens if token.valid]
        return self.fits(valid, spans) and meets_facts(self, valid)

    def views(self, tokens):
        """Each token with everything that a rule can read of it."""
        views, in_document, in_span = [], Counter(), Counter()
        for column, token in enumerate(tokens):
            span = token.document, token.segment, token.indices
            tags = self.options[token.segment].get("tags", [])
            facts = vars(token) | dict.fromkeys(self.fields(token.segment), 0) | token.fields
            facts |= {"index": _as_index(token.indices), "indices": token.indices}
            facts |= {"pos": in_document[token.document], "offset": in_span[span]}
            read = [*self.fields(token.segment), "pos", "offset"] if self._has_conditions else tags
            facts["selectable_"] = token.segment, token.indices, *(facts[name] for name in read)
            views.append(SimpleNamespace(**facts, column=column))
            in_document[token.document] += token.valid
            in_span[span] += token.valid
        return views

    def selects(self, selector, token, names, lasts):
        """`names` has the value of each index name, or is that of `i`."""
        names = names if isinstance(names, dict) else {"i": names}
        included, _, excluded = selector.partition(" except ")

        def any_term(terms):
            return any(self._term_selects(term, token, names, lasts) for term in _terms(terms))

        return any_term(included) and not any_term(excluded)

    def _term_selects(self, term, token, names, lasts):
        if term.name in self._groups:
            selector, condition = self._groups[term.name]
            if not self.selects(selector, token, names, lasts):
                return False
            if condition and not self.value(condition, **vars(token)):
                return False
        elif term.name not in ("all", token.segment):
            return False
        for depth, (op, bound) in enumerate(term.indices):
            if bound == "*":
                continue
            last = lasts(token.segment, token.indices[:depth])
            test = f"index_ {op or '=='} ({bound})"
            if not self.value(test, index_=token.indices[depth], last=last, **names):
                return False
        return all(
            bool(token.fields.get(tag.lstrip("!"))) != tag.startswith("!") for tag in term.tags
        )

    def _index_names(self, selector):
        """For each term that a left side includes, the depth of each name that is bare in it."""
        return [
            {
                bound: depth
                for depth, (op, bound) in enumerate(term.indices)
                if not op and bound.isidentifier() and bound not in (*self.params, "last")
            }
            for term in _terms(selector.partition(" except ")[0])
        ]

    def mask(self, tokens, layer=None, head=None):
        """Rows of booleans, padding included, for a kind of layer and of head."""
        assert head or not self.heads, "this spec has a mask for each kind of head"
        return self._mask(self.views(tokens), layer, head)

    def _mask(self, views, layer, head):
        flags = {kind: kind == layer for kind in self.layers}
        flags |= {kind: kind == head for kind in self.heads}
        own = self.spec.get("self_edges", True)
        mask = [[own and query is key for key in views] for query in views]
        for rule in self.spec.get("rules", []):
            queries, keys, causal, where, guard = _RULE.fullmatch(rule).groups()
            depths = self._index_names(queries)[0]
            arguments = ", ".join(["query", "key", *depths])
            holds = python(f"lambda {arguments}: {where or True}", **self.params)
            keys_at = {}  # by the values of the index names
            for query in views:
                names = {name: query.indices[depth] for name, depth in depths.items()}
                values = tuple(names.values())
                if not self._picks(queries, query, names):
                    continue
                if guard and not self.value(guard, **names, **flags):
                    continue
                if values not in keys_at:
                    keys_at[values] = [k for k in views if k.valid and self._picks(keys, k, names)]
                for key in keys_at[values]:
                    in_time = key.column <= query.column or not causal
                    if in_time and key.document == query.document and holds(query, key, *values):
                        mask[query.column][key.column] = True
        return mask

    def _picks(self, selector, view, names):
        """`selects` for a rule, remembered by all that a selector can read of a token."""
        question = selector, view.selectable_, *names.items()
        if question not in self._picked:
            self._picked[question] = self.selects(selector, view, names, self._fixed_lasts)
        return self._picked[question]

    def position_ids(self, tokens):
        """For each valid token of one document, its ids: one, or one for each axis."""
        ids, next_start, start, run = [], 0, 0, None
        views = self.views([token for token in tokens if token.valid])
        for (segment, indices), span in itertools.groupby(views, lambda t: (t.segment, t.indices)):
            options = self.options[segment]
            advances, mode = options.get("advances", True), options.get("positions", "count")
            before, run = run, (segment, indices[: len(self.around[segment]) - 1])
            if advances != "together" or run != before:
                start = next_start
            formulas = "span.start + token.offset" if mode == "count" else mode
            formulas = formulas if isinstance(formulas, list) else [formulas]
            facts = SimpleNamespace(start=start, index=_as_index(indices))
            own = [
                [self.value(each, token=token, span=facts) for each in formulas] for token in span
            ]
            if advances:
                next_start = max(next_start, *(max(each) + 1 for each in own))
            ids += own
        return ids

    def violations(self, checks, tokens, spans, unseen_rounds=0):
        """The names of the checks that one document without padding breaks."""
        views, lasts = self.views(tokens), self.lasts(spans, unseen_rounds)
        edges = {kind: [set() for _ in views] for kind in self.layers or [None]}
        for layer, head in itertools.product(edges, set(self.heads) or [None]):
            for seen, row in zip(edges[layer], self._mask(views, layer, head), strict=True):
                seen.update(itertools.compress(itertools.count(), row))
        return {name for name, text in checks.items() if self._breaks(text, views, edges, lasts)}

    def _breaks(self, text, views, edges, lasts):
        sources, claim, later, targets, via, within, where, guard = _CHECK.fullmatch(text).groups()

        @cache
        def selected(selector, *names):
            return {v.column for v in views if self.selects(selector, v, dict(names), lasts)}

        for source, names in self._sources(text, sources, views, lasts):
            if guard and not self.value(guard, **names):
                continue
            wanted = {
                column
                for column in selected(targets, *names.items()) - {source.column}
                if (not later or column > source.column)
                and (not where or self.value(where, query=source, key=views[column], **names))
            }
            if not wanted:
                continue
            if claim == "never sees":
                reached = set().union(*(rows[source.column] for rows in edges.values()))
            else:
                cut = selected(via, *names.items()) - {source.column} if via else set()
                layers = self.value(within, **names) if within else None
                sampling = claim == "never reaches" and not within
                reached = self._reached(source.column, views, edges, cut, layers, sampling)
            holds = {"reaches": wanted & reached, "reaches every": wanted <= reached}
            if not holds.get(claim, not wanted & reached):
                return True
        return False

    def _sources(self, text, selector, views, lasts):
        """Each source, with each set of values for the check's index names that selects it."""
        by_term = self._index_names(selector)
        names = {name for term in by_term for name in term} | set(re.findall(r"\bi\b", text))
        any_value = range(max((max(view.indices) for view in views), default=0) + 6)
        for source in views:
            choices = [
                {source.indices[term[name]] for term in by_term}
                if all(name in term for term in by_term)
                else any_value
                for name in sorted(names)
            ]
            for values in itertools.product(*choices):
                given = dict(zip(sorted(names), values, strict=True))
                if self.selects(selector, source, given, lasts):
                    yield source, given

    def _reached(self, source, views, edges, cut, layers, sampling):
        """The ends of all chains from `source`. No chain goes on from a token in `cut`."""
        if self.once:
            layers = len(self.layers) if layers is None else min(layers, len(self.layers))
        reached, tops, to_do = set(), {source}, [source]  # tokens whose last layer matters
        while to_do:
            found = self._in_one_pass(to_do.pop(), edges, cut, layers)
            reached |= found
            for column in found - cut - {0}:
                generated = self.options[views[column].segment].get("generated")
                if sampling and generated and column - 1 not in tops:
                    tops.add(column - 1)
                    to_do.append(column - 1)
        return reached

    def _in_one_pass(self, top, edges, cut, layers):
        """What a token depends on after so many layers, or with None after any number."""
        reached, kinds = {top}, self.layers or [None]
        if layers is not None:
            for layer in reversed(range(layers)):
                rows = edges[kinds[layer % len(kinds)]]
                reached = reached.union(*(rows[row] for row in reached - cut))
            return reached
        new = {top}
        while new:
            new = (
                set().union(*(rows[row] for rows in edges.values() for row in new - cut)) - reached
            )
            reached |= new
        return reached
