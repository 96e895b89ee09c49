"""The bare names in the indices on a left side, such as `t` and `i` in `look[t, i]`."""

from collections import Counter
from collections.abc import Collection, Container
from difflib import get_close_matches

from lark import Token

from perceive_graph.compiler.language.names import RESERVED
from perceive_graph.compiler.language.parser import Syntax, place_of
from perceive_graph.compiler.language.yaml_text import Text
from perceive_graph.compiler.support.errors import SpecError


class IndexNames:
    """Those of one rule or check. `depths` says which index each name first stands for."""

    def __init__(
        self, text: Text, tree: Syntax, params: Collection[str], kinds: Container[str]
    ) -> None:
        self._text = text
        included = tree.children[0].children[0].children
        self._terms = [(term, _bare_names(term, params)) for term in included]
        self.depths: dict[str, int] = {}
        mentions = Counter(node.children[0] for node in tree.find_data("name"))
        for _, names in self._terms:
            mentions.subtract(names.keys())
            for name, depth in names.items():
                self.depths.setdefault(str(name), depth)
        self.used = {str(name) for name, count in mentions.items() if count}
        for name in (name for _, names in self._terms for name in names):
            if name in kinds:
                message = f"'{name}' is a kind of layer or head, so it cannot name an index"
                raise SpecError(message, place_of(text, name))
            # Otherwise a misspelt param would silently stand for every index.
            near = get_close_matches(name, [*params, "last"], n=1, cutoff=0.8)
            if near and name not in self.used:
                message = (
                    f"unknown param '{name}'; did you mean '{near[0]}'? '*' leaves an index free"
                )
                raise SpecError(message, place_of(text, name))

    def require_one_meaning(self, name: str, is_used: bool, is_nested: bool) -> None:
        """In a rule, a name is the same index of the query whichever term the query is in."""
        depth = self.depths.get(name, 0)
        for term, names in self._terms:
            if names.get(name) != depth and (is_used or name in names):
                spelling = f"{term.children[0]}[{', '.join(['*'] * depth + [name])}]"
                message = f"this rule uses '{name}', the query's index, so write '{spelling}' here"
                if is_nested and name not in self.depths:  # nothing shows which index is meant
                    message = (
                        f"this rule uses '{name}', so write it here at the depth that you mean, "
                        f"as in '{spelling}' or '{term.children[0]}[*, {name}]'"
                    )
                raise SpecError(message, place_of(self._text, term))


def _bare_names(term: Syntax, params: Container[str]) -> dict[Token | str, int]:
    found: dict[Token | str, int] = {}
    indices = term.children[1]
    for depth, index in enumerate(indices.children if indices else []):
        match index.children:
            case [None, bound] if bound.data == "name":
                name = bound.children[0]
                if name == "i" or not (name in params or name in RESERVED):
                    found.setdefault(name, depth)
    return found
