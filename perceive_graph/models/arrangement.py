"""How the rows that a decoder runs differ from the rows that its caller has."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.compiler.support.untraced import untraced


@dataclass(frozen=True)
class Arrangement:
    """Both arrays number tokens item after item, as in a flattened [B, L], with -1 for none."""

    shape: tuple[int, int]  # the caller's
    source: Array  # for each row of the decoder, the caller's token
    result: Array | None  # for each token of the caller, the row whose output it gets

    def inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The inputs with all that is per token in the decoder's layout, and zeros in new rows."""
        arranged: dict[str, Any] = {}
        for name, value in inputs.items():
            if name == "position_ids" and value is not None and value.ndim == 3:
                arranged[name] = _take(value.movedim(0, -1), self.source).movedim(-1, 0)
            elif name == "deepstack_visual_embeds" and value is not None:
                rows = self._picture_rows(inputs["visual_pos_masks"])
                arranged[name] = [each[rows] for each in value]
            elif is_per_token(name, value, self.shape):
                arranged[name] = _take(value, self.source)
        return inputs | arranged

    def outputs(self, outputs: Any) -> Any:
        """A decoder's output in the caller's layout. With no `result` it stays as it is."""
        if self.result is None:
            return outputs
        return type(outputs)(**{name: self._restored(name, outputs[name]) for name in outputs})

    def _restored(self, name: str, value: Any) -> Any:
        assert self.result is not None
        if isinstance(value, tuple | list):
            return type(value)(self._restored(name, each) for each in value)
        if not isinstance(value, Tensor):
            return value
        if name == "attentions":
            rows = _take(value.transpose(1, 2), self.result).transpose(1, 2)
            if self.source.shape != self.shape:
                raise BindError("'output_attentions' needs a batch that has a column for each row")
            return rows
        if value.shape[:2] == self.source.shape and (value.ndim > 2 or name != "router_logits"):
            return _take(value, self.result)
        if value.shape[:1] == (self.source.size,) and name == "router_logits":
            return _take(value[None], self.result).flatten(0, 1)
        return value

    def _picture_rows(self, is_picture: Tensor) -> Tensor:
        """Some models add features in later layers, which they list for picture tokens alone."""
        is_picture = is_picture.reshape(self.shape)
        numbers = is_picture.flatten().cumsum(0).view(self.shape) - 1
        return _take(numbers, self.source)[_take(is_picture, self.source)]


def flat(columns: Array, length: int) -> Array:
    """[B, n] columns of rows of this length, as the numbers that an `Arrangement` holds."""
    return np.where(columns >= 0, columns + np.arange(len(columns))[:, None] * length, -1)


def is_per_token(name: str, value: Any, shape: tuple[int, int]) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == shape and not is_of_pictures(name)


def is_of_pictures(name: str) -> bool:
    return any(word in name for word in ("pixel", "image_", "video_", "grid"))


@untraced
def _take(values: Tensor, numbers: Array) -> Tensor:
    index = torch.from_numpy(numbers).to(values.device)
    taken = values.flatten(0, 1).index_select(0, index.clamp(min=0).flatten())
    if (numbers < 0).any():
        taken = taken.masked_fill((index < 0).view(-1, *[1] * (values.ndim - 2)), 0)
    return taken.view(*numbers.shape, *values.shape[2:])
