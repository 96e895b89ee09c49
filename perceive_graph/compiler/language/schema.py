"""The shape of a spec file. It validates specs and is the JSON Schema that editors use."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal, NotRequired, Union

from pydantic import (
    ConfigDict,
    Discriminator,
    Field,
    StrictBool,
    StrictInt,
    Tag,
    TypeAdapter,
    ValidationError,
    with_config,
)
from pydantic_core import ErrorDetails
from typing_extensions import TypedDict

from perceive_graph.compiler.language.yaml_text import Table
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import Problem, raise_problems, unknown

_closed = with_config(ConfigDict(extra="forbid"))


def _by_type(value: Any) -> str:
    kinds = {bool: "flag", int: "number", str: "text", list: "items", dict: "table"}
    return next(name for kind, name in kinds.items() if isinstance(value, kind))


def _one_of(expected: str, choose: Callable[[Any], str] = _by_type, **forms: Any) -> Any:
    """A union that picks its form first, so that an error speaks of that form alone."""
    tagged = tuple(Annotated[form, Tag(f"<{name}>")] for name, form in forms.items())
    chooser = Discriminator(
        lambda value: f"<{choose(value)}>",
        custom_error_type="form",
        custom_error_message=f"expected {expected}",
    )
    return Annotated[Union[tagged], chooser]  # noqa: UP007


def _by_key(value: Any) -> str:
    if isinstance(value, dict):
        if "repeat" in value or "of" in value:
            return "repeat"
        if "mix" in value:
            return "mix"
    return _by_type(value)


def _table_as(name: str) -> Callable[[Any], str]:
    """Gives a mapping's form a name of its own, by which an error finds the keys it may have."""
    return lambda value: name if isinstance(value, dict) else _by_type(value)


def _by_once(value: Any) -> str:
    return "once" if isinstance(value, dict) and "once" in value else _by_type(value)


def _by_bounds(value: Any) -> str:
    is_range = isinstance(value, dict) and len(value) > 0 and value.keys() <= {"min", "max"}
    return "range" if is_range else _by_type(value)


_Integer = Annotated[StrictInt, Field(ge=-limits.INTEGER, le=limits.INTEGER)]
_Expression: Any = _one_of("an integer or an expression", number=_Integer, text=str)


@_closed
class Range(TypedDict, total=False):
    min: _Expression
    max: _Expression


@_closed
class ParamOptions(Range):
    default: _one_of("true, false or an integer", flag=StrictBool, number=_Integer)  # type: ignore[valid-type]


_Length: Any = _one_of("a length or {min, max}", number=_Integer, text=str, table=Range)
_Positions: Any = _one_of(
    "count, slots, given, a formula, or a list of one formula per axis",
    number=_Integer,
    text=Literal["count", "slots", "given"] | str,
    items=Annotated[list[_Expression], Field(min_length=1)],
)


@_closed
class TagFacts(TypedDict, total=False):
    per: Annotated[Literal["span"], Field(description="One value in each span.")]
    rising: Annotated[StrictBool, Field(description="It never falls within a document.")]


@_closed
class AttrFacts(Range, TagFacts):
    pass


@_closed
class Tree(TypedDict):
    enter: Annotated[str, Field(description="Its depth-first entry: an attr, pos or index.")]
    exit: Annotated[str, Field(description="The attr that holds its depth-first exit.")]
    depth: NotRequired[Annotated[str, Field(description="An attr that grows down each path.")]]


def _fields(name: str, shape: Any) -> Any:
    """Tags or attrs: names, each with or without facts."""
    facts = _one_of("facts, such as {per: span}", _table_as(name), **{name: shape})
    stated: Any = dict[str, facts]  # type: ignore[valid-type]
    entry = _one_of("a name, or 'name: {facts}'", text=str, table=stated)
    return _one_of("a list of names, or a mapping to facts", items=list[entry], table=stated)  # type: ignore[valid-type]


_Tags: Any = _fields("tag", TagFacts)
_Attrs: Any = _fields("attr", AttrFacts)
_Tree: Any = _one_of("{enter, exit} or {enter, exit, depth}", _table_as("tree"), tree=Tree)
_Advances: Any = _one_of("true, false or together", flag=StrictBool, text=Literal["together"])


@_closed
class SegmentOptions(TypedDict, total=False):
    length: Annotated[_Length, Field(description="The number of valid tokens. By default, any.")]
    generated: Annotated[StrictBool, Field(description="Decoded token by token.")]
    tags: Annotated[_Tags, Field(description="Booleans per token, and facts about them.")]
    attrs: Annotated[_Attrs, Field(description="Integers per token, and facts about them.")]
    tree: Annotated[_Tree, Field(description="The tokens are the nodes of a forest.")]
    positions: Annotated[_Positions, Field(description="How tokens get their position ids.")]
    advances: Annotated[_Advances, Field(description="Later spans count on from these ids.")]


_Options: Any = _one_of(
    "a length or a mapping of options",
    _by_bounds,
    number=_Integer,
    text=str,
    range=Range,
    table=SegmentOptions,
)
_Named = Annotated[dict[str, _Options], Field(min_length=1, max_length=1)]
_Repeats: Any = _one_of("an integer, an expression or any", number=_Integer, text=str)


@_closed
class Repeat(TypedDict):
    repeat: Annotated[_Repeats, Field(description="An integer expression, or any.")]
    of: "_Items"


@_closed
class Mix(TypedDict):
    mix: "_Units"


_ITEM_FORMS = {"text": str, "table": _Named, "repeat": Repeat, "mix": Mix}
_Item: Any = _one_of("a segment, a repeat or a mix", _by_key, **_ITEM_FORMS)
_Items = Annotated[list[_Item], Field(min_length=1)]
_Unit: Any = _one_of("a segment, a repeat, a mix or a list", _by_key, items=_Items, **_ITEM_FORMS)
_Units = Annotated[list[_Unit], Field(min_length=1)]
_Param: Any = _one_of(
    "true, false, an integer or {default, min, max}",
    flag=StrictBool,
    number=_Integer,
    table=ParamOptions,
)
_Group: Any = _one_of("a selector", text=str, items=Annotated[list[str], Field(min_length=1)])
_Count = Annotated[StrictInt, Field(ge=1, le=limits.LAYER_PATTERN)]
_Kind: Any = _one_of(
    "a kind, or 'kind: count'",
    text=str,
    table=Annotated[dict[str, _Count], Field(min_length=1, max_length=1)],
)


@_closed
class Once(TypedDict):
    once: Annotated[list[_Kind], Field(min_length=1, description="The whole stack, from layer 0.")]


_Layers: Any = _one_of(
    "a list of kinds, such as [local: 2, global: 1], or {once: [...]}",
    _by_once,
    items=list[_Kind],
    once=Once,
)
_Heads: Any = _one_of("a list of kinds, such as [retrieval: 1, streaming: 3]", items=list[_Kind])


def _key(shape: Any, description: str) -> Any:
    return NotRequired[Annotated[shape, Field(description=description)]]


KEYS = {
    "doc": _key(str, "One or two sentences about the spec."),
    "extends": _key(str, "A sibling file, a relative path or a bundled name."),
    "drop": _key(list[str], "Inherited rules, by their text, and checks, by name, to remove."),
    "params": _key(dict[str, _Param], "Booleans and integers that callers may set."),
    "layout": _key(_Items, "The sequences admitted."),
    "layers": _key(_Layers, "The kind of each layer, in a pattern that repeats or comes once."),
    "heads": _key(_Heads, "The kind of each query head, in a pattern that repeats."),
    "groups": _key(dict[str, _Group], "Names for selectors."),
    "rules": _key(list[str], "QUERIES sees KEYS [causally] [where COMPARISONS] [if CONDITION]"),
    "self_edges": _key(StrictBool, "Every row sees itself. True unless set to false."),
    "checks": _key(dict[str, str], "Named claims about information flow."),
    "unproved": _key(list[str], "Checks, by name, that may pass and bind without a proof."),
    "breaks": _key(list[str], "Checks, by name, that this variant breaks on purpose."),
}
_KNOWN_KEYS = {
    "<repeat>": Repeat.__annotations__,
    "<mix>": Mix.__annotations__,
    "<tag>": TagFacts.__annotations__,
    "<attr>": AttrFacts.__annotations__,
    "<tree>": Tree.__annotations__,
    "<once>": Once.__annotations__,
    "length": Range.__annotations__,
    "layout": SegmentOptions.__annotations__,
    "params": ParamOptions.__annotations__,
}
_FOREIGN_KEYS: dict[tuple[int | str, ...], str] = {
    ("name",): "there is no key 'name': a spec is named after its file",
    ("description",): "unknown key 'description'; did you mean 'doc'?",
}
_EXPECTED = {
    "string_type": "expected text",
    "list_type": "expected a list",
    "dict_type": "expected a mapping",
    "bool_type": "expected true or false, in lower case",
    "int_type": "expected an integer",
    "too_short": "this must not be empty",
    "too_long": "expected one name here; indent options under it, and give each item its own '-'",
}


@cache
def _adapter() -> TypeAdapter[Any]:
    return TypeAdapter(_closed(TypedDict("Spec", KEYS)))  # type: ignore[operator]


def json_schema() -> dict[str, Any]:
    """A JSON Schema of spec files, for editors."""

    def relaxed(node: Any) -> Any:
        # Forms overlap where the validator picks one by its keys, so "exactly one" is too strict.
        if isinstance(node, dict):
            return {"anyOf" if key == "oneOf" else key: relaxed(each) for key, each in node.items()}
        return [relaxed(each) for each in node] if isinstance(node, list) else node

    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, **relaxed(_adapter().json_schema())}


def validate(document: Table) -> None:
    details: list[ErrorDetails] = []
    try:
        _adapter().validate_python(document)
    except ValidationError as error:
        details = error.errors()
    raise_problems(_problem(document, detail) for detail in details)


def _problem(document: Table, detail: ErrorDetails) -> Problem:
    path = detail["loc"]
    parent: Any = document
    node: Any = document
    place = document.place
    for step in path:
        if step in getattr(node, "places", ()):
            parent, node, place = node, node[step], node.places[step]
    if detail["type"] == "extra_forbidden":
        key = next(key for key in parent if key == path[-1])
        enclosing = (step for step in (*path[-2:-4:-1], path[0]) if step in _KNOWN_KEYS)
        known = next((_KNOWN_KEYS[step] for step in enclosing), KEYS)
        return Problem(_FOREIGN_KEYS.get(path) or unknown("key", key, known), key.place)
    if detail["type"] == "literal_error":
        return Problem(f"expected {detail['ctx']['expected']}", place)
    if detail["type"] == "missing":
        return Problem(f"the key '{path[-1]}' is missing here", place)
    if detail["type"] == "string_type" and isinstance(node, Table):
        return Problem("YAML split this text at a colon; remove it or quote the text", place)
    return Problem(_EXPECTED.get(detail["type"], detail["msg"]), place)
