"""The verbs `list` and `show`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from perceive_graph.cli.common import (
    Head,
    Layer,
    Settings,
    SpecsAndInputs,
    load_specs,
    one_file,
    say,
    specs_and_inputs,
)
from perceive_graph.compiler.ir.definition import MaskKind
from perceive_graph.compiler.language.inheritance import bundled
from perceive_graph.compiler.language.loader import read_file
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.compiler.support.files import replacing, require_replaceable

Language = Literal["mermaid", "dot"]
_SUFFIXES: dict[str, Language] = {".mmd": "mermaid", ".dot": "dot", ".gv": "dot"}
_PICTURES = ".svg", ".png", ".pdf"


def list_specs() -> None:
    """List the bundled specs."""
    from perceive_graph.cli.terminal import print_library

    print_library([read_file(path) for path in bundled().values()])


def show(
    words: SpecsAndInputs,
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
    """Show who sees whom, and an example's mask: in the terminal, or all in one figure."""
    names, inputs = specs_and_inputs(words)
    specs = load_specs([one_file(diff), *names] if diff else names, settings)
    suffix = output.suffix.lower() if output else ""
    if output and suffix in _PICTURES:
        if format:
            raise BindError(f"--format {format} gives text, but {output} names a picture")
        from perceive_graph.pictures.figure import draw

        require_replaceable(output, [file for spec in specs for file in spec.definition.files])
        # A file that is named twice is loaded once, so a spec may be compared with itself.
        old, new = (specs[0], specs[1:] or specs) if diff else (None, specs)
        picture = draw(
            new, *inputs, layer=layer, head=head, blocks=blocks, witness=witness, against=old
        )
        picture.save(output)
    elif any(option is not None for option in (blocks, witness, diff)):
        raise BindError("--blocks, --witness and --diff draw a picture; add -o FILE.svg")
    elif language := format or _SUFFIXES.get(suffix):
        if inputs:
            raise BindError("the graph does not depend on lengths, tags or attrs; leave them out")
        if len(specs) > 1:
            raise BindError(f"{language} text holds one graph; name one spec, or add -o FILE.svg")
        _write_graph(specs[0], language, MaskKind(layer, head), output)
    elif output:
        raise BindError(f"{output} must end in one of {', '.join([*_PICTURES, *_SUFFIXES])}")
    else:
        from perceive_graph.cli.terminal import print_specs

        print_specs(specs, inputs, MaskKind(layer, head))
    if output:
        say(f"saved   {output}")


def _write_graph(spec: Spec, language: Language, kind: MaskKind, output: Path | None) -> None:
    from perceive_graph.pictures.text import dot, mermaid

    text = (dot if language == "dot" else mermaid)(spec, *kind)
    if output is None:
        typer.echo(text, nl=False)
    else:
        with replacing(output, spec.definition.files) as scratch:
            scratch.write_text(text, encoding="utf-8")
