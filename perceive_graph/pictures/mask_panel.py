"""Draws a mask with its spans labelled: rows see columns."""

from collections.abc import Mapping, Sequence

import numpy as np

from perceive_graph.compiler.support.arrays import Array
from perceive_graph.pictures.axis import Axis, Label
from perceive_graph.pictures.canvas import FAINT, INK, MUTED, Canvas, text_width
from perceive_graph.pictures.cells import Cells, boxes
from perceive_graph.pictures.flow_panel import ALARM, Pen

SIDE = 250.0
PADDING = "padding"
_LABEL_SIZE = 7.0
_GRID_CELLS = 56  # with no more to a side, thin lines part the tokens
_BAR = 3.5
_TICK = 6.0


def marks_of(axes: Sequence[Axis]) -> list[str]:
    """The bars that run along the sides: one for each tag, and one for padding."""
    return list(dict.fromkeys(name for axis in axes for name in _bars(axis)))


def head_room(axes: Sequence[Axis]) -> float:
    """The height of what stands above the mask."""
    tall = max(_LABEL_SIZE, _widest(_upright(_labels(axes)[1])))
    return tall + _TICK + 2 + _BAR * len(marks_of(axes))


def draw_mask(
    canvas: Canvas,
    axes: Sequence[Axis],
    cells: Cells,
    pens: Mapping[str, Pen],
    captions: Sequence[str],
    edges: Sequence[Array] | None = None,
    hops: Sequence[tuple[int, int, int]] = (),
) -> None:
    """The origin is level with the mask's top. Each hop is a number, a query and a key."""
    rows, keys = axes
    row_labels, key_labels = _labels(axes)
    marks = marks_of(axes)
    bars_width = _BAR * len(marks) + 1
    canvas.origin = canvas.origin + np.array([_widest(row_labels) + _TICK + bars_width + 2, 0])
    row_edges, key_edges = (each * SIDE for each in edges or (rows.edges, keys.edges))
    canvas.rectangles([[-0.5, -0.5, SIDE + 0.5, SIDE + 0.5]], stroke=MUTED, width=0.6)
    # Where cells are finer than print, the rarer kinds get an outline and so stay visible.
    outline = 0.7 if max(len(row_edges), len(key_edges)) > SIDE else 0
    for kind, own in sorted(cells.items(), key=lambda entry: -int(entry[1].sum())):
        colour, shapes = pens[kind].colour, list(boxes(own, row_edges, key_edges))
        is_rare = own.sum() < 4 * len(row_edges)
        canvas.rectangles(shapes, fill=colour, stroke=colour, width=outline if is_rare else 0)

    # Each side is worked out as if it were the left one, and transposed for the top.
    sides = (rows, row_labels, row_edges, False), (keys, key_labels, key_edges, True)
    for axis, labels, lines, on_top in sides:
        if (edges or axis.is_exact) and len(lines) <= _GRID_CELLS:
            _rule_lines(canvas, lines[1:-1], 0.25, on_top, "white")
        _rule_lines(
            canvas, np.array([each.begin * SIDE for each in labels[1:]]), 0.2, on_top, FAINT
        )
        if len(axis.by_document) <= _GRID_CELLS:
            _rule_lines(canvas, axis.place(axis.by_document[1:]) * SIDE, 0.35, on_top, MUTED)
        for name, tokens in _bars(axis).items():
            outer = -_BAR * (marks.index(name) + 1)
            marked = np.logical_or.reduceat(tokens, axis.cells)[:, None]
            bars = np.array([*boxes(marked, axis.edges * SIDE, outer + np.array([0, _BAR - 1]))])
            canvas.rectangles(_transposed(bars) if on_top else bars, fill=pens[name].colour)
        _draw_labels(canvas, labels, bars_width, on_top)
    for number, query, key in hops:
        canvas.badge((keys.middle_of(key) * SIDE, rows.middle_of(query) * SIDE), str(number), ALARM)
    for number, caption in enumerate(captions):
        canvas.text((SIDE / 2, SIDE + 10 + 9.5 * number), caption, MUTED, _LABEL_SIZE, "center")


def _bars(axis: Axis) -> dict[str, Array]:
    bars = {f"tagged {name}": tokens for name, tokens in axis.tags.items()}
    return {name: own for name, own in (bars | {PADDING: axis.padding}).items() if own.any()}


def _transposed(rectangles: Array) -> Array:
    return rectangles[:, [1, 0, 3, 2]]


def _rule_lines(canvas: Canvas, places: Array, half: float, on_top: bool, colour: str) -> None:
    strips = np.reshape([(0, place - half, SIDE, place + half) for place in places], (-1, 4))
    canvas.rectangles(_transposed(strips) if on_top else strips, fill=colour, level=2)


def _draw_labels(canvas: Canvas, labels: list[Label], bars_width: float, on_top: bool) -> None:
    """Crowded labels move apart, and a tick leads from each to its span."""
    middles = [(label.begin + label.end) / 2 * SIDE for label in labels]
    places, upright = _spread(middles, _LABEL_SIZE + 1.2), _upright(labels)
    outer = -bars_width - _TICK
    for label, middle, place in zip(labels, middles, places, strict=True):
        tick = [(-bars_width, middle), (-bars_width - 1.5, middle), (outer + 1.5, place)]
        canvas.line([(b, a) for a, b in tick] if on_top else tick, MUTED, width=0.4)
        if not on_top:
            canvas.text((outer, place), label.text, INK, _LABEL_SIZE, "right")
        elif label not in upright:
            canvas.text((place, outer - _LABEL_SIZE / 2), label.text, INK, _LABEL_SIZE, "center")
        else:
            canvas.text((place, outer), label.text, INK, _LABEL_SIZE, upright=True)


def _widest(labels: list[Label]) -> float:
    return max((text_width(label.text, _LABEL_SIZE) for label in labels), default=0)


def _labels(axes: Sequence[Axis]) -> tuple[list[Label], list[Label]]:
    rows, keys = axes
    keys_differ = not np.array_equal(rows.columns, keys.columns)
    return list(rows.labels(with_lengths=True)), list(keys.labels(with_lengths=keys_differ))


def _upright(labels: list[Label]) -> list[Label]:
    """The labels that do not fit across their spans, with a margin for any that stand upright."""
    spare = [(b - a) * SIDE - text_width(text, _LABEL_SIZE) for text, a, b in labels]
    margin = 3 if min(spare, default=3) >= 3 else 2 * _LABEL_SIZE
    return [label for label, own in zip(labels, spare, strict=True) if own < margin]


def _spread(wanted: Sequence[float], gap: float) -> list[float]:
    """The places nearest to those wanted that keep their order, and the gap between them."""
    pools: list[tuple[float, int]] = []  # isotonic regression, by pooling adjacent violators
    for number, place in enumerate(wanted):
        total, count = place - number * gap, 1
        while pools and pools[-1][0] / pools[-1][1] > total / count:
            earlier_total, earlier_count = pools.pop()
            total, count = total + earlier_total, count + earlier_count
        pools.append((total, count))
    levels = (total / count for total, count in pools for _ in range(count))
    return [level + number * gap for number, level in enumerate(levels)]
