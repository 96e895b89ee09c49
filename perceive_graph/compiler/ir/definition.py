"""A spec once its text is resolved: params, layout, clauses and checks."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from perceive_graph.compiler.ir.expr import CHECK_INDEX, Expr, Var, make, substitute, variables
from perceive_graph.compiler.support.errors import Place, SpecError, unknown

Selection: TypeAlias = Mapping[str, Expr]
"""For each segment that a selector touches, the condition that its tokens must meet."""

BUILT_IN_FIELDS = ("index", "pos", "offset")
# A token's place in its row, padding included. No spec can name it, so no attr can clash with it.
COLUMN = "<column>"
IN_ORDER = make("<=", Var("key", "pos"), Var("query", "pos"))
LATER = make("not", IN_ORDER)


@dataclass(frozen=True)
class Param:
    name: str
    default: int
    minimum: Expr
    maximum: Expr | None
    place: Place

    @property
    def is_flag(self) -> bool:
        return isinstance(self.default, bool)


@dataclass(frozen=True)
class Segment:
    name: str
    place: Place
    min_length: Expr = 0
    max_length: Expr | None = None
    generated: bool = False
    tags: tuple[str, ...] = ()
    attrs: tuple[str, ...] = ()
    positions: Literal["count", "slots", "given"] | tuple[Expr, ...] = "count"  # a formula per axis
    advances: bool = True  # whether later spans count on from this one's position ids

    @property
    def fields(self) -> tuple[str, ...]:
        return self.tags + self.attrs


@dataclass(frozen=True)
class Block:
    """One item of the layout: a number of rounds, each of which is one of its units, whole.

    A `repeat` has one unit, and a `mix` one for each segment. A lone segment is a single round.
    """

    units: tuple[tuple[Segment, ...], ...]
    count: Expr | None  # None: any number
    place: Place
    is_lone: bool = False  # then its span is named without an index

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        return tuple(segment for unit in self.units for segment in unit)

    @property
    def conditions(self) -> list[Expr]:
        """What the params must meet for the block's count and lengths to make sense."""
        found = [make(">=", self.count or 0, 0)]
        for segment in self.segments:
            found.append(make(">=", segment.min_length, 0))
            if segment.max_length is not None:
                found.append(make("<=", segment.min_length, segment.max_length))
        return found

    def with_segments(self, change: Callable[[Segment], Segment]) -> "Block":
        return replace(self, units=tuple(tuple(map(change, unit)) for unit in self.units))


class Comparison(NamedTuple):
    """`key op query`, where each side reads one token only. The op is never `!=`."""

    key: Expr
    op: str
    query: Expr


CAUSALLY = Comparison(Var("key", COLUMN), "<=", Var("query", COLUMN))
"""Between valid tokens this is `IN_ORDER`. Columns also keep a padding query from looking ahead."""


@dataclass(frozen=True)
class Rule:
    text: str
    place: Place


@dataclass(frozen=True)
class Clause:
    """Part of a rule: these queries see these valid keys, where all comparisons hold."""

    rule: Rule
    queries: Selection
    keys: Selection
    comparisons: tuple[Comparison, ...]

    @property
    def causal(self) -> bool:
        return CAUSALLY in self.comparisons

    @property
    def relation(self) -> Expr:
        return make("all", *(make(op, key, query) for key, op, query in self.comparisons))

    @property
    def exprs(self) -> list[Expr]:
        return [*self.queries.values(), *self.keys.values(), self.relation]

    def joins(self, queries: Iterable[str], keys: Iterable[str]) -> bool:
        """Whether it can give an edge from one of these segments to one of those."""
        return not (self.queries.keys().isdisjoint(queries) or self.keys.keys().isdisjoint(keys))

    def given(self, values: Mapping[Var, Expr]) -> "Clause":
        comparisons = tuple(
            Comparison(substitute(key, values), op, substitute(query, values))
            for key, op, query in self.comparisons
        )
        queries, keys = select_given(self.queries, values), select_given(self.keys, values)
        return Clause(self.rule, queries, keys, comparisons)


@dataclass(frozen=True)
class Check:
    """A claim about chains from a `query` token in `sources` to a `key` token in `targets`."""

    name: str
    text: str
    place: Place
    claim: Literal["never sees", "never reaches", "reaches"]
    sources: Selection
    targets: Selection
    via: Selection | None = None  # its conditions read the inner token as `key`
    where: Expr = True  # between the two ends; it includes `later`
    condition: Expr = True
    within: Expr | None = None
    sampling: bool = False  # whether chains also follow sampling
    may_stay_unproved: bool = False  # whether the file lists it under `unproved`

    @property
    def tests(self) -> list[Expr]:
        selected = [*self.sources.values(), *self.targets.values(), *(self.via or {}).values()]
        return [*selected, self.where, self.condition]

    @property
    def uses_index(self) -> bool:
        return CHECK_INDEX in variables(*self.tests, self.within or 0)


@dataclass(frozen=True, eq=False)
class Definition:
    """Everything that a spec says, with its params still open."""

    name: str
    file: str
    doc: str
    params: Mapping[str, Param]
    layout: tuple[Block, ...]
    groups: Mapping[str, Selection]  # their conditions read the token as `key`
    layers: tuple[str, ...]  # the kind of each layer, in a pattern that repeats; often empty
    rules: tuple[Rule, ...]
    clauses: tuple[Clause, ...]
    self_edges: bool
    checks: tuple[Check, ...]
    files: tuple[Path, ...] = ()  # all that were read for it: those that it extends, and its own

    @cached_property
    def segments(self) -> dict[str, Segment]:
        return {segment.name: segment for block in self.layout for segment in block.segments}

    @cached_property
    def segment_ids(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.segments)}

    @cached_property
    def block_of(self) -> dict[str, Block]:
        return {segment.name: block for block in self.layout for segment in block.segments}

    @cached_property
    def layer_kinds(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.layers))

    @property
    def mask_kinds(self) -> tuple[str | None, ...]:
        """One entry for each of the spec's masks: the kinds of layer, or None if it has none."""
        return self.layer_kinds or (None,)

    @cached_property
    def tags(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(tag for each in self.segments.values() for tag in each.tags))

    @cached_property
    def attrs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(attr for each in self.segments.values() for attr in each.attrs))

    @cached_property
    def open_clauses(self) -> list[Clause]:
        return self.clauses_in_any_layer({})

    def span_name(self, segment: str, index: int) -> str:
        return segment if self.block_of[segment].is_lone else f"{segment}[{index}]"

    def require_layer(self, kind: str | None, error: type[ValueError] = SpecError) -> None:
        if kind is not None and kind not in self.layer_kinds:
            raise error(unknown("kind of layer", kind, self.layer_kinds))

    def clauses_given(self, params: Mapping[str, int], layer: str | None) -> list[Clause]:
        """The clauses that some params and a kind of layer leave in force."""
        flags = {Var("layer", kind): int(kind == layer) for kind in self.layer_kinds}
        clauses = (clause.given(param_values(params) | flags) for clause in self.clauses)
        return [clause for clause in clauses if clause.queries and clause.keys]

    def clauses_in_any_layer(self, params: Mapping[str, int]) -> list[Clause]:
        first, *others = (self.clauses_given(params, kind) for kind in self.mask_kinds)
        for clauses in others:
            first += [clause for clause in clauses if clause not in first]
        return first

    def layout_given(self, values: Mapping[Var, Expr]) -> tuple[Block, ...]:
        def fix(expr: Expr | None) -> Expr | None:
            return None if expr is None else substitute(expr, values)

        def fix_segment(segment: Segment) -> Segment:
            mode = segment.positions
            return replace(
                segment,
                min_length=substitute(segment.min_length, values),
                max_length=fix(segment.max_length),
                positions=mode
                if isinstance(mode, str)
                else tuple(substitute(axis, values) for axis in mode),
            )

        return tuple(
            replace(block.with_segments(fix_segment), count=fix(block.count))
            for block in self.layout
        )


def param_values(params: Mapping[str, int]) -> dict[Var, Expr]:
    return {Var("param", name): int(value) for name, value in params.items()}


def select_given(selection: Selection, values: Mapping[Var, Expr]) -> Selection:
    return narrowed({name: substitute(test, values) for name, test in selection.items()})


def narrowed(selection: Selection, *tests: Expr) -> Selection:
    """The selection under further conditions, less the segments that cannot meet them."""
    joined = {name: make("all", own, *tests) for name, own in selection.items()}
    return {name: test for name, test in joined.items() if test is not False}


def as_side(selection: Selection, side: str) -> Selection:
    """A selection that reads its token as `key`, reworded to read it as `side`."""
    fields = [var for var in variables(*selection.values()) if var.scope == "key"]
    return select_given(selection, {var: Var(side, var.name) for var in fields})
