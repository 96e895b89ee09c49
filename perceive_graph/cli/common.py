"""Options and output that the verbs share."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Annotated, ParamSpec

import typer

from perceive_graph.cli.progress import showing_progress
from perceive_graph.compiler.check_files import load_all
from perceive_graph.compiler.checks.verdicts import Result
from perceive_graph.compiler.language.inheritance import find
from perceive_graph.compiler.spec import Spec, load
from perceive_graph.compiler.support.errors import BindError, SpecError, printable, raise_problems
from perceive_graph.compiler.support.files import SPEC_SUFFIXES

SpecArgument = Annotated[str, typer.Argument(metavar="SPEC", help="A bundled name or a file.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Fix a param.")
]
_INPUTS_HELP = (
    "Lengths, as prompt=900 or, per item, prompt=900,700; name a segment again for its "
    "next span. Tags, as visual=4:800. Attrs, as anchor=3 or a value per token."
)
Inputs = Annotated[list[str] | None, typer.Argument(metavar="[NAME=VALUE]...", help=_INPUTS_HELP)]
SpecsAndInputs = Annotated[
    list[str],
    typer.Argument(
        metavar="SPEC... [NAME=VALUE]...", help=f"Bundled names, files or folders. {_INPUTS_HELP}"
    ),
]
Layer = Annotated[str | None, typer.Option(help="A kind of layer, where the spec has several.")]
Head = Annotated[str | None, typer.Option(help="A kind of head, where the spec has several.")]

_Arguments = ParamSpec("_Arguments")


def parse_settings(settings: list[str] | None, flag: str = "--set") -> dict[str, int]:
    params: dict[str, int] = {}
    for setting in settings or []:
        name, _, value = (part.strip() for part in setting.partition("="))
        if not re.fullmatch(r"true|false|[-+]?[0-9]{1,18}", value):
            raise SpecError(
                f"{flag} takes NAME=VALUE with true, false or an integer, not '{setting}'"
            )
        if name in params:
            raise SpecError(f"{flag} gives '{name}' twice")
        params[name] = value == "true" if value.isalpha() else int(value)
    return params


def load_spec(spec: str, settings: list[str] | None) -> Spec:
    return load(spec, **parse_settings(settings))


def load_specs(targets: list[str], settings: list[str] | None) -> list[Spec]:
    """Each gets those of the settings that it declares. A file that is named twice counts once."""
    entries = load_all([find(target) for target in targets], parse_settings(settings))
    raise_problems(error for entry in entries for error in entry.errors)
    return [entry.spec for entry in entries if entry.spec]


def one_file(target: str) -> str:
    if find(target).is_dir():
        raise IsADirectoryError(f"{target} is a folder, not a spec")
    return target


def specs_and_inputs(words: list[str]) -> tuple[list[str], list[str]]:
    """After the first word, NAME=VALUE is an input, unless it looks like a path, as lr=3.yaml."""
    specs, inputs = words[:1], list[str]()
    for word in words[1:]:
        is_path = "/" in word or word.lower().endswith(SPEC_SUFFIXES)
        (inputs if "=" in word and not is_path else specs).append(word)
    return specs, inputs


def say(text: object, colour: str | None = None, indent: int = 0, err: bool = False) -> None:
    for line in printable(text).splitlines():
        typer.secho(" " * indent + line, fg=colour, err=err)


def say_result(result: Result, indent: int = 0, strict: bool = False) -> None:
    colour = "green" if result.verdict == "proved" else "yellow"
    if result.fails(strict):
        colour = "red"
    verdict = typer.style(f"{result.verdict:<8}", fg=colour, bold=True)
    typer.echo(" " * indent + verdict + printable(f"{result.name}: {result.check.text}"))
    say(result.detail, indent=indent + 8)


def refusing(verb: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """Bad input ends in a message and exit status 2. A long run shows its progress."""

    @wraps(verb)
    def run(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> None:
        try:
            with showing_progress():
                verb(*arguments, **options)
        except BrokenPipeError:
            raise
        except (SpecError, BindError, OSError) as error:
            say(f"error: {error}", "red", err=True)
            raise typer.Exit(2) from None

    return run
