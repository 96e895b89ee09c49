"""The verb `table`."""

from itertools import product
from typing import Annotated, Literal

import typer

from perceive_graph.cli.common import (
    Settings,
    SpecsAndInputs,
    load_specs,
    parse_settings,
    say,
    specs_and_inputs,
)
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.compiler.support.files import output_path, require_replaceable

Format = Literal["text", "markdown", "csv", "latex"]


def table(
    words: SpecsAndInputs,
    sources: Annotated[
        list[str] | None,
        typer.Option("--from", metavar="SELECTOR", help="Add the fewest layers from it to --to."),
    ] = None,
    targets: Annotated[list[str] | None, typer.Option("--to", metavar="SELECTOR")] = None,
    sweeps: Annotated[
        list[str] | None,
        typer.Option("--sweep", metavar="PARAM=A,B,...", help="A row for each value."),
    ] = None,
    columns: Annotated[
        list[str] | None,
        typer.Option("--column", metavar="HEADING=A,B,...", help="Your own value for each row."),
    ] = None,
    settings: Settings = None,
    transpose: Annotated[bool, typer.Option("--transpose", help="Variants as columns.")] = False,
    format: Annotated[Format | None, typer.Option(help="text by default.")] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help=".txt, .md, .csv or .tex")
    ] = None,
) -> None:
    """Compare variants: the verdict on each check, density, and the fewest layers."""
    from perceive_graph.ablations.formats import format_of

    if bool(sources) != bool(targets):
        raise BindError("--from and --to go together")
    if output is not None and format not in (format_of(output), None):
        raise BindError(f"--format asks for {format}, but {output} names {format_of(output)}")
    sweep = {
        param: [parse_settings([f"{param}={value}"], "--sweep")[param] for value in values]
        for param, values in _lists(sweeps, "--sweep").items()
    }
    if both := sweep.keys() & parse_settings(settings):
        raise BindError(f"--set and --sweep both give '{min(both)}'")
    names, inputs = specs_and_inputs(words)
    specs = load_specs(names, settings)
    if output is not None:
        files = [file for spec in specs for file in spec.definition.files]
        require_replaceable(output_path(output), files)

    from perceive_graph.ablations.table import table as compare

    pairs = list(product(sources or [], targets or []))
    found = compare(specs, *inputs, layers=pairs, sweep=sweep, columns=_lists(columns, "--column"))
    if transpose:
        found = found.transposed()
    if output is None:
        typer.echo(getattr(found, format or "text")())
    else:
        found.save(output)
        say(f"saved   {output}")


def _lists(options: list[str] | None, flag: str) -> dict[str, list[str]]:
    lists = {}
    for option in options or []:
        name, equals, values = (part.strip() for part in option.partition("="))
        if not equals:
            raise BindError(f"{flag} takes NAME=A,B,..., not '{option}'")
        if name in lists:
            raise BindError(f"{flag} gives '{name}' twice")
        lists[name] = [value.strip() for value in values.split(",")]
    return lists
