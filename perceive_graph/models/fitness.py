"""Whether attention is all that mixes a model's tokens, and of a kind that `attend` computes."""

import inspect
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel

from perceive_graph.compiler.support.errors import BindError

_MIXERS = nn.Conv1d, nn.RNNBase, nn.RNNCellBase
_ATTENTION_LAYERS = "full_attention", "sliding_attention"


def pretrained(model: nn.Module) -> Any:
    """The transformers model itself, from within wrappers such as peft's."""
    if isinstance(model, nn.Module):
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                return module
    raise BindError(f"expected a transformers model, not {type(model).__name__}")


def refuse(model: Any, reason: str) -> NoReturn:
    raise BindError(f"{type(model).__name__} cannot run under a spec: {reason}")


def require_fit(model: Any) -> None:
    """What shows before a run. `routing` checks the rest during each one."""
    decoder = model.get_decoder()
    config = decoder.config
    if model.config.is_encoder_decoder or getattr(config, "cross_attention_layers", None):
        refuse(model, "its cross-attention lies outside the mask")
    for number, kind in enumerate(getattr(config, "layer_types", None) or ()):
        if kind == "chunked_attention":
            refuse(model, f"layer {number} attends in chunks of its own")
        if kind not in _ATTENTION_LAYERS:
            refuse(model, f"layer {number} is '{kind}', which bypasses the attention mask")
    for name, module in decoder.named_modules():
        if isinstance(module, _MIXERS):
            refuse(model, f"'{name}' is a {type(module).__name__}, which bypasses attention")
    if not decoder._can_set_attn_implementation():
        refuse(model, "its layers mix tokens without transformers' AttentionInterface")
    if "position_ids" not in inspect.signature(decoder.forward).parameters:
        refuse(model, "it takes no position_ids")


def own_windows(config: Any) -> list[int | None]:
    """The sliding window that each layer has by the model's own design."""
    window = getattr(config, "sliding_window", None) or None  # some configs write 0 for none
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    windows = [window if kind == "sliding_attention" else None for kind in kinds]
    return windows[: config.num_hidden_layers]
