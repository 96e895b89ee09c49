"""Spans and tokens of a concrete sequence, and expressions on them in Python's own integers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from perceive_graph.compiler.ir.definition import (
    BUILT_IN_FIELDS,
    COLUMN,
    Clause,
    Definition,
    Segment,
)
from perceive_graph.compiler.ir.expr import Expr, Var, evaluate


class Span(NamedTuple):
    name: str  # `prompt`, or `look[2]` where the segment repeats
    segment: str
    number: int  # its index
    length: int

    @classmethod
    def of(cls, definition: Definition, segment: str, index: int, length: int) -> "Span":
        return cls(definition.span_name(segment, index), segment, index, length)


@dataclass(frozen=True)
class TokenAt:
    span: str
    segment: str
    index: int
    offset: int
    pos: int
    fields: Mapping[str, int] = field(default_factory=dict)  # tags as booleans, and attrs

    def read(self, name: str) -> int:
        """A field, as an expression sees it. One that the segment lacks is 0."""
        if name == COLUMN:
            return self.pos
        return int(getattr(self, name) if name in BUILT_IN_FIELDS else self.fields.get(name, 0))

    def __str__(self) -> str:
        facts = [f"token {self.pos}"]
        for name, value in self.fields.items():
            if isinstance(value, bool):
                facts.append(name if value else f"not {name}")
            else:
                facts.append(f"{name}={value}")
        return f"{self.span} ({', '.join(facts)})"


def typed_fields(segment: Segment, values: Mapping[str, int]) -> dict[str, int]:
    """A token's own tags, as booleans, and its own attrs."""
    tags = {name: bool(values[name]) for name in segment.tags}
    return {**tags, **{name: int(values[name]) for name in segment.attrs}}


def value_between(expr: Expr, values: Mapping[Var, Expr], query: TokenAt, key: TokenAt) -> int:
    """An expression on two tokens. `values` has the params, `i` and each segment's `last`."""
    ends = {"query": query, "key": key}

    def value_of(var: Var) -> Expr:
        return ends[var.scope].read(var.name) if var.scope in ends else values[var]

    return int(evaluate(expr, value_of))


def clause_between(
    definition: Definition, values: Mapping[Var, Expr], query: TokenAt, key: TokenAt
) -> Clause | None:
    """The first clause that lets one token see the other, in any kind of layer."""
    for clause in definition.open_clauses:
        if query.segment in clause.queries and key.segment in clause.keys:
            tests = clause.queries[query.segment], clause.keys[key.segment], clause.relation
            if all(value_between(test, values, query, key) for test in tests):
                return clause
    return None
