"""The tables of docs/benchmarks.md, which is the one place where figures are kept."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
Cells = dict[str, str]


def line(cells: Cells) -> str:
    return f"| {' | '.join(cells.values())} |"


def table(rows: list[Cells]) -> str:
    heading = [{name: name for name in rows[0]}, dict.fromkeys(rows[0], "---")]
    return "\n".join(map(line, heading + rows))


def recorded(suite: str) -> list[Cells]:
    lines = _find(suite, PAGE.read_text())[1].splitlines()
    rows = [[cell.strip() for cell in each.split("|")[1:-1]] for each in lines]
    return [dict(zip(rows[0], row, strict=True)) for row in rows[2:]]


def record(suite: str, rows: list[Cells], keep_others: bool) -> None:
    from benchmarks.plot import draw

    def name(row: Cells) -> tuple[str | None, ...]:
        return row.get("case"), row.get("interface"), row.get("feature")

    rows = [{key: cell for key, cell in row.items() if key != "target"} for row in rows]
    if keep_others:
        rows = list({name(row): row for row in recorded(suite) + rows}.values())
    text = PAGE.read_text()
    start, stop = _find(suite, text).span(1)
    PAGE.write_text(f"{text[:start]}{table(rows)}\n{text[stop:]}")
    draw(recorded("interfaces"), PAGE.parent / "images" / "benchmarks.svg")


def _find(suite: str, text: str) -> re.Match[str]:
    found = re.search(rf"^<!-- {suite} -->\n((?:\|.*\n)*)", text, re.MULTILINE)
    if found is None:
        raise LookupError(f"{PAGE} has no line <!-- {suite} --> to put the table under")
    return found
