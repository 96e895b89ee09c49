"""The model's keywords for the rows of a step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceive_graph.compiler.spec import Spec, loads
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.arrangement import Arrangement, flat
from perceive_graph.models.cursor import Row
from perceive_graph.models.growing import GrowingBatch
from perceive_graph.models.numbering import numbering


@dataclass(frozen=True)
class Fed:
    """What a caller gives with its tokens. Whatever is per token is [B, width, ...]."""

    width: int = 1
    fields: Mapping[str, Array] = field(default_factory=dict)  # tags and attrs
    inputs: Mapping[str, Any] = field(default_factory=dict)  # the model's keywords


def table(rows: list[list[Row]], read: Callable[[Row], int], filler: int) -> Array:
    """[B, n]: something of each row. n is at least 1."""
    width = max(1, *map(len, rows))
    return np.array([[*map(read, own)] + [filler] * (width - len(own)) for own in rows])


def ids_of(rows: list[list[Row]]) -> Array:
    return table(rows, lambda row: row.token, 0)


def places_of(rows: list[list[Row]]) -> Array:
    return table(rows, lambda row: row.place, -1)


def arranged(inputs: Mapping[str, Any], width: int, places: Array) -> dict[str, Any]:
    """The inputs with their columns in these [B, n] places, and zeros where the place is -1."""
    return Arrangement((len(places), width), flat(places, width), None).inputs(dict(inputs))


def token_types(inputs: Mapping[str, Any], shape: tuple[int, ...]) -> dict[str, Tensor]:
    """The ids that a model takes beside each token's own, such as `token_type_ids`."""
    return {
        name: value
        for name, value in inputs.items()
        if name.endswith("_ids")
        and name not in ("input_ids", "position_ids")
        and getattr(value, "shape", None) == shape
    }


def types_after(model: Any, types: Mapping[str, Tensor], last: Array) -> dict[str, Tensor]:
    """[B, 1] each: the types that the model's own `generate` gives tokens after the `last` ones."""
    latest = {name: each[np.arange(len(last)), last, None] for name, each in types.items()}
    if not types or not model.can_generate():
        return latest
    longer = model._update_model_kwargs_for_generation({}, latest)
    return types_in_use(model, {name: longer[name][:, -1:] for name in types}, is_first=False)


def types_in_use(model: Any, types: Mapping[str, Tensor], is_first: bool) -> dict[str, Tensor]:
    """Those that the model hands to itself in a step of its own `generate`."""
    if not types or not model.can_generate():
        return dict(types)
    ids = torch.zeros_like(next(iter(types.values())))
    prepared = model.prepare_inputs_for_generation(
        ids, use_cache=True, is_first_iteration=is_first, **types
    )
    return {name: each for name, each in types.items() if prepared.get(name) is not None}


def with_pictures(
    model: Any, sequence: GrowingBatch, rows: list[list[Row]], fed: Fed, inputs: dict[str, Any]
) -> GrowingBatch:
    """The sequence with these rows. Pictures among their `inputs` keep the grid of M-RoPE."""
    valid = torch.from_numpy(sequence.columns_for(rows) >= 0)
    grid = numbering(model, _one_segment().bind(text=valid), inputs).given
    if grid.ndim == 2 or (grid == grid[0]).all():
        return sequence.extended(rows, fed.fields)
    before, longer = sequence.so_far, sequence.extended(rows, fed.fields, grid).labels
    given = {"position_ids": torch.from_numpy(longer.numbering.given)}
    longer = replace(longer, numbering=numbering(model, longer.batch, given))
    width = int(before.ends.max())
    moved = longer.positions[..., :width] != before.positions[..., :width]
    if (moved & before.batch.tokens.valid[:, :width]).any():
        raise BindError(
            "this picture would change the position ids of earlier tokens; give its segment "
            "`positions: given`"
        )
    return GrowingBatch(longer, longer.ends)


@cache
def _one_segment() -> Spec:
    return loads("layout: [text]")
