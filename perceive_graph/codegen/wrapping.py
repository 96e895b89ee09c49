"""Breaks long lines as `ruff format` leaves them, so that the output never depends on ruff."""

import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise

WIDTH = 100
_STEP = " " * 4
_MAY_BE_LONG = "# noqa: E501, RUF100"  # the second is for projects that allow long lines anyway
_PIECE = re.compile(r'"(?:[^"\\]|\\.)*"|.')
_LOOSEST_FIRST = "if|else", "or", "and", "[<>=!]=|[<>]", r"\|", "&", "[-+]", r"\*|//|%"


def prose(text: str, lead: str = "") -> list[str]:
    lines = textwrap.wrap(text, WIDTH - len(lead), break_long_words=False, break_on_hyphens=False)
    return [lead + line for line in lines]


def filled(data: str, indent: int) -> str:
    """A literal on as few lines as hold it, for where the formatter is off."""
    lead = " " * indent
    return textwrap.fill(
        data, WIDTH, initial_indent=lead, subsequent_indent=lead + _STEP, break_long_words=False
    )


def wrap(code: str) -> str:
    """Each line that is too long must be a comment, a whole statement or an item in brackets."""
    return "\n".join(part for line in code.split("\n") for part in _wrap_line(line))


def _wrap_line(line: str) -> list[str]:
    text = line.lstrip(" ")
    indent = line.removesuffix(text)
    if len(line) <= WIDTH:
        return [line]
    if text.startswith("# "):
        return prose(text[2:], f"{indent}# ")
    returns_a_call = re.fullmatch(r"return [\w.]+\(~+\)", _outline(text))
    if text.startswith(("if ", "return ")) and not returns_a_call:
        return [f"{line}  # fmt: skip  {_MAY_BE_LONG}"]  # ruff's brackets are hard to foresee
    if text.startswith("yield "):
        text = f"yield ({text.removeprefix('yield ')})"
    return list(_open_brackets(text, indent))


def _split(text: str, indent: str) -> Iterator[str]:
    """An expression within brackets, broken before its loosest operators or else opened up."""
    if len(indent + text) <= WIDTH:
        yield indent + text
        return
    outline = _outline(text)
    for operators in _LOOSEST_FIRST:
        if cuts := [match.start() for match in re.finditer(f"(?<=..) (?:{operators}) ", outline)]:
            for start, stop in pairwise([-1, *cuts, len(text)]):
                yield from _split(text[start + 1 : stop], indent)
            return
    yield from _open_brackets(text, indent)


def _open_brackets(text: str, indent: str) -> Iterator[str]:
    """The last brackets, with a line for each item. A comma after the last keeps them so."""
    pairs = list(re.finditer(r"(\w?)([(\[{])(~+)", _outline(text)))
    if not pairs:
        yield f"{indent}{text}  {_MAY_BE_LONG}"
        return
    start, stop = pairs[-1].span(3)
    body = text[start:stop].removesuffix(",")
    commas = [match.start() for match in re.finditer(", ", _outline(body))]
    only_groups = pairs[-1].group(1, 2) == ("", "(") and "," not in _outline(text[start:stop])
    yield indent + text[:start]
    for first, end in pairwise([-2, *commas, len(body)]):
        item = body[first + 2 : end]
        yield from _split(item if only_groups else f"{item},", indent + _STEP)
    yield indent + text[stop:]


def _outline(text: str) -> str:
    """The text with `~` for all that stands within brackets, and `_` for other strings."""
    outline, depth = [], 0
    for piece in _PIECE.findall(text):
        if piece in (")", "]", "}"):
            depth -= 1
        if depth:
            outline.append("~" * len(piece))
        else:
            outline.append(piece if len(piece) == 1 else "_" * len(piece))
        if piece in ("(", "[", "{"):
            depth += 1
    return "".join(outline)
