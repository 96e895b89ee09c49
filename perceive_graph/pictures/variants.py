"""Several specs that are shown together, each under a name of its own."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import TypeAlias

from perceive_graph.compiler.ir.definition import MaskKind
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arguments import require_spec
from perceive_graph.compiler.support.errors import SpecError, unknown

Variants: TypeAlias = Spec | Sequence[Spec] | Mapping[str, Spec]


def by_name(variants: Variants) -> dict[str, Spec]:
    """A mapping gives the names. Otherwise they are the specs' own."""
    if isinstance(variants, Mapping):
        specs = list(variants.values())
    else:
        specs = list(variants) if isinstance(variants, Sequence) else [variants]
    if not specs:
        raise SpecError("give at least one spec")
    for spec in specs:
        require_spec(spec)
    names = map(str, variants) if isinstance(variants, Mapping) else (spec.name for spec in specs)
    return dict(zip(distinct(names), specs, strict=True))


def chosen_kinds(specs: Sequence[Spec], chosen: MaskKind) -> list[MaskKind]:
    """What is chosen in each spec. One that lacks the kind shows all that it has."""
    layers = [spec.definition.layer_kinds for spec in specs]
    heads = [spec.definition.head_kinds for spec in specs]

    def own(kind: str | None, known: list[tuple[str, ...]], what: str) -> list[str | None]:
        if kind is not None and kind not in chain(*known):
            raise SpecError(unknown(f"kind of {what}", kind, dict.fromkeys(chain(*known))))
        return [kind if kind in each else None for each in known]

    return list(map(MaskKind, own(chosen.layer, layers, "layer"), own(chosen.head, heads, "head")))


def distinct(names: Iterable[str]) -> list[str]:
    """A name that has come before gets a number, as in `base (2)`."""
    taken: dict[str, None] = {}
    for name in names:
        numbered, number = name, 1
        while numbered in taken:
            number += 1
            numbered = f"{name} ({number})"
        taken[numbered] = None
    return list(taken)
