"""Whether attention is all that mixes a model's tokens, as far as its modules show that."""

import inspect
from typing import Any, NoReturn

from torch import nn

from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.twins import path_to_decoder

SOFT_PROMPT = "its tokens are in no segment; for a soft prompt, use a segment in latents="
_MIXERS = nn.Conv1d, nn.RNNBase, nn.RNNCellBase
_ATTENTION_LAYERS = "full_attention", "sliding_attention", "chunked_attention"
_ROUTED_ADAPTERS = "XLORA", "POLY"  # they run a pass of their own, or take an input for each row


def refuse(model: Any, reason: str) -> NoReturn:
    raise BindError(f"{type(model).__name__} cannot run under a spec: {reason}")


def require_fit(model: Any) -> None:
    """What shows before a run. The trial and each later call check the rest."""
    if model.config.is_encoder_decoder:
        refuse(model, "its cross-attention lies outside the mask")
    try:
        decoder = path_to_decoder(model)[-1]
    except (NotImplementedError, IndexError):
        refuse(model, "it has no text embeddings")
    config = decoder.config
    if getattr(config, "cross_attention_layers", None):
        refuse(model, "its cross-attention lies outside the mask")
    for number, kind in enumerate(getattr(config, "layer_types", None) or ()):
        if kind not in _ATTENTION_LAYERS:
            refuse(model, f"layer {number} is '{kind}', which bypasses the attention mask")
    for name, module in decoder.named_modules():
        if isinstance(module, _MIXERS):
            refuse(model, f"'{name}' is a {type(module).__name__}, which bypasses attention")
    if not decoder._can_set_attn_implementation():
        refuse(model, "its layers mix tokens without transformers' AttentionInterface")
    if "position_ids" not in inspect.signature(decoder.forward).parameters:
        refuse(model, "it takes no position_ids")


def require_fit_adapters(holder: Any) -> None:
    """peft's adapters must act on each token by itself, and add none."""
    for name, config in getattr(holder, "peft_config", {}).items():
        if config.is_prompt_learning:
            reason = SOFT_PROMPT
        elif getattr(config, "alora_invocation_tokens", None):
            reason = "it is switched on by other tokens, whether or not the mask hides them"
        elif config.peft_type in _ROUTED_ADAPTERS:
            reason = "it is routed outside the masked pass"
        else:
            continue
        raise BindError(f"the adapter '{name}' cannot run under a spec: {reason}")
