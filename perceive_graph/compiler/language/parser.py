"""Rules, checks, selectors and expressions as syntax trees."""

from functools import cache
from typing import Any, Literal, TypeAlias

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from perceive_graph.compiler.language.hints import hint_for
from perceive_graph.compiler.language.yaml_text import Text
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import Place, SpecError, did_you_mean

Syntax: TypeAlias = Any
"""A lark `Tree`. The grammar, not the type checker, says what its children are."""

_DESCRIBED = {
    "NAME": "a name",
    "INTEGER": "a number",
    "COMPARE": "a comparison",
    "DIVIDE": "'//'",
    "_EXCEPT_VIA": "'except via'",
    "_REACHES_EVERY": "'reaches every'",
    "$END": "the end",
}
_HINTS = {
    "/": "integer division is '//'",
    "=": "equality is '=='",
    "&": "narrow a selector with a tag, as in image.late, an index, 'except' or a 'where'",
    "|": "selectors are joined with a comma, conditions with 'or'",
    ":": "a rule has no colon",
}


@cache
def _parser() -> Lark:
    return Lark.open(
        "grammar.lark",
        rel_to=__file__,
        parser="lalr",
        lexer="basic",
        start=["rule", "check", "group", "expression"],
        propagate_positions=True,
    )


def parse(text: Text, start: Literal["rule", "check", "group", "expression"]) -> Syntax:
    try:
        tree = _parser().parse(str(text), start=start)
    except UnexpectedCharacters as error:
        hint = f"; {_HINTS[error.char]}" if error.char in _HINTS else ""
        at = error.pos_in_stream or 0
        raise SpecError(f"unexpected {error.char!r}{hint}", text.place_of(at, at + 1)) from None
    except UnexpectedToken as error:
        raise _unexpected(text, error, hint_for(text, start)) from None
    level = [tree]
    for _ in range(limits.EXPRESSION_DEPTH):
        level = [child for node in level for child in node.children if isinstance(child, Tree)]
    if level:
        raise SpecError(f"text may nest at most {limits.EXPRESSION_DEPTH} deep", text.place)
    return tree


def place_of(text: Text, node: Syntax | Token) -> Place:
    span: Any = node.meta if isinstance(node, Tree) else node
    return text.place_of(span.start_pos, span.end_pos)


def _unexpected(text: Text, error: UnexpectedToken, advice: str | None) -> SpecError:
    choices = sorted(
        _DESCRIBED.get(name) or f"'{_parser().get_terminal(name).pattern.value}'"
        for name in error.accepts or ["$END"]
    )
    listed = f"{', '.join(choices[:-1])} or {choices[-1]}" if len(choices) > 1 else choices[-1]
    hint = f"; {advice}" if advice else f"; expected {listed}"
    if error.token.type == "$END":
        return SpecError(f"the text ends too soon{hint}", text.place_of(len(text), len(text)))
    words = [choice.strip("'") for choice in choices if choice.startswith("'")]
    if not advice and (spelling := did_you_mean(error.token, words)):
        hint = spelling
    return SpecError(f"unexpected '{error.token.strip()}'{hint}", place_of(text, error.token))
