"""Spans and tokens of a concrete sequence, and expressions on them in Python's own integers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from perceive_graph.compiler.ir.definition import (
    COLUMN,
    INDEX_FIELDS,
    LAST_FIELDS,
    Clause,
    Definition,
    Segment,
)
from perceive_graph.compiler.ir.expr import Expr, Var, evaluate


class Span(NamedTuple):
    name: str  # `prompt`, or `look[2]` where the segment repeats
    segment: str
    indices: tuple[int, ...]  # one for each repeat or mix around the segment, outermost first
    length: int

    @classmethod
    def of(
        cls, definition: Definition, segment: str, indices: Sequence[int], length: int
    ) -> "Span":
        """Indices past the segment's own are dropped."""
        own = tuple(indices[: len(definition.blocks_around[segment])])
        return cls(definition.span_name(segment, own), segment, own, length)

    @property
    def number(self) -> int:
        """Its outermost index."""
        return at_depth(self.indices, 0)


@dataclass(frozen=True)
class TokenAt:
    span: str
    segment: str
    indices: tuple[int, ...]
    offset: int
    pos: int
    fields: Mapping[str, int] = field(default_factory=dict)  # tags as booleans, and attrs
    lasts: tuple[int, ...] = field(default=(), repr=False)  # the highest value of each index

    @property
    def index(self) -> int:
        """Its outermost index."""
        return at_depth(self.indices, 0)

    def read(self, name: str) -> int:
        """A field, as an expression sees it. One that the segment lacks is 0."""
        if name in (COLUMN, "pos"):
            return self.pos
        if name == "offset":
            return self.offset
        if name in INDEX_FIELDS:
            return at_depth(self.indices, INDEX_FIELDS.index(name))
        if name in LAST_FIELDS:
            return at_depth(self.lasts, LAST_FIELDS.index(name) + 1)
        return int(self.fields.get(name, 0))

    def __str__(self) -> str:
        facts = [f"token {self.pos}"]
        for name, value in self.fields.items():
            if isinstance(value, bool):
                facts.append(name if value else f"not {name}")
            else:
                facts.append(f"{name}={value}")
        return f"{self.span} ({', '.join(facts)})"


def at_depth(indices: Sequence[int], depth: int) -> int:
    return indices[depth] if depth < len(indices) else 0


def typed_fields(segment: Segment, values: Mapping[str, int]) -> dict[str, int]:
    """A token's own tags, as booleans, and its own attrs."""
    tags = {name: bool(values[name]) for name in segment.tags}
    return {**tags, **{name: int(values[name]) for name in segment.attrs}}


def value_between(expr: Expr, values: Mapping[Var, Expr], query: TokenAt, key: TokenAt) -> int:
    """An expression on two tokens. `values` has the params, index names and each `last`."""
    ends = {"query": query, "key": key}

    def value_of(var: Var) -> Expr:
        return ends[var.scope].read(var.name) if var.scope in ends else values[var]

    return int(evaluate(expr, value_of))


def clause_between(
    definition: Definition,
    values: Mapping[Var, Expr],
    query: TokenAt,
    key: TokenAt,
    kind: str | None = None,
) -> Clause | None:
    """The first clause that lets one token see the other in a kind of layer. None is any."""
    for clause in definition.clauses_given({}, kind) if kind else definition.open_clauses:
        if query.segment in clause.queries and key.segment in clause.keys:
            tests = clause.queries[query.segment], clause.keys[key.segment], clause.relation
            if all(value_between(test, values, query, key) for test in tests):
                return clause
    return None
