"""From the `params`, `layout` and `layers` keys to their part of a definition."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from perceive_graph.compiler.ir.definition import Block, Param, Segment
from perceive_graph.compiler.ir.expr import Expr
from perceive_graph.compiler.language.expressions import Scope, named_variables
from perceive_graph.compiler.language.names import declare
from perceive_graph.compiler.language.yaml_text import Items, Table, Text
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import SpecError, did_you_mean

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
    segments: dict[str, Segment] = {}
    fields: dict[str, str] = {}

    def read(entry: Text | Table) -> Segment:
        key, options = next(iter(entry.items())) if isinstance(entry, dict) else (entry, {})
        name = declare(key, "segment", segments, fields)
        if len(segments) == limits.SEGMENTS:
            raise SpecError(f"a layout may have at most {limits.SEGMENTS} segments", key.place)
        if not isinstance(options, dict) or options.keys() & {"min", "max"}:
            options = {"length": options}
        own: dict[str, list[str]] = {"tags": [], "attrs": []}
        for kind, names in own.items():
            others = [other for other, its_kind in fields.items() if its_kind != kind]
            for field in options.get(kind, []):
                names.append(declare(field, "tag or attr", segments, [name], names, others))
                fields[field] = kind
        shortest, longest = _bounds(options.get("length", {}), scope)
        segment = Segment(
            name,
            key.place,
            shortest,
            longest,
            generated=options.get("generated", False),
            tags=tuple(own["tags"]),
            attrs=tuple(own["attrs"]),
            advances=options.get("advances", True),
        )
        segments[name] = _with_positions(segment, options.get("positions", "count"), scope)
        return segments[name]

    blocks = []
    for number, item in enumerate(items):
        place = items.places[number]
        if isinstance(item, dict) and "repeat" in item:
            count = None if item["repeat"] == "any" else scope.integer(item["repeat"])
            blocks.append(Block((tuple(map(read, item["of"])),), count, place))
        elif isinstance(item, dict) and "mix" in item:
            blocks.append(Block(tuple((read(entry),) for entry in item["mix"]), None, place))
        else:
            blocks.append(Block(((read(item),),), 1, place, is_lone=True))
    return tuple(blocks)


def read_layers(items: list[Text | Table], params: Mapping[str, Param]) -> tuple[str, ...]:
    pattern: list[str] = []
    for item in items:
        kind, count = next(iter(item.items())) if isinstance(item, dict) else (item, 1)
        pattern += [declare(kind, "kind of layer", params)] * count
        if len(pattern) > limits.LAYER_PATTERN:
            message = f"a pattern may have at most {limits.LAYER_PATTERN} layers"
            raise SpecError(message, kind.place)
    return tuple(pattern)


def _bounds(value: Any, scope: Scope) -> tuple[Expr, Expr | None]:
    if not isinstance(value, dict):
        exact = scope.integer(value)
        return exact, exact
    maximum = scope.integer(value["max"]) if "max" in value else None
    return scope.integer(value.get("min", 0)), maximum


def _with_positions(segment: Segment, value: Any, scope: Scope) -> Segment:
    if isinstance(value, str) and value in _MODES:
        return replace(segment, positions=_MODES[value])
    if isinstance(value, Text) and value.isidentifier() and value not in scope.names:
        hint = did_you_mean(value, _MODES) or (
            "; expected count, slots, given or a formula, such as token.offset to restart in each "
            "span ('advances: false' lets spans share their positions)"
        )
        raise SpecError(f"unknown position mode '{value}'{hint}", value.place)
    token = dict.fromkeys(("pos", "offset", *segment.attrs), False)
    fields = {
        "token": named_variables(token | dict.fromkeys(segment.tags, True), "token"),
        "span": named_variables({"start": False, "index": False}, "span"),
    }
    scope = replace(scope, fields=fields)
    axes = value if isinstance(value, list) else [value]
    return replace(segment, positions=tuple(map(scope.integer, axes)))
