"""From a segment's `tags`, `attrs` and `tree` options to its facts."""

from collections.abc import Mapping
from typing import Any

from perceive_graph.compiler.ir.definition import Fact, Tree
from perceive_graph.compiler.language.expressions import Scope
from perceive_graph.compiler.language.yaml_text import Table, Text
from perceive_graph.compiler.support.errors import SpecError, unknown


def declared_fields(value: Table | list[Text | Table]) -> list[tuple[Text, Mapping[str, Any]]]:
    """Each name with what is stated of it, from a mapping or from a list."""
    found: list[tuple[Text, Mapping[str, Any]]] = []
    for entry in value if isinstance(value, list) else [value]:
        found += entry.items() if isinstance(entry, dict) else [(entry, {})]
    return found


def read_fact(field: str, stated: Mapping[str, Any], scope: Scope) -> Fact | None:
    low, high = (scope.integer(stated[end]) if end in stated else None for end in ("min", "max"))
    fact = Fact(field, low, high, per_span="per" in stated, rising=stated.get("rising", False))
    return None if fact == Fact(field) else fact


def read_tree(roles: Mapping[Any, Text], attrs: list[str]) -> Tree:
    taken: list[str] = []
    for role, name in roles.items():
        known = [*attrs, "pos", "index"] if role == "enter" else attrs
        if name not in known:
            message = f"{unknown('attr', name, known)} (a tree names attrs of its own segment)"
            raise SpecError(message, name.place)
        if name in taken:
            raise SpecError(f"'{name}' already has a part in this tree", name.place)
        taken.append(name)
    return Tree(**{str(role): str(name) for role, name in roles.items()})
