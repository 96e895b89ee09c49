"""Refuses second derivatives of the backward passes that are written by hand."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from perceive_graph.plugins import BindError

_Gradients = TypeVar("_Gradients")


def first_order(
    backward: Callable[[Any, Tensor], _Gradients],
) -> Callable[[Any, Tensor], _Gradients]:
    """Torch's `once_differentiable` lets a gradient penalty through, with a gradient of zero."""

    @wraps(backward)
    def checked(ctx: Any, grad: Tensor) -> _Gradients:
        if torch.is_grad_enabled():
            raise BindError("attention has no second derivatives, so it refuses create_graph=True")
        return backward(ctx, grad)

    return checked
