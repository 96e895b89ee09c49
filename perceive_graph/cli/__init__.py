"""The `perceive-graph` command. Each verb is a function in a module of this package."""

from collections.abc import Callable
from typing import Annotated

import typer

from perceive_graph import __version__
from perceive_graph.cli import build, check, codegen, compare, doctor, probe, show, table
from perceive_graph.cli.common import refusing

app = typer.Typer(
    help="Prove claims about attention visibility, and build masks from the same spec.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"perceive-graph {__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None: ...


_VERBS: dict[str, Callable[..., None]] = {
    "list": show.list_specs,
    "show": show.show,
    "check": check.check,
    "build": build.build,
    "explain": compare.explain,
    "diff": compare.diff,
    "table": table.table,
    "codegen": codegen.codegen,
    "probe": probe.probe,
    "doctor": doctor.doctor,
    "schema": check.schema,
}
for _name, _verb in _VERBS.items():
    app.command(_name)(refusing(_verb))
