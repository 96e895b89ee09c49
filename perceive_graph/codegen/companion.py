"""The pytest file that goes with a module: a small batch, and the library's results for it."""

from typing import Any

import numpy as np
import torch

from perceive_graph.codegen.module import Module
from perceive_graph.codegen.rendering import render
from perceive_graph.codegen.spelling import string
from perceive_graph.compiler.analysis.example import Example, example
from perceive_graph.compiler.binding.positions import positions
from perceive_graph.compiler.support.errors import SpecError
from perceive_graph.runtime.masks import dense

MOST_TOKENS = 1024
_USUAL_LENGTH = 3
_MOST_DRAWN = 84  # tokens; a longer row does not fit a line, so its runs are listed


def companion(module: Module, file_name: str) -> str:
    """The text of the tests for a module that lies beside them, in a file of this name."""
    spec = module.spec
    sample = example(spec.instance, [], _USUAL_LENGTH)
    if not 0 < (length := int(sample.lengths.sum())) <= MOST_TOKENS:
        raise SpecError(
            f"the tests record a mask of 1 to {MOST_TOKENS:,} tokens, but an example of "
            f"{spec.name} has {length:,}; generate with other params, or without tests"
        )
    batch = spec.bind_tokens(**sample.labels())  # type: ignore[arg-type]
    ids = torch.arange(length)[None] * 2
    given = [name for name, each in spec.definition.segments.items() if each.positions == "given"]
    # The fewest heads that hold each kind.
    heads = max(map(spec.definition.heads.index, spec.definition.head_kinds), default=0) + 1
    layers = spec.definition.layer_kinds_or_none
    masks = {layer: dense(batch, layer=layer, heads=heads) for layer in layers}
    return render(
        "tests",
        file_name=file_name,
        inputs=_inputs(module, sample),
        masks={
            "None" if layer is None else string(layer): list(map(_row, mask.flatten(0, 2)))
            for layer, mask in masks.items()
        },
        heads=heads,
        drawn=length <= _MOST_DRAWN,
        length=length,
        given=given,
        positions=positions(batch, **dict.fromkeys(given, ids)).tolist(),
        integers=[module.params[name] for name, value in spec.params.items() if type(value) is int],
        decodable=module.coverage.decodable is not None,
        attention=module.attention,
    )


def _inputs(module: Module, sample: Example) -> dict[str, str]:
    """The example as the keywords of the module's `bind`, in Python."""

    def tensor(values: Any) -> str:
        return f"torch.tensor({values.astype(int).tolist()}, dtype=torch.int64)"

    if module.labelled:
        return {
            module.inputs.get(name, name): tensor(each) for name, each in sample.labels().items()
        }
    segments = module.spec.definition.segments
    names = np.array([name for name, _ in sample.spans])
    inputs = {name: str(_lengths(sample, name)) for name in segments}
    for name, values in sample.fields.items():
        carries = np.array([name in segments[each].fields for each in names])
        inputs[name] = tensor(values[:, carries.repeat(sample.lengths[0])])
    return {module.inputs[name]: value for name, value in inputs.items()}


def _lengths(sample: Example, name: str, outer: tuple[int, ...] = ()) -> Any:
    """A segment's lengths within the round `outer`, in a list for each further block around it."""
    blocks, depth = sample.instance.blocks_around[name], len(outer)
    if depth == len(blocks):
        indices = outer + (0,) * (sample.instance.definition.nesting - depth)
        return int(sample.lengths[0, sample.spans.index((name, indices))])
    inside = {segment.name for segment in blocks[depth].segments}
    rounds = [at[depth] + 1 for each, at in sample.spans if each in inside and at[:depth] == outer]
    count = max(rounds, default=sample.instance.value(blocks[depth].count or 0))
    return [_lengths(sample, name, (*outer, index)) for index in range(count)]


def _row(seen: torch.Tensor) -> str:
    if len(seen) <= _MOST_DRAWN:
        return string("".join(".#"[each] for each in seen.tolist()))
    return str(np.diff(seen.numpy(), prepend=False, append=False).nonzero()[0].tolist())
