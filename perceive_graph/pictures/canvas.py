"""A page to draw on, in points from its top left corner, that grows to fit what is drawn."""

import os
from collections.abc import Sequence
from io import StringIO
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import FancyBboxPatch, PathPatch
from matplotlib.path import Path
from matplotlib.text import Text
from matplotlib.textpath import text_to_path

from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError, unknown
from perceive_graph.compiler.support.files import output_path, replacing
from perceive_graph.pictures.text import one_line

INK, MUTED, FAINT = "#1F2328", "#656D76", "#C9CED4"
FONT_SIZE = 8.0
# Without dates, the same picture gives the same file.
_METADATA: dict[str, dict[str, None]] = {
    ".svg": {"Date": None, "Creator": None},
    ".png": {"Software": None},
    ".pdf": {"CreationDate": None},
}
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "perceive-graph", "pdf.fonttype": 42}
_MARGIN = 10
_DPI, _MOST_PIXELS = 200, 6_000

Point = tuple[float, float]


def own_style() -> Any:
    """A context in which the user's matplotlib settings, such as TeX, do not apply."""
    return style.context(["default", _SETTINGS])


def text_width(text: str, size: float = FONT_SIZE, bold: bool = False) -> float:
    font = FontProperties(family="sans-serif", size=size, weight="bold" if bold else "normal")
    return float(text_to_path.get_text_width_height_descent(one_line(text), font, False)[0])


class Picture:
    """What `draw` returns. It shows itself in a notebook.

    `figure` is matplotlib's, and `colours` has the colour of each rule, by its text.

    >>> len(pg.draw(pg.load("causal")).figure.axes)
    1
    """

    def __init__(self, figure: Figure, colours: dict[str, str]) -> None:
        self.figure, self.colours = figure, colours

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .svg, .png or .pdf file to `path`, whole or not at all.

        >>> pg.draw(pg.load("causal")).save("causal.svg")
        """
        suffix = output_path(path).suffix.lower()
        if suffix not in _METADATA:
            raise BindError(f"{path}: {unknown('picture format', suffix, _METADATA)}")
        with replacing(output_path(path)) as scratch:
            self._write(scratch, suffix)

    def svg(self) -> str:
        """The picture as SVG text.

        >>> "<svg" in pg.draw(pg.load("causal")).svg()
        True
        """
        text = StringIO()
        self._write(text, ".svg")
        return text.getvalue()

    _repr_svg_ = svg

    def _write(self, target: Any, suffix: str) -> None:
        dpi = min(_DPI, _MOST_PIXELS / self.figure.get_size_inches().max())
        with own_style():
            self.figure.savefig(target, format=suffix[1:], dpi=dpi, metadata=_METADATA[suffix])


class _Rescaler(Artist):
    """Drawn first, it fits text and lines to whatever size the caller's axes have by then."""

    zorder = -1

    def __init__(self, artists: Sequence[Text | PathPatch]) -> None:
        super().__init__()
        self._texts = {each: each.get_fontsize() for each in artists if isinstance(each, Text)}
        self._lines = {each: each.get_linewidth() for each in artists if not isinstance(each, Text)}

    def draw(self, renderer: Any) -> None:
        pixels = self.get_transform().get_matrix()[0, 0]  # to a point of the canvas
        scale = pixels / renderer.points_to_pixels(1)
        for text, size in self._texts.items():
            text.set_fontsize(size * scale)
        for patch, width in self._lines.items():
            patch.set_linewidth(width * scale)


class Canvas:
    """Coordinates count from `origin`, which each panel moves to its own corner."""

    def __init__(self) -> None:
        self.origin = np.zeros(2)
        self.extent = np.zeros(2)
        self._artists: list[Text | PathPatch] = []

    def text(
        self,
        at: Point,
        text: str,
        colour: str = INK,
        size: float = FONT_SIZE,
        align: str = "left",
        bold: bool = False,
        upright: bool = False,
    ) -> None:
        """One line, centred on the height of `at`; or, `upright`, rising from it."""
        x, y = self.origin + at
        beyond = text_width(text, size, bold) * {"left": 1, "center": 0.5, "right": 0}[align]
        self._reach((x + (size / 2 if upright else beyond), y + size / 2))
        shift = 0.34 * size  # from the middle of a line to its baseline
        x, y = (x + shift, y) if upright else (x, y + shift)
        look: dict[str, Any] = {"color": colour, "size": size, "ha": align, "va": "baseline"}
        look |= {"weight": "bold" if bold else "normal", "rotation": 90 if upright else 0}
        self._artists.append(
            Text(x, y, one_line(text), rotation_mode="anchor", parse_math=False, zorder=5, **look)
        )

    def path(
        self,
        path: Path,
        fill: str = "none",
        stroke: str = "none",
        width: float = 0.8,
        dashed: bool = False,
        level: int = 1,
    ) -> None:
        if len(vertices := np.asarray(path.vertices) + self.origin):
            self._reach(vertices.max(axis=0))
            patch = PathPatch(Path(vertices, path.codes), fc=fill, ec=stroke, lw=width, snap=False)
            patch.set(zorder=level, linestyle=(0, (3, 2)) if dashed else "solid")
            self._artists.append(patch)

    def line(self, points: Sequence[Point], colour: str, **look: Any) -> None:
        self.path(Path(np.array(points)), stroke=colour, **look)

    def rectangles(self, boxes: Array | Sequence[Sequence[float]], **look: Any) -> None:
        """Each is left, top, right, bottom. As one shape, they show no seams."""
        corners = np.reshape(boxes, (-1, 4))[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
        self.path(Path.make_compound_path_from_polys(corners), **look)

    def rounded(self, centre: Point, width: float, height: float, **look: Any) -> None:
        corner = centre[0] - width / 2, centre[1] - height / 2
        box = FancyBboxPatch(corner, width, height, boxstyle="round,pad=0,rounding_size=3")
        self.path(box.get_path(), **look)

    def curve(self, points: Sequence[Point], colour: str, tip: bool, **look: Any) -> None:
        """Cubic Bezier pieces. With `tip`, an arrowhead ends at the last point."""
        vertices = np.array(points, float)
        if tip:
            end, along = vertices[-1].copy(), vertices[-1] - vertices[-2]
            along *= (3.2 + look.get("width", 0.8)) / np.hypot(*along)
            across = 0.45 * along[::-1] * (1, -1)
            head = np.array([end, end - along + across, end - along - across, end])
            self.path(Path(head, closed=True), fill=colour, level=look.get("level", 1))
            vertices[-2:] -= 0.9 * along
        codes = [Path.MOVETO, *[Path.CURVE4] * (len(vertices) - 1)]
        self.path(Path(vertices, codes), stroke=colour, **look)

    def badge(self, at: Point, text: str, colour: str) -> None:
        self.path(Path.circle(at, 5.2), fill=colour, stroke="white", level=4)
        self.text(at, text, "white", 6.5 if len(text) < 3 else 4.5, "center", bold=True)

    def paste(self, other: "Canvas", corner: Array) -> None:
        for artist in other._artists:
            if isinstance(artist, Text):
                artist.set_position(tuple(corner + artist.get_position()))
            else:
                path = artist.get_path()
                artist.set_path(Path(corner + path.vertices, path.codes))
        self._artists += other._artists
        self._reach(corner + other.extent)

    def finish(self, axes: Axes | None) -> Figure:
        """Fill the caller's axes, or else a figure of just the right size."""
        width, height = self.extent + _MARGIN
        if axes is None:
            size = (width + _MARGIN) / 72, (height + _MARGIN) / 72
            axes = Figure(figsize=size, facecolor="white").add_axes((0, 0, 1, 1))
        else:
            axes.set_aspect("equal", adjustable="box")
            axes.add_artist(_Rescaler(self._artists))
        axes.set(xlim=(-_MARGIN, width), ylim=(height, -_MARGIN))
        axes.set_axis_off()
        for artist in self._artists:
            artist.set(clip_on=False, in_layout=False)
            axes.add_artist(artist)
        return axes.figure.figure  # the first may be a subfigure

    def _reach(self, point: Any) -> None:
        self.extent = np.maximum(self.extent, point)
