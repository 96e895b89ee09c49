"""The `perceive-graph` command. Each verb is a function in a module of this package."""

from collections.abc import Callable

import typer

from perceive_graph.cli import build, check, codegen, compare, probe, show
from perceive_graph.cli.common import refusing

app = typer.Typer(
    help="Prove claims about attention visibility, and build masks from the same spec.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_VERBS: dict[str, Callable[..., None]] = {
    "list": show.list_specs,
    "show": show.show,
    "check": check.check,
    "build": build.build,
    "explain": compare.explain,
    "diff": compare.diff,
    "codegen": codegen.codegen,
    "probe": probe.probe,
    "schema": check.schema,
}
for _name, _verb in _VERBS.items():
    app.command(_name)(refusing(_verb))
