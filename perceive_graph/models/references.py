"""Puts the reference models that trainers load for themselves under the policy's spec.

TRL loads its reference from the policy's path, with the policy's `attn_implementation`. So each
masking has an implementation of its own, and a model that is built with that name takes a copy.
"""

import copy
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from perceive_graph.models import gates, routing
from perceive_graph.models.masking import Masking
from perceive_graph.models.twins import mix_in

_maskings: WeakValueDictionary[str, Masking] = WeakValueDictionary()
_numbers = count()


def name_for(masking: Masking) -> str:
    name = f"{routing.IMPLEMENTATION}_{next(_numbers)}"
    _maskings[name] = masking
    return name


class _Reference(gates.Gate):
    """Takes its masking at the first call, since until then its weights are being loaded."""

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        model: Any = self
        if (waiting := vars(self).get("waiting_masking")) is not None:
            for module in model.modules():
                vars(module).pop("waiting_masking", None)
            gates.install(model, waiting, name_for(waiting))
            model.latents = waiting.latents  # so that its parameters pair with the policy's
        return super().__call__(*args, **keywords)


def _adopt(module: nn.Module, *_: Any) -> None:
    """Called whenever any module gets a child, which a model does as soon as it has its config."""
    if isinstance(module, PreTrainedModel) and not isinstance(module, gates.Gate):
        name = getattr(vars(module).get("config"), "_attn_implementation", None)
        if isinstance(name, str) and name in _maskings:
            mix_in(module, _Reference)
            vars(module)["waiting_masking"] = copy.deepcopy(_maskings[name])


register_module_module_registration_hook(_adopt)
