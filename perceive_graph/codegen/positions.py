"""The lines of a module's `positions` that follow from the spec."""

from typing import NamedTuple

from perceive_graph.codegen.spelling import Speller, string
from perceive_graph.compiler.ir.definition import INDEX_FIELDS, Definition, Segment
from perceive_graph.compiler.ir.expr import Expr, Var, scopes, variables
from perceive_graph.compiler.ir.position_formulas import START, less_start


class Positions(NamedTuple):
    lines: list[str]  # each gives some segment its ids, unless they are given
    additive: bool  # whether all starts that matter are sums over the spans before
    fixed: str  # code for the tokens whose ids ignore the start, if there are any
    halting: str  # and for those with `advances: false`
    together: list[str]  # for each segment with `advances: together`, where a span shares a start
    given: list[str]
    axes: list[int]  # the distinct numbers of formulas, other than 1
    reads_params: bool

    @property
    def is_plain(self) -> bool:
        """Whether the ids just count the valid tokens."""
        return not (self.lines or self.given or self.halting or self.together)


def spell_positions(spell: Speller, labelled: bool) -> Positions:
    """If they are additive, the lines give the ids of spans that start at 0."""
    segments = spell.definition.segments.values()
    formulas = {s.name: s.positions for s in segments if not isinstance(s.positions, str)}
    given = [s.name for s in segments if s.positions == "given"]
    fixed = given + [name for name, own in formulas.items() if START not in variables(*own)]
    halting = [s.name for s in segments if not s.advances]
    adding = [name for name in spell.definition.segments if name not in fixed]
    additive = all(_adds_start(each) for name in adding for each in formulas.get(name, ()))
    if any(_sets_a_floor(spell.definition, name, adding, labelled) for name in fixed):
        additive = False
    together = [s.name for s in segments if s.together]
    if together and (labelled or not all(_stands_alone(spell.definition, s) for s in together)):
        additive = False  # an empty span may stand among those that share a start
    return Positions(
        lines=[line for each in segments for line in _lines(spell, each, additive)],
        additive=additive,
        fixed=spell.segments(fixed) if fixed else "",
        halting=spell.segments(halting) if halting else "",
        together=[_shares_start(spell, name) for name in together],
        given=given,
        axes=sorted({len(own) for own in formulas.values()} - {1}),
        reads_params=any("param" in scopes(*own) for own in formulas.values()),
    )


def _sets_a_floor(definition: Definition, fixed: str, adding: list[str], labelled: bool) -> bool:
    """Whether a start that some token adds can depend on ids that themselves ignore the start."""
    number = {each.name: n for n, block in enumerate(definition.layout) for each in block.segments}
    starts_at_0 = number[fixed] == 0 and definition.layout[0].is_lone
    # Among labels, padding of any segment can follow.
    is_followed = labelled or any(number[name] >= number[fixed] for name in adding)
    return definition.segments[fixed].advances and is_followed and not starts_at_0


def _stands_alone(definition: Definition, name: str) -> bool:
    around = definition.blocks_around[name]
    return not around or len(around[-1].segments) == 1


def _shares_start(spell: Speller, name: str) -> str:
    outer = INDEX_FIELDS[: len(spell.definition.blocks_around[name])][:-1]
    same = (f"as_before({spell.expression(Var('span', field))})" for field in outer)
    return " & ".join([spell.segments([name]), *same])


def _lines(spell: Speller, segment: Segment, additive: bool) -> list[str]:
    mode, name = segment.positions, string(segment.name)
    lines = []
    if isinstance(mode, tuple):
        formulas = [less_start(formula) if additive else formula for formula in mode]
        lines = spell.overflow_checks(*formulas)
        ids = spell.tensor(formulas[0])
        if len(formulas) > 1:
            lines.append(f"axes = [{', '.join(map(spell.tensor, formulas))}]")
            ids = "torch.stack([axis.expand_as(t.pos) for axis in axes])"
    elif mode == "slots":
        ids = f"{'' if additive else 'start + '}t.column - t.first"
    else:
        return []
    return [*lines, f"ids = torch.where(t.of({name}), {ids}, ids)"]


def _adds_start(formula: Expr) -> bool:
    return START in variables(formula) and START not in variables(less_start(formula))
