"""The verb `probe`."""

import os
from typing import Annotated

import typer

from perceive_graph.cli.common import Inputs, Settings, SpecArgument, load_spec, say

_COLOURS = {"holds": "green", "leaks": "red", "untested": "yellow"}
# A convolution may bridge only a short span, and a mask may go wrong only within a long one.
_LONG_SPAN, _SHORT_SPAN = 4, 1


def probe(
    spec: SpecArgument,
    model: Annotated[
        str,
        typer.Option(metavar="NAME_OR_FOLDER", help="A Hugging Face model.", show_default=False),
    ],
    inputs: Inputs = None,
    settings: Settings = None,
) -> None:
    """Test the `never` checks on a running model. Exits 1 on a leak, and 2 if one is untested."""
    from perceive_graph.compiler.analysis.example import example

    loaded = load_spec(spec, settings)
    lengths = [_LONG_SPAN] if inputs else [_LONG_SPAN, _SHORT_SPAN]
    samples = (example(loaded.instance, inputs or [], length).labels() for length in lengths)
    batches = [loaded.bind_tokens(**labels) for labels in samples]  # type: ignore[arg-type]

    os.environ["USE_HUB_KERNELS"] = "NO"  # a quantized checkpoint may ask for code from the hub
    from perceive_graph.probing.pretrained import load_model, probe_pretrained

    pretrained = load_model(model)
    findings = probe_pretrained(batches[0], pretrained)
    for batch in batches[1:]:
        findings = findings.with_leaks_of(probe_pretrained(batch, pretrained))
    for finding in findings.values():
        say(f"{finding.outcome:<9}{finding.name}: {finding.claim}", _COLOURS.get(finding.outcome))
        say(finding.detail, indent=9)
    if not findings.ok:
        raise typer.Exit(1 if findings.leaks else 2)
