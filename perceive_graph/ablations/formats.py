"""A table as text, Markdown, CSV or LaTeX. Whatever a cell holds stays plain text in each."""

import csv
import os
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html.entities import html5
from io import StringIO

from tabulate import tabulate

from perceive_graph.compiler.support.errors import BindError, printable, unknown
from perceive_graph.compiler.support.files import output_path, replacing
from perceive_graph.pictures.variants import distinct

_SUFFIXES = {".txt": "text", ".md": "markdown", ".csv": "csv", ".tex": "latex"}
# Markup, mathematics, and what GitHub makes a link or an emoji of. An _ inside a word is plain.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")
_LATEX = {ord(char): f"\\{char}" for char in "&%$#_{}"} | {
    ord("\\"): r"\textbackslash{}",
    ord("~"): r"\textasciitilde{}",
    ord("^"): r"\textasciicircum{}",
    ord("<"): r"\textless{}",
    ord(">"): r"\textgreater{}",
    ord("|"): r"\textbar{}",
    ord("`"): r"\textasciigrave{}",
    ord("'"): r"\textquotesingle{}",
    ord('"'): r"\texttt{\char34}",  # the default font has no straight one
    ord("["): "{[}",  # the \\ that ends the row before would read either as its option
    ord("*"): "{*}",
}
# These are errors in pdfLaTeX's text, so they are set as mathematics. HTML has the same names.
_GREEK = """
    alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau
    upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega
"""
_MATH = {html5[f"{name};"]: f"\\{name}" for name in [*_GREEK.split(), "leq", "geq", "ne", "approx"]}
_MATH |= {html5[f"{name}v;"]: f"\\var{name}" for name in ("theta", "pi", "rho", "sigma")}
_MATH |= {html5["epsiv;"]: r"\epsilon", html5["epsilon;"]: r"\varepsilon"}
_MATH |= {html5["phiv;"]: r"\phi", html5["phi;"]: r"\varphi"}
_LIKE_LATIN = "Alpha Beta Epsilon Zeta Eta Iota Kappa Mu Nu Omicron Rho Tau Chi omicron"
_MATH |= {
    html5[f"{name};"]: f"\\mathrm{{{letter}}}"
    for name, letter in zip(_LIKE_LATIN.split(), "ABEZHIKMNOPTXo", strict=True)
}
_MATH |= {"\N{INFINITY}": r"\infty", "\N{MINUS SIGN}": "-"}
_LATEX |= {ord(sign): f"${command}$" for sign, command in _MATH.items()}
# Between two signs that a font would join into a third, as it does with -- and <<.
_LIGATURE = re.compile("(?<=[-\u2013,<>!?\u2018\u2019])(?=[-,<>\u2018\u2019])")
# A spreadsheet may begin a cell after a semicolon too. A signed number is no formula.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-+=@])(?![-+][0-9.]+(e[-+]?[0-9]+)?%?$)""")


@dataclass(frozen=True, repr=False)
class Table:
    """What `table` returns. `columns` maps each heading to its values, one for each row.

    >>> pg.table(pg.load("causal"), text=4).columns["density"]
    [0.625]
    """

    columns: Mapping[str, Sequence[object]]

    def transposed(self) -> "Table":
        """The table with a column for each variant, which suits many checks and few variants.

        >>> pg.table(pg.load("causal"), text=4).transposed().columns["causal"][:2]
        [4, 0.625]
        """
        rows = self._rows()
        names = [str(row[0]) for row in rows]
        # A bare number after a swept variant's name would read as its param.
        headings = distinct(
            f"{name} (row {number})" if number and names.count(name) > 1 else name
            for number, name in enumerate(names)
        )
        return Table({name: list(row[1:]) for name, row in zip(headings, rows, strict=True)})

    def text(self) -> str:
        """Aligned columns, as `print` shows them.

        >>> pg.table(pg.load("causal")).text().split()[:3]
        ['variant', 'tokens', 'density']
        """
        return self._tabulated("simple", str)

    __repr__ = text

    def markdown(self) -> str:
        """A table in GitHub's Markdown.

        >>> pg.table(pg.load("causal")).markdown().startswith("| variant")
        True
        """
        return self._tabulated("github", lambda cell: _MARKDOWN.sub(r"\\\g<0>", cell))

    def latex(self) -> str:
        """A `tabular` that needs no package.

        >>> "{tabular}" in pg.table(pg.load("causal")).latex()
        True
        """
        return self._tabulated("latex_raw", _latex_text)

    def csv(self) -> str:
        """Numbers keep all their digits. Text that could be a formula gets a `'` in front.

        >>> pg.table(pg.load("causal"), text=4).csv().splitlines()[1].split(",")[:3]
        ['causal', '4', '0.625']
        """
        text = StringIO()
        rows = ([_FORMULA.sub(r"\1'", _line(cell)) for cell in row] for row in self._rows())
        csv.writer(text, lineterminator="\n").writerows(rows)
        return text.getvalue().removesuffix("\n")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .txt, .md, .csv or .tex file to `path`, whole or not at all.

        >>> pg.table(pg.load("causal")).save("ablation.tex")
        """
        text = getattr(self, format_of(path))()
        with replacing(output_path(path)) as scratch:
            scratch.write_text(text + "\n", encoding="utf-8")

    def _rows(self) -> list[Sequence[object]]:
        return [list(self.columns), *zip(*self.columns.values(), strict=True)]

    def _tabulated(self, style: str, escape: Callable[[str], str]) -> str:
        rows = [[escape(_line(_rounded(cell))) for cell in row] for row in self._rows()]
        return str(tabulate(rows, "firstrow", style, disable_numparse=True))


def format_of(path: str | os.PathLike[str]) -> str:
    suffix = output_path(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise BindError(f"{path}: {unknown('table format', suffix, _SUFFIXES)}")
    return _SUFFIXES[suffix]


def _latex_text(cell: str) -> str:
    parts = _LIGATURE.split(unicodedata.normalize("NFC", cell))  # pdfLaTeX takes no loose accent
    return r"\mbox{}".join(part.translate(_LATEX) for part in parts)


def _rounded(cell: object) -> object:
    if not isinstance(cell, float):
        return cell
    return f"{cell:.4g}" if abs(cell) < 1000 else f"{cell:.0f}"


def _line(cell: object) -> str:
    if isinstance(cell, bool):
        return str(cell).lower()
    return "" if cell is None else printable(cell).replace("\n", " ")
