"""The lines of a module's `positions` that follow from the spec."""

from typing import NamedTuple

from perceive_graph.codegen.spelling import Speller, string
from perceive_graph.compiler.ir.definition import INDEX_FIELDS, Segment
from perceive_graph.compiler.ir.expr import Var, scopes


class Positions(NamedTuple):
    lines: list[str]  # each gives some segment its ids from `start`, unless they are given
    halting: str  # code for the tokens with `advances: false`, if there are any
    together: list[str]  # for each segment with `advances: together`, where a span shares a start
    given: list[str]
    axes: list[int]  # the distinct numbers of formulas, other than 1
    reads_params: bool

    @property
    def is_plain(self) -> bool:
        """Whether the ids just count the valid tokens."""
        return not (self.lines or self.given or self.halting or self.together)


def spell_positions(spell: Speller) -> Positions:
    segments = spell.definition.segments.values()
    formulas = [each.positions for each in segments if not isinstance(each.positions, str)]
    halting = [each.name for each in segments if not each.advances]
    return Positions(
        lines=[line for each in segments for line in _lines(spell, each)],
        halting=spell.segments(halting) if halting else "",
        together=[_shares_start(spell, each.name) for each in segments if each.together],
        given=[each.name for each in segments if each.positions == "given"],
        axes=sorted(set(map(len, formulas)) - {1}),
        reads_params=any("param" in scopes(*own) for own in formulas),
    )


def _shares_start(spell: Speller, name: str) -> str:
    outer = INDEX_FIELDS[: len(spell.definition.blocks_around[name])][:-1]
    same = (f"as_before({spell.expression(Var('span', field))})" for field in outer)
    return " & ".join([spell.segments([name]), *same])


def _lines(spell: Speller, segment: Segment) -> list[str]:
    mode, lines = segment.positions, []
    if isinstance(mode, tuple):
        lines = spell.overflow_checks(*mode)
        ids = spell.tensor(mode[0])
        if len(mode) > 1:
            lines.append(f"axes = [{', '.join(map(spell.tensor, mode))}]")
            ids = "torch.stack([axis.expand_as(t.pos) for axis in axes])"
    elif mode == "slots":
        ids = "start + t.column - t.first"
    else:
        return []
    return [*lines, f"ids = torch.where(t.of({string(segment.name)}), {ids}, ids)"]
