"""Runs benchmark suites and prints Markdown tables: `python -m benchmarks [SUITE...]`."""

import compileall
import pkgutil
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

import perceive_graph as pg
from benchmarks import page
from benchmarks.harness import Options

SUITES = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent / "suites")])]


def main(
    suites: Annotated[list[str] | None, typer.Argument(help=f"Of: {', '.join(SUITES)}.")] = None,
    reference: Annotated[Path | None, typer.Option(help="The hand-written mask module.")] = None,
    device: str = "cpu",
    seconds: Annotated[float, typer.Option(help="Time to spend on each case.")] = 1.0,
    only: Annotated[str, typer.Option(help="A regular expression that cases must match.")] = "",
    record: Annotated[
        bool,
        typer.Option("--record", help="Put the rows in docs/benchmarks.md, and redraw its plot."),
    ] = False,
) -> None:
    for suite in suites or []:
        if suite not in SUITES:
            raise typer.BadParameter(f"no suite '{suite}'; choose from {', '.join(SUITES)}")
    compileall.compile_dir(Path(pg.__file__).parent, quiet=1)  # as installing does
    compileall.compile_dir(Path(pg.__file__).parent / "backends", quiet=1)
    for suite in suites or SUITES:
        print(f"\n### {suite}\n")
        rows: list[page.Cells] = []
        with TemporaryDirectory() as scratch:
            options = Options(reference, device, seconds, only, Path(scratch))
            for row in import_module(f"benchmarks.suites.{suite}").run(options):
                rows.append(row.cells())
                print(page.line(rows[-1]) if rows[1:] else page.table(rows), flush=True)
        if record and rows:
            page.record(suite, rows, keep_others=bool(only))


if __name__ == "__main__":
    typer.run(main)
