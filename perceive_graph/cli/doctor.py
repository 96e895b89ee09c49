"""The verb `doctor`."""

from typing import Annotated

import typer

from perceive_graph.cli.common import say


def doctor(
    device: Annotated[
        str | None, typer.Option(help="By default the accelerator, or else the CPU.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="By default float32 on the CPU, and else bfloat16.")
    ] = None,
    length: Annotated[int, typer.Option(min=16, help="Tokens to an item in the timings.")] = 2048,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Leave out a path; flex also leaves out FlexAttention."),
    ] = None,
) -> None:
    """Check and time attention on this machine, for a bug report. Exits 1 if a check fails."""
    from perceive_graph.runtime.diagnosis import Diagnosis  # which imports torch

    diagnosis = Diagnosis(device, dtype, skip or [])
    for line in diagnosis.report(length):
        say(line)
    raise typer.Exit(1 if diagnosis.has_faults else 0)
