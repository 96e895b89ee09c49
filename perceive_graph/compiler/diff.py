"""How two specs differ in what they mean."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice, product
from math import lcm

from perceive_graph.compiler.checks.decide import decide
from perceive_graph.compiler.checks.verdicts import Result, describe_params, indented
from perceive_graph.compiler.ir.definition import (
    Block,
    Check,
    Definition,
    MaskKind,
    Segment,
    Selection,
    select_given,
)
from perceive_graph.compiler.ir.expr import Var, substitute
from perceive_graph.compiler.language.loader import read_claim
from perceive_graph.compiler.proof.flow import Flow
from perceive_graph.compiler.proof.graph import clauses_by_rule
from perceive_graph.compiler.proof.places import TokenAt
from perceive_graph.compiler.proof.samples import by_segments, smallest
from perceive_graph.compiler.proof.symbolic import SymbolicSequence, SymbolicToken
from perceive_graph.compiler.solver.solver import Term, Undecided, any_of, negated
from perceive_graph.compiler.solver.threads import in_threads, in_worker
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arguments import require_spec
from perceive_graph.compiler.support.errors import SpecError

_SMALLEST_EXAMPLES = 32  # later edges keep the first example that is found
_WORK = 120_000  # questions to the solver, times their size


@dataclass(frozen=True)
class Edge:
    """Edges from one segment to another that one spec has and the other lacks."""

    query: str
    key: str
    cause: str  # the rule that gives them, with its place
    example: tuple[TokenAt, TokenAt] | None  # None where the solver could not rule them out
    params: Mapping[str, int]

    def __str__(self) -> str:
        if self.example is None:
            return f"{self.query} sees {self.key}, possibly, by {self.cause}"
        at = f" with {describe_params(self.params)}" if self.params else ""
        query, key = self.example
        return f"{self.query} sees {self.key} by {self.cause}\n    such as {query} to {key}{at}"


@dataclass(frozen=True)
class ChangedVerdict:
    """A claim that only one spec makes, or whose verdict or listing changed."""

    name: str
    old: Result | None  # None where the claim has no meaning in that spec
    new: Result | None
    note: str = ""

    def __str__(self) -> str:
        old, new = ("absent" if each is None else each.verdict for each in (self.old, self.new))
        detail = [] if self.new is None else indented(self.new.detail)
        return "\n".join([f"{self.name}: {old} -> {new}{self.note}", *detail])


@dataclass(frozen=True)
class Difference:
    gained: tuple[Edge, ...]
    lost: tuple[Edge, ...]
    verdicts: tuple[ChangedVerdict, ...]
    settings: tuple[str, ...]  # changes to params and layout, which decide what sequences exist

    def __bool__(self) -> bool:
        return bool(self.gained or self.lost or self.verdicts or self.settings)

    def __str__(self) -> str:
        parts = [("~", self.settings), ("+", self.gained), ("-", self.lost), ("!", self.verdicts)]
        lines = [f"{sign} {entry}" for sign, entries in parts for entry in entries]
        return "\n".join(lines) or "the two specs mean the same"


def diff(old: Spec, new: Spec) -> Difference:
    """How the meaning changes from the spec `old` to the spec `new`.

    The result has the edges `gained` and `lost` in any sequence at any open params, the `verdicts`
    that changed, and the `settings` that did. It is false if there are none.

    >>> new = pg.loads("{extends: perceive_deliberate, rules: [answer sees look]}")
    >>> [(edge.query, edge.key) for edge in pg.diff(pg.load("perceive_deliberate"), new).gained]
    [('answer', 'look')]
    """
    require_spec(old, "old")
    require_spec(new, "new")
    gained, lost = in_threads(lambda specs: _only_in(*specs), [(new, old), (old, new)])
    verdicts = in_worker(lambda: tuple(_verdicts(old, new)))
    return Difference(gained, lost, verdicts, tuple(_settings(old, new)))


def _only_in(spec: Spec, other: Spec) -> tuple[Edge, ...]:
    """Over the sequences that `spec` admits. The other's own params stay at their values."""
    definition = spec.definition
    theirs = {n: v for n, v in other.params.items() if n in other.fixed or n not in spec.params}
    sequence = SymbolicSequence(definition, spec.fixed)
    query, key = sequence.some_token(), sequence.some_token()

    def causes(source: Definition, params: Mapping[str, int], kind: MaskKind) -> dict[str, Term]:
        """What gives edges in a kind of mask, each with the fact that it joins the two tokens."""
        found = {"its self edges": query.same(key)} if source.self_edges else {}
        for rule, clauses in clauses_by_rule(source.clauses_given(params, *kind)).items():
            cause = f"'{rule.text}' at {rule.place.file}:{rule.place.line}"
            found[cause] = any_of([found.get(cause, "false"), sequence.sees(clauses, query, key)])
        return found

    edges: list[Edge] = []
    questions = _WORK // (max(len(definition.segments), 32) + len(other.definition.clauses) // 4)
    pairs = _kind_pairs(definition, other.definition)
    for mine, their_kind in pairs:
        they_have = dict.fromkeys(causes(other.definition, theirs, their_kind).values())
        named = MaskKind(mine.layer or their_kind.layer, mine.head or their_kind.head)
        where = f" in {named}" if len(pairs) > 1 else ""
        with sequence.assuming(*map(negated, they_have)):
            for cause, joins in causes(definition, spec.fixed, mine).items():
                if joins in they_have:
                    continue
                with sequence.assuming(joins):
                    found = _edges(sequence, query, key, cause + where, len(edges), questions)
                edges += found
                questions -= 1 + len(found)
                if questions <= 0:
                    return (*edges, _unknown("rules that were too many to compare"))
    return tuple(edges)


def _edges(
    sequence: SymbolicSequence,
    query: SymbolicToken,
    key: SymbolicToken,
    cause: str,
    listed: int,
    most: int,
) -> list[Edge]:
    """An edge for each pair of segments, up to `most`. `listed` counts the edges found earlier."""
    ids = sequence.definition.segment_ids
    edges: dict[tuple[int, int], Edge] = {}
    try:
        with closing(by_segments(sequence, query, key)) as solutions:
            for found in islice(solutions, most):
                if listed + len(edges) < _SMALLEST_EXAMPLES:
                    with suppress(Undecided):
                        found = smallest(sequence) or found
                seer, seen = found.tokens[query], found.tokens[key]
                edge = Edge(seer.segment, seen.segment, cause, (seer, seen), found.instance.params)
                edges[ids[edge.query], ids[edge.key]] = edge
    except Undecided:
        edges[len(ids), 0] = _unknown(cause)  # it sorts last
    return [edges[pair] for pair in sorted(edges)]


def _unknown(cause: str) -> Edge:
    """Edges that could not be ruled out count as a difference."""
    return Edge("some token", "another", cause, None, {})


def _kind_pairs(mine: Definition, theirs: Definition) -> list[tuple[MaskKind, MaskKind]]:
    """The kinds of mask that the two specs give to one and the same head of one layer."""
    depths = [each.depth for each in (mine, theirs) if each.depth]
    layers = _aligned(mine.layers, theirs.layers, min(depths, default=None))
    return [
        (MaskKind(my_layer, my_head), MaskKind(their_layer, their_head))
        for (my_layer, their_layer), (my_head, their_head) in product(
            layers, _aligned(mine.heads, theirs.heads)
        )
    ]


def _aligned(
    mine: Sequence[str], theirs: Sequence[str], length: int | None = None
) -> list[tuple[str | None, ...]]:
    """The pairs of kinds that two repeating patterns have at one place, up to `length`."""
    patterns: list[Sequence[str | None]] = [mine or [None], theirs or [None]]
    places = range(length or lcm(*map(len, patterns)))
    return list(dict.fromkeys(tuple(each[n % len(each)] for each in patterns) for n in places))


def _verdicts(old: Spec, new: Spec) -> Iterator[ChangedVerdict]:
    before, after = (dict(spec.check(warnings=False)) for spec in (old, new))
    for name, result in after.items():
        twins = [n for n in before if meaning(before[n].check) == meaning(result.check)]
        if twins:
            earlier = before.pop(name if name in twins else twins[0])
            if earlier.verdict != result.verdict:
                yield ChangedVerdict(name, earlier, result)
            was, now = _listings(earlier.check), _listings(result.check)
            for key in sorted(was ^ now):
                when = "now" if key in now else "no longer"
                yield ChangedVerdict(name, earlier, result, f" ({when} listed under '{key}')")
        else:
            listed = "".join(f", listed under '{key}'" for key in sorted(_listings(result.check)))
            yield ChangedVerdict(
                name, _verdict_in(old, result.check), result, f" (a new claim{listed})"
            )
    for name, result in before.items():
        yield ChangedVerdict(name, result, _verdict_in(new, result.check), " (no longer claimed)")


def _listings(check: Check) -> set[str]:
    listed = {"unproved": check.may_stay_unproved, "breaks": check.broken_on_purpose}
    return {key for key, is_listed in listed.items() if is_listed}


def meaning(check: Check, everything: Selection | None = None) -> tuple[object, ...]:
    """What a check claims, whatever its wording. A selection of `everything` counts as `all`."""

    def selected(selection: Selection | None) -> object:
        if selection is None:
            return None
        return (
            "all" if selection == everything else sorted(select_given(selection, numbered).items())
        )

    # Index names are numbered, since to rename one changes nothing.
    numbered = {var: Var("check", str(number)) for number, var in enumerate(check.indices)}
    tests = check.where, check.condition, check.within
    return (
        check.claim,
        check.every,
        [selected(each) for each in (check.sources, check.targets, check.via)],
        [None if each is None else substitute(each, numbered) for each in tests],
    )


def _verdict_in(spec: Spec, check: Check) -> Result | None:
    try:
        foreign = read_claim(spec.definition, check.text, check.name)
    except SpecError:
        return None
    return decide(Flow(spec.definition, spec.fixed), foreign)


def _settings(old: Spec, new: Spec) -> Iterator[str]:
    before, after = _aspects(old), _aspects(new)
    for subject in {**before, **after}:
        if subject not in before or subject not in after:
            yield f"{subject} {'added' if subject in after else 'removed'}"
            continue
        for aspect, value in after[subject].items():
            earlier = before[subject][aspect]
            if earlier != value:
                plain = all(isinstance(each, int | str) for each in (earlier, value))
                change = f"{earlier} -> {value}".lower() if plain else "changed"
                yield f"{subject}: {aspect} {change}"


def _aspects(spec: Spec) -> dict[str, dict[str, object]]:
    definition = spec.definition
    found: dict[str, dict[str, object]] = {}
    for name, param in definition.params.items():
        found[f"param {name}"] = {
            "value": spec.params[name],
            "range": (param.minimum, param.maximum),
        }
    for name, segment in definition.segments.items():
        counts = [block.count for block in definition.blocks_around[name]] or [1]
        found[f"segment {name}"] = {
            "count": counts[0] if len(counts) == 1 else counts,
            "length": (segment.min_length, segment.max_length),
            "generated": segment.generated,
            "tags and attrs": (set(segment.tags), set(segment.attrs)),
            "facts": (set(segment.facts), segment.tree),
            "positions": (segment.positions, segment.advances, segment.together),
        }
    found["layout"] = {"order": list(map(_order, definition.layout))}
    found["layers"] = {"depth": definition.depth or "any"}
    return found


def _order(part: Segment | Block) -> object:
    if isinstance(part, Segment):
        return part.name
    return part.is_lone, frozenset(tuple(map(_order, unit)) for unit in part.units)
