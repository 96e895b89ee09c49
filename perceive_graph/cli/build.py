"""The verb `build`."""

import inspect
import time
from typing import Annotated, Any

import typer

from perceive_graph.cli.common import (
    Head,
    Inputs,
    Layer,
    Settings,
    SpecArgument,
    load_spec,
    say,
    say_result,
)
from perceive_graph.compiler.binding.lower import lower
from perceive_graph.compiler.checks.verdicts import FailedCheck
from perceive_graph.compiler.registry import BACKENDS, load_entry
from perceive_graph.compiler.support.errors import BindError, unknown
from perceive_graph.compiler.support.files import output_path, require_replaceable


def build(
    spec: SpecArgument,
    inputs: Inputs = None,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="The file, which pg.load_masks reads."),
    ] = None,
    backends: Annotated[
        list[str] | None,
        typer.Option("--backend", "-b", help="dense by default. Several are saved as a dict."),
    ] = None,
    options: Annotated[
        list[str] | None,
        typer.Option(
            "--option", metavar="NAME=VALUE", help="Such as block_size=64 or dtype=bfloat16."
        ),
    ] = None,
    settings: Settings = None,
    layer: Layer = None,
    head: Head = None,
    heads: Annotated[
        int | None, typer.Option(metavar="COUNT", help="The query heads, for a spec with heads.")
    ] = None,
) -> None:
    """Check a spec, then build its masks for the given lengths. Exits 1 if a check fails."""
    from perceive_graph.compiler.analysis.example import example

    loaded = load_spec(spec, settings)
    if output is not None:
        require_replaceable(output_path(output), loaded.definition.files)
    if len(loaded.definition.head_kinds) > 1 and head is None and heads is None:
        raise BindError(f"{loaded.name} has kinds of head; give --heads COUNT or --head KIND")
    labels = example(loaded.instance, inputs or []).labels()
    report = loaded.check_at_params()
    for result in report.values():
        say_result(result)
    claimed = [result for result in report.values() if not result.check.broken_on_purpose]
    if any(result.verdict == "refuted" for result in claimed):
        raise typer.Exit(1)
    try:  # a check with no proof may still hold on this batch
        batch = loaded.bind_tokens(**labels)  # type: ignore[arg-type]
    except FailedCheck as error:
        say(error, "red", err=True)
        raise typer.Exit(1) from None
    for result in claimed:
        if result.fails():
            say(f"holds   {result.name}: on this batch")

    size, length = batch.shape
    built = {}
    options = options or []
    if heads is not None:
        options = [*options, f"heads={heads}"]
    for name, own in _options_by_backend(backends or ["dense"], options).items():
        start = time.perf_counter()
        built[name] = lower(batch, name, layer=layer, head=head, **own)
        elapsed = (time.perf_counter() - start) * 1e3
        kind = type(built[name]).__name__
        say(f"built   {name}: a {kind} for {size} x {length} tokens, in {elapsed:.1f} ms")
    if output:
        from perceive_graph.runtime.saving.files import save_masks

        save_masks(built if len(built) > 1 else next(iter(built.values())), output)
        say(f"saved   {output}")


def _options_by_backend(backends: list[str], options: list[str]) -> dict[str, dict[str, Any]]:
    """Each option goes to the back ends that have a parameter of its name."""
    accepted = {
        name: list(inspect.signature(load_entry(BACKENDS, name)).parameters)[1:]
        for name in backends
    }
    known = list(dict.fromkeys(option for names in accepted.values() for option in names))
    values = {}
    for option in options:
        name, _, text = option.partition("=")
        if name not in known:
            raise BindError(unknown("option", name, known))
        if name in values:
            raise BindError(f"the option '{name}' is given twice")
        values[name] = _option_value(text)
    return {name: {k: v for k, v in values.items() if k in own} for name, own in accepted.items()}


def _option_value(text: str) -> Any:
    import torch

    if "," in text:
        return tuple(map(_option_value, text.split(",")))
    if text.removeprefix("-").isdecimal():
        return int(text)
    if text in ("true", "false"):
        return text == "true"
    dtype = getattr(torch, text.removeprefix("torch."), None)
    return dtype if isinstance(dtype, torch.dtype) else text
