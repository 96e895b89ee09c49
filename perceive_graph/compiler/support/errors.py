"""The two kinds of refusal, and the places in a spec that they point to."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches

_EXCERPT_MARGIN = 100


@dataclass(frozen=True)
class Place:
    """A stretch of one line in a spec. Lines and columns count from 1."""

    file: str
    line: int = 1
    column: int = 1
    width: int = 1
    excerpt: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def underlined(self) -> str:
        start = max(0, self.column - 1 - _EXCERPT_MARGIN)
        shown = printable(self.excerpt[start : self.column + _EXCERPT_MARGIN])
        indent = self.column - 1 - start
        carets = "^" * max(1, min(self.width, len(shown) - indent))
        return f"    {shown}\n    {' ' * indent}{carets}"


@dataclass(frozen=True)
class Problem:
    """One error or warning."""

    message: str
    place: Place | None = None

    def __str__(self) -> str:
        if self.place is None:
            return self.message
        heading = f"{self.place}: {self.message}"
        return f"{heading}\n{self.place.underlined()}" if self.place.excerpt else heading


class SpecError(ValueError):
    """A spec cannot be read, or its params are out of range. `problems` holds every cause.

    Args:
        message, place: The first cause, and where in the spec it stands.
        more: Further causes. Each has a `message` and a `place` too.

    >>> try:
    ...     pg.loads("{layout: [answer], rules: [answer sees anwser]}")
    ... except pg.SpecError as error:
    ...     print(error.problems[0].place, error.problems[0].message)
    <spec>:1:40 unknown segment or group 'anwser'; did you mean 'answer'?
    """

    def __init__(self, message: str, place: Place | None = None, *more: Problem) -> None:
        super().__init__(message, place, *more)
        self.problems = (Problem(message, place), *more)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class BindError(ValueError):
    """Data does not fit a spec, or a batch cannot be lowered as asked.

    >>> try:
    ...     pg.load("causal").bind(txet=4)
    ... except pg.BindError as error:
    ...     print(error)
    unknown input 'txet'; did you mean 'text'?
    """


def raise_problems(problems: Iterable[Problem]) -> None:
    """Raise one `SpecError` for all of the problems, if there are any."""
    if distinct := list(dict.fromkeys(problems)):
        raise SpecError(distinct[0].message, distinct[0].place, *distinct[1:])


def printable(text: object) -> str:
    """Users' text, unable to steer a terminal or to break a report."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in str(text))


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """The end of a sentence that suggests the nearest spelling, or nothing."""
    word, names = str(word).lower(), list(known)
    begins = [name for name in names if len(name) > 2 and word.startswith(name)]
    nearest = get_close_matches(word, names, n=1) or begins
    return f"; did you mean '{nearest[0]}'?" if nearest else ""


def unknown(kind: str, word: str, known: Iterable[str]) -> str:
    """A message for a name that does not exist, with the way to a right one."""
    names = list(known)
    choices = f"; expected one of: {', '.join(names)}" if 0 < len(names) <= 24 else ""
    return f"unknown {kind} '{word}'{did_you_mean(word, names) or choices}"
