"""The verbs `check` and `schema`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from perceive_graph.cli import reports
from perceive_graph.cli.common import Settings, parse_settings
from perceive_graph.compiler.check_files import check_all, exit_code
from perceive_graph.compiler.language.inheritance import bundled
from perceive_graph.compiler.language.schema import json_schema

Format = Literal["text", "json", "junit", "github"]


def check(
    specs: Annotated[
        list[str] | None, typer.Argument(help="Files, folders or bundled names.")
    ] = None,
    settings: Settings = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on all but a proof.")] = False,
    format: Annotated[Format, typer.Option(help="How to print the report.")] = "text",
    library: Annotated[bool, typer.Option("--library", help="Check every bundled spec.")] = False,
) -> None:
    """Prove the checks of specs. Exits 1 if one fails or a `never` is unproved, 2 on bad input."""
    targets: list[str | Path] = [*(specs or []), *(bundled().values() if library else [])]
    outcomes = check_all(targets, parse_settings(settings))
    reports.PRINTERS[format](outcomes, strict)
    raise typer.Exit(exit_code(outcomes, strict))


def schema() -> None:
    """Print the JSON Schema of spec files, for editors."""
    typer.echo(json.dumps(json_schema(), indent=2))
