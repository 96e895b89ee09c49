"""From the syntax of a selector to a `Selection`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from perceive_graph.compiler.ir.definition import Block, Segment, Selection, narrowed
from perceive_graph.compiler.ir.expr import (
    CHECK_INDEX,
    Expr,
    Var,
    condition,
    make,
    number,
    substitute,
)
from perceive_graph.compiler.language.expressions import Scope, within_limits
from perceive_graph.compiler.language.parser import Syntax, place_of
from perceive_graph.compiler.language.yaml_text import Text
from perceive_graph.compiler.support.errors import SpecError, unknown

_LAST = Var("last", "")


@dataclass(frozen=True)
class Selectors:
    """Resolves selectors against a layout. Conditions read the token as `key`, `i` as a check's."""

    layout: tuple[Block, ...]
    groups: Mapping[str, Selection]
    scope: Scope

    @cached_property
    def segments(self) -> dict[str, Segment]:
        return {segment.name: segment for block in self.layout for segment in block.segments}

    def resolve(self, text: Text, tree: Syntax) -> Selection:
        included, excluded = (
            union(self._term(text, term) for term in terms.children) if terms else {}
            for terms in tree.children
        )
        return _narrowed_by_segment(
            included, text, lambda name: make("not", excluded.get(name, False))
        )

    def _term(self, text: Text, term: Syntax) -> Selection:
        name, index, *tags = term.children
        blocks = {segment.name: block for block in self.layout for segment in block.segments}
        selection: Selection
        if name in self.groups:
            selection = self.groups[name]
        elif name in blocks or name == "all":
            selection = dict.fromkeys(blocks if name == "all" else [str(name)], True)
        else:
            message = unknown("segment or group", name, [*blocks, *self.groups, "all"])
            raise SpecError(message, place_of(text, name))
        if index:
            test = self._index(text, index)
            selection = _narrowed_by_segment(
                selection, text, lambda s: substitute(test, {_LAST: _last(s, blocks[s])})
            )
        for tag in tags:
            selection = self._tagged(selection, text, tag)
        return selection

    def _index(self, text: Text, index: Syntax) -> Expr:
        op, tree = index.children
        bound = number(self.scope.with_names({"i": CHECK_INDEX, "last": _LAST}).resolve(text, tree))
        if isinstance(bound, int) and bound < 0:
            spelling = "last" if bound == -1 else f"last - {-1 - bound}"
            message = f"an index is never negative; to count from the end write '{spelling}'"
            raise SpecError(message, place_of(text, tree))
        return make(str(op or "=="), Var("key", "index"), bound)

    def _tagged(self, selection: Selection, text: Text, tag: Syntax) -> Selection:
        negated, name = tag.children
        tags = {each.name: each.tags for each in self.segments.values() if each.name in selection}
        known = dict.fromkeys(each for own in tags.values() for each in own)
        if selection and name not in known:
            raise SpecError(unknown("tag", name, known), place_of(text, name))

        def test(segment: str) -> Expr:
            has_tag = condition(Var("key", str(name))) if name in tags[segment] else False
            return make("not", has_tag) if negated else has_tag

        return _narrowed_by_segment(selection, text, test)


def union(selections: Iterable[Selection]) -> Selection:
    tests: dict[str, list[Expr]] = {}
    for selection in selections:
        for name, test in selection.items():
            tests.setdefault(name, []).append(test)
    return {name: make("any", *each) for name, each in tests.items()}


def _narrowed_by_segment(
    selection: Selection, text: Text, test: Callable[[str], Expr]
) -> Selection:
    return narrowed(
        {name: within_limits(make("all", own, test(name)), text) for name, own in selection.items()}
    )


def _last(segment: str, block: Block) -> Expr:
    return Var("last", segment) if block.count is None else make("-", block.count, 1)
