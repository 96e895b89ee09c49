"""A spec once its text is resolved: params, layout, clauses and checks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from perceive_graph.compiler.ir.expr import Expr, Var, make, substitute, variables
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import Place, SpecError, unknown

Selection: TypeAlias = Mapping[str, Expr]
"""For each segment that a selector touches, the condition that its tokens must meet."""


def index_field(depth: int) -> str:
    """The field that counts the rounds at one depth. It is 0 where a segment has no such block."""
    return f"index[{depth}]" if depth else "index"


def last_field(depth: int) -> str:
    """The highest value that an inner index takes within the token's own outer round."""
    return f"last[{depth}]"


def is_built_in(field: str) -> bool:
    return field in BUILT_IN_FIELDS or field in INDEX_FIELDS


INDEX_FIELDS = tuple(map(index_field, range(limits.NESTING)))
LAST_FIELDS = tuple(map(last_field, range(1, limits.NESTING)))
BUILT_IN_FIELDS = ("index", "pos", "offset")
# A token's place in its row, padding included. No spec can name it, so no attr can clash with it.
COLUMN = "<column>"
START = Var("span", "start")  # in a position formula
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


class Fact(NamedTuple):
    """What holds for one tag or attr of a segment. `ir/facts.py` spells out the meaning."""

    field: str
    minimum: Expr | None = None
    maximum: Expr | None = None
    per_span: bool = False
    rising: bool = False


class Tree(NamedTuple):
    """The fields that make tokens a forest: an ancestor enters no later and exits no sooner."""

    enter: str  # an attr, `pos` or `index`
    exit: str
    depth: str | None = None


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
    together: bool = False  # whether its spans share a start where they follow one another
    facts: tuple[Fact, ...] = ()
    tree: Tree | None = None

    @property
    def fields(self) -> tuple[str, ...]:
        return self.tags + self.attrs

    @property
    def conditions(self) -> list[Expr]:
        """What the params must meet for its length and its facts to make sense."""
        ranges = [(0, self.min_length), (self.min_length, self.max_length)]
        bounds = [(fact.minimum, fact.maximum) for fact in self.facts]
        return [
            make("<=", low, high)
            for low, high in (*ranges, *bounds)
            if low is not None and high is not None
        ]

    def given(self, values: Mapping[Var, Expr]) -> "Segment":
        positions = self.positions
        if not isinstance(positions, str):
            positions = tuple(substitute(axis, values) for axis in positions)
        facts = tuple(
            fact._replace(
                minimum=_given(fact.minimum, values), maximum=_given(fact.maximum, values)
            )
            for fact in self.facts
        )
        return replace(
            self,
            min_length=substitute(self.min_length, values),
            max_length=_given(self.max_length, values),
            positions=positions,
            facts=facts,
        )


@dataclass(frozen=True)
class Block:
    """A number of rounds, each of which is one of its units, whole.

    A `repeat` has one unit, and a `mix` one for each entry. A unit holds segments and further
    blocks. A segment at the top of the layout is a lone block of a single round.
    """

    units: tuple[tuple["Segment | Block", ...], ...]
    count: Expr | None  # None: any number
    place: Place
    is_lone: bool = False  # then its span is named without an index

    @cached_property
    def parts(self) -> tuple["Segment | Block", ...]:
        return tuple(part for unit in self.units for part in unit)

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        return tuple(segment for segment, _ in self.paths())

    @cached_property
    def blocks(self) -> tuple["Block", ...]:
        """This block and all those inside it, outer ones first."""
        inner = (part for part in self.parts if isinstance(part, Block))
        return (self, *(block for part in inner for block in part.blocks))

    @property
    def conditions(self) -> list[Expr]:
        """What the params must meet for the counts, lengths and facts in it to make sense."""
        own = make(">=", self.count or 0, 0)
        return [own, *(test for part in self.parts for test in part.conditions)]

    def unit_of(self, segment: str) -> int:
        """The number of the unit that holds a segment."""
        return next(n for n, unit in enumerate(self.units) if segment in segments_in(unit))

    def paths(self) -> Iterator[tuple[Segment, tuple["Block", ...]]]:
        """Each segment, with the repeats and mixes around it from this one inwards."""
        own = () if self.is_lone else (self,)
        for part in self.parts:
            if isinstance(part, Segment):
                yield part, own
            else:
                yield from ((segment, own + inner) for segment, inner in part.paths())

    def given(self, values: Mapping[Var, Expr]) -> "Block":
        units = tuple(tuple(part.given(values) for part in unit) for unit in self.units)
        return replace(self, units=units, count=_given(self.count, values))

    def with_segments(self, change: Callable[[Segment], Segment]) -> "Block":
        def changed(part: Segment | Block) -> Segment | Block:
            return change(part) if isinstance(part, Segment) else part.with_segments(change)

        return replace(self, units=tuple(tuple(map(changed, unit)) for unit in self.units))


class MaskKind(NamedTuple):
    """One of a spec's masks. A part is None where the spec has no such kinds."""

    layer: str | None = None
    head: str | None = None

    def __str__(self) -> str:
        named = (self.layer, "layers"), (self.head, "heads")
        return ", ".join(f"{kind} {what}" for kind, what in named if kind)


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
    every: bool = False  # whether `reaches` asks for each target, and not just for one
    broken_on_purpose: bool = False  # whether the file lists it under `breaks`

    @property
    def tests(self) -> list[Expr]:
        selected = [*self.sources.values(), *self.targets.values(), *(self.via or {}).values()]
        return [*selected, self.where, self.condition]

    @property
    def indices(self) -> tuple[Var, ...]:
        """Its index names, such as `i`. The claim is for all values of each, from 0."""
        return tuple(v for v in variables(*self.tests, self.within or 0) if v.scope == "check")

    @property
    def reads_open_last(self) -> bool:
        """Whether it uses `last` of a count that params do not fix."""
        return any(v.scope == "last" or v.name in LAST_FIELDS for v in variables(*self.tests))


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
    depth: int | None = None  # the number of layers, if `layers` is the whole stack
    heads: tuple[str, ...] = ()  # the kind of each query head, in a pattern that repeats
    written: str = ""  # its keys as JSON, with `extends` and `drop` applied

    @cached_property
    def segments(self) -> dict[str, Segment]:
        return segments_in(self.layout)

    @cached_property
    def segment_ids(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.segments)}

    @cached_property
    def generated(self) -> tuple[str, ...]:
        """The names of the generated segments."""
        return tuple(name for name, segment in self.segments.items() if segment.generated)

    @cached_property
    def block_of(self) -> dict[str, Block]:
        """The item at the top of the layout that holds each segment."""
        return {segment.name: block for block in self.layout for segment in block.segments}

    @cached_property
    def blocks_around(self) -> dict[str, tuple[Block, ...]]:
        return blocks_around(self.layout)

    @cached_property
    def nesting(self) -> int:
        """How many indices a token has."""
        return max(1, *map(len, self.blocks_around.values()))

    @cached_property
    def layer_kinds(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.layers))

    @cached_property
    def head_kinds(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.heads))

    @property
    def layer_kinds_or_none(self) -> tuple[str | None, ...]:
        return self.layer_kinds or (None,)

    @cached_property
    def kinds(self) -> tuple[MaskKind, ...]:
        """One entry for each of the spec's masks."""
        return tuple(self.kind_counts)

    @cached_property
    def kind_counts(self) -> dict[MaskKind, int]:
        """How often each mask occurs in the patterns of layers and heads."""
        layers, heads = (Counter(pattern or (None,)) for pattern in (self.layers, self.heads))
        return {
            MaskKind(layer, head): layers[layer] * heads[head] for layer in layers for head in heads
        }

    @cached_property
    def tags(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(tag for each in self.segments.values() for tag in each.tags))

    @cached_property
    def attrs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(attr for each in self.segments.values() for attr in each.attrs))

    @cached_property
    def open_clauses(self) -> list[Clause]:
        return self.clauses_in_any_layer({})

    def span_name(self, segment: str, index: int | Sequence[int]) -> str:
        indices = index if isinstance(index, Sequence) else [index]
        shown = ", ".join(map(str, indices[: len(self.blocks_around[segment])]))
        return f"{segment}[{shown}]" if shown else segment

    def kinds_like(self, chosen: MaskKind) -> list[MaskKind]:
        """The masks of a kind of layer and a kind of head, where None stands for any."""
        return [
            kind
            for kind in self.kinds
            if chosen.layer in (None, kind.layer) and chosen.head in (None, kind.head)
        ]

    def require_layer(self, kind: str | None, error: type[ValueError] = SpecError) -> None:
        if kind is not None and kind not in self.layer_kinds:
            raise error(unknown("kind of layer", kind, self.layer_kinds))

    def require_head(self, kind: str | None, error: type[ValueError] = SpecError) -> None:
        if kind is not None and kind not in self.head_kinds:
            raise error(unknown("kind of head", kind, self.head_kinds))

    def require_depth(self, count: int, error: type[ValueError] = SpecError) -> None:
        if self.depth not in (None, count):
            raise error(f"{self.name} is for a stack of exactly {self.depth} layers, not {count}")

    def kind_of_layer(self, number: int, error: type[ValueError] = SpecError) -> str | None:
        if number < 0:
            raise error(f"layers count from 0, so there is no layer {number}")
        if self.depth is not None and number >= self.depth:
            raise error(f"{self.name} has exactly {self.depth} layers, so no layer {number}")
        return self.layers[number % len(self.layers)] if self.layers else None

    def kinds_of_heads(
        self, count: int, error: type[ValueError] = SpecError
    ) -> tuple[str | None, ...]:
        """The kind of each of `count` query heads. Proofs lean on there being some of each."""
        pattern = self.heads or (None,)
        for kind in self.head_kinds:
            if (needed := self.heads.index(kind) + 1) > count:
                raise error(
                    f"{count} head(s) leave none of the kind '{kind}', "
                    f"which takes at least {needed} in the pattern of {self.name}"
                )
        return tuple(pattern[head % len(pattern)] for head in range(count))

    def clauses_given(
        self, params: Mapping[str, int], layer: str | None, head: str | None = None
    ) -> list[Clause]:
        """The clauses that some params leave in force in a kind of layer and a kind of head.

        With no `head` they are those of any head. That is how information flows, and no mask.
        """
        if head is None and self.heads:
            return _merged(self.clauses_given(params, layer, kind) for kind in self.head_kinds)
        values = param_values(params)
        values |= {Var("layer", kind): int(kind == layer) for kind in self.layer_kinds}
        values |= {Var("head", kind): int(kind == head) for kind in self.head_kinds}
        clauses = (clause.given(values) for clause in self.clauses)
        return [clause for clause in clauses if clause.queries and clause.keys]

    def clauses_in_any_layer(self, params: Mapping[str, int]) -> list[Clause]:
        return _merged(self.clauses_given(params, kind) for kind in self.layer_kinds_or_none)

    def layout_given(self, values: Mapping[Var, Expr]) -> tuple[Block, ...]:
        return tuple(block.given(values) for block in self.layout)


def segments_in(parts: Iterable[Segment | Block]) -> dict[str, Segment]:
    """By name and in order, with those of inner blocks."""
    inside = (part.segments if isinstance(part, Block) else [part] for part in parts)
    return {segment.name: segment for segments in inside for segment in segments}


def blocks_around(layout: Iterable[Block]) -> dict[str, tuple[Block, ...]]:
    """The repeats and mixes around each segment, outermost first."""
    return {segment.name: path for block in layout for segment, path in block.paths()}


def _merged(lists: Iterable[list[Clause]]) -> list[Clause]:
    first, *others = lists
    for clauses in others:
        first += [clause for clause in clauses if clause not in first]
    return first


def _given(expr: Expr | None, values: Mapping[Var, Expr]) -> Expr | None:
    return None if expr is None else substitute(expr, values)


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
