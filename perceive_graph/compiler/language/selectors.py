"""From the syntax of a selector to a `Selection`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

from perceive_graph.compiler.ir.definition import (
    BUILT_IN_FIELDS,
    INDEX_FIELDS,
    Block,
    Segment,
    Selection,
    blocks_around,
    index_field,
    last_field,
    narrowed,
    segments_in,
)
from perceive_graph.compiler.ir.expr import (
    CHECK_INDEX,
    Expr,
    Var,
    condition,
    make,
    number,
    substitute,
)
from perceive_graph.compiler.language.expressions import Scope, named_variables, within_limits
from perceive_graph.compiler.language.parser import Syntax, place_of
from perceive_graph.compiler.language.yaml_text import Text
from perceive_graph.compiler.support.errors import SpecError, unknown

_LAST = Var("last", "")


@dataclass(frozen=True)
class Selectors:
    """Resolves selectors against a layout. Conditions read the token as `key`.

    Unless the scope says otherwise, `i` is a check's.
    """

    layout: tuple[Block, ...]
    groups: Mapping[str, Selection]
    scope: Scope

    @cached_property
    def segments(self) -> dict[str, Segment]:
        return segments_in(self.layout)

    @cached_property
    def _blocks_around(self) -> dict[str, tuple[Block, ...]]:
        return blocks_around(self.layout)

    @property
    def is_nested(self) -> bool:
        return self._nesting(self.segments) > 1

    def with_names(self, names: Mapping[str, Expr]) -> Self:
        return replace(self, scope=self.scope.with_names(names))

    def fields(self, selection: Selection, side: str) -> dict[str, Expr]:
        """The fields that all selected segments have. A selection of nothing may name any."""
        indices = INDEX_FIELDS[: self._nesting(self.segments)]
        is_flag = dict.fromkeys((*BUILT_IN_FIELDS, *indices), False)
        for segment in (self.segments[name] for name in selection or self.segments):
            for name in segment.fields:
                if all(name in self.segments[other].fields for other in selection):
                    is_flag[name] = name in segment.tags
        return named_variables(is_flag, side)

    def resolve_group(self, text: Text, tree: Syntax) -> Selection:
        """A selector that may end in a condition on the token."""
        selector, test = tree.children
        selection = self.resolve(text, selector)
        if not test:
            return selection
        fields = self.fields(selection, "key")
        scope = replace(self.scope, fields={"token": fields}, own_fields=fields)
        holds = condition(scope.resolve(text, test))
        return _narrowed_by_segment(selection, text, lambda _: holds)

    def resolve(self, text: Text, tree: Syntax) -> Selection:
        included, excluded = (
            union(self._term(text, term) for term in terms.children) if terms else {}
            for terms in tree.children
        )
        return _narrowed_by_segment(
            included, text, lambda name: make("not", excluded.get(name, False))
        )

    def _term(self, text: Text, term: Syntax) -> Selection:
        name, indices, *tags = term.children
        selection: Selection
        if name in self.groups:
            selection = self.groups[name]
        elif name in self.segments or name == "all":
            selection = dict.fromkeys(self.segments if name == "all" else [str(name)], True)
        else:
            message = unknown("segment or group", name, [*self.segments, *self.groups, "all"])
            raise SpecError(message, place_of(text, name))
        most = self._nesting(selection or self.segments)
        for depth, index in enumerate(indices.children if indices else []):
            if depth == most:
                count = "1 index" if most == 1 else f"{most} indices"
                message = f"'{name}' has {count}: one for each repeat or mix around it"
                raise SpecError(message, place_of(text, index))
            if index.data != "free":
                test = partial(self._with_last, self._index(text, index, depth), depth)
                selection = _narrowed_by_segment(selection, text, test)
        for tag in tags:
            selection = self._tagged(selection, text, tag)
        return selection

    def _nesting(self, segments: Iterable[str]) -> int:
        return max(1, *(len(self._blocks_around[name]) for name in segments))

    def _with_last(self, test: Expr, depth: int, segment: str) -> Expr:
        blocks = self._blocks_around[segment]
        count = blocks[depth].count if depth < len(blocks) else 1
        if count is not None:
            return substitute(test, {_LAST: make("-", count, 1)})
        last = Var("key", last_field(depth)) if depth else Var("last", segment)
        return substitute(test, {_LAST: last})

    def _index(self, text: Text, index: Syntax, depth: int) -> Expr:
        op, tree = index.children
        names = {"i": CHECK_INDEX, "last": _LAST, **self.scope.names}
        bound = number(self.scope.with_names(names).resolve(text, tree))
        if isinstance(bound, int) and bound < 0:
            spelling = "last" if bound == -1 else f"last - {-1 - bound}"
            message = f"an index is never negative; to count from the end write '{spelling}'"
            raise SpecError(message, place_of(text, tree))
        return make(str(op or "=="), Var("key", index_field(depth)), bound)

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
