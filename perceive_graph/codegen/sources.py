"""Reads a module's source as top-level statements, and the global names that each one uses."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

PACKAGE = "perceive_graph"
_FUNCTIONS = ast.FunctionDef, ast.Lambda
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


class Symbol(NamedTuple):
    module: str
    name: str  # empty for the module itself


class Use(NamedTuple):
    """A global name at some bytes of the source, and the attribute that is read of it, if any."""

    name: str
    start: int
    stop: int
    attribute: str
    attribute_stop: int
    shadows: frozenset[str]  # the local names at that place


@dataclass(eq=False)
class Statement:
    source: "Source"
    node: ast.stmt
    start: int  # in bytes, with the comments above it and the docstring below it
    stop: int
    names: tuple[str, ...]  # those that it binds


class Source:
    def __init__(self, name: str, text: str) -> None:
        self.name, self.text, self.tree = name, text.encode(), ast.parse(text)
        self._lines = self.text.splitlines(keepends=True)
        self._starts = [0, *accumulate(map(len, self._lines))]
        self.imports: dict[str, Symbol] = {}
        self.for_typing: set[str] = set()  # the imports that only annotations use
        self.loads: list[str] = []  # the modules that must have run before this one
        self.statements: list[Statement] = []
        for node in self.tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self.loads += [symbol.module for symbol in self._note_import(node).values()]
            elif _is_for_typing_only(node):
                for inner in ast.walk(node):
                    self.for_typing.update(self._note_import(inner))
            elif not _is_text(node):
                self.statements.append(Statement(self, node, *self.lines_of(node), bound_by(node)))
                for inner in filter(imports_package, ast.walk(node)):
                    self._note_import(inner)
            elif self.statements:
                self.statements[-1].stop = self.lines_of(node)[1]

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.statements for name in each.names))

    def span(self, node: ast.stmt | ast.expr) -> tuple[int, int]:
        assert node.end_lineno is not None
        assert node.end_col_offset is not None
        start, stop = self._starts[node.lineno - 1], self._starts[node.end_lineno - 1]
        return start + node.col_offset, stop + node.end_col_offset

    def lines_of(self, node: ast.stmt) -> tuple[int, int]:
        """Whole lines, from the comments and decorators above the statement."""
        first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])]) - 1
        while first and self._lines[first - 1].lstrip().startswith(b"#"):
            first -= 1
        return self._starts[first], self._starts[node.end_lineno or node.lineno]

    def gap_above(self, start: int) -> int:
        """Where the blank lines above this byte begin."""
        return self.text.index(b"\n", len(self.text[:start].rstrip())) + 1

    def uses(
        self, node: ast.AST, hidden: frozenset[str] = frozenset(), own: frozenset[str] = frozenset()
    ) -> Iterator[Use]:
        """`hidden` are the locals of enclosing functions, and `own` the names of a class body."""
        if isinstance(node, ast.Name) or (
            isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
        ):
            name = node if isinstance(node, ast.Name) else node.value
            assert isinstance(name, ast.Name)
            if name.id not in hidden | own:
                start, stop = self.span(name)
                assert self.text[start:stop] == name.id.encode(), (self.name, name.lineno)
                attribute = getattr(node, "attr", "")
                yield Use(name.id, start, stop, attribute, self.span(node)[1], hidden | own)
        elif isinstance(node, _FUNCTIONS):
            body = node.body if isinstance(node.body, list) else [node.body]
            for outer in [node.args, *getattr(node, "decorator_list", [])]:
                yield from self.uses(outer, hidden, own)
            yield from self._quoted(getattr(node, "returns", None), hidden, own)
            arguments = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
            inside = hidden.union(arguments, *map(bound_by, body))
            for inner in body:
                yield from self.uses(inner, inside)
        elif isinstance(node, ast.ClassDef):
            for outer in [*node.decorator_list, *node.bases, *node.keywords]:
                yield from self.uses(outer, hidden, own)
            members: frozenset[str] = frozenset()
            for member in node.body:
                if not isinstance(member, ast.FunctionDef):
                    members = members.union(bound_by(member))
                yield from self.uses(member, hidden, members)
                members = members.union(bound_by(member))
        else:
            if isinstance(node, _COMPREHENSIONS):
                first, *_ = node.generators
                yield from self.uses(first.iter, hidden, own)
                hidden = hidden.union(*(bound_by(each.target) for each in node.generators))
            for field, value in ast.iter_fields(node):
                for child in value if isinstance(value, list) else [value]:
                    if isinstance(child, ast.AST):
                        read = self._quoted if field == "annotation" else self.uses
                        yield from read(child, hidden, own)

    def _quoted(
        self, annotation: ast.AST | None, hidden: frozenset[str], own: frozenset[str]
    ) -> Iterator[Use]:
        """The uses in an annotation, parts of which may stand in quotes."""
        if annotation is None:
            return
        yield from self.uses(annotation, hidden, own)
        todo = [annotation]
        for node in todo:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                inner, by = Source(self.name, node.value), self.span(node)[0] + 1
                for name, start, stop, attribute, end, shadows in inner.uses(inner.tree, hidden):
                    yield Use(name, start + by, stop + by, attribute, end + by, shadows)
            elif not (isinstance(node, ast.Subscript) and ast.unparse(node.value) == "Literal"):
                todo += ast.iter_child_nodes(node)

    def _note_import(self, node: ast.AST) -> dict[str, Symbol]:
        found = {}
        if isinstance(node, ast.Import):
            found = {each.asname or each.name: Symbol(each.name, "") for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            for each in node.names:
                whole = f"{node.module}.{each.name}"
                symbol = (
                    Symbol(whole, "") if is_ours(whole) else Symbol(str(node.module), each.name)
                )
                found[each.asname or each.name] = symbol
        self.imports |= found
        return found


@cache
def _path(module: str) -> Path | None:
    """The file of one of this package's modules. Only the packages around it get imported."""
    parent = module.rpartition(".")[0]
    if module != PACKAGE and not (
        parent and (around := _path(parent)) and around.stem == "__init__"
    ):
        return None
    found = find_spec(module)
    return Path(found.origin) if found and found.origin else None


def is_ours(module: str) -> bool:
    return _path(module) is not None


@cache
def read(module: str) -> Source:
    path = _path(module)
    assert path, module
    return Source(module, path.read_text(encoding="utf-8"))


def imports_package(node: ast.AST) -> bool:
    return isinstance(node, ast.ImportFrom) and is_ours(node.module or "")


def _is_text(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _is_for_typing_only(node: ast.stmt) -> bool:
    return (
        isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING" and not node.orelse
    )


def bound_by(node: ast.AST) -> tuple[str, ...]:
    """The names that a statement binds in its own scope. Imports from the package do not count."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return (node.name,)
    if isinstance(node, ast.Name):
        return () if isinstance(node.ctx, ast.Load) else (node.id,)
    if isinstance(node, ast.alias):
        return (node.asname or node.name.split(".")[0],)
    if isinstance(node, ast.Lambda) or imports_package(node):
        return ()
    own = [node.name] if isinstance(node, ast.ExceptHandler | ast.MatchAs) and node.name else []
    target = node.target if isinstance(node, ast.comprehension) else None
    children = (child for child in ast.iter_child_nodes(node) if child is not target)
    return tuple(dict.fromkeys([*own, *(name for child in children for name in bound_by(child))]))
