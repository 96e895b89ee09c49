"""From a spec to the text of its module."""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from keyword import iskeyword
from pathlib import PurePath

from perceive_graph.codegen.coverage import Coverage, cover
from perceive_graph.codegen.positions import spell_positions
from perceive_graph.codegen.rendering import MARK, render
from perceive_graph.codegen.spelling import OPERATORS, Speller, escaped
from perceive_graph.codegen.wrapping import prose
from perceive_graph.compiler.checks.verdicts import Result, describe_params
from perceive_graph.compiler.ir.definition import Clause, Rule, Segment, param_values
from perceive_graph.compiler.ir.expr import Expr, scopes
from perceive_graph.compiler.language.names import RESERVED
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support import limits

_OPTIONS = (
    "dtype",
    "queries",
    "keys",
    "block_size",
    "given",
    "steps",
    "backend",
    "scale",
    "dropout_p",
)


@dataclass(frozen=True)
class Module:
    """`labels` asks for the keywords of `bind_tokens`, and `attention` for `attend`."""

    spec: Spec
    labels: bool = False
    attention: bool = False

    @cached_property
    def coverage(self) -> Coverage:
        return cover(self.spec)

    @property
    def labelled(self) -> bool:
        return self.labels or any(len(block.units) > 1 for block in self.spec.definition.layout)

    @cached_property
    def inputs(self) -> dict[str, str]:
        """The keyword for each segment, tag and attr that `bind` takes."""
        definition = self.spec.definition
        segments = () if self.labelled else definition.segments
        return _keywords([*segments, *definition.tags, *definition.attrs], _OPTIONS)

    @cached_property
    def params(self) -> dict[str, str]:
        """The keyword for each param."""
        return _keywords(self.spec.params, [*_OPTIONS, *self.inputs.values()])

    @cached_property
    def text(self) -> str:
        return "\n".join([MARK, *self._header(), '"""', "", self._code()])

    def _code(self) -> str:
        definition, coverage = self.spec.definition, self.coverage
        spell, rules = Speller(definition, self.params), self._rules()
        compared = {op for own in rules.values() for c in own for _, op, _ in c.comparisons}
        segments, positions = definition.segments.values(), spell_positions(spell, self.labelled)
        return render(
            "module",
            definition=definition,
            coverage=coverage,
            labelled=self.labelled,
            attention=self.attention,
            spell=spell,
            rules=rules,
            operators=sorted(OPERATORS[op] for op in compared | {"=="}),
            bounds=dict(self._bounds(spell)),
            positions=positions,
            keeps_params=positions.reads_params or bool(coverage.decodable),
            params={self.params[name]: value for name, value in self.spec.params.items()},
            clashes={name: keyword for name, keyword in self.params.items() if name in _OPTIONS},
            renamed={keyword: name for name, keyword in self.inputs.items() if keyword != name},
            carriers={
                field: [each.name for each in segments if field in each.fields]
                for field in (*definition.tags, *definition.attrs)
            },
            **self._layout_needs(),
        )

    def _rules(self) -> dict[Rule, list[Clause]]:
        """Each rule's clauses, whose selections have the values of pinned flags."""
        pinned = self.coverage.pinned.items()
        flags = param_values({name: value for name, value in pinned if isinstance(value, bool)})
        rules: dict[Rule, list[Clause]] = {rule: [] for rule in self.spec.definition.rules}
        for clause in self.spec.definition.clauses:
            if (known := clause.given(flags)).queries and known.keys:
                rules[clause.rule].append(replace(known, comparisons=clause.comparisons))
        return rules

    def _layout_needs(self) -> dict[str, object]:
        """Which parts of binding the layout calls for."""
        layout = self.spec.definition.layout
        segments = self.spec.definition.segments.values()
        repeats = [block for block in layout if len(block.units) == 1 and not block.is_lone]
        several = [block for block in layout if not block.is_lone]
        return {
            "has_mix": any(len(block.units) > 1 for block in layout),
            "mixed": [
                each.name for block in layout if len(block.units) > 1 for each in block.segments
            ],
            "has_single": any(block.is_lone for block in layout),
            "has_rounds": any(len(block.units) == 1 for block in layout),
            "has_bounds": any(
                each.min_length != 0 or each.max_length is not None for each in segments
            ),
            "has_repeats": bool(repeats),
            "has_any": any(block.count is None for block in repeats),
            "has_fixed": any(_is_fixed(each) for block in several for each in block.segments),
            "has_optional_rounds": any(
                block.count is not None and not any(map(_is_required, block.segments))
                for block in repeats
            ),
            # Nothing in the labels shows where the spans of these end.
            "seamless": [
                first.name
                for first, *others in (block.segments for block in several)
                if not others and not _is_fixed(first)
            ],
        }

    def _bounds(self, spell: Speller) -> Iterator[tuple[str, str]]:
        """Each test that the params must pass, with what it is about."""

        def between(least: Expr, value: Expr, most: Expr | None) -> str:
            if most is None:
                return f"{spell.expression(value)} >= {spell.expression(least)}"
            return " <= ".join(map(spell.expression, (least, value, most)))

        definition = self.spec.definition
        counts = [block.count for block in definition.layout if block.count is not None]
        for var in param_values(self.spec.params):
            param = definition.params[var.name]
            if var in counts and param.maximum is None and _is_natural(param.minimum):
                counts = [count for count in counts if count != var]  # one test serves both
                yield between(param.minimum, var, limits.REPEAT_COUNT), f"'{var.name}'"
            elif not param.is_flag:
                yield between(param.minimum, var, param.maximum), f"'{var.name}'"
        for count in filter(scopes, counts):
            yield between(0, count, limits.REPEAT_COUNT), "a repeat count"
        for name, each in definition.segments.items():
            is_range = each.max_length is not None and not _is_fixed(each)
            most = each.max_length if is_range else limits.INTEGER
            if scopes(each.min_length, most or 0):
                yield between(0, each.min_length, most), f"the length of '{name}'"

    def _header(self) -> list[str]:
        """The lines of the module's docstring, up to its closing quotes."""
        spec, pinned, results = self.spec, self.coverage.pinned, self.coverage.results
        origin = [PurePath(spec.definition.file).name]
        origin += [f"--set {describe_params({n: spec.params[n]})}" for n in sorted(spec.fixed)]
        origin += [f"--{name}" for name in ("labels", "attention") if getattr(self, name)]
        scope = f", with {describe_params(pinned)}" if pinned else ""
        renamed = [
            f"`{name}` is the keyword `{keyword}`."
            for name, keyword in [*self.inputs.items(), *self.params.items()]
            if name != keyword
        ]
        claim = f"For all that `bind` accepts{scope}:" if results else "The spec has no checks."
        source = _in_docstring(f"Generated from {' '.join(origin)}.")
        lines = [*prose('"""' + (_in_docstring(spec.doc) or "Attention masks.")), ""]
        lines += prose(" ".join([source, *renamed, claim]))
        return lines + [line for result in results for line in _verdict(result)]


def _is_fixed(segment: Segment) -> bool:
    return segment.min_length == segment.max_length


def _is_natural(expr: Expr) -> bool:
    return isinstance(expr, int) and expr >= 0


def _is_required(segment: Segment) -> bool:
    return isinstance(segment.min_length, int) and segment.min_length > 0


def _verdict(result: Result) -> list[str]:
    text = f"{result.verdict} {result.name}: {result.check.text}"
    if result.verdict != "proved":
        text += f" ({'; '.join(result.detail.splitlines())})"
    first, *rest = prose(_in_docstring(text), "  ")
    return [f"- {first.lstrip()}", *rest]


def _in_docstring(text: str) -> str:
    return escaped(text.strip()).replace('"', '\\"')


def _keywords(names: Iterable[str], taken: Iterable[str]) -> dict[str, str]:
    """Each name as it is, or with underscores after it where Python or the module has that word."""
    keywords: dict[str, str] = {}
    for name in names:
        keyword = unicodedata.normalize("NFKC", name)  # as Python reads identifiers
        while iskeyword(keyword) or keyword in {*taken, *keywords.values(), "__debug__", *RESERVED}:
            keyword += "_"
        keywords[name] = keyword
    return keywords
