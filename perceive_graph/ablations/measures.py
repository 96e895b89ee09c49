"""What a table says of one variant, at the params that its masks use."""

import math
from bisect import bisect_left
from dataclasses import replace

import numpy as np

from perceive_graph.compiler.analysis.explain import never_reaches
from perceive_graph.compiler.checks.decide import decide
from perceive_graph.compiler.ir.definition import Check
from perceive_graph.compiler.ir.expr import make
from perceive_graph.compiler.lowering.visibility import Visibility
from perceive_graph.compiler.proof.document import Document
from perceive_graph.compiler.proof.flow import Flow
from perceive_graph.compiler.proof.validity import require_subjects
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.errors import SpecError

_BLOCK = 256
_FEW_CELLS = 2**25  # up to here, counting each cell takes less time than importing torch


class Judge:
    """Decides checks on one variant. They share its flows, whose graphs take long to build."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._anywhere = Flow(spec.definition, spec.fixed)
        self._here = Flow(spec.definition, spec.params)

    def verdict(self, check: Check) -> str:
        """A bare `proved` means what it does in `check`: for all values of the params not fixed."""
        if _is_vacuous(self.spec, check):
            return "vacuous"
        anywhere = decide(self._anywhere, check).verdict
        if anywhere == "proved" or self.spec.fixed.keys() == self.spec.params.keys():
            return anywhere
        here = decide(self._here, check).verdict
        return here if here in (anywhere, "refuted") else f"{here} at these params"


def _is_vacuous(spec: Spec, check: Check) -> bool:
    """As is `A reaches B if linked` with the flag off, which must not read as a proof of a path."""
    at_params = (make("==", param, value) for param, value in spec.instance.values.items())
    condition = make("all", check.condition, *at_params)
    try:
        require_subjects(spec.definition, [replace(check, condition=condition)])
    except SpecError:
        return True
    return False


def fewest_layers(spec: Spec, source: str, target: str) -> int | str:
    """The depth of the shallowest stack in which some source token can reach some target."""
    found = spec.explain(source, target)
    if found.reaches is False:
        return "never"
    if found.layers is None:
        return "by sampling" if found.needs_sampling else "undecided"
    flow, claim = Flow(spec.definition, spec.params), never_reaches(spec.definition, source, target)

    def within(layers: int) -> str:
        return decide(flow, replace(claim, within=layers, sampling=False)).verdict

    # `explain` counts hops. Each may have to wait a whole pattern for its kind of layer.
    most = found.layers * max(1, len(spec.definition.layers))
    fewest = bisect_left(range(most), True, found.layers, key=lambda n: within(n) == "refuted")
    is_fewest = found.is_fewest if fewest == found.layers else within(fewest - 1) == "proved"
    return fewest if is_fewest else f"at most {fewest}"


def density(document: Document) -> float | None:
    """The share of all cells that are visible, as a mean over the patterns of layers and heads."""
    if not document.length:
        return None
    masks = document.definition.kind_counts
    visible = sum(n * _visible_cells(document.visibility(*kind)) for kind, n in masks.items())
    return visible / (sum(masks.values()) * document.length**2)


def _visible_cells(visibility: Visibility) -> int:
    """In a large mask, only the blocks that are neither full nor empty are counted cell by cell."""
    if math.prod(visibility.shape) <= _FEW_CELLS:
        return int(np.count_nonzero(visibility.tile(slice(None), slice(None))))
    from perceive_graph.backends.blocks import classify
    from perceive_graph.backends.columns import pack

    count = 0
    for rows, key_blocks, (full, partial) in classify(pack(visibility), (_BLOCK, _BLOCK)):
        count += int(full.sum()) * _BLOCK**2
        for row, place in np.argwhere(partial[0]):
            top, left = (rows.start + row) * _BLOCK, key_blocks[place] * _BLOCK
            tile = visibility.tile(
                slice(None), slice(top, top + _BLOCK), slice(left, left + _BLOCK)
            )
            count += int(np.count_nonzero(tile))
    return count
