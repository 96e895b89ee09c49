"""From a spec to the text of its module."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import distribution
from keyword import iskeyword
from pathlib import PurePath

from perceive_graph.codegen.coverage import Coverage, cover
from perceive_graph.codegen.linker import link
from perceive_graph.codegen.reachable import CARRIED, public_names
from perceive_graph.codegen.rendering import render
from perceive_graph.codegen.sources import Symbol, read
from perceive_graph.codegen.spelling import escaped
from perceive_graph.codegen.wrapping import prose, wrap
from perceive_graph.compiler.checks.verdicts import Result, describe_params
from perceive_graph.compiler.ir.definition import Clause, Rule, Selection, param_values
from perceive_graph.compiler.ir.expr import Expr, scopes
from perceive_graph.compiler.language.names import RESERVED
from perceive_graph.compiler.registry import BACKENDS
from perceive_graph.compiler.spec import Spec

_NOTATION = f"{CARRIED}.notation"
# What the parser, the prover and the registry do at run time. "" is the module's own part.
_STAND_INS = {
    Symbol("perceive_graph.compiler.language.loader", "read_selector"): Symbol(
        _NOTATION, "read_selector"
    ),
    Symbol("perceive_graph.compiler.proof.decoding", "require_decodable"): Symbol(
        "", "_require_decodable"
    ),
    Symbol("perceive_graph.compiler.registry", "load_entry"): Symbol("", "_load_backend"),
}
_BATCH_METHODS = {"columns", "layer", "select", "to", "valid", "where"}
_EXPORTS = """
    Batch BindError SpecError bind block_mask decode_mask decode_positions dense from_lengths
    positions
"""
_LABELS = "segment", "index", "valid", "document"
_OPTIONS = "dtype queries keys block_size given steps backend scale dropout_p _bind _inputs"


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
        return self.labels or any(block.kind == "mix" for block in self.spec.definition.layout)

    @cached_property
    def inputs(self) -> dict[str, str]:
        """The keyword for each segment, tag and attr that `bind` takes."""
        definition = self.spec.definition
        segments = () if self.labelled else definition.segments
        return _keywords([*segments, *definition.tags, *definition.attrs], _OPTIONS.split())

    @cached_property
    def params(self) -> dict[str, str]:
        """The keyword for each param."""
        return _keywords(self.spec.params, [*_OPTIONS.split(), *self.inputs.values()])

    @cached_property
    def text(self) -> str:
        linked = link(self._entry(), _STAND_INS, _BATCH_METHODS)
        exports = [
            "SEGMENTS",
            *sorted(_EXPORTS.split() + ["attend", "sparsity_map"] * self.attention),
        ]
        return wrap(render("file", header=self._header(), exports=exports, linked=linked))

    def _entry(self) -> str:
        definition = self.spec.definition
        rules, labels = self._rules(), _LABELS * self.labelled
        groups = {  # but for those that speak of `i` or `last`, which no mask can be cut by
            name: selection
            for name, selection in definition.groups.items()
            if scopes(*selection.values()) <= {"key", "param"}
        }
        names = ["dense", "flex"] + ["attention", "triton"] * self.attention
        own = distribution("perceive-graph").entry_points.select(group=BACKENDS.name)
        return render(
            "module",
            notation={"name": _NOTATION, "names": public_names(read(_NOTATION))},
            backends={name: Symbol(own[name].module, own[name].attr) for name in names},
            definition=definition,
            defaults=self.spec.params,
            coverage=self.coverage,
            scopes=self._scopes(rules, groups.values()),
            groups=groups,
            rules=rules,
            labelled=self.labelled,
            labels=labels,
            inputs=self.inputs,
            params=self.params,
            attention=self.attention,
        )

    def _rules(self) -> list[tuple[Rule, list[Clause]]]:
        """Each rule with its clauses, whose selections have the values of pinned flags."""
        pinned = self.coverage.pinned
        flags = param_values(
            {name: pinned[name] for name in pinned if isinstance(pinned[name], bool)}
        )
        rules: dict[Rule, list[Clause]] = {rule: [] for rule in self.spec.definition.rules}
        for clause in self.spec.definition.clauses:
            if (known := clause.given(flags)).queries and known.keys:
                # With a constant for the key's side, Python would turn a comparison around.
                rules[clause.rule].append(replace(known, comparisons=clause.comparisons))
        return list(rules.items())

    def _scopes(
        self, rules: list[tuple[Rule, list[Clause]]], groups: Iterable[Selection]
    ) -> list[str]:
        definition = self.spec.definition
        exprs: list[Expr | None] = [block.count for block in definition.layout]
        exprs += [expr for _, clauses in rules for clause in clauses for expr in clause.exprs]
        exprs += [test for group in groups for test in group.values()]
        for param in definition.params.values():
            exprs += [param.minimum, param.maximum]
        for segment in definition.segments.values():
            exprs += [segment.min_length, segment.max_length]
            exprs += [] if isinstance(segment.positions, str) else segment.positions
        return sorted(scopes(*(expr for expr in exprs if expr is not None)))

    def _header(self) -> list[str]:
        """The lines of the module's docstring."""
        spec, (pinned, results, *_) = self.spec, self.coverage
        free = [name for name in spec.params if name not in pinned]
        settings = (
            f"--set {describe_params({name: spec.params[name]})}" for name in sorted(spec.fixed)
        )
        options = [*settings, *["--labels"] * self.labels, *["--attention"] * self.attention]
        origin = " ".join([PurePath(spec.definition.file).name, *options])
        scope = "every sequence that `bind` accepts"
        scope += f", and every value that it accepts for {', '.join(free)}" * bool(free)
        scope += f", with {describe_params(pinned)}" * bool(pinned)
        verdicts = [line for result in results for line in _verdict(result)]
        renamed = [
            f"`{name}` is the keyword `{keyword}`."
            for name, keyword in [*self.inputs.items(), *self.params.items()]
            if name != keyword
        ]
        paragraphs = [
            f"Attention masks for {spec.name}.",
            spec.doc,
            f"Generated from {origin}. It needs only torch, and is quicker with NumPy 2.",
            " ".join(renamed),
            f"The verdicts cover {scope}:" if results else "The spec has no checks.",
        ]
        lines = [line for text in paragraphs if text for line in [*prose(_in_docstring(text)), ""]]
        return lines + verdicts if verdicts else lines[:-1]


def _verdict(result: Result) -> list[str]:
    lead = " " * 12
    first, *rest = prose(_in_docstring(f"{result.name}: {result.check.text}"), lead)
    return [f"    {result.verdict:<8}{first.lstrip()}", *rest, *prose(result.detail, lead)]


def _in_docstring(text: str) -> str:
    return escaped(text).replace('"', '\\"')


def _keywords(names: Iterable[str], taken: Iterable[str]) -> dict[str, str]:
    """Each name as it is, or with underscores after it where Python or the module has that word."""
    keywords: dict[str, str] = {}
    for name in names:
        keyword = unicodedata.normalize("NFKC", name)  # as Python reads identifiers
        while iskeyword(keyword) or keyword in {*taken, *keywords.values(), *RESERVED, "__debug__"}:
            keyword += "_"
        keywords[name] = keyword
    return keywords
