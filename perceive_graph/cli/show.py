"""The verbs `list` and `show`."""

from perceive_graph.cli.common import Inputs, Layer, Settings, SpecArgument, parse_settings
from perceive_graph.language.inheritance import bundled
from perceive_graph.language.loader import read_file
from perceive_graph.spec import load


def list_specs() -> None:
    """List the bundled specs."""
    from perceive_graph.cli.terminal import print_library

    print_library([read_file(name) for name in bundled()])


def show(
    spec: SpecArgument, inputs: Inputs = None, settings: Settings = None, layer: Layer = None
) -> None:
    """Show who sees whom, and the mask of an example sequence."""
    from perceive_graph.analysis.example import example
    from perceive_graph.cli.terminal import print_spec

    loaded = load(spec, **parse_settings(settings))
    print_spec(loaded, example(loaded.instance, inputs or [], usual_length=4).document(), layer)
