"""What a layout says about the order, number and lengths of spans, as facts for the solver.

A span is a segment's number `s` and an index for each depth, 0 where the segment has no block.
Its `len` and `start` are unknown functions. The facts here are true of every sequence that the
layout admits; that is all that proofs need. They also leave nothing out, so each solution
describes a real sequence.

A block stands once in each round around it, and each such place is a *visit* to the block. Visits
and rounds are numbered through the whole document. So a flat layout has one visit to each block,
and an inner block of open count needs one more unknown: how many rounds a unit has in its first n
visits.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from perceive_graph.compiler.ir.expr import Expr
from perceive_graph.compiler.proof.nesting import Nesting, Unit
from perceive_graph.compiler.solver.solver import Solver, Term, all_of, any_of, by_case, sum_of

TOTAL = "total"
# `X-before` adds up X over the spans before a span, and `X-of` is its own X. `least` is a span's
# least length and `most` its greatest, and `open` counts the spans that have no greatest.
# {a} and {b} are two spans, and {A} and {B} declare them. That spans do not overlap follows from
# the rest, but only through products, so it is stated too.
_FACTS = """
(define-fun spare ({A}) Int (- (start {a}) (least-before {a})))
(define-fun unused ({A}) Int (- (most-before {a}) (start {a})))
(define-fun room-after ({A} (spare-then Int) (unused-then Int) (open-then Int)) Bool
  (and (<= (+ (spare {a}) (- (len {a}) (least-of s))) spare-then)
       (=> (= open-then (+ (open-before {a}) (open-of s)))
           (<= (+ (unused {a}) (- (most-of s) (len {a}))) unused-then))))
(define-fun span-facts ({A}) Bool
  (and (visit-counts {a})
       (=> (is-span {a})
           (and (>= (len {a}) (least-of s))
                (=> (= (open-of s) 0) (<= (len {a}) (most-of s)))
                (<= 0 (start {a}) (+ (start {a}) (len {a})) total)
                (>= (spare {a}) 0)
                (=> (= (open-before {a}) 0) (>= (unused {a}) 0))
                (room-after {a} (- total least-in-all) (- most-in-all total) open-in-all)
                (mix-counts {a})))))
(define-fun follows ({A} {B}) Bool
  (and (may-precede {a} {b})
       (<= (+ (start {a}) (len {a})) (start {b}))
       (room-after {a} (spare {b}) (unused {b}) (open-before {b}))
       (mix-order {a} {b})))
(define-fun pair-facts ({A} {B}) Bool
  (and (visit-order {a} {b})
       (visit-order {b} {a})
       (=> (and (is-span {a}) (is-span {b}))
           (or (same-span {a} {b}) (follows {a} {b}) (follows {b} {a})))))
(assert (and (>= total least-in-all) (=> (= open-in-all 0) (<= total most-in-all))))
"""


class Geometry:
    """States the layout's facts, and has the terms that speak of its counts."""

    def __init__(self, solver: Solver, nesting: Nesting, number: Callable[[Expr], Term]) -> None:
        self.solver, self.nesting, self._number = solver, nesting, number
        self._a = ["s", *(f"j{depth}" for depth in range(nesting.depth))]
        self._b = ["t", *(f"k{depth}" for depth in range(nesting.depth))]
        self._names = {
            "a": " ".join(self._a),
            "b": " ".join(self._b),
            "A": " ".join(f"({name} Int)" for name in self._a),
            "B": " ".join(f"({name} Int)" for name in self._b),
        }
        self._counts: dict[Unit, Term] = {}  # of the units that have as many rounds in each visit
        self._visits: dict[Unit, Term] = {}  # to each unit's block, in the whole document
        self.spans: dict[str, Term] = {}  # of each segment, in the whole document
        self._declare_unknowns()
        self._declare_spans()
        self._declare_rounds()
        self._declare_visits()
        segments = nesting.segments
        self._declare_sum("least", [number(each.min_length) for each in segments])
        self._declare_sum("most", [number(each.max_length or 0) for each in segments])
        self._declare_sum("open", ["1" if each.max_length is None else "0" for each in segments])
        self._declare_order()
        self._declare_mixes()
        solver.state(_FACTS.format(**self._names))

    @property
    def size(self) -> Term:
        """The document's spans, and those of its rounds that need not have one."""
        hollow = [unit for unit in self.nesting.units if not unit.own_segments]
        rounds = (self.rounds(unit, self._visits[unit]) for unit in hollow)
        return sum_of([*self.spans.values(), *rounds])

    def rounds(self, unit: Unit, visits: Term) -> Term:
        """How many rounds a unit has in the first so many visits to its block."""
        if visits == "0":
            return "0"
        if unit.is_open_inside:
            return f"(rounds-{unit.number} {visits})"
        return self._counts[unit] if visits == "1" else f"(* {self._counts[unit]} {visits})"

    def count(self, unit: Unit, indices: Sequence[Term]) -> Term:
        """How many rounds a unit has in the visit that these outer indices name."""
        if unit in self._counts:
            return self._counts[unit]
        visit = "0"
        for outer, index in zip(unit.around, indices, strict=False):
            visit = f"(+ {self.rounds(outer, visit)} {index})"
        return f"(- {self.rounds(unit, f'(+ {visit} 1)')} {self.rounds(unit, visit)})"

    def known_visits(self, unit: Unit, spans: Sequence[Term]) -> list[Term]:
        """The numbers of visits for which the facts about these spans fix a unit's `rounds`."""
        if not unit.is_open_inside:
            return ["0", self._visits[unit]]
        ends = (f"({visits} {span})" for span in spans for visits in _visits_at(unit))
        return ["0", self._visits[unit], *ends]

    def _define(self, name: str, sort: str, body: Term, spans: str = "A") -> None:
        arguments = " ".join(self._names[span] for span in spans)
        self.solver.state(f"(define-fun {name} ({arguments}) {sort} {body})")

    def _declare_unknowns(self) -> None:
        solver, number = self.solver, self._number
        solver.state("(declare-const total Int)")
        for name in "len", "start":
            solver.declare(name, len(self._a))
        for unit in self.nesting.units:
            if unit.is_open_inside:
                solver.declare(f"rounds-{unit.number}", 1)
            else:
                self._counts[unit] = solver.fresh() if unit.count is None else number(unit.count)
                solver.assume(f"(>= {self._counts[unit]} 0)")
            self._visits[unit] = "1"
            if unit.around:
                outer = unit.around[-1]
                self._visits[unit] = self.rounds(outer, self._visits[outer])
        for segment, (*_, unit) in zip(self.nesting.segments, self.nesting.paths, strict=True):
            self.spans[segment.name] = self.rounds(unit, self._visits[unit])

    def _declare_spans(self) -> None:
        paths, (_, *indices) = self.nesting.paths, self._a
        in_range = [f"(<= 0 s {len(paths) - 1})"]
        for depth, index in enumerate(indices):
            counts = [self.count(p[depth], indices) if depth < len(p) else "1" for p in paths]
            self._define(f"last-{depth}", "Int", f"(- {by_case('s', counts)} 1)")
            in_range.append(f"(<= 0 {index} (last-{depth} {self._names['a']}))")
            # A unit goes by its first segment.
            members = (p[depth].segments if depth < len(p) else () for p in paths)
            unit = by_case("s", [str(own[0]) if len(own) > 1 else "s" for own in members])
            self.solver.state(f"(define-fun unit-{depth} ((s Int)) Int {unit})")
            self.solver.declare(f"mixed-{depth}", depth + 3)
            own_round = " ".join([f"(unit-{depth} s)", *indices[: depth + 1]])
            self.solver.state(
                f"(define-fun mixed-before-{depth} ((other Int) {self._names['A']}) Int"
                f" (mixed-{depth} other {own_round}))"
            )
        self._define("is-span", "Bool", all_of(in_range))
        self._define("same-span", "Bool", _equal(self._a, self._b), "AB")

    def _declare_rounds(self) -> None:
        """`rounds-before-N` counts a unit's rounds that are over when a span begins."""
        a, (_, *indices) = self._names["a"], self._a
        for unit in (unit for unit in self.nesting.units if not unit.is_lone):
            inside = _within(unit.block_segments, "s")
            own = mixed_before(unit, a) if unit.is_mixed else indices[unit.depth]
            in_this_visit = f"(ite {inside} {own} 0)"
            # Whether the span follows the unit's block, in one round of what is around both.
            outer_rounds, is_past = "0", f"(> s {unit.block_segments[-1]})"
            if unit.around:
                outer_rounds = f"(rounds-before-{unit.around[-1].number} {a})"
                is_past = f"(and {is_past} (<= s {unit.around[-1].segments[-1]}))"
            if unit.is_open_inside:
                ended, begun = _visits_at(unit)
                self._define(ended, "Int", f"(+ {outer_rounds} (ite {is_past} 1 0))")
                self._define(begun, "Int", f"(+ ({ended} {a}) (ite {inside} 1 0))")
                parts = self.rounds(unit, f"({ended} {a})"), in_this_visit
            else:
                in_this_round = f"(ite {is_past} {self._counts[unit]} {in_this_visit})"
                parts = self.rounds(unit, outer_rounds), in_this_round
            self._define(f"rounds-before-{unit.number}", "Int", sum_of(parts))

    def _declare_visits(self) -> None:
        """`rounds` never falls, which is stated for the visits next to each span.

        That holds of addresses that are no spans too, as `rounds` can be so for every integer.
        """
        a, b = self._names["a"], self._names["b"]
        bounds, orders = [], []
        for unit in (unit for unit in self.nesting.units if unit.is_open_inside):
            total, rounds = self._visits[unit], f"rounds-{unit.number}"
            ended, begun = _visits_at(unit)
            low, high = f"({ended} {a})", f"({begun} {a})"
            self.solver.assume(f"(= ({rounds} 0) 0)", f"(>= ({rounds} {total}) 0)")
            bounds += [_rises(rounds, *step) for step in (("0", low), (low, high), (high, total))]
            orders.append(_rises(rounds, high, f"({ended} {b})"))
        self._define("visit-counts", "Bool", all_of(bounds))
        self._define("visit-order", "Bool", all_of(orders), "AB")

    def _declare_sum(self, name: str, weights: Sequence[Term]) -> None:
        """A sum over spans, given what a span of each segment adds to it."""
        before, in_all = [], []
        # For each segment, the weights in unfinished rounds and lone spans before its spans.
        earlier = [Counter[Term]() for _ in weights]
        for unit in self.nesting.units:
            own = [item for item in unit.own_segments if weights[item] != "0"]
            if not own:
                continue
            of_round = _total(Counter(weights[segment] for segment in own))
            in_all.append(f"(* {of_round} {self.rounds(unit, self._visits[unit])})")
            if not unit.is_lone:
                before.append(f"(* {of_round} (rounds-before-{unit.number} {self._names['a']}))")
            end = len(weights) if unit.is_lone else unit.segments.stop
            for segment in own:
                for later in earlier[segment + 1 : end]:
                    later[weights[segment]] += 1
        before.append(by_case("s", list(map(_total, earlier))))
        self.solver.state(f"(define-fun {name}-of ((s Int)) Int {by_case('s', weights)})")
        self._define(f"{name}-before", "Int", sum_of(before))
        self.solver.state(f"(define-fun {name}-in-all () Int {sum_of(in_all)})")

    def _declare_order(self) -> None:
        """The outermost depth at which two spans part decides. In a mix, `mix-order` does."""
        (_, *mine), (_, *theirs) = self._a, self._b
        precedes = "(< s t)"
        for depth in reversed(range(self.nesting.depth)):
            mixes = dict.fromkeys(
                unit.block_segments
                for unit in self.nesting.units
                if unit.is_mixed and unit.depth == depth
            )
            in_one_mix = (f"(and {_within(mix, 's')} {_within(mix, 't')})" for mix in mixes)
            j, k = mine[depth], theirs[depth]
            precedes = (
                f"(ite (= (unit-{depth} s) (unit-{depth} t))"
                f" (or (< {j} {k}) (and (= {j} {k}) {precedes}))"
                f" {any_of(['(< s t)', *in_one_mix])})"
            )
        self._define("may-precede", "Bool", precedes, "AB")

    def _declare_mixes(self) -> None:
        a, b = self._names["a"], self._names["b"]
        (_, *mine), (_, *theirs) = self._a, self._b
        bounds, orders = [], []
        for unit in (unit for unit in self.nesting.units if unit.is_mixed):
            depth, block = unit.depth, unit.block_segments
            before, is_own = mixed_before(unit, a), _within(unit.segments, "s")
            own = f"(=> {is_own} (= {before} {mine[depth]}))"
            within_count = f"(<= 0 {before} {self.count(unit, mine)})"
            bounds.append(f"(=> {_within(block, 's')} (and {within_count} {own}))")
            same_visit = [_within(block, "s"), _within(block, "t"), _equal(mine[:depth], theirs)]
            same_round = _equal(
                [f"(unit-{depth} s)", mine[depth]], [f"(unit-{depth} t)", theirs[depth]]
            )
            in_order = f"(<= (+ {before} (ite {is_own} 1 0)) {mixed_before(unit, b)})"
            orders.append(f"(=> {all_of(same_visit)} (or {same_round} {in_order}))")
        self._define("mix-counts", "Bool", all_of(bounds))
        self._define("mix-order", "Bool", all_of(orders), "AB")


def mixed_before(unit: Unit, span: Term) -> Term:
    """How many rounds of a unit of a mix stand before the span's own, in the same visit."""
    return f"(mixed-before-{unit.depth} {unit.segments[0]} {span})"


def _visits_at(unit: Unit) -> tuple[str, str]:
    """The functions that count, at a span, the visits to a unit's block: ended, and begun."""
    return f"visits-ended-{unit.number}", f"visits-begun-{unit.number}"


def _total(times: Counter[Term]) -> Term:
    return sum_of(f"(* {count} {term})" for term, count in times.items())


def _within(segments: range, segment: Term) -> Term:
    return f"(<= {segments[0]} {segment} {segments[-1]})"


def _equal(these: Sequence[Term], those: Sequence[Term]) -> Term:
    return all_of(f"(= {this} {that})" for this, that in zip(these, those, strict=False))


def _rises(function: str, low: Term, high: Term) -> Term:
    return f"(=> (<= {low} {high}) (<= ({function} {low}) ({function} {high})))"
