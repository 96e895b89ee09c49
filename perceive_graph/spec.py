"""A loaded spec: the object that users hold."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from perceive_graph.instance import instantiate
from perceive_graph.language.loader import read_file, read_text
from perceive_graph.model import Definition

if TYPE_CHECKING:
    import torch

    from perceive_graph.binding.batch import Batch


def load(name_or_path: str | os.PathLike[str], /, **params: int) -> "Spec":
    """Load a bundled spec by name, or a file. Keywords fix params."""
    return Spec(read_file(name_or_path), params)


def loads(text: str, /, **params: int) -> "Spec":
    """Load a spec from its YAML text. Keywords fix params."""
    return Spec(read_text(text), params)


class Spec:
    """Masks use the fixed params and the defaults of the others. Checks cover all the others."""

    def __init__(self, definition: Definition, fixed: Mapping[str, int]) -> None:
        self.definition = definition
        self.instance = instantiate(definition, fixed)
        self.fixed = {name: self.instance.params[name] for name in fixed}

    def __repr__(self) -> str:
        fixed = "".join(f", {name}={value}" for name, value in self.fixed.items())
        return f"Spec({self.name!r}{fixed})"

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
        return Spec(self.definition, {**self.fixed, **params})

    def bind(
        self,
        /,
        *,
        device: "torch.device | str | None" = None,
        unfinished: bool = False,
        **inputs: Any,
    ) -> "Batch":
        """Bind segments side by side: a [B, n] validity mask or a length each, tags and attrs."""
        from perceive_graph.binding.batch import Batch
        from perceive_graph.binding.inputs import Inputs
        from perceive_graph.binding.side_by_side import bind_side_by_side

        reader = Inputs(device)
        tokens = bind_side_by_side(self.instance, inputs, reader, unfinished)
        return Batch(self.instance, tokens, reader.device)
