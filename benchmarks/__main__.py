"""Runs benchmark suites and prints Markdown tables: `python -m benchmarks [SUITE...]`."""

import pkgutil
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.harness import Options, Row

SUITES = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent / "suites")])]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _line(row: Row) -> str:
    theirs = ratio = target = ""
    if row.theirs is not None and row.ratio is not None:
        theirs, ratio = f"{_figure(row.theirs)} {row.unit}", f"{_figure(row.ratio)}x"
        if row.target is not None:
            target = f"{row.target:g}x, {'met' if row.ratio >= row.target else 'missed'}"
    cells = row.case, f"{_figure(row.ours)} {row.unit}", row.peer, theirs, ratio, target, row.note
    return f"| {' | '.join(cells)} |"


def main(
    suites: Annotated[list[str] | None, typer.Argument(help=f"Of: {', '.join(SUITES)}.")] = None,
    reference: Annotated[Path | None, typer.Option(help="The hand-written mask module.")] = None,
    device: str = "cpu",
    seconds: Annotated[float, typer.Option(help="Time to spend on each case.")] = 1.0,
    only: Annotated[str, typer.Option(help="A regular expression that cases must match.")] = "",
) -> None:
    for suite in suites or SUITES:
        if suite not in SUITES:
            raise typer.BadParameter(f"no suite '{suite}'; choose from {', '.join(SUITES)}")
        print(f"\n### {suite}\n\n| case | ours | peer | theirs | ratio | target | note |")
        print("| --- " * 7 + "|")
        module = import_module(f"benchmarks.suites.{suite}")
        for row in module.run(Options(reference, device, seconds, only)):
            print(_line(row), flush=True)


if __name__ == "__main__":
    typer.run(main)
