"""From a spec to the text of its module."""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from keyword import iskeyword
from pathlib import PurePath

from perceive_graph.codegen.coverage import Coverage, cover
from perceive_graph.codegen.facts import spell_facts
from perceive_graph.codegen.layout import Layout, is_fixed
from perceive_graph.codegen.positions import spell_positions
from perceive_graph.codegen.rendering import MARK, render
from perceive_graph.codegen.spelling import OPERATORS, Speller, escaped
from perceive_graph.codegen.wrapping import prose
from perceive_graph.compiler.checks.verdicts import Result, describe_params
from perceive_graph.compiler.ir.definition import COLUMN, INDEX_FIELDS, Clause, Rule, param_values
from perceive_graph.compiler.ir.expr import Expr, Var, scopes, variables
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
        blocks = (block for top in self.spec.definition.layout for block in top.blocks)
        return self.labels or any(len(block.units) > 1 for block in blocks)

    @property
    def _options(self) -> tuple[str, ...]:
        return (*_OPTIONS, "heads") if self.spec.definition.heads else _OPTIONS

    @cached_property
    def inputs(self) -> dict[str, str]:
        """The keyword for each segment, tag and attr that `bind` takes."""
        definition = self.spec.definition
        segments = () if self.labelled else definition.segments
        return _keywords([*segments, *definition.tags, *definition.attrs], self._options)

    @cached_property
    def params(self) -> dict[str, str]:
        """The keyword for each param."""
        return _keywords(self.spec.params, [*self._options, *self.inputs.values()])

    @cached_property
    def text(self) -> str:
        return "\n".join([MARK, *self._header(), '"""', "", self._code()])

    def _code(self) -> str:
        definition, coverage = self.spec.definition, self.coverage
        spell, rules = Speller(definition, self.params), self._rules()
        compared = {op for own in rules.values() for c in own for _, op, _ in c.comparisons}
        rule_lines = list(spell.rules(rules))
        rules_may_refuse = spell.reads_fields or spell.checks_overflow
        segments, positions = definition.segments.values(), spell_positions(spell)
        layout, facts = Layout(spell, self.labelled), spell_facts(spell, self.labelled)
        read = variables(*(expr for own in rules.values() for c in own for expr in c.exprs))
        fields = {var.name for var in read if var.scope in ("query", "key")}
        return render(
            "module",
            definition=definition,
            coverage=coverage,
            labelled=self.labelled,
            attention=self.attention,
            spell=spell,
            layout=layout,
            rules=rule_lines,
            has_clauses=any(rules.values()),
            items_agree=not self.labelled and fields <= {COLUMN, *INDEX_FIELDS},
            by_head=len(definition.head_kinds) > 1,
            facts=facts,
            compares_neighbours=any(f.per_span or f.rising for s in segments for f in s.facts),
            has_tree=any(each.tree for each in segments),
            operators=sorted(OPERATORS[op] for op in compared | {"=="}),
            bounds=dict(self._bounds(spell)),
            positions=positions,
            keeps_first=bool(facts) or not positions.is_plain or layout.needs_rounds,
            rules_may_refuse=rules_may_refuse,
            params={self.params[name]: value for name, value in self.spec.params.items()},
            clashes={name: keyword for name, keyword in self.params.items() if name in _OPTIONS},
            renamed={keyword: name for name, keyword in self.inputs.items() if keyword != name},
            carriers={
                field: [each.name for each in segments if field in each.fields]
                for field in (*definition.tags, *definition.attrs)
            },
        )

    def _rules(self) -> dict[Rule, list[Clause]]:
        """Each rule's clauses, whose selections have the values of pinned flags."""
        pinned = self.coverage.pinned.items()
        flags = param_values({name: value for name, value in pinned if isinstance(value, bool)})
        if len(kinds := self.spec.definition.head_kinds) == 1:
            flags[Var("head", kinds[0])] = 1
        rules: dict[Rule, list[Clause]] = {rule: [] for rule in self.spec.definition.rules}
        for clause in self.spec.definition.clauses:
            if (known := clause.given(flags)).queries and known.keys:
                rules[clause.rule].append(replace(known, comparisons=clause.comparisons))
        return rules

    def _bounds(self, spell: Speller) -> Iterator[tuple[str, str]]:
        """Each test that the params must pass, with what it is about."""

        def between(least: Expr, value: Expr, most: Expr | None) -> str:
            if most is None:
                return f"{spell.expression(value)} >= {spell.expression(least)}"
            return " <= ".join(map(spell.expression, (least, value, most)))

        definition = self.spec.definition
        counts = [b.count for top in definition.layout for b in top.blocks if b.count is not None]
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
            is_range = each.max_length is not None and not is_fixed(each)
            most = each.max_length if is_range else limits.INTEGER
            if scopes(each.min_length, most or 0):
                yield between(0, each.min_length, most), f"the length of '{name}'"
            for field, low, high, *_ in each.facts:
                if low is not None and high is not None and scopes(low, high):
                    yield between(low, high, None), f"the range of '{field}'"

    def _header(self) -> list[str]:
        """The lines of the module's docstring, up to its closing quotes."""
        spec, pinned, results = self.spec, self.coverage.pinned, self.coverage.results
        origin = [PurePath(spec.definition.file).name]
        origin += [f"--set {describe_params({n: spec.params[n]})}" for n in sorted(spec.fixed)]
        origin += [f"--{name}" for name in ("labels", "attention") if getattr(self, name)]
        scope = f", with {describe_params(pinned)}" if pinned else ""
        if spec.definition.depth is not None:
            scope += f", in a stack of exactly {spec.definition.depth} layers"
        broken = [check for check in spec.definition.checks if check.broken_on_purpose]
        renamed = [
            f"`{name}` is the keyword `{keyword}`."
            for name, keyword in [*self.inputs.items(), *self.params.items()]
            if name != keyword
        ]
        claim = f"For all that `bind` accepts{scope}:" if results else "The spec claims nothing."
        source = _in_docstring(f"Generated from {' '.join(origin)}.")
        lines = [*prose('"""' + (_in_docstring(spec.doc) or "Attention masks.")), ""]
        lines += prose(" ".join([source, *renamed, claim]))
        lines += [line for result in results for line in _item(_verdict(result))]
        if broken:
            lines += ["", "This variant breaks these checks on purpose, so they do NOT hold:"]
        return lines + [line for check in broken for line in _item(f"{check.name}: {check.text}")]


def _is_natural(expr: Expr) -> bool:
    return isinstance(expr, int) and expr >= 0


def _verdict(result: Result) -> str:
    text = f"{result.verdict} {result.name}: {result.check.text}"
    if result.verdict != "proved":
        text += f" ({'; '.join(result.detail.splitlines())})"
    return text


def _item(text: str) -> list[str]:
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
