"""The verbs `explain` and `diff`."""

from typing import Annotated

import typer

from perceive_graph.cli.common import Settings, SpecArgument, load_spec, parse_settings, say
from perceive_graph.compiler.check_files import load_all
from perceive_graph.compiler.language.inheritance import find
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.errors import raise_problems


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

    difference = compare(*load_pair(old, new, settings))
    say(difference)
    if exit_code and difference:
        raise typer.Exit(1)


def load_pair(old: str, new: str, settings: list[str] | None) -> tuple[Spec, Spec]:
    """Two specs, each with those of the settings that it declares."""
    for target in old, new:
        if find(target).is_dir():
            raise IsADirectoryError(f"{target} is a folder, not a spec")
    entries = load_all([find(old), find(new)], parse_settings(settings))
    raise_problems(error for entry in entries for error in entry.errors)
    specs = [entry.spec for entry in entries if entry.spec]
    return specs[0], specs[-1]
