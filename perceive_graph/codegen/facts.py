"""The lines of a module's `_require_facts`, which refuses data that the proofs do not cover."""

from collections.abc import Iterable, Iterator

from perceive_graph.codegen.spelling import Speller, string
from perceive_graph.compiler.ir.definition import Fact
from perceive_graph.compiler.ir.expr import Var
from perceive_graph.compiler.ir.facts import forests, rising_fields


def spell_facts(spell: Speller, labelled: bool) -> list[str]:
    segments, lines = spell.definition.segments.values(), []

    def choose(names: Iterable[str]) -> str:
        return f"chosen = {spell.segments(names)} & t.valid"

    for segment in segments:
        if own := [line for fact in segment.facts for line in _lines(spell, segment.name, fact)]:
            lines += [choose([segment.name]), *own]
    for name, among in rising_fields(segments).items():
        previous = f"_previous(t, {string(name)}, chosen, {'t.document' if labelled else 0})"
        test = f"{_field(spell, name)} >= {previous}"
        lines += [choose(among), *_required(test, f"'{name}' breaks `rising: true`")]
    for tree, among in forests(segments).items():
        numbers = [_field(spell, tree.enter), _field(spell, tree.exit)]
        # Where no depth is bound the columns serve as one, since parents stand before children.
        depth = f"t.fields.get({string(tree.depth)}, t.column)" if tree.depth else "t.column"
        lines += [choose(among), f"_require_forest(t, chosen, {', '.join(numbers)}, {depth})"]
    return lines


def _lines(spell: Speller, segment: str, fact: Fact) -> Iterator[str]:
    field = _field(spell, fact.field)
    for key, op, bound in ("min", ">=", fact.minimum), ("max", "<=", fact.maximum):
        if bound is not None:
            yield from spell.overflow_checks(bound)
            test = f"{field} {op} {spell.expression(bound)}"
            yield from _required(test, f"'{fact.field}' breaks the `{key}` of '{segment}'")
    if fact.per_span:
        test = f"{field} == _previous(t, {string(fact.field)}, chosen, t.first)"
        yield from _required(test, f"'{fact.field}' breaks `per: span` of '{segment}'")


def _field(spell: Speller, name: str) -> str:
    return spell.expression(Var("key", name))


def _required(test: str, message: str) -> list[str]:
    return [f"holds = {test}", f"_require(holds | ~chosen, {string(message)})"]
