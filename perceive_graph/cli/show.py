"""The verbs `list` and `show`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from perceive_graph.cli.common import Head, Inputs, Layer, Settings, SpecArgument, load_spec, say
from perceive_graph.cli.compare import load_pair
from perceive_graph.compiler.ir.definition import MaskKind
from perceive_graph.compiler.language.inheritance import bundled
from perceive_graph.compiler.language.loader import read_file
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.compiler.support.files import replacing, require_replaceable


class Language(StrEnum):
    mermaid = "mermaid"
    dot = "dot"


_SUFFIXES = {".mmd": Language.mermaid, ".dot": Language.dot, ".gv": Language.dot}
_PICTURES = ".svg", ".png", ".pdf"


def list_specs() -> None:
    """List the bundled specs."""
    from perceive_graph.cli.terminal import print_library

    print_library([read_file(path) for path in bundled().values()])


def show(
    spec: SpecArgument,
    inputs: Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A picture (.svg, .png, .pdf), .mmd or .dot."),
    ] = None,
    settings: Settings = None,
    layer: Layer = None,
    head: Head = None,
    blocks: Annotated[
        int | None, typer.Option(metavar="SIZE", help="Draw the block lists at this block size.")
    ] = None,
    witness: Annotated[
        str | None, typer.Option(metavar="CHECK", help="Draw the chain that refutes this check.")
    ] = None,
    diff: Annotated[
        str | None, typer.Option(metavar="OLD", help="Draw what changed since this spec.")
    ] = None,
    format: Annotated[Language | None, typer.Option(help="Give the graph as text.")] = None,
) -> None:
    """Show who sees whom, and the mask of an example sequence: in the terminal, or as a figure."""
    suffix = output.suffix.lower() if output else ""
    if output and suffix in _PICTURES:
        if format:
            raise BindError(f"--format {format} gives text, but {output} names a picture")
        from perceive_graph.pictures.figure import draw

        old, new = load_pair(diff, spec, settings) if diff else (None, load_spec(spec, settings))
        require_replaceable(output, new.definition.files + (old.definition.files if old else ()))
        picture = draw(
            new, *inputs or [], layer=layer, head=head, blocks=blocks, witness=witness, against=old
        )
        picture.save(output)
    elif any(option is not None for option in (blocks, witness, diff)):
        raise BindError("--blocks, --witness and --diff draw a picture; add -o FILE.svg")
    elif language := format or _SUFFIXES.get(suffix):
        if inputs:
            raise BindError("the graph does not depend on lengths, tags or attrs; leave them out")
        _write_graph(load_spec(spec, settings), language, MaskKind(layer, head), output)
    elif output:
        raise BindError(f"{output} must end in one of {', '.join([*_PICTURES, *_SUFFIXES])}")
    else:
        from perceive_graph.cli.terminal import print_spec

        print_spec(load_spec(spec, settings), inputs or [], MaskKind(layer, head))
    if output:
        say(f"saved   {output}")


def _write_graph(spec: Spec, language: Language, kind: MaskKind, output: Path | None) -> None:
    from perceive_graph.pictures.text import dot, mermaid

    text = (dot if language is Language.dot else mermaid)(spec, *kind)
    if output is None:
        typer.echo(text, nl=False)
    else:
        with replacing(output, spec.definition.files) as scratch:
            scratch.write_text(text, encoding="utf-8")
