"""Finds the part of the package that an entry module can reach, statement by statement."""

import ast
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from perceive_graph.codegen.sources import (
    PACKAGE,
    Source,
    Statement,
    Symbol,
    Use,
    bound_by,
    is_ours,
    read,
)

CARRIED = f"{PACKAGE}.codegen.carried"
HOST = f"{CARRIED}.host"
_OPERATORS = Symbol(f"{CARRIED}.operators", "OPERATORS")
_MAY_IMPORT = {*sys.stdlib_module_names, "torch", "triton"}
_ON_HOST = {
    Symbol("numpy", ""): Symbol(HOST, "np"),
    Symbol("numpy.typing", "NDArray"): Symbol(HOST, "NDArray"),
    Symbol("torch", "from_numpy"): Symbol(HOST, "from_numpy"),
    Symbol("torch", "tensor"): Symbol(HOST, "new_tensor"),
    Symbol("torch", "as_tensor"): Symbol(HOST, "to_tensor"),
}


class Edit(NamedTuple):
    """Some bytes of the source give way to `form`, whose `{}` is the new name of `symbol`."""

    start: int
    stop: int
    symbol: Symbol | None = None
    shadows: frozenset[str] = frozenset()
    form: str = "{}"


class Reach:
    """A method is kept once any kept code spells its name, whatever the object."""

    def __init__(self, entry: Source, stand_ins: Mapping[Symbol, Symbol], public: set[str]) -> None:
        self.entry = entry
        self.edits: dict[Statement, list[Edit]] = {}
        self.unused: dict[ast.FunctionDef, Statement] = {}
        self.imports: dict[str, Symbol] = {}  # from outside the package, by local name
        self.needed_to_run: set[str] = set()  # those that more than annotations use
        self.symbols: set[Symbol] = set()
        self.builtins: set[str] = set()
        self._stand_ins = {**_ON_HOST, **stand_ins}
        self._spelled = set(public)
        self._todo: list[tuple[Statement, ast.stmt]] = []
        self._imported: list[tuple[Statement, Use]] = []
        self._looping: set[str] = set()
        for statement in entry.statements:
            self._keep(statement)
        while self._todo:
            while self._todo:
                self._scan(*self._todo.pop())
            for method in [each for each in self.unused if each.name in self._spelled]:
                self._todo.append((self.unused.pop(method), method))
        self._qualify_imports()

    def source(self, module: str) -> Source:
        return self.entry if module == self.entry.name else read(module)

    def in_order(self) -> list[Source]:
        """The library's modules that have a kept statement, each after those that it loads."""
        kept = {statement.source.name for statement in self.edits} - {self.entry.name}
        seen: set[str] = set()

        def visit(module: str) -> Iterator[str]:
            if module not in seen and is_ours(module):
                seen.add(module)
                for other in read(module).loads:
                    yield from visit(other)
                yield module

        first = [*self.entry.loads[:1], HOST, _OPERATORS.module]
        order = [each for module in [*first, *sorted(kept)] for each in visit(module)]
        return [read(module) for module in order if module in kept]

    def _qualify_imports(self) -> None:
        """Linters object to a loop variable with the name of an import, so those go in full."""
        for name in sorted(self._looping & self.imports.keys()):
            module, member = self.imports.pop(name)
            self.imports[module] = Symbol(module, "")
            self.needed_to_run.add(module)
            for statement, use in self._imported:
                if use.name == name:
                    form = f"{module}.{member}".rstrip(".")
                    self.edits[statement].append(Edit(use.start, use.stop, form=form))

    def _keep(self, statement: Statement) -> None:
        if statement in self.edits:
            return
        self.edits[statement] = []
        node = statement.node
        self.symbols.update(Symbol(statement.source.name, name) for name in statement.names)
        # A base class may call methods whose names appear nowhere here.
        if isinstance(node, ast.ClassDef) and {*map(ast.unparse, node.bases)} <= {"NamedTuple"}:
            for member in node.body[1:]:
                if isinstance(member, ast.FunctionDef) and not member.name.startswith("__"):
                    self.unused[member] = statement
        self._todo.append((statement, node))

    def _want(self, symbol: Symbol) -> None:
        if symbol in self.symbols:
            return
        self.symbols.add(symbol)
        source = self.source(symbol.module)
        if not symbol.name:
            for name in public_names(source):
                self._want(Symbol(symbol.module, name))
        for statement in source.statements:
            if symbol.name in (statement.names or _touched(statement)):
                self._keep(statement)

    def _scan(self, statement: Statement, part: ast.stmt) -> None:
        source, edits = statement.source, self.edits[statement]
        is_library = source is not self.entry and not source.name.startswith(CARRIED)
        members = part.body if isinstance(part, ast.ClassDef) else []
        skipped = [source.lines_of(each) for each in members if each in self.unused]
        low, high = source.lines_of(part)
        found = []
        nodes: list[ast.AST] = [part]
        for node in nodes:
            nodes += [child for child in ast.iter_child_nodes(node) if child not in self.unused]
            if isinstance(node, ast.Attribute):
                self._spelled.add(node.attr)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                self._spelled.add(node.value)
            elif isinstance(node, ast.For):
                self._looping.update(bound_by(node.target))
            if is_library:
                found += _rewrites(source, node)
        skipped += [(edit.start, edit.stop) for edit in found]

        for use in _uses(statement):
            if not low <= use.start < high or any(a <= use.start < b for a, b in skipped):
                continue
            self._spelled.add(use.name)
            symbol, stop = self._resolve(Symbol(source.name, use.name), is_library), use.stop
            inner = Symbol(symbol.module, use.attribute)
            is_member = use.attribute and not symbol.name  # as in `limits.INTEGER`
            if is_member and is_ours((inner := self._resolve(inner, is_library)).module):
                symbol, stop = inner, use.attribute_stop
            if not self._is_inside(symbol):
                self._import(use.name, symbol, source)
                self._imported.append((statement, use))
            elif symbol.name and symbol.name not in self.source(symbol.module).names:
                self.builtins.add(use.name)
            else:
                found.append(Edit(use.start, stop, symbol, use.shadows - {use.name}))
        edits += found
        for edit in found:
            if edit.symbol:
                self._want(edit.symbol)

    def _is_inside(self, symbol: Symbol) -> bool:
        return symbol.module == self.entry.name or is_ours(symbol.module)

    def _resolve(self, symbol: Symbol, is_library: bool) -> Symbol:
        """Follows imports to the definition, or to what stands in for it."""
        while True:
            if symbol in self._stand_ins and (is_library or self._is_inside(symbol)):
                return self._stand_ins[symbol]
            if not self._is_inside(symbol):
                return symbol
            source = self.source(symbol.module)
            if symbol.name in source.names or symbol.name not in source.imports:
                return symbol
            symbol = source.imports[symbol.name]

    def _import(self, name: str, symbol: Symbol, source: Source) -> None:
        if symbol.module.split(".")[0] not in _MAY_IMPORT:
            raise ImportError(f"generated code would need {symbol.module}, through {source.name}")
        if name not in source.for_typing:
            self.needed_to_run.add(name)
        if self.imports.setdefault(name, symbol) != symbol:
            raise ImportError(f"'{name}' in {source.name} is not the '{name}' of other modules")


def public_names(source: Source) -> list[str]:
    return [name for name in source.names if not name.startswith("_")]


def _touched(statement: Statement) -> list[str]:
    """A statement that binds nothing belongs to the first name in it, as `op.register(...)`."""
    return [use.name for use in _uses(statement)[:1]]


@cache
def _uses(statement: Statement) -> list[Use]:
    uses = {use.start: use for use in statement.source.uses(statement.node)}
    return [uses[start] for start in sorted(uses)]


def _rewrites(source: Source, node: ast.AST) -> list[Edit]:
    """Changes to library code that mere renaming does not make."""
    match node:
        case ast.Call(ast.Attribute(_, "numpy"), arguments, keywords):
            start, stop = source.span(node)
            end = source.text.rindex(b".numpy(", start, stop)
            rest = Edit(end, end + len(".numpy("), form=", " * bool(arguments or keywords))
            return [Edit(start, start, Symbol(HOST, "to_numpy"), form="{}("), rest]
        case ast.Call(ast.Name("import_module"), [ast.Constant(str(module))]) if is_ours(module):
            return [Edit(*source.span(node), Symbol(module, ""))]
        case ast.Constant(str(text)) if text.startswith(f"{PACKAGE}::"):
            operator = text.removeprefix(PACKAGE)
            return [Edit(*source.span(node), _OPERATORS, form=f'{{}} + "{operator}"')]
        case ast.ImportFrom(str(module)) if is_ours(module):
            start, stop = source.lines_of(node)
            return [Edit(start, stop + source.text.startswith(b"\n", stop), form="")]
    return []
