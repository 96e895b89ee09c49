"""The colour of each rule. It goes by the two segments that the rule joins.

A rule's place in its file plays no part, so variants agree in separate pictures too.
"""

from collections.abc import Iterable, Mapping
from math import comb

from matplotlib.colors import is_color_like, to_hex

from perceive_graph.compiler.ir.definition import Definition
from perceive_graph.compiler.support.errors import BindError

# One for each pair of five segments. Most are Paul Tol's, chosen with colour-blind readers in mind.
_PALETTE = [
    *("#4477aa", "#ddaa33", "#228833", "#cc6677", "#66ccee", "#aa3377", "#bbccee", "#999933"),
    *("#ee7733", "#555522", "#882255", "#8c510a", "#eedd88", "#44aa99", "#9966dd", "#004455"),
    *("#99eedd", "#ffbb88", "#2255ff", "#332288", "#ee55cc", "#ffaabb", "#99dd66", "#cc3311"),
    "#663333",
]


def rule_colours(definitions: Iterable[Definition], given: Mapping[str, str]) -> dict[str, str]:
    """By each rule's text. Rules get different colours for as long as there are any left."""
    for rule, colour in given.items():
        if not is_color_like(colour):
            raise BindError(f"colours gives '{rule}' {colour!r}, which is not a colour")
    colours = {rule: to_hex(colour) for rule, colour in given.items()}
    joins: dict[str, tuple[int, int]] = {}
    for definition in definitions:
        ids = definition.segment_ids
        for clause in definition.clauses:
            seer, seen = (
                min(map(ids.__getitem__, s), default=0) for s in (clause.queries, clause.keys)
            )
            joins.setdefault(clause.rule.text, (seer, seen))
    for rule, (seer, seen) in joins.items():
        if (colour := _PALETTE[_place(seer, seen)]) not in colours.values():
            colours.setdefault(rule, colour)
    # Further rules between two segments start from the reverse pair's colour, which is mostly free.
    for rule, (seer, seen) in joins.items():
        start = _place(seen, seer)
        free = (each for each in _PALETTE[start:] + _PALETTE if each not in colours.values())
        colours.setdefault(rule, next(free, _PALETTE[_place(seer, seen)]))
    return {rule: colours[rule] for rule in [*joins, *given]}


def _place(seer: int, seen: int) -> int:
    """Pairs that look back count from the palette's start, and the others from its end."""
    if seen <= seer:
        return (comb(seer + 1, 2) + seen) % len(_PALETTE)
    return (-1 - comb(seen, 2) - seer) % len(_PALETTE)
