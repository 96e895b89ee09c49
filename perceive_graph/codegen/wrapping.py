"""Breaks lines that are too long, much as a formatter would. The code's meaning stays the same."""

import io
import re
import textwrap
import tokenize
from collections.abc import Iterator
from itertools import pairwise

WIDTH = 100
_STEP = " " * 4
_STRING = r"""[a-z]{0,2}(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_PIECE = re.compile(rf"{_STRING}|  #.*|\w+|.")
_PRAGMA = re.compile(r"  # (type|noqa):.*")  # linters do not count it, and it must keep its line
_LOOSEST_FIRST = (
    r" (?=for )",
    r"(?<=,) ",
    r" (?=if |else )",
    r" (?=or )",
    r" (?=and )",
    r" (?=[<>=!]= |[<>] )",
    r" (?=[-+] )",
    r" (?=\* |// |% )",
)


def wrap(code: str) -> str:
    lines = code.split("\n")
    depths: dict[int, int] = {}  # of brackets, at the head of each line that is not inside a string
    docstrings: set[int] = set()
    depth = 0
    for token in tokenize.generate_tokens(io.StringIO(code).readline):
        if token.start[0] not in docstrings:
            depths.setdefault(token.start[0], depth)
        if token.type == tokenize.OP:
            depth += (token.string in "([{") - (token.string in ")]}")
        elif token.type == tokenize.STRING and token.string.startswith('"""'):
            docstrings.update(range(token.start[0], token.end[0] + 1))
    wrapped: list[str] = []
    for number, line in enumerate(lines, 1):
        text = line.lstrip(" ")
        indent = line.removesuffix(text)
        if len(_PRAGMA.sub("", line)) <= WIDTH:
            wrapped.append(line)
        elif number in docstrings:
            wrapped += prose(text, indent)
        elif text.startswith("# "):
            wrapped += prose(text[2:], f"{indent}# ")
        else:
            wrapped += _split(text, indent, depths[number] > 0)
    return "\n".join(wrapped)


def prose(text: str, lead: str = "") -> list[str]:
    room = max(WIDTH - len(lead), WIDTH // 2)
    lines = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
    return [lead + line for line in lines]


def _split(text: str, indent: str, in_brackets: bool) -> Iterator[str]:
    if len(indent + text) <= WIDTH or len(indent) > WIDTH // 2:
        yield indent + text
        return
    outline, pairs = _outline(text)
    if in_brackets:
        for pattern in _LOOSEST_FIRST:
            if cuts := [match.start() for match in re.finditer(pattern, outline)]:
                for start, stop in pairwise([-1, *cuts, len(text)]):
                    yield from _split(text[start + 1 : stop], indent, True)
                return
    if pairs:
        is_signature = text.startswith("def ")
        start, stop = pairs[0] if is_signature else max(pairs, key=lambda pair: pair[1] - pair[0])
        body = text[start:stop]
        inner, _ = _outline(body)
        is_list = ", " in inner and not re.search(r" for |lambda |,$", inner)
        yield indent + text[:start]
        too_long = len(indent + _STEP + body) > WIDTH
        yield from _split(body + "," * (is_list and too_long), indent + _STEP, True)
        yield indent + text[stop:]
    elif in_brackets and (halves := _halves(text, WIDTH - len(indent) - 1)):
        yield indent + halves[0]
        yield from _split(halves[1], indent, True)
    else:
        yield indent + text


def _outline(text: str) -> tuple[str, list[tuple[int, int]]]:
    """The text with strings, comments and the insides of brackets blanked, and those insides."""
    outline, pairs = "", []
    opened: list[int] = []
    for piece in _PIECE.findall(text):
        if piece in ")]}" and opened:
            start = opened.pop()
            if not opened and start < len(outline):
                pairs.append((start, len(outline)))
        outline += "_" * len(piece) if opened or re.search("[\"'#]", piece) else piece
        if piece in "([{":
            opened.append(len(outline))
    return outline, pairs


def _halves(text: str, room: int) -> tuple[str, str] | None:
    """A line that is one string, as two strings that part after a space."""
    if not (match := re.fullmatch(r'(f?)"((?:[^"\\]|\\.)*)",?', text)):
        return None
    plain = re.sub(r"\{[^{}]*\}", lambda field: "_" * len(field[0]), text)
    cut = plain.rfind(" ", 0, room) + 1
    return (f'{text[:cut]}"', f'{match[1]}"{text[cut:]}') if cut else None
