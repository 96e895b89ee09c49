"""What a layout says about the order, number and lengths of spans, as facts for the solver.

A span is a segment's number `s` and an index `j`. `(len s j)` and `(start s j)` are unknown
functions. The facts here are true of every sequence that the layout admits; that is all that
proofs need. They also leave nothing out, so each solution describes a real sequence.
"""

from collections.abc import Callable, Mapping

from perceive_graph.compiler.ir.definition import Block, Definition, Segment
from perceive_graph.compiler.ir.expr import Expr
from perceive_graph.compiler.solver.solver import Solver, Term, all_of, any_of, by_case, sum_of

TOTAL = "total"
_SPAN = "(s Int) (j Int)"
_FUNCTIONS = """
(declare-fun len (Int Int) Int)
(declare-fun start (Int Int) Int)
(declare-fun mixed-before (Int Int Int) Int)
(declare-const total Int)
"""
# `X-before` adds up X over the spans before a span, and `X-of` is its own X. `rank` counts spans,
# `least` their least lengths, `most` their greatest, and `open` those that have no greatest.
_FACTS = """
(define-fun spare ((s Int) (j Int)) Int (- (start s j) (least-before s j)))
(define-fun unused ((s Int) (j Int)) Int (- (most-before s j) (start s j)))
(define-fun room-after ((s Int) (j Int) (spare-then Int) (unused-then Int) (open-then Int)) Bool
  (and (<= (+ (spare s j) (- (len s j) (least-of s))) spare-then)
       (=> (= open-then (+ (open-before s j) (open-of s)))
           (<= (+ (unused s j) (- (most-of s) (len s j))) unused-then))))
(define-fun span-facts ((s Int) (j Int)) Bool
  (=> (is-span s j)
      (and (>= (len s j) (least-of s))
           (=> (= (open-of s) 0) (<= (len s j) (most-of s)))
           (>= (spare s j) 0)
           (=> (= (open-before s j) 0) (>= (unused s j) 0))
           (room-after s j (- total least-in-all) (- most-in-all total) open-in-all)
           (mix-counts s j))))
(define-fun follows ((s Int) (j Int) (t Int) (k Int)) Bool
  (and (< (rank-before s j) (rank-before t k))
       (room-after s j (spare t k) (unused t k) (open-before t k))
       (mix-order s j t k)))
(define-fun pair-facts ((s Int) (j Int) (t Int) (k Int)) Bool
  (=> (and (is-span s j) (is-span t k))
      (or (and (= s t) (= j k)) (follows s j t k) (follows t k s j))))
(assert (and (>= total least-in-all) (=> (= open-in-all 0) (<= total most-in-all))))
"""


def declare_layout(
    solver: Solver, definition: Definition, number: Callable[[Expr], Term]
) -> dict[str, Term]:
    """State the layout's facts, and return each segment's number of spans."""
    solver.state(_FUNCTIONS)
    counts: dict[str, Term] = {}
    for block in definition.layout:
        for unit in block.units:
            rounds = solver.fresh() if block.count is None else number(block.count)
            counts |= {segment.name: rounds for segment in unit}
        for segment in block.segments:
            solver.assume(f"(>= {counts[segment.name]} 0)", f"(>= {number(segment.min_length)} 0)")
            if segment.max_length is not None:
                solver.assume(f"(<= {number(segment.min_length)} {number(segment.max_length)})")
    limit = by_case("s", list(counts.values()))
    in_range = f"(and (<= 0 s) (< s {len(counts)}) (<= 0 j) (< j {limit}))"
    solver.state(f"(define-fun is-span ({_SPAN}) Bool {in_range})")

    weights: dict[str, Callable[[Segment], Term]] = {
        "rank": lambda _: "1",
        "least": lambda segment: number(segment.min_length),
        "most": lambda segment: number(segment.max_length or 0),
        "open": lambda segment: "1" if segment.max_length is None else "0",
    }
    for name, weigh in weights.items():
        weight = {each: weigh(segment) for each, segment in definition.segments.items()}
        _declare_sums(solver, definition, name, weight, counts)
    _declare_mixes(solver, definition, counts)
    solver.state(_FACTS)
    return counts


def mixed_before(other: int, segment: Term, index: Term) -> Term:
    """How many spans of the segment numbered `other` stand before a span of the same mix."""
    return f"(mixed-before {other} {segment} {index})"


def _declare_sums(
    solver: Solver,
    definition: Definition,
    name: str,
    weight: Mapping[str, Term],
    counts: Mapping[str, Term],
) -> None:
    def weighed(block: Block, times: Callable[[str], Term]) -> Term:
        members = [each.name for each in block.segments if weight[each.name] != "0"]
        return sum_of(f"(* {weight[member]} {times(member)})" for member in members)

    ids = definition.segment_ids
    earlier_blocks = "0"
    cases = []
    for block in definition.layout:
        earlier_slots = "0"
        for segment in block.segments:
            if len(block.units) > 1:
                inside = weighed(block, lambda other: mixed_before(ids[other], "s", "j"))
            elif not block.is_lone:
                inside = f"(+ {weighed(block, lambda _: 'j')} {earlier_slots})"
                earlier_slots = solver.name(f"(+ {earlier_slots} {weight[segment.name]})", "Int")
            else:
                inside = "0"
            cases.append(f"(+ {earlier_blocks} {inside})")
        whole = weighed(block, counts.__getitem__)
        earlier_blocks = solver.name(f"(+ {earlier_blocks} {whole})", "Int")
    solver.state(f"(define-fun {name}-of ((s Int)) Int {by_case('s', list(weight.values()))})")
    solver.state(f"(define-fun {name}-before ({_SPAN}) Int {by_case('s', cases)})")
    solver.state(f"(define-fun {name}-in-all () Int {earlier_blocks})")


def _declare_mixes(solver: Solver, definition: Definition, counts: Mapping[str, Term]) -> None:
    """Where a block has several units, the language makes each of them a single segment."""
    bounds, orders = [], []
    for block in definition.layout:
        if len(block.units) == 1:
            continue
        members = {definition.segment_ids[each.name]: counts[each.name] for each in block.segments}
        first, second = (any_of(f"(= {side} {m})" for m in members) for side in "st")
        for member, count in members.items():
            before = mixed_before(member, "s", "j")
            own = f"(=> (= s {member}) (= {before} j))"
            bounds.append(f"(=> {first} (and (<= 0 {before} {count}) {own}))")
            through = f"(+ {before} (ite (= s {member}) 1 0))"
            orders.append(
                f"(=> (and {first} {second}) (<= {through} {mixed_before(member, 't', 'k')}))"
            )
    solver.state(f"(define-fun mix-counts ({_SPAN}) Bool {all_of(bounds)})")
    solver.state(f"(define-fun mix-order ({_SPAN} (t Int) (k Int)) Bool {all_of(orders)})")
