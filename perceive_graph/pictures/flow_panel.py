"""Draws the flow graph, with information flowing down the page."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from perceive_graph.pictures.canvas import INK, MUTED, Canvas, Point, text_width
from perceive_graph.pictures.flow import Arrow, FlowDiagram
from perceive_graph.pictures.layering import Bus, in_layers

ALARM = "#D1242F"
_HEIGHT = 15.0  # of a node
_LEAST_PITCH, _MOST_PITCH = 29.0, 64.0
_PORT_GAP = 7.0
_LOOP, _LOOP_STEP = 13.0, 4.0
_BEND = 5.0
_STACK_SHIFT = 1.2

_Port = tuple[int, str, bool]  # the number of an arrow or a bus, a node, and whether it enters


class Pen(NamedTuple):
    colour: str
    width: float = 1.1
    dashed: bool = False
    on_top: bool = False

    @property
    def look(self) -> dict[str, Any]:
        return {"width": self.width, "dashed": self.dashed, "level": 2 if self.on_top else 1}


def draw_flow(
    canvas: Canvas,
    graph: FlowDiagram,
    pens: Mapping[str, Pen],
    height: float,
    marked: Collection[str] = (),
) -> None:
    """The graph fills `height` if it can, and grows past it if it must."""
    placement = _Placement(graph, height)
    canvas.origin = canvas.origin - np.array([placement.left, 0])
    for kind, points, tip in placement.curves():
        canvas.curve(points, pens[kind].colour, tip, **pens[kind].look)
    for name, is_several in graph.nodes.items():
        x, y = placement.at[name]
        stroke, fill = (ALARM, "#FFEBE9") if name in marked else (MUTED, "#F6F8FA")
        # A node for several spans is a stack of two boxes, with its name on the front one.
        inset = _STACK_SHIFT if is_several else 0
        size = placement.widths[name] - 2 * inset, _HEIGHT - 2 * inset
        if is_several:
            canvas.rounded((x + inset, y - inset), *size, fill=fill, stroke=stroke, level=3)
        canvas.rounded((x - inset, y + inset), *size, fill=fill, stroke=stroke, level=3)
        canvas.text((x - inset, y + inset), name, INK, align="center")


class _Placement:
    def __init__(self, graph: FlowDiagram, height: float) -> None:
        self.loops = Counter(arrow.seen for arrow in graph.arrows if arrow.seen == arrow.seer)
        self.widths = {name: max(46, text_width(name) + 14) for name in graph.nodes}
        room = {name: own + 2 * _LOOP_STEP * self.loops[name] for name, own in self.widths.items()}
        joined = {name for seen, seer in graph.edges if seen != seer for name in (seen, seer)}
        apart = [name for name in graph.nodes if name not in joined]
        room = {name: own for name, own in room.items() if name in joined}
        self.layering = layering = in_layers(room, [a for a in graph.arrows if a.seen in joined])
        self.direct = layering.direct + [a for a in graph.arrows if a.seen not in joined]
        steps = len(layering.rows) - 1
        self.pitch = min(_MOST_PITCH, max(_LEAST_PITCH, (height - _HEIGHT) / max(1, steps)))
        top = max(_HEIGHT / 2, (height - steps * self.pitch) / 2)
        self.at = {n: (x, top + layering.layer[n] * self.pitch) for n, x in layering.x.items()}
        self.ports = self._ports()
        # Nodes that are joined to no other stand in a column of their own, on the left.
        edges = [*(x - room[n] / 2 for n, x in layering.x.items()), *(b.x for b in layering.buses)]
        self.left = min(edges, default=0.0)
        if apart:
            widest = max(self.widths[name] for name in apart)
            self.left -= widest + _LOOP + 2 * _LOOP_STEP * max(self.loops[name] for name in apart)
            pitch = _HEIGHT + _PORT_GAP
            top = max(_HEIGHT / 2, (height - (len(apart) - 1) * pitch) / 2)
            self.at |= {n: (self.left + widest / 2, top + k * pitch) for k, n in enumerate(apart)}

    def curves(self) -> Iterator[tuple[str, list[Point], bool]]:
        """The kind of each, its Bezier points, and whether it ends in an arrowhead."""
        earlier: Counter[tuple[str, str]] = Counter()
        for number, arrow in enumerate(self.direct):
            if (number, arrow.seen, False) in self.ports:
                (x0, y0), _ = self.ports[number, arrow.seen, False]
                (x1, y1), _ = self.ports[number, arrow.seer, True]
                middle = (y0 + y1) / 2
                points = [(x0, y0), (x0, middle), (x1 + (x0 - x1) / 4, middle), (x1, y1)]
            else:
                points = self._within_layer(arrow, earlier[arrow.ends])
                earlier[arrow.ends] += 1
            yield arrow.kind, points, True
        for number, bus in enumerate(self.layering.buses, len(self.layering.direct)):
            ways_on = [self._spur(number, bus, name, False) for name in bus.seen]
            ways_off = [self._spur(number, bus, name, True) for name in bus.seers]
            top, bottom = min(way[-1][1] for way in ways_on), max(way[-1][1] for way in ways_off)
            yield bus.kind, _rounded([(bus.x, top), (bus.x, bottom)]), False
            yield from ((bus.kind, _rounded(way), False) for way in ways_on)
            yield from ((bus.kind, _rounded(way[::-1]), True) for way in ways_off)

    def _ports(self) -> dict[_Port, tuple[Point, int]]:
        """Where each line meets its node, and its rank there, counted from the outside."""
        layering = self.layering
        # A face is a node and a direction: across (-1 left, 1 right) or down (-1 top, 1 bottom).
        faces: dict[tuple[str, int, int], list[tuple[float, _Port]]] = defaultdict(list)
        for number, (seen, seer, _) in enumerate(layering.direct):
            if layering.layer[seen] < layering.layer[seer]:
                faces[seen, 0, 1].append((layering.x[seer], (number, seen, False)))
                faces[seer, 0, -1].append((layering.x[seen], (number, seer, True)))
        for number, bus in enumerate(layering.buses, len(layering.direct)):
            side = 1 if bus.x > 0 else -1
            for name, enters in [*((n, False) for n in bus.seen), *((n, True) for n in bus.seers)]:
                row = layering.rows[layering.layer[name]]
                # Loops stand on a node's right.
                is_open = name == row[0] if side < 0 else name == row[-1] and not self.loops[name]
                has_room = side * (bus.x - layering.x[name]) > self.widths[name] / 2 + 2 * _BEND
                if is_open and has_room:
                    rank = -1 / abs(bus.x) - 1 if enters else 1 / abs(bus.x)
                    faces[name, side, 0].append((rank, (number, name, enters)))
                else:
                    faces[name, 0, -1 if enters else 1].append((bus.x, (number, name, enters)))
        ports = {}
        for (name, across, down), own in faces.items():
            (x, y), width = self.at[name], self.widths[name]
            gap = min(_PORT_GAP, (_HEIGHT if across else width - 8) / len(own))
            for place, (toward, port) in enumerate(sorted(own)):
                shift = (place - (len(own) - 1) / 2) * gap
                if across:
                    point = x + across * width / 2, y + shift
                else:
                    point = x + shift, y + down * _HEIGHT / 2
                ports[port] = point, place if toward < x else len(own) - 1 - place
        return ports

    def _spur(self, number: int, bus: Bus, name: str, enters: bool) -> list[Point]:
        """The corners on the way from a node to a bus."""
        (x, y), rank = self.ports[number, name, enters]
        onward = -1 if enters else 1
        corners = [(x, y)]
        if abs(y - self.at[name][1]) > _HEIGHT / 2 - 0.01:
            if abs(x - bus.x) < 1:
                return [(bus.x, y), (bus.x, y + onward * 2 * _BEND)]
            gap = self.pitch - _HEIGHT
            clearance = max(8, gap / 4 + 3) if enters else max(4, gap / 4)  # for an arrowhead
            y += onward * min(clearance + 3 * rank, gap - 2)
            corners.append((x, y))
        return [*corners, (bus.x, y), (bus.x, y + onward * _BEND)]

    def _within_layer(self, arrow: Arrow, earlier: int) -> list[Point]:
        """A loop on a node's right, or an arc: above the layer going right, below it going left."""
        (x0, y), (x1, _) = self.at[arrow.seen], self.at[arrow.seer]
        if arrow.seen == arrow.seer:
            x, rise = x0 + self.widths[arrow.seen] / 2, 2.8 + 2 * min(earlier, 2)
            far = x + _LOOP + 1.6 * _LOOP_STEP * earlier
            return [(x, y - rise), (far, y - 2.4 * rise), (far, y + 2.4 * rise), (x, y + rise)]
        side = 1 if x1 > x0 else -1
        x0 += side * (self.widths[arrow.seen] / 2 - 5 - _LOOP_STEP * earlier)
        x1 -= side * (self.widths[arrow.seer] / 2 - 5 - _LOOP_STEP * earlier)
        y -= side * _HEIGHT / 2
        crest = y - side * min(26, 8 + abs(x1 - x0) / 8 + _LOOP_STEP * earlier)
        return [(x0, y), (x0 + side * 4, crest), (x1 - side * 4, crest), (x1, y)]


def _rounded(corners: list[Point]) -> list[Point]:
    """Straight lines with round corners, as Bezier points."""
    points = [np.array(corners[0])]
    legs = list(pairwise(map(np.array, corners)))
    for number, (start, end) in enumerate(legs):
        turns_in, turns_out = number > 0, number < len(legs) - 1
        length = max(float(np.hypot(*(end - start))), 1e-6)
        room = length / 2 if turns_in and turns_out else length
        step = (end - start) / length * min(_BEND, room)
        begin = start + step if turns_in else start
        stop = end - step if turns_out else end
        if turns_in:
            points += [(points[-1] + start) / 2, (start + begin) / 2, begin]
        if np.hypot(*(stop - begin)) > 1e-3:
            points += [begin, (begin + stop) / 2, stop]
    return [(x, y) for x, y in points]
