"""Which names a spec may declare."""

from collections.abc import Container

from perceive_graph.compiler.language.yaml_text import Text
from perceive_graph.compiler.support.errors import SpecError

_LANGUAGE_WORDS = """
    sees reaches never later except via within layer layers causally where if and or not min max
    all any last i query key pos offset true false repeat of mix
"""
_BINDING_KEYWORDS = "segment index valid document device unfinished"
RESERVED = frozenset(f"{_LANGUAGE_WORDS} {_BINDING_KEYWORDS}".split())


def declare(name: Text, kind: str, *taken: Container[str]) -> str:
    """The name as a plain string, once it is known to be free."""
    if not name.isidentifier():
        message = f"'{name}' cannot name a {kind}: use letters, digits and underscores"
        raise SpecError(message, name.place)
    if name in RESERVED:
        raise SpecError(f"'{name}' is a reserved word, so it cannot name a {kind}", name.place)
    if any(name in names for names in taken):
        raise SpecError(f"'{name}' is already declared, so it cannot name this {kind}", name.place)
    return str(name)
