"""A loaded spec: the object that users hold."""

import os
from collections.abc import Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import networkx as nx

from perceive_graph.compiler.checks.decide import decide, first_refuted, in_threads
from perceive_graph.compiler.checks.verdicts import Report, Result
from perceive_graph.compiler.ir.definition import Definition
from perceive_graph.compiler.ir.instance import instantiate
from perceive_graph.compiler.language.loader import read_claim, read_file, read_text
from perceive_graph.compiler.proof.flow import Flow, Graph
from perceive_graph.compiler.proof.validity import require_nonzero_divisors, require_subjects
from perceive_graph.compiler.registry import DISPLAYS, load_entry
from perceive_graph.compiler.support.errors import BindError, Problem

if TYPE_CHECKING:
    import torch

    from perceive_graph.compiler.analysis.explain import Explanation
    from perceive_graph.compiler.binding.batch import Batch


def load(name_or_path: str | os.PathLike[str], /, **params: int) -> "Spec":
    """Load a bundled spec by name, or a file. Keywords fix params."""
    return validated(read_file(name_or_path), params)


def loads(text: str, /, **params: int) -> "Spec":
    """Load a spec from its YAML text. Keywords fix params."""
    return validated(read_text(text), params)


def validated(definition: Definition, params: Mapping[str, int]) -> "Spec":
    require_nonzero_divisors(definition)
    spec = Spec(definition, params)
    require_subjects(definition, definition.checks)
    return spec


class Spec:
    """Masks use the fixed params and the defaults of the others. Checks cover all the others."""

    def __init__(self, definition: Definition, fixed: Mapping[str, int]) -> None:
        self.definition = definition
        self.instance = instantiate(definition, fixed)
        self.fixed = {name: self.instance.params[name] for name in fixed}
        self._proved: dict[str, Result] = {}  # by check; these hold for all params not fixed

    def __repr__(self) -> str:
        fixed = "".join(f", {name}={value}" for name, value in self.fixed.items())
        return f"Spec({self.name!r}{fixed})"

    def _repr_svg_(self) -> str:
        return str(load_entry(DISPLAYS, "picture")(self).svg())

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def doc(self) -> str:
        return self.definition.doc

    @property
    def params(self) -> dict[str, int]:
        """The value of every param, fixed or default."""
        return dict(self.instance.params)

    @property
    def segments(self) -> tuple[str, ...]:
        """The segments' names in the order of the layout, which `bind_tokens` labels index."""
        return tuple(self.definition.segments)

    def with_params(self, /, **params: int) -> "Spec":
        """The spec with further params fixed. It reuses the proofs made so far."""
        spec = Spec(self.definition, {**self.fixed, **params})
        if self.fixed.items() <= spec.fixed.items():
            spec._proved.update(self._proved)
        return spec

    def check(self, *claims: str, warnings: bool = True) -> Report:
        """The verdict on each check, for all sequences and all values of the params not fixed.

        With `claims`, on those in place of the spec's own. Each is named by its text.
        """
        if claims:
            checks = [read_claim(self.definition, text) for text in claims]
            require_subjects(self.definition, checks)
            return Report(tuple(in_threads(partial(decide, self._flow), checks)))
        return Report(self._results, self._warnings if warnings else ())

    def graph(self, layer: str | None = None) -> Graph:
        """A networkx graph of spans, with an edge from each to those that it sees.

        Under `mix` and `repeat: any` a node is a segment. An edge has its `rule` and `line`, and
        all of its `rules`. With `layer`, only that kind of layer counts.
        """
        from perceive_graph.compiler.analysis.graph import span_graph

        self.definition.require_layer(layer)
        return span_graph(self.instance, layer)

    def dag(self, layer: str | None = None) -> "nx.DiGraph[int]":
        """The graph with each cycle as one node, whose `members` are its spans."""
        return nx.condensation(self.graph(layer))

    def explain(self, source: str, target: str) -> "Explanation":
        """Whether and how the tokens of one selector reach those of another."""
        from perceive_graph.compiler.analysis.explain import explain

        return explain(self.instance, self.fixed, source, target)

    @cached_property
    def _flow(self) -> Flow:
        return Flow(self.definition, self.fixed)

    @cached_property
    def _warnings(self) -> tuple[Problem, ...]:
        from perceive_graph.compiler.analysis.lint import warnings_for

        return warnings_for(self._flow, self.instance, self._results)

    @cached_property
    def _results(self) -> tuple[Result, ...]:
        flow = self._flow
        checks = self.definition.checks
        results = tuple(in_threads(lambda c: self._proved.get(c.name) or decide(flow, c), checks))
        self._proved.update({each.name: each for each in results if each.verdict == "proved"})
        return results

    @cached_property
    def _refutation(self) -> Result | None:
        """A check that fails at the params that masks use."""
        unproved = [check for check in self.definition.checks if check.name not in self._proved]
        return first_refuted(self.instance, unproved)

    def _require_unrefuted(self) -> None:
        if self._refutation is not None:
            raise BindError(
                f"{self.name} cannot be bound, since a check fails:\n{self._refutation}"
            )

    def bind(
        self,
        /,
        *,
        device: "torch.device | str | None" = None,
        unfinished: bool = False,
        **inputs: Any,
    ) -> "Batch":
        """Bind segments side by side: a [B, n] validity mask or a length each, tags and attrs."""
        from perceive_graph.compiler.binding.batch import Batch
        from perceive_graph.compiler.binding.inputs import Inputs
        from perceive_graph.compiler.binding.side_by_side import bind_side_by_side

        self._require_unrefuted()
        reader = Inputs(device)
        tokens = bind_side_by_side(self.instance, inputs, reader, unfinished)
        return Batch(self.instance, tokens, reader.device)

    def bind_tokens(
        self,
        segment: "torch.Tensor",
        index: "torch.Tensor | None" = None,
        valid: "torch.Tensor | None" = None,
        document: "torch.Tensor | None" = None,
        *,
        device: "torch.device | str | None" = None,
        unfinished: bool = False,
        **tags_and_attrs: "torch.Tensor",
    ) -> "Batch":
        """Bind a label per token. All inputs are [B, L], and `segment` indexes `segments`."""
        from perceive_graph.compiler.binding.batch import Batch
        from perceive_graph.compiler.binding.inputs import Inputs
        from perceive_graph.compiler.binding.labelled import bind_labelled

        self._require_unrefuted()
        reader = Inputs(device)
        labels = {"segment": segment, "index": index, "valid": valid, "document": document}
        tokens = bind_labelled(self.instance, labels | tags_and_attrs, reader, unfinished)
        return Batch(self.instance, tokens, reader.device)
