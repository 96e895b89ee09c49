"""From the text of a spec to its `Definition`, and from a caller's text to a check or selection."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import yaml

from perceive_graph.compiler.ir.definition import Block, Check, Clause, Definition, Rule, Selection
from perceive_graph.compiler.language.checks import read_check
from perceive_graph.compiler.language.divisors import require_nonzero
from perceive_graph.compiler.language.expressions import Scope, named_variables
from perceive_graph.compiler.language.inheritance import find, read_merged
from perceive_graph.compiler.language.layout import read_layout, read_params, read_pattern
from perceive_graph.compiler.language.names import declare
from perceive_graph.compiler.language.parser import parse
from perceive_graph.compiler.language.rules import read_rule
from perceive_graph.compiler.language.schema import KEYS
from perceive_graph.compiler.language.selectors import Selectors, union
from perceive_graph.compiler.language.yaml_text import Source, Text
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import Place, Problem, SpecError, raise_problems


def read_file(name_or_path: str | os.PathLike[str]) -> Definition:
    path = find(name_or_path)
    return _define(path.stem, Source.read(path), path)


def read_text(text: str) -> Definition:
    if not isinstance(text, str):
        raise SpecError(f"loads takes YAML text, not {type(text).__name__}; load takes a file")
    return _define("spec", Source("<spec>", text), None)


def as_yaml(definition: Definition) -> str:
    """Text that gives the same definition and needs no other file."""
    keys = json.loads(definition.written)
    text = yaml.safe_dump(keys, sort_keys=False, allow_unicode=True, width=limits.FILE_BYTES)
    read_text(text)  # several files together can be past the limits of one
    return text


def read_selector(
    definition: Definition, text: str, label: str, fixed: Mapping[str, int] | None = None
) -> Selection:
    """A selector that a caller passed as the argument `label`. It reads its token as `key`.

    It has a meaning at all values of the params that are not `fixed`.
    """
    written = Text.alone(text, f"<{label}>")
    with _reading(definition, fixed or {}) as selectors:
        return selectors.resolve_group(written, parse(written, "group"))


def read_claim(definition: Definition, text: str, name: str | None = None) -> Check:
    """A check that a caller passed as text."""
    kinds = definition.layer_kinds + definition.head_kinds
    with _reading(definition, {}) as selectors:
        return read_check(selectors, kinds, name or text, Text.alone(text, "<claim>"))


@contextmanager
def _reading(definition: Definition, fixed: Mapping[str, int]) -> Iterator[Selectors]:
    """The one way to read a caller's text, so that no divisor in it goes unchecked."""
    scope = Scope(
        named_variables({name: param.is_flag for name, param in definition.params.items()})
    )
    yield Selectors(definition.layout, definition.groups, scope)
    require_nonzero(scope.divisors, definition.params, definition.layout, fixed)


def _define(name: str, source: Source, path: Path | None) -> Definition:
    keys = read_merged(source, path)
    if "layout" not in keys:
        raise SpecError("a spec needs a 'layout', of its own or inherited", Place(source.file))
    for key, most in ("rules", limits.RULES), ("checks", limits.CHECKS):
        if len(keys[key]) > most:
            raise SpecError(f"a spec may have at most {most:,} {key}", list(keys[key])[most].place)
    params, scope = read_params(keys["params"], Scope())
    layout = read_layout(keys["layout"], scope)
    stack = keys.get("layers", [])
    is_once = isinstance(stack, dict)
    layers = read_pattern(stack["once"] if is_once else stack, "layer", params)
    heads = read_pattern(keys.get("heads", []), "head", params, layers)
    kinds = named_variables(dict.fromkeys(layers, True), "layer")
    kinds |= named_variables(dict.fromkeys(heads, True), "head")
    selectors = _read_groups(keys["groups"], layout, scope)

    problems: list[Problem] = []
    rules: list[Rule] = []
    clauses: list[Clause] = []
    checks: list[Check] = []
    for text in keys["rules"]:
        with _noting(problems):
            rule, its_clauses = read_rule(selectors, kinds, text)
            rules.append(rule)
            clauses += its_clauses
    for check_name, text in keys["checks"].items():
        with _noting(problems):
            if not check_name.isprintable():
                raise SpecError("a check's name is one line of printable text", check_name.place)
            check = read_check(selectors, kinds, str(check_name), text)
            check = replace(check, may_stay_unproved=check_name in keys["unproved"])
            checks.append(replace(check, broken_on_purpose=check_name in keys["breaks"]))
    raise_problems(problems)
    require_nonzero(scope.divisors, params, layout, {})
    return Definition(
        name=name,
        file=source.file,
        files=keys["files"],
        doc=" ".join(keys.get("doc", "").split()),
        params=params,
        layout=layout,
        groups=selectors.groups,
        layers=layers,
        depth=len(layers) if is_once else None,
        heads=heads,
        rules=tuple(rules),
        clauses=tuple(clauses),
        self_edges=keys.get("self_edges", True),
        checks=tuple(checks),
        written=json.dumps({key: keys[key] for key in KEYS if keys.get(key) not in (None, [], {})}),
    )


def _read_groups(entries: Mapping[Text, Any], layout: tuple[Block, ...], scope: Scope) -> Selectors:
    segments = {segment.name for block in layout for segment in block.segments}
    parsed = {
        declare(name, "group", segments): [
            (text, parse(text, "group")) for text in (value if isinstance(value, list) else [value])
        ]
        for name, value in entries.items()
    }
    uses = {
        name: [
            str(term.children[0])
            for _, tree in parts
            for term in tree.find_data("term")
            if term.children[0] in parsed
        ]
        for name, parts in parsed.items()
    }
    try:
        order = list(TopologicalSorter(uses).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        place = parsed[cycle[0]][0][0].place
        raise SpecError(f"a cycle of groups: {' -> '.join(cycle)}", place) from None
    groups: dict[str, Selection] = {}
    selectors = Selectors(layout, groups, scope)
    for name in order:
        groups[name] = union(selectors.resolve_group(text, tree) for text, tree in parsed[name])
    return selectors


@contextmanager
def _noting(problems: list[Problem]) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        problems += error.problems
