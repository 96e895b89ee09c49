"""The verb `codegen`."""

from pathlib import Path
from typing import Annotated

import typer

from perceive_graph.cli.common import Settings, SpecArgument, load_spec, say, say_result
from perceive_graph.compiler.checks.verdicts import describe_params


def codegen(
    spec: SpecArgument,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.py", help="The module.")],
    settings: Settings = None,
    labels: Annotated[
        bool, typer.Option("--labels", help="Take a label per token, as bind_tokens does.")
    ] = False,
    attention: Annotated[
        bool, typer.Option("--attention", help="Add attend, over SDPA and FlexAttention.")
    ] = False,
    tests: Annotated[bool, typer.Option("--tests", help="Add test_FILE.py beside it.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing, and exit 1 if a file is stale.")
    ] = False,
) -> None:
    """Write a spec as a module that needs only torch. Exits 1 if a check fails."""
    from perceive_graph.codegen.coverage import FailedCheckError
    from perceive_graph.codegen.module import Module
    from perceive_graph.codegen.output import files_of, stale, write

    module = Module(load_spec(spec, settings), labels, attention)
    try:
        files = files_of(module, output, tests)
    except FailedCheckError as error:
        say(error, "red", err=True)
        raise typer.Exit(1) from None

    if check:
        outdated = stale(files)
        for path in files:
            say(f"{'stale' if path in outdated else 'current':<8}{path}")
        raise typer.Exit(1 if outdated else 0)
    write(files, module.spec.definition.files)
    for result in module.coverage.results:
        say_result(result)
    if module.coverage.pinned:
        say(f"pinned  {describe_params(module.coverage.pinned)}")
    for path in files:
        say(f"wrote   {path}")
