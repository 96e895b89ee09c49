"""The verbs `explain` and `diff`."""

from typing import Annotated

import typer

from perceive_graph.cli.common import Settings, SpecArgument, load_spec, load_specs, one_file, say


def explain(
    spec: SpecArgument,
    source: Annotated[str, typer.Argument(help="A selector, such as answer.")],
    target: Annotated[str, typer.Argument(help="A selector, such as prompt.visual.")],
    settings: Settings = None,
) -> None:
    """Say whether and how SOURCE reaches TARGET, in how few layers, and through which spans."""
    say(load_spec(spec, settings).explain(source, target))


def diff(
    old: Annotated[str, typer.Argument(help="A bundled name or a file.")],
    new: Annotated[str, typer.Argument(help="A bundled name or a file.")],
    settings: Settings = None,
    exit_code: Annotated[bool, typer.Option("--exit-code", help="Exit 1 if they differ.")] = False,
) -> None:
    """List the edges gained and lost, and the verdicts that changed."""
    from perceive_graph.compiler.diff import diff as compare

    specs = load_specs([one_file(old), one_file(new)], settings)
    difference = compare(specs[0], specs[-1])
    say(difference)
    if exit_code and difference:
        raise typer.Exit(1)
