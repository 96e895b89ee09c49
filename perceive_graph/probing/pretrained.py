"""Probes a Hugging Face model as it is, under the dense additive mask and eager attention."""

from collections.abc import Callable
from contextlib import ExitStack
from inspect import signature
from typing import Any

import torch
from torch import nn

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.probing.findings import Findings
from perceive_graph.probing.run import probe
from perceive_graph.runtime.masks import dense


def load_model(name: str) -> Any:
    """From the hub or a folder. No code that comes with the model is ever run.

    Of a saved `MaskedModel`, it is the plain model within.
    """
    try:
        from transformers import AutoModel, PreTrainedConfig

        from perceive_graph.models import loading, saving
    except ImportError as error:
        raise BindError('this needs transformers; in a clone, pip install ".[models]"') from error
    try:
        # Naming the attention also keeps a config from asking for a kernel from the hub.
        options: dict[str, Any] = {"attn_implementation": "eager", "dtype": torch.float32}
        if saving.SECTION in PreTrainedConfig.get_config_dict(name)[0]:
            return loading.load_plain(name, options)
        return AutoModel.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        raise BindError(f"the model '{name}' cannot be loaded: {error}") from error


def probe_pretrained(batch: Batch, model: Any) -> Findings:
    """The tokens are random, and each layer and head gets the mask of its kind."""
    if model.config.is_encoder_decoder:
        raise BindError(f"{type(model).__name__} has an encoder and a decoder; a spec covers one")
    decoder = model.get_decoder()
    kinds = batch.instance.definition.layer_kinds_or_none
    heads = decoder.config.num_attention_heads if batch.instance.definition.heads else None
    masks = {
        kind: dense(batch, dtype=model.dtype, layer=kind, heads=heads).to(model.device)
        for kind in kinds
    }
    if batch.instance.definition.depth:
        batch.instance.definition.require_depth(decoder.config.num_hidden_layers, BindError)
    served = []

    def own_mask(module: Any, args: Any, keywords: dict[str, Any]) -> Any:
        if "attention_mask" not in keywords:
            return None
        served.append(module)
        if getattr(keywords["attention_mask"], "ndim", 0) != 4:
            return None
        return args, keywords | {"attention_mask": masks[batch.layer(module.layer_idx).layer_kind]}

    def call() -> Any:
        words = decoder.get_input_embeddings().num_embeddings
        ids = torch.randint(words, batch.shape, generator=torch.Generator().manual_seed(0))
        inputs = {"input_ids": ids, "attention_mask": masks[kinds[0]]}
        if "position_ids" in signature(decoder.forward).parameters:  # some read them off the mask
            inputs["position_ids"] = torch.arange(batch.shape[1]).expand(batch.shape)
        return decoder(**{n: each.to(model.device) for n, each in inputs.items()}, use_cache=False)

    with ExitStack() as undo:
        for module in decoder.modules():
            if len(masks) > 1 and isinstance(getattr(module, "layer_idx", None), int):
                undo.enter_context(module.register_forward_pre_hook(own_mask, with_kwargs=True))
        _require_runs(decoder, call)
        if len(masks) > 1 and not served:
            raise BindError(f"{type(model).__name__} cannot be given a mask for each layer")
        return probe(batch, decoder, call=call)


def _require_runs(decoder: nn.Module, call: Callable[[], Any]) -> None:
    try:
        with torch.no_grad():
            call()
    except Exception as error:
        raise BindError(
            f"{type(decoder).__name__} does not run on this sample with a 4-D mask: "
            f"{type(error).__name__}: {error}"
        ) from error
