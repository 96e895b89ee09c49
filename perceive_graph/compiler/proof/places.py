"""A span and a token of a concrete sequence, as witnesses name them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Span(NamedTuple):
    name: str  # `prompt`, or `look[2]` where the segment repeats
    segment: str
    number: int  # its index
    length: int


@dataclass(frozen=True)
class TokenAt:
    span: str
    segment: str
    index: int
    offset: int
    pos: int
    fields: Mapping[str, int] = field(default_factory=dict)  # tags as booleans, and attrs

    def __str__(self) -> str:
        facts = [
            (name if value else f"not {name}") if isinstance(value, bool) else f"{name}={value}"
            for name, value in self.fields.items()
        ]
        return f"{self.span} ({', '.join([f'token {self.pos}', *facts])})"
