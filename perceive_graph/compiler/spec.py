"""A loaded spec: the object that users hold."""

import os
from collections.abc import Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import networkx as nx

from perceive_graph.compiler.analysis.explain import Explanation, explain
from perceive_graph.compiler.analysis.lint import warnings_for
from perceive_graph.compiler.checks.decide import decide
from perceive_graph.compiler.checks.verdicts import FailedCheck, Report, Result
from perceive_graph.compiler.ir.definition import Check, Definition
from perceive_graph.compiler.ir.instance import instantiate
from perceive_graph.compiler.language.loader import as_yaml, read_claim, read_file, read_text
from perceive_graph.compiler.proof.flow import Flow
from perceive_graph.compiler.proof.graph import Graph, attention_graph
from perceive_graph.compiler.proof.validity import require_subjects
from perceive_graph.compiler.registry import DISPLAYS, load_entry
from perceive_graph.compiler.solver.threads import in_threads, in_worker
from perceive_graph.compiler.support.errors import Problem
from perceive_graph.compiler.support.untraced import untraced

if TYPE_CHECKING:  # checking and drawing do without torch
    import torch

    from perceive_graph.compiler.binding.batch import Batch


def load(name_or_path: str | os.PathLike[str], /, **params: int) -> "Spec":
    """Load a spec. A mistake in it is a `SpecError` with the file, line and column.

    Args:
        name_or_path: The name of a bundled spec, or a YAML file.
        params: Values to fix. Masks use the defaults of the others, and checks cover them all.

    >>> pg.load("sliding_window", window=4)
    Spec('sliding_window', window=4)
    """
    return validated(read_file(name_or_path), params)


def loads(text: str, /, **params: int) -> "Spec":
    """Load a spec from its YAML `text`. `params` are values to fix, as in `load`.

    >>> pg.loads("{layout: [prompt, answer], rules: [answer sees prompt]}").segments
    ('prompt', 'answer')
    """
    return validated(read_text(text), params)


def validated(definition: Definition, params: Mapping[str, int]) -> "Spec":
    spec = Spec(definition, params)
    in_worker(lambda: require_subjects(definition, definition.checks))
    return spec


class Spec:
    """Says which tokens may see which. `load` and `loads` make one.

    Masks use the fixed params and the defaults of the others. Checks cover all the others.

    >>> spec = pg.load("sliding_window")
    >>> spec.name, spec.segments, list(spec.params)
    ('sliding_window', ('text',), ['window'])
    """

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
        """The stem of the spec's file."""
        return self.definition.name

    @property
    def doc(self) -> str:
        """The text under the key `doc`."""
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
        """The spec with these `params` fixed too. It reuses the proofs made so far.

        >>> pg.load("sliding_window").with_params(window=8).params
        {'window': 8}
        """
        spec = Spec(self.definition, {**self.fixed, **params})
        if self.fixed.items() <= spec.fixed.items():
            spec._proved.update(self._proved)
        return spec

    def to_yaml(self) -> str:
        """Text that needs no other file. `loads` makes the same spec of it, given `fixed`.

        >>> spec = pg.load("perceive_deliberate", pairs=2)
        >>> pg.loads(spec.to_yaml(), **spec.fixed).params == spec.params
        True
        """
        return as_yaml(self.definition)

    def check(self, *claims: str, warnings: bool = True) -> Report:
        """The verdict on each check, for all sequences and all values of the params not fixed.

        Args:
            claims: Checks to try in place of the spec's own. Each is named by its text.
            warnings: Whether to look for rules, spans and guards that do nothing, too.

        >>> spec = pg.load("transition_conditioned")
        >>> spec.check()["bottleneck"].verdict
        'proved'
        >>> spec.check("answer never reaches image").ok
        False
        """
        if claims:
            checks = [read_claim(self.definition, text) for text in claims]
            require_subjects(self.definition, checks)
            return Report(tuple(in_threads(partial(decide, self._flow), checks)))
        return Report(self._results, self._warnings if warnings else ())

    def check_at_params(self) -> Report:
        """The verdict on each check at just the params that masks use. Binding goes by this.

        >>> spec = pg.loads('''
        ... params: {debug: false}
        ... layout: [secret, answer]
        ... rules: [answer sees secret if debug]
        ... checks: {safe: answer never sees secret}''')
        >>> spec.check().ok, spec.check_at_params().ok
        (False, True)
        """
        return Report(self._results_at_params)

    def graph(self, layer: str | None = None, head: str | None = None) -> Graph:
        """A networkx graph of spans, with an edge from each to those that it sees.

        Under `mix` and `repeat: any` a node is a segment. An edge has its `rule` and `line`, and
        all of its `rules`. With `layer` or `head`, only that kind of layer or head counts.

        >>> pg.load("perceive_deliberate").graph().edges["look[1]", "think[0]"]["rule"]
        'look[i] sees think[i-1] if chain_links'
        """
        self.definition.require_layer(layer)
        self.definition.require_head(head)
        return attention_graph(self.definition, self.instance.params, layer, head)

    def dag(self, layer: str | None = None, head: str | None = None) -> "nx.DiGraph[int]":
        """`graph(layer, head)` with each cycle as one node, whose `members` are its spans.

        >>> spec = pg.loads("{layout: [a, b, c], rules: [a sees b, b sees a, c sees a]}")
        >>> sorted(sorted(members) for _, members in spec.dag().nodes(data="members"))
        [['a', 'b'], ['c']]
        """
        return nx.condensation(self.graph(layer, head))

    def explain(self, source: str, target: str) -> Explanation:
        """Whether and how the tokens of the selector `source` reach those of `target`.

        >>> found = pg.load("transition_conditioned").explain("answer", "image")
        >>> found.reaches, found.layers, found.crossings
        (True, 3, ('think[3]', 'look'))
        """
        return in_worker(lambda: explain(self.instance, self.fixed, source, target))

    @untraced
    def bind(
        self,
        /,
        *,
        device: "torch.device | str | None" = None,
        unfinished: bool = False,
        **inputs: Any,
    ) -> "Batch":
        """Bind segments side by side. Data that no proof covers is a `BindError`.

        Args:
            device: Where masks go. By default, where the inputs are.
            unfinished: Whether the sequence may stop before the layout does, as in decoding.
            inputs: For each segment a length, a [B, n] validity mask, or a list of those with one
                for each span, nested as its repeats are. For each tag and attr, its value at each
                token that has it.

        >>> pg.dense(pg.load("causal").bind(text=2))[0, 0].tolist()
        [[True, False], [True, True]]
        """
        from perceive_graph.compiler.binding.batch import Batch
        from perceive_graph.compiler.binding.inputs import Inputs
        from perceive_graph.compiler.binding.side_by_side import bind_side_by_side

        reader = Inputs(device)
        tokens = bind_side_by_side(self.instance, inputs, reader, unfinished)
        return self._admitted(Batch(self.instance, tokens, reader.device))

    @untraced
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
        """Bind a label per token. All tensors are [B, L], but `index` in a nested layout.

        Args:
            segment: Each token's place in `segments`.
            index: Which of its segment's spans a token is in. In a nested layout it is
                [B, L, depth], outermost first. By default, inferred from the order.
            valid: False for padding.
            document: Tells apart the documents that are packed into one row.
            device: Where masks go. By default, where the inputs are.
            unfinished: Whether the sequence may stop before the layout does, as in decoding.
            tags_and_attrs: The value of each at each token.

        >>> segment, document = torch.tensor([[0, 0, 0]]), torch.tensor([[0, 1, 1]])
        >>> batch = pg.load("causal").bind_tokens(segment, document=document)
        >>> pg.dense(batch)[0, 0, -1].tolist()
        [False, True, True]
        """
        from perceive_graph.compiler.binding.batch import Batch
        from perceive_graph.compiler.binding.inputs import Inputs
        from perceive_graph.compiler.binding.labelled import bind_labelled

        reader = Inputs(device)
        labels = {"segment": segment, "index": index, "valid": valid, "document": document}
        tokens = bind_labelled(self.instance, labels | tags_and_attrs, reader, unfinished)
        return self._admitted(Batch(self.instance, tokens, reader.device))

    def _admitted(self, batch: "Batch") -> "Batch":
        """Every batch passes here: a check with no proof must hold on the batch itself."""
        for check in self._unproved:
            from perceive_graph.compiler.analysis.on_batch import require_holds

            require_holds(check, batch)
        return batch

    @cached_property
    def _unproved(self) -> list[Check]:
        """The checks that each batch must be searched for. A refuted one admits no batch."""
        results = [each for each in self._results_at_params if not each.check.broken_on_purpose]
        for result in results:
            if result.verdict == "refuted":
                raise FailedCheck(
                    f"{self.name} cannot be bound, since a check fails:\n{result}\n"
                    f"if this variant breaks it on purpose, write 'breaks: [{result.name}]'"
                )
        return [result.check for result in results if result.fails()]

    @cached_property
    def _flow(self) -> Flow:
        return Flow(self.definition, self.fixed)

    @cached_property
    def _warnings(self) -> tuple[Problem, ...]:
        results = self._results
        return in_worker(lambda: warnings_for(self._flow, self.instance, results))

    @cached_property
    def _results(self) -> tuple[Result, ...]:
        results = self._decided(self._flow)
        self._proved.update({each.name: each for each in results if each.verdict == "proved"})
        return results

    @cached_property
    def _results_at_params(self) -> tuple[Result, ...]:
        if self.fixed.keys() == self.params.keys():
            return self._results
        results = self._decided(Flow(self.definition, self.params))
        if any(result.verdict == "bounded" for result in results):
            # What `check` can prove must bind, whether or not it has been called.
            pairs = zip(results, self._results, strict=True)
            return tuple(wider if wider.verdict == "proved" else own for own, wider in pairs)
        return results

    def _decided(self, flow: Flow) -> tuple[Result, ...]:
        def result_of(check: Check) -> Result:
            return self._proved[check.name] if check.name in self._proved else decide(flow, check)

        return tuple(in_threads(result_of, self.definition.checks))
