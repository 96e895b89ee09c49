"""Puts a picture together: for each spec a title, the graph and its masks; then one legend."""

import math
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from perceive_graph.compiler.checks.verdicts import abridged
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.pictures.axis import Axis
from perceive_graph.pictures.canvas import INK, MUTED, Canvas, own_style, text_width
from perceive_graph.pictures.cells import Cells
from perceive_graph.pictures.flow import FlowDiagram
from perceive_graph.pictures.flow_panel import Pen, draw_flow
from perceive_graph.pictures.mask_panel import SIDE, draw_mask, head_room, marks_of

_GAP = 20.0
_LINE = 11.0
_SIZE = 7.5
_CHARACTER = 4.2  # an ample mean width at that size
_LEGEND_WIDTH = 370.0  # at least
_MOST_ENTRIES = 60
_BARS = ["#1F2328", "#8A6D3B", "#5B7C99", "#7D5BA6"]


class Panel(NamedTuple):
    axes: Sequence[Axis]
    cells: Cells
    captions: Sequence[str]
    edges: Sequence[Array] | None = None
    hops: Sequence[tuple[int, int, int]] = ()


@dataclass
class Page:
    title: str
    subtitle: str
    panels: list[Panel]
    graph: FlowDiagram | None = None
    marked: Collection[str] = ()
    notes: list[str] = field(default_factory=list)

    @property
    def kinds(self) -> set[str]:
        """The entries of the legend that it needs."""
        cells = {kind for panel in self.panels for kind, own in panel.cells.items() if own.any()}
        return cells | {arrow.kind for arrow in self.graph.arrows} if self.graph else cells

    def drawn(self, pens: Mapping[str, Pen]) -> Canvas:
        canvas = Canvas()
        canvas.text((0, 5), self.title, INK, 10.5, bold=True)
        canvas.text((0, 18), self.subtitle, MUTED)
        self._draw_panels(canvas, pens)
        _draw_notes(canvas, self.notes)
        return canvas

    def _draw_panels(self, canvas: Canvas, pens: Mapping[str, Pen]) -> None:
        top, heading_width = 32.0, canvas.extent[0]
        room = max(head_room(panel.axes) for panel in self.panels)
        canvas.extent[0] = 0
        if self.graph:
            canvas.origin = np.array([0, top])
            draw_flow(canvas, self.graph, pens, room + SIDE, self.marked)
        for panel in self.panels:
            left = canvas.extent[0] + _GAP if canvas.extent[0] else 0
            canvas.origin = np.array([left, top + room])
            draw_mask(
                canvas, panel.axes, panel.cells, pens, panel.captions, panel.edges, panel.hops
            )
        canvas.extent[0] = max(canvas.extent[0], heading_width)


def render(pages: Sequence[Page], pens: Mapping[str, Pen], axes: Axes | None = None) -> Figure:
    """The pages in a grid. `pens` go by what the legend says, in its order."""
    with own_style():
        marks = marks_of([axis for page in pages for panel in page.panels for axis in panel.axes])
        pens = {**pens, **{name: Pen(_BARS[n % len(_BARS)]) for n, name in enumerate(marks)}}
        parts = [page.drawn(pens) for page in pages]
        columns = round(math.sqrt(len(parts)))  # pages are wide, so two stand one above the other
        pitch = max(part.extent[0] for part in parts) + _GAP
        canvas, top = Canvas(), 0.0
        for first in range(0, len(parts), columns):
            for column, part in enumerate(parts[first : first + columns]):
                canvas.paste(part, np.array([column * pitch, top]))
            top = canvas.extent[1] + _GAP
        used = set(marks).union(*(page.kinds for page in pages))
        _draw_legend(canvas, {kind: pen for kind, pen in pens.items() if kind in used}, marks)
        return canvas.finish(axes)


def _draw_legend(canvas: Canvas, pens: Mapping[str, Pen], bars: Collection[str]) -> None:
    canvas.origin = np.array([0, canvas.extent[1] + 14])
    width = max(canvas.extent[0], _LEGEND_WIDTH)
    kinds = list(pens)[:_MOST_ENTRIES]
    widest = max((text_width(kind, _SIZE) for kind in kinds), default=0) + 30
    columns = max(1, int(width // widest))
    height = math.ceil(len(kinds) / columns)
    y = 0.0
    for number, kind in enumerate(kinds):
        column, row = divmod(number, height)
        x = column * width / columns
        if row == 0:
            y = 0
        pen, half = pens[kind], 1.3 if kind in bars else 3.5
        if pen.dashed:
            canvas.line([(x, y), (x + 9, y)], pen.colour, width=pen.width, dashed=True)
        else:
            canvas.rectangles([[x, y - half, x + 9, y + half]], fill=pen.colour)
        for line in _wrapped(kind, width - 14) if columns == 1 else [kind]:
            canvas.text((x + 14, y), line, INK, _SIZE)
            y += _LINE
    if more := len(pens) - len(kinds):
        canvas.text((0, canvas.extent[1] - canvas.origin[1] + 8), f"and {more:,} more", MUTED)


def _draw_notes(canvas: Canvas, notes: list[str]) -> None:
    canvas.origin = np.array([0, canvas.extent[1] + 14])
    lines = [line for note in abridged(notes) for line in _wrapped(note, canvas.extent[0])]
    for number, line in enumerate(lines):
        canvas.text((0, number * _LINE), line, INK, _SIZE)


def _wrapped(text: str, width: float) -> list[str]:
    return textwrap.wrap(text, int(min(200, width / _CHARACTER)), max_lines=4, placeholder=" …")
