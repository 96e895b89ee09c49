"""Makes the mask part of a model's layers, so that each way into them applies it or raises.

Each transformers model from the root down to the decoder is a gate. The first one that a caller
enters binds the inputs, and the decoder's puts in the positions and latents. Layers that are
reached in any other way get no call, and their attention raises.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models import routing
from perceive_graph.models.call import Call, call_for, current, running
from perceive_graph.models.conventions import rope_by_document
from perceive_graph.models.fitness import refuse
from perceive_graph.models.masking import Masking
from perceive_graph.models.twins import mix_in, path_to_decoder


class Gate:
    """It overrides `__call__`, since frameworks replace `forward`."""

    masking: Masking | None = None
    runs_layers = False

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator, no-untyped-call]
    def __call__(self, *args: Any, **keywords: Any) -> Any:
        model: Any = self
        enter = super().__call__  # type: ignore[misc]
        if self.masking is None:
            return enter(*args, **keywords)
        call = call_for(self.masking)
        if call is not None and not self.runs_layers:
            return enter(*args, **keywords)
        if args:
            _, *names = inspect.signature(type(model).forward).parameters
            keywords |= dict(zip(names[: len(args)], args, strict=True))
        if call is not None:
            return _run_decoder(model, self.masking, call, enter, keywords)
        call, keywords = self.masking.open(model, self.masking.read(model, keywords), aligns=True)
        return run_call(model, call, keywords)


def run_call(model: Callable[..., Any], call: Call, inputs: dict[str, Any]) -> Any:
    """`model(**inputs)`, which must lead to its decoder."""
    with running(call):
        outputs = model(**inputs)
    if not call.decoder_runs:
        raise BindError(
            "this forward did not call the model's decoder, so it had no mask; if a trainer has "
            "replaced the plain model's forward, `del llm.forward` before you wrap it"
        )
    return outputs


def install(model: PreTrainedModel, masking: Masking, implementation: str) -> None:
    """Puts a model under a masking, in place."""
    remove(model)
    path = path_to_decoder(model)
    routing.register(implementation)
    for each in path:
        mix_in(each, Gate)
        each.masking, each.runs_layers = masking, each is path[-1]
        # The public setter would also switch a vision tower.
        each.config._attn_implementation_internal = implementation


def remove(model: PreTrainedModel) -> None:
    """Makes a model plain again, in place."""
    for each in model.modules():
        if isinstance(each, Gate):
            each.masking = None
        config: Any = getattr(each, "config", None)
        if is_ours(getattr(config, "_attn_implementation", None)):
            plain = "sdpa" if getattr(each, "_supports_sdpa", False) else "eager"
            config._attn_implementation_internal = plain


def is_ours(implementation: object) -> bool:
    return isinstance(implementation, str) and implementation.startswith(routing.IMPLEMENTATION)


def _run_decoder(
    decoder: Any, masking: Masking, call: Call, enter: Callable[..., Any], inputs: dict[str, Any]
) -> Any:
    if not is_ours(decoder.config._attn_implementation):
        raise BindError(
            f"this model's attention was set to '{decoder.config._attn_implementation}', which "
            "would lose the spec; choose a path with MaskedModel(..., backend=)"
        )
    wants_tuple = inputs.get("return_dict") is False
    inputs = {name: value for name, value in inputs.items() if name != "position_ids"}
    if "logits_to_keep" in inputs and decoder.get_output_embeddings() is None:
        del inputs["logits_to_keep"]  # some would leave out rows early; the head still does
    if call.rearrange is not None:
        call.rearrange(call, decoder, inputs)
    if call.arrangement is not None:
        inputs = call.arrangement.inputs(inputs)
    shape = call.positions.shape[-2:]
    name = "input_ids" if inputs.get("inputs_embeds") is None else "inputs_embeds"
    if inputs[name].shape[:2] != shape:
        refuse(decoder, "it adds or removes tokens on the way to its layers")
    inputs |= {
        # The layers take padding from the batch. This leaves only its window in the model's mask.
        "attention_mask": torch.ones(shape, dtype=torch.bool, device=call.positions.device),
        "position_ids": masking.conventions.position_ids(call.positions),
        "use_cache": False,
        "return_dict": True,
    }
    call.passed = {*inputs, "cache_position"}
    with ExitStack() as hooks:
        latents = _LatentsToWrite(call, masking.latents.writer(call.batch, call.columns))
        if name == "inputs_embeds":
            inputs[name] = latents.write(inputs[name])
        elif latents.pending:
            hooks.enter_context(decoder.get_input_embeddings().register_forward_hook(latents.hook))
        for path in masking.conventions.adaptive_ropes:
            rope, hook = decoder.get_submodule(path), partial(rope_by_document, call)
            hooks.enter_context(rope.register_forward_hook(hook, with_kwargs=True))
        call.decoder_runs += 1
        call.is_in_decoder = True
        outputs = enter(**inputs)
        call.is_in_decoder = False
    for layer in sorted({*range(decoder.config.num_hidden_layers), *call.layer_runs}):
        if call.layer_runs[layer] != 1:
            times = call.layer_runs[layer]
            refuse(decoder, f"layer {layer} called attention {times} times, not once")
    if latents.pending:
        refuse(decoder, "it did not use its input embeddings, so the latents were left out")
    if call.arrangement is not None:
        outputs = call.arrangement.outputs(outputs)
    return outputs.to_tuple() if wants_tuple else outputs


class _LatentsToWrite:
    def __init__(self, call: Call, pending: Callable[[Tensor], Tensor] | None) -> None:
        self.call, self.pending = call, pending

    def write(self, embeddings: Tensor) -> Tensor:
        write, self.pending = self.pending, None
        return embeddings if write is None else write(embeddings)

    def hook(self, _: nn.Module, args: Any, embeddings: Tensor) -> Tensor | None:
        # Other threads run this hook too.
        is_own = (
            current.get() is self.call and embeddings.shape[:-1] == self.call.positions.shape[-2:]
        )
        return self.write(embeddings) if is_own else None
