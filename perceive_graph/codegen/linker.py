"""Joins an entry module and the library code that it reaches into one module's text."""

import ast
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

from perceive_graph.codegen.reachable import HOST, Edit, Reach, public_names
from perceive_graph.codegen.sources import Source, Statement, Symbol, is_ours, read

_NAMESPACE = Symbol("types", "SimpleNamespace")
_CACHE = Symbol("functools", "cache")
_IMPORT_WIDTH = 88  # ruff's default; a trailing comma keeps the split under wider settings


class Section(NamedTuple):
    module: str
    summary: str
    code: str


class Linked(NamedTuple):
    imports: str
    typing_imports: str
    entry: str
    sections: list[Section]
    kernels: "Kernels | None"


class Kernels(NamedTuple):
    """The modules that need Triton. They run inside a function, when it is first called."""

    imports: str
    names: list[str]
    sections: list[Section]
    loaders: dict[str, str]  # a function's name, and the namespace that it returns


def link(entry: str, stand_ins: Mapping[Symbol, Symbol], public: set[str]) -> Linked:
    """`stand_ins` replace names of the library, and `public` methods stay though none is called."""
    reach = Reach(Source("", entry), stand_ins, public)
    as_wholes = sorted(symbol for symbol in reach.symbols if not symbol.name)
    if as_wholes:
        reach.imports |= {each.name: each for each in (_NAMESPACE, _CACHE)}
    names = _choose_names(reach)

    def namespace(module: str) -> str:
        members = (f"{each}={names[Symbol(module, each)]}" for each in public_names(read(module)))
        return f"SimpleNamespace({', '.join(members)})"

    def section(source: Source) -> Section:
        code = _code(reach, source, names)
        if (whole := Symbol(source.name, "")) in as_wholes and not _needs_triton(source.name):
            code += f"\n\n{names[whole]} = {namespace(source.name)}\n"
        return Section(source.name, ast.get_docstring(source.tree) or "", code)

    sources = reach.in_order()
    late = [source for source in sources if _needs_triton(source.name)]
    of_triton = {name: each for name, each in reach.imports.items() if _is_triton(each.module)}
    kernels = Kernels(
        _import_block(of_triton),
        sorted({*of_triton, *(names[s] for s in names if s.name and _needs_triton(s.module))}),
        [section(source) for source in late],
        {names[each]: namespace(each.module) for each in as_wholes if _needs_triton(each.module)},
    )
    # Importing FlexAttention takes longer than all the rest, and most callers never need it.
    for_typing = {
        name: each
        for name, each in reach.imports.items()
        if name not in reach.needed_to_run and each.name and each.module.startswith("torch")
    }
    early = {n: each for n, each in reach.imports.items() if n not in {*of_triton, *for_typing}}
    return Linked(
        _import_block(early),
        _import_block(for_typing),
        _code(reach, reach.entry, names),
        [section(source) for source in sources if source not in late],
        kernels if late else None,
    )


def _is_triton(module: str) -> bool:
    return module.split(".")[0] == "triton"


@cache
def _needs_triton(module: str) -> bool:
    if not is_ours(module):
        return _is_triton(module)
    return any(map(_needs_triton, read(module).loads))


def _choose_names(reach: Reach) -> dict[Symbol, str]:
    """Each symbol keeps its name, unless another has it or a local would hide it."""
    shadows: dict[Symbol | None, set[str]] = {}
    for edits in reach.edits.values():
        for edit in edits:
            shadows.setdefault(edit.symbol, set()).update(edit.shadows)
    names = {Symbol(reach.entry.name, name): name for name in reach.entry.names}
    taken = {*reach.imports, *reach.builtins, *names.values()}
    # The entry module chooses first, and the stand-in for NumPy last.
    wishes = {symbol: [name] for name, symbol in reach.entry.imports.items()}
    for source in sorted(reach.in_order(), key=lambda each: each.name.startswith(HOST)):
        for name in [*source.names, ""]:
            wishes.setdefault(Symbol(source.name, name), [])
    for symbol, wish in wishes.items():
        if symbol in reach.symbols:
            unfit = taken | shadows.get(symbol, set())
            names[symbol] = next(each for each in wish + _spellings(symbol) if each not in unfit)
            taken.add(names[symbol])
    return names


def _spellings(symbol: Symbol) -> list[str]:
    path = symbol.module.split(".")
    if not symbol.name:
        return ["_".join([*path[-depth:], "module"]) for depth in range(2, len(path) + 1)]
    bare = symbol.name.lstrip("_")
    lead = symbol.name.removesuffix(bare)
    path = [part for part in path if part != bare.lower()]
    prefixes = ["_".join(path[-depth:]) for depth in range(1, len(path) + 1)]
    if bare.isupper():
        longer = [f"{lead}{prefix.upper()}_{bare}" for prefix in prefixes]
    elif bare[0].isupper():
        longer = [f"{lead}{prefix.title().replace('_', '')}{bare}" for prefix in prefixes]
    else:
        longer = [f"{lead}{prefix}_{bare}" for prefix in prefixes]
    return [symbol.name, *longer]


def _code(reach: Reach, source: Source, names: Mapping[Symbol, str]) -> str:
    code = ""
    previous = None
    for statement in filter(reach.edits.__contains__, source.statements):
        if previous:
            is_block = {type(previous.node), type(statement.node)} & {ast.FunctionDef, ast.ClassDef}
            apart = source.gap_above(statement.start) < statement.start
            code += "\n\n" if is_block else "\n" * apart
        code += _edited(reach, statement, names)
        previous = statement
    return code


def _edited(reach: Reach, statement: Statement, names: Mapping[Symbol, str]) -> str:
    source, node = statement.source, statement.node
    edits = list(reach.edits[statement])
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        word = b"def " if isinstance(node, ast.FunctionDef) else b"class "
        at = source.span(node)[0] + len(word)
        edits.append(Edit(at, at + len(node.name), Symbol(source.name, node.name)))
    for method, owner in reach.unused.items():
        if owner is statement:
            start, stop = source.lines_of(method)
            edits.append(Edit(source.gap_above(start), stop, form=""))
    parts, at = [], statement.start
    for start, stop, symbol, _, form in sorted(edits, key=lambda edit: edit[:2]):
        name = names[symbol] if symbol else ""
        if symbol and not symbol.name and _needs_triton(symbol.module):
            name += "()"
        parts += [source.text[at:start].decode(), form.format(name)]
        at = stop
    return "".join([*parts, source.text[at : statement.stop].decode()])


def _import_block(imports: Mapping[str, Symbol]) -> str:
    """In the order of isort: the standard library, then the rest."""
    own = {name: each for name, each in imports.items() if _is_standard(each)}
    rest = {name: each for name, each in imports.items() if name not in own}
    return "\n".join("".join(_import_lines(group)) for group in (own, rest) if group)


def _is_standard(symbol: Symbol) -> bool:
    return symbol.module.split(".")[0] in sys.stdlib_module_names


def _import_lines(imports: Mapping[str, Symbol]) -> Iterable[str]:
    members: dict[str, list[str]] = {}
    for name, symbol in sorted(imports.items(), key=lambda item: item[1]):
        original = symbol.name or symbol.module
        spelled = original if name == original else f"{original} as {name}"
        if symbol.name:
            members.setdefault(symbol.module, []).append(spelled)
        else:
            yield f"import {spelled}\n"
    for module, names in members.items():
        names.sort(key=lambda name: (not name.isupper(), not name[0].isupper(), name.lower()))
        line = f"from {module} import {', '.join(names)}"
        if len(line) > _IMPORT_WIDTH:
            line = "\n".join([f"from {module} import (", *(f"    {name}," for name in names), ")"])
        yield line + "\n"
