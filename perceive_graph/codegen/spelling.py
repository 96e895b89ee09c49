"""Spells a spec's parts as Python, in the words of `carried/notation.py`."""

import keyword
import re
from collections.abc import Iterable

from perceive_graph.compiler.ir.definition import CAUSALLY, Block, Clause, Param, Segment, Selection
from perceive_graph.compiler.ir.expr import MIRRORED, Expr, Var

_CALLS = {"all": "all_of", "any": "any_of", "min": "smaller", "max": "larger", "if": "if_else"}
_BINDS = dict.fromkeys(MIRRORED, 1) | {"+": 2, "-": 2, "*": 3, "//": 3, "%": 3}


def string(text: str) -> str:
    """A literal in double quotes, whatever the text holds."""
    return '"' + escaped(text).replace('"', '\\"') + '"'


def escaped(text: str) -> str:
    """Text on one line, with Python's escapes for backslashes and all that cannot be printed."""
    return "".join(char if char == '"' else repr(char)[1:-1] for char in text)


def is_plain_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name)) and not keyword.iskeyword(name)


def expression(expr: Expr | None, within: int = 0) -> str:
    """`within` is how tightly the operator around it binds."""
    if isinstance(expr, Var):
        field = f".{expr.name}" if is_plain_name(expr.name) else f"[{string(expr.name)}]"
        return expr.scope + field
    if expr is None or isinstance(expr, int):
        return repr(expr)
    if expr.op in _CALLS:
        return call(_CALLS[expr.op], map(expression, expr.args))
    op, (left, right) = expr.op, expr.args
    if op in MIRRORED and isinstance(left, int):
        op, left, right = MIRRORED[op], right, left
    binds = _BINDS[op]
    text = f"{expression(left, max(binds, 2))} {op} {expression(right, binds + 1)}"
    return f"({text})" if binds < within else text


def call(function: str, arguments: Iterable[str], **keywords: str | bool | None) -> str:
    """Keywords that are empty, None or False are left out."""
    named = (f"{name}={value}" for name, value in keywords.items() if value)
    return f"{function}({', '.join([*arguments, *named])})"


def sequence(items: Iterable[str]) -> str:
    parts = list(items)
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})" if parts else ""


def selection(selected: Selection) -> str:
    entries = (f"{string(name)}: {expression(test)}" for name, test in selected.items())
    return "{" + ", ".join(entries) + "}"


def param(declared: Param, default: int) -> str:
    name = string(declared.name)
    if declared.is_flag:
        return call("flag", [name], default=str(default))
    bounds = _bounds(declared.minimum, declared.maximum)
    return call("integer", [name], default=str(default), **bounds)


def block(item: Block) -> str:
    segments = [_segment(each) for each in item.segments]
    if item.kind == "single":
        return segments[0]
    return call(item.kind, [expression(item.count)] * (item.kind == "repeat") + segments)


def clause(part: Clause) -> str:
    where = ", ".join(
        f"{expression(key, 2)} {op} {expression(query, 2)}"
        for key, op, query in part.comparisons
        if key != CAUSALLY.key
    )
    sides = selection(part.queries), selection(part.keys)
    return call("sees", sides, where=where and f"[{where}]", causal=part.causal)


def _segment(declared: Segment) -> str:
    shortest, longest, mode = declared.min_length, declared.max_length, declared.positions
    length = {"length": expression(shortest)} if shortest == longest else _bounds(shortest, longest)
    positions = string(mode) if isinstance(mode, str) else sequence(map(expression, mode))
    return call(
        "segment",
        [string(declared.name)],
        **length,
        tags=sequence(map(string, declared.tags)),
        attrs=sequence(map(string, declared.attrs)),
        positions=mode != "count" and positions,
        advances=not declared.advances and "False",
        generated=declared.generated,
    )


def _bounds(least: Expr, most: Expr | None) -> dict[str, str]:
    return {
        "least": expression(least) * (least != 0),
        "most": expression(most) * (most is not None),
    }
