"""Spells users' text, expressions and clauses as Python.

In a module, `t` is the batch of tokens and `p` the params.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from perceive_graph.codegen.wrapping import WIDTH
from perceive_graph.compiler.ir.definition import (
    BUILT_IN_FIELDS,
    COLUMN,
    INDEX_FIELDS,
    START,
    Clause,
    Definition,
    Rule,
    Selection,
)
from perceive_graph.compiler.ir.expr import (
    MIRRORED,
    Expr,
    Op,
    Var,
    magnitude,
    make,
    operands,
    scopes,
)

OPERATORS = {"<": "lt", "<=": "le", "==": "eq", ">=": "ge", ">": "gt"}
_LOOSEST_FIRST = ["or"], ["and"], list(MIRRORED), ["|"], ["&"], ["+", "-"], ["*", "//", "%"]
_BINDS = {op: rank for rank, ops in enumerate(_LOOSEST_FIRST, 1) for op in ops}
_ATOM = len(_LOOSEST_FIRST) + 1
_STEP = " " * 4
_KINDS = "layer", "head"  # the scopes whose flags name a kind


def escaped(text: str) -> str:
    """Text on one line, with Python's escapes for backslashes and all that cannot be printed."""
    return "".join(repr(char)[1:-1] for char in text)


def string(text: str) -> str:
    """A literal, whatever the text holds."""
    return '"' + escaped(text).replace('"', r"\x22") + '"'


def strings(texts: Iterable[str]) -> str:
    return tuple_of([string(text) for text in texts])


def tuple_of(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def mapping(values: Mapping[str, int | str]) -> str:
    pairs = ((string(k), string(v) if isinstance(v, str) else v) for k, v in values.items())
    return "{" + ", ".join(f"{key}: {value}" for key, value in pairs) + "}"


def is_tensor(expr: Expr) -> bool:
    return bool(scopes(expr) - {"param", *_KINDS})


def _guarded(clause: Clause) -> tuple[Expr, Clause]:
    """The condition on params and kinds that all its queries share, and the clause without it."""
    tests = {name: operands("all", test) for name, test in clause.queries.items()}
    first, *others = tests.values()
    shared = [t for t in first if not is_tensor(t) and all(t in other for other in others)]
    queries = {name: make("all", *(t for t in tests[name] if t not in shared)) for name in tests}
    return make("all", *shared), replace(clause, queries=queries)


def _splits_unequal(clauses: list[Clause]) -> bool:
    compared = {tuple(each) for clause in clauses for each in clause.comparisons}
    return any((key, ">", query) in compared for key, op, query in compared if op == "<")


@dataclass
class Speller:
    definition: Definition
    params: Mapping[str, str]  # the keyword of each
    checks_overflow: bool = False  # whether any line so far needs `_size`
    reads_fields: bool = False  # whether any line so far needs `t.field`

    def expression(self, expr: Expr, within: int = 0) -> str:
        """`within` is how tightly the operator around it binds."""
        if isinstance(expr, Var):
            return self._variable(expr)
        if isinstance(expr, int):
            return f"{expr:_}" if abs(expr) >= 10**5 else str(int(expr))
        op, args = expr.op, expr.args
        if op in ("min", "max", "if"):
            return self._call(expr)
        if op in ("all", "any"):
            op = (
                {"all": "&", "any": "|"}[op] if is_tensor(expr) else {"all": "and", "any": "or"}[op]
            )
        elif (
            op in ("==", "!=")
            and args[1] == 0
            and isinstance(args[0], Var)
            and self._is_flag(args[0])
        ):
            text = self._flag(args[0], is_set=op == "!=")
            return f"({text})" if " " in text and within > _BINDS["and"] else text
        elif op in MIRRORED and isinstance(args[0], int):
            op, args = MIRRORED[op], args[::-1]
        binds = _BINDS[op]
        first = self.expression(args[0], binds + 1 if op in (*MIRRORED, "or", "|") else binds)
        text = f" {op} ".join([first, *(self.expression(arg, binds + 1) for arg in args[1:])])
        return f"({text})" if binds < within else text

    def tensor(self, expr: Expr, within: int = 0) -> str:
        """An integer expression as a tensor, even if it reads no token."""
        if is_tensor(expr):
            return self.expression(expr, within)
        return f"torch.full_like(t.column, {self.expression(expr)})"

    def segments(self, names: Iterable[str]) -> str:
        if (listed := list(names)) == list(self.definition.segments) and len(listed) > 1:
            return "t.of(*SEGMENTS)"
        return f"t.of({', '.join(map(string, listed))})"

    def selection(self, selected: Selection) -> str:
        by_test: dict[Expr, list[str]] = {}
        for name, test in selected.items():
            by_test.setdefault(test, []).append(name)
        terms = []
        for test, names in by_test.items():
            tests = [self.expression(each, _ATOM) for each in operands("all", test)]
            term = " & ".join([self.segments(names), *tests])
            terms.append(f"({term})" if tests and len(by_test) > 1 else term)
        return " | ".join(terms)

    def rules(self, rules: Mapping[Rule, list[Clause]]) -> Iterator[str]:
        """Each rule as a comment above its clauses. Neighbours may share an `if`."""
        in_force: Expr = True
        for rule, clauses in rules.items():
            comments = [f"# {escaped(rule.text)}{'' if clauses else ' (not in force)'}"]
            if _splits_unequal(clauses):
                comments.append("# (Values that differ take two clauses: `lt` and `gt`.)")
            if not clauses:
                in_force = True
                yield from comments
            for guard, clause in map(_guarded, clauses):
                if guard is not True and guard != in_force:
                    yield f"if {self.expression(guard)}:"
                indent = "" if guard is True else _STEP
                for line in [*comments, *self._clause(clause, WIDTH - len(_STEP + indent))]:
                    yield indent + line
                in_force, comments = guard, []

    def _clause(self, clause: Clause, room: int) -> list[str]:
        comparisons = ", ".join(
            f"({self.tensor(key)}, {OPERATORS[op]}, {self.tensor(query)})"
            for key, op, query in clause.comparisons
        )
        sides = [side for key, _, query in clause.comparisons for side in (key, query)]
        queries, keys = self.selection(clause.queries), self.selection(clause.keys)
        lines = [f"yield {queries}, {keys}, [{comparisons}]"]
        named = [f"queries, keys = {queries}, {keys}", f"yield queries, keys, [{comparisons}]"]
        if queries == keys:
            named[0] = f"queries = keys = {keys}"
        if len(lines[0]) > room and max(map(len, named)) <= room:
            lines = named
        return self.overflow_checks(*clause.queries.values(), *clause.keys.values(), *sides) + lines

    def overflow_checks(self, *exprs: Expr) -> list[str]:
        """A check of each part that 64 bits may not hold, since proofs are about exact integers."""
        lines = []
        for expr in dict.fromkeys(exprs):
            if magnitude(expr, self._largest) >= 2**62:
                self.checks_overflow = True
                lines.append(f"# `_size` bounds each step of {self.expression(expr)}")
                lines.append(f'_require({self._size(expr)} < 2**62, "this may overflow 64 bits")')
        return lines

    def _size(self, expr: Expr) -> str:
        """Code for `magnitude` on the data."""
        if isinstance(expr, int):
            return self.expression(max(1, abs(expr)))
        if isinstance(expr, Var):
            return f"_size({self._variable(expr)})"
        sizes = [self._size(arg) for arg in expr.args]
        if expr.op in ("+", "-"):
            return f"sum([{', '.join(sizes)}])"
        return " * ".join(sizes) if expr.op == "*" else f"max({', '.join(sizes)})"

    def _largest(self, var: Var) -> int:
        """What the module's other checks hold a variable to."""
        if var == START:
            return 2**60
        if var.scope == "param":
            least = self.definition.params[var.name].minimum
            return max(2**31, magnitude(least, self._largest))
        return 2**61 if var.name in self.definition.attrs else 2**31

    def _is_flag(self, var: Var) -> bool:
        return var.scope in _KINDS or (
            var.scope == "param" and self.definition.params[var.name].is_flag
        )

    def _flag(self, var: Var, is_set: bool) -> str:
        if var.scope in _KINDS:
            return f"{var.scope} {'==' if is_set else '!='} {string(var.name)}"
        return f"{'' if is_set else 'not '}p[{string(self.params[var.name])}]"

    def _variable(self, var: Var) -> str:
        if self._is_flag(var):
            return f"int({self._flag(var, is_set=True)})"
        if var.scope == "param":
            return f"p[{string(self.params[var.name])}]"
        if var == START:
            return "start"
        if var.name == COLUMN:
            return "t.column"
        if var.name in INDEX_FIELDS and self.definition.nesting > 1:
            return f"t.index[{INDEX_FIELDS.index(var.name)}]"
        if var.name in BUILT_IN_FIELDS:
            return f"t.{var.name}"
        self.reads_fields = True
        return f"t.field({string(var.name)})"

    def _call(self, expr: Op) -> str:
        if expr.op == "if":
            test, yes, no = expr.args
            if is_tensor(test):
                return f"torch.where({', '.join(map(self.expression, expr.args))})"
            arm = self.tensor if is_tensor(expr) else self.expression
            return f"({arm(yes)} if {self.expression(test)} else {arm(no)})"
        if not is_tensor(expr):
            return f"{expr.op}({', '.join(map(self.expression, expr.args))})"
        value, bound = sorted(expr.args, key=is_tensor, reverse=True)
        side = "max" if expr.op == "min" else "min"
        return f"torch.clamp({self.expression(value)}, {side}={self.expression(bound)})"
