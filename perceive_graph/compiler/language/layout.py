"""From the `params`, `layout`, `layers` and `heads` keys to their part of a definition."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any, Literal

from perceive_graph.compiler.ir.definition import INDEX_FIELDS, Block, Param, Segment
from perceive_graph.compiler.ir.expr import Expr
from perceive_graph.compiler.language.expressions import Scope, named_variables
from perceive_graph.compiler.language.facts import declared_fields, read_fact, read_tree
from perceive_graph.compiler.language.names import declare
from perceive_graph.compiler.language.yaml_text import Items, Table, Text
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import Place, SpecError, did_you_mean

# From a spec's text, which carries its place, to the plain string.
_MODES: dict[str, Literal["count", "slots", "given"]] = {
    "count": "count",
    "slots": "slots",
    "given": "given",
}


def read_params(entries: Mapping[Text, Any], scope: Scope) -> tuple[dict[str, Param], Scope]:
    """The params, and a scope that knows them."""
    params = {}
    for key, entry in entries.items():
        name = declare(key, "param")
        options = entry if isinstance(entry, dict) else {"default": entry}
        is_flag = isinstance(options["default"], bool)
        if is_flag and len(options) > 1:
            raise SpecError(f"'{name}' is true or false, so it has no min or max", key.place)
        minimum, maximum = (0, 1) if is_flag else _bounds(options, scope)
        params[name] = Param(name, options["default"], minimum, maximum, key.place)
        scope = scope.with_names(named_variables({name: is_flag}))
    return params, scope


def read_layout(items: Items, scope: Scope) -> tuple[Block, ...]:
    reader = _LayoutReader(scope)
    blocks = []
    for part, place in zip(reader.parts(items, 0), items.places.values(), strict=True):
        blocks.append(
            part if isinstance(part, Block) else Block(((part,),), 1, place, is_lone=True)
        )
    return tuple(blocks)


def read_pattern(items: list[Text | Table], what: str, *taken: Container[str]) -> tuple[str, ...]:
    """The kind of each layer or of each head; `what` says which."""
    pattern: list[str] = []
    for item in items:
        kind, count = next(iter(item.items())) if isinstance(item, dict) else (item, 1)
        pattern += [declare(kind, f"kind of {what}", *taken)] * count
        if len(pattern) > limits.LAYER_PATTERN:
            message = f"a pattern may have at most {limits.LAYER_PATTERN} {what}s"
            raise SpecError(message, kind.place)
    return tuple(pattern)


class _LayoutReader:
    """Keeps the names that are declared so far. A `depth` counts the blocks around an item."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.segments: set[str] = set()
        self.fields: dict[str, str] = {}  # whether each is among `tags` or `attrs`

    def parts(self, items: Items, depth: int) -> tuple[Segment | Block, ...]:
        return tuple(self._part(item, items.places[n], depth) for n, item in enumerate(items))

    def _part(self, item: Any, place: Place, depth: int) -> Segment | Block:
        if not isinstance(item, dict) or not item.keys() & {"repeat", "mix"}:
            return self._segment(item, depth)
        if depth == limits.NESTING:
            raise SpecError(f"repeat and mix may nest at most {limits.NESTING} deep", place)
        if "repeat" in item:
            count = None if item["repeat"] == "any" else self.scope.integer(item["repeat"])
            return Block((self.parts(item["of"], depth + 1),), count, place)
        units = tuple(
            self.parts(entry, depth + 1)
            if isinstance(entry, Items)
            else (self._part(entry, item["mix"].places[number], depth + 1),)
            for number, entry in enumerate(item["mix"])
        )
        return Block(units, None, place)

    def _segment(self, entry: Text | Table, depth: int) -> Segment:
        key, options = next(iter(entry.items())) if isinstance(entry, dict) else (entry, {})
        name = declare(key, "segment", self.segments, self.fields)
        if len(self.segments) == limits.SEGMENTS:
            raise SpecError(f"a layout may have at most {limits.SEGMENTS} segments", key.place)
        self.segments.add(name)
        if not isinstance(options, dict) or options.keys() & {"min", "max"}:
            options = {"length": options}
        own: dict[str, list[str]] = {"tags": [], "attrs": []}
        facts = []
        for kind, names in own.items():
            others = [other for other, its_kind in self.fields.items() if its_kind != kind]
            for field, stated in declared_fields(options.get(kind, [])):
                names.append(declare(field, "tag or attr", self.segments, names, others))
                self.fields[field] = kind
                if fact := read_fact(names[-1], stated, self.scope):
                    facts.append(fact)
        advances = options.get("advances", True)
        if advances == "together" and depth == 0:
            message = f"'together' is for spans in a repeat or mix, and '{name}' has just one"
            raise SpecError(message, advances.place)
        shortest, longest = _bounds(options.get("length", {}), self.scope)
        segment = Segment(
            name,
            key.place,
            shortest,
            longest,
            generated=options.get("generated", False),
            tags=tuple(own["tags"]),
            attrs=tuple(own["attrs"]),
            advances=advances is not False,
            together=advances == "together",
            facts=tuple(facts),
            tree=read_tree(options["tree"], own["attrs"]) if "tree" in options else None,
        )
        return _with_positions(segment, options.get("positions", "count"), depth, self.scope)


def _bounds(value: Any, scope: Scope) -> tuple[Expr, Expr | None]:
    if not isinstance(value, dict):
        exact = scope.integer(value)
        return exact, exact
    maximum = scope.integer(value["max"]) if "max" in value else None
    return scope.integer(value.get("min", 0)), maximum


def _with_positions(segment: Segment, value: Any, depth: int, scope: Scope) -> Segment:
    if isinstance(value, str) and value in _MODES:
        return replace(segment, positions=_MODES[value])
    if isinstance(value, Text) and value.isidentifier() and value not in scope.names:
        hint = did_you_mean(value, _MODES) or (
            "; expected count, slots, given or a formula, such as token.offset to restart in each "
            "span ('advances: false' lets spans share their positions)"
        )
        raise SpecError(f"unknown position mode '{value}'{hint}", value.place)
    token = dict.fromkeys(("pos", "offset", *segment.attrs), False)
    span = dict.fromkeys(("start", "index", *INDEX_FIELDS[:depth]), False)
    fields = {
        "token": named_variables(token | dict.fromkeys(segment.tags, True), "token"),
        "span": named_variables(span, "span"),
    }
    scope = replace(scope, fields=fields)
    axes = value if isinstance(value, list) else [value]
    return replace(segment, positions=tuple(map(scope.integer, axes)))
