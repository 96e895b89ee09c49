"""The attention implementation that a model under a spec names in its config.

transformers asks it for each mask, and then for each layer's attention. The mask that it hands out
is empty and only carries the call. Being an argument of the layers, it is there again when
checkpointing reruns them.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from perceive_graph.compiler.support.errors import BindError
from perceive_graph.compiler.support.untraced import untraced
from perceive_graph.models.call import Call, current
from perceive_graph.models.conventions import retuned_queries
from perceive_graph.models.fitness import refuse
from perceive_graph.models.windows import Window, window_of, within

IMPLEMENTATION = "perceive_graph"
# A slice is as good as a copy, since `attend` refuses any but the call's own rows and keys.
_COPIES = Tensor.to, Tensor.detach, Tensor.contiguous, Tensor.clone, Tensor.__getitem__


class _Route:
    """A call, and the mask that the model would have used."""

    def __init__(self, call: Call, own_mask: Callable[[], Window | None]) -> None:
        self.call, self._own_mask = call, own_mask

    @cached_property
    def window(self) -> Window | None:
        return self._own_mask()


class _Carrier(Tensor):
    """An empty stand-in for the mask. Any attention but ours fails on it, and so runs no row."""

    route: _Route | None = None  # whatever is computed from a carrier has none

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        except (RuntimeError, IndexError) as error:
            raise BindError(
                "a layer computes with the mask itself, so it cannot run under a spec"
            ) from error
        if func in _COPIES and isinstance(args[0], _Carrier):
            result.route = args[0].route
        return result


def register(name: str) -> None:
    AttentionInterface.register(name, _attention)
    AttentionMaskInterface.register(name, _mask)


def _mask(
    mask_function: Any,
    kv_length: int,
    local_size: int | None = None,
    device: Any = "cpu",
    **_: Any,
) -> Tensor:
    carrier = torch.empty(0, 0, 0, 0, dtype=torch.bool, device=device).as_subclass(_Carrier)
    call = current.get()
    if call is not None and call.is_in_decoder:
        carrier.route = _Route(
            call, lambda: window_of(mask_function, local_size, kv_length, device)
        )
    return carrier


@untraced
def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    route = getattr(attention_mask, "route", None)
    if route is None:
        raise BindError(
            f"{type(module).__name__} did not get the spec's mask: either the model makes a mask "
            "of its own, or a part of a MaskedModel was run apart from the rest"
        )
    call = route.call
    for name, value in keywords.items():
        if isinstance(value, Tensor) and name not in call.passed:
            refuse(module, f"its attention takes '{name}', which `attend` does not compute")
    result = call.attend(
        retuned_queries(module, q, call.positions),
        k,
        v,
        within(call.batch, route.window),
        layer=_layer_number(call, module),
        scale=scaling,
        dropout_p=dropout,
        softcap=softcap,
        sinks=s_aux,
    )
    out, weights = result if isinstance(result, tuple) else (result, None)
    return out.transpose(1, 2).contiguous(), weights


def _layer_number(call: Call, module: nn.Module) -> int:
    number = getattr(module, "layer_idx", None)
    if not isinstance(number, int):
        numbers = call.layers_of.setdefault(module, [])
        if call.is_in_decoder:
            numbers.append(call.layer_runs.total())
        elif len(numbers) != 1:
            refuse(module, "it serves several layers, so it cannot be recomputed")
        number = numbers[-1]
    if call.is_in_decoder:
        call.layer_runs[number] += 1
    return number
