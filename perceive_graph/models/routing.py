"""Sends a decoder's attention to a function of ours for one call, and checks that it arrived."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.fitness import own_windows, pretrained, refuse
from perceive_graph.models.windows import within

_NAME = "perceive_graph"  # of the attention function, and of the keyword that carries a `_Route`
_HARMLESS = "position_ids", "cache_position"
_REFUSED = {"softcap": "soft-capping of scores", "s_aux": "learned attention sinks"}

Attend = Callable[..., Tensor]
"""Called as `attend(q, k, v, batch, layer=, scale=, dropout_p=)`; it returns [B, H, L, D]."""


class _Route:
    """What each layer's attention needs in one call, and how often each layer has asked.

    It travels as a keyword, which checkpointing replays, unlike a context variable. It is no
    dataclass, since FSDP2's mixed precision would rebuild one for each layer.
    """

    def __init__(self, model: Any, batch: Batch, attend: Attend, passed: set[str]) -> None:
        self.model, self.batch, self.attend, self.passed = model, batch, attend, passed
        self.windows = own_windows(model.get_decoder().config)
        self.calls: Counter[int] = Counter()


class _NoMask(Tensor):
    """An empty stand-in for the mask. Any attention but ours fails on it, and so runs no row."""

    route: _Route  # for the layers that hand on their mask but not their keywords

    @classmethod
    def __torch_function__(cls, *call: Any, **keywords: Any) -> Any:
        try:
            return super().__torch_function__(*call, **keywords)  # type: ignore[no-untyped-call]
        except (RuntimeError, IndexError) as error:
            raise BindError(
                "a layer tried to attend without the spec's mask. Either the model builds on the "
                "mask itself, or a wrapper recomputes layers; for the latter, run forward and "
                "backward inside `with model.attached():`"
            ) from error


@dataclass
class _Switch:
    """A decoder that is switched to our attention, until its last user is done."""

    # Calls on one decoder take turns, since its hooks hold the current call's data.
    turn: threading.RLock = field(default_factory=threading.RLock)
    users: int = 0
    before: str | None = None  # the attention that it had


_switches: WeakKeyDictionary[nn.Module, _Switch] = WeakKeyDictionary()
_counting = threading.Lock()


@contextmanager
def attached(decoder: Any) -> Iterator[_Switch]:
    # The public setter would also switch a vision tower.
    config = decoder.config
    with _counting:
        switch = _switches.setdefault(decoder, _Switch())
        if not switch.users:
            switch.before = config._attn_implementation_internal
            config._attn_implementation_internal = _NAME
        switch.users += 1
    try:
        yield switch
    finally:
        with _counting:
            switch.users -= 1
            if not switch.users:
                config._attn_implementation_internal = switch.before


def run(
    model: nn.Module,
    batch: Batch,
    attend: Attend,
    inputs: dict[str, Any],
    embed: Callable[[Tensor], Tensor] | None = None,
) -> Any:
    """`model(**inputs)` with `attend` in each decoder layer. `embed` edits the input embeddings."""
    base = pretrained(model)
    decoder = base.get_decoder()
    route = _Route(base, batch, attend, {*inputs, *_HARMLESS})
    no_mask = torch.empty(0, 0, 0, 0, dtype=torch.bool).as_subclass(_NoMask)
    no_mask.route = route
    was_embedded = False
    _require_known_positions(decoder, inputs["position_ids"])

    def enter(_: nn.Module, args: Any, keywords: dict[str, Any]) -> Any:
        return args, keywords | {"attention_mask": no_mask, _NAME: route}

    def after_embedding(_: nn.Module, args: Any, embeddings: Tensor) -> Tensor | None:
        nonlocal was_embedded
        if embed is None or embeddings.shape[:-1] != inputs["input_ids"].shape:
            return None
        was_embedded = True
        return embed(embeddings)

    if embed is not None and inputs.get("inputs_embeds") is not None:
        inputs, embed = inputs | {"inputs_embeds": embed(inputs["inputs_embeds"])}, None
    with attached(decoder) as switch, switch.turn, ExitStack() as undo:
        undo.enter_context(decoder.register_forward_pre_hook(enter, with_kwargs=True))
        if embed is not None:
            undo.enter_context(base.get_input_embeddings().register_forward_hook(after_embedding))
        if decoder.training:
            _attach_when_recomputing(decoder, undo)
        outputs = model(**inputs, use_cache=False, return_dict=True)
    for layer in range(len(route.windows)):
        if route.calls[layer] != 1:
            refuse(base, f"layer {layer} called attention {route.calls[layer]} times, not once")
    if embed is not None and not was_embedded:
        refuse(base, "it did not use its input embeddings, so the latents were left out")
    return outputs


def _require_known_positions(decoder: Any, ids: Tensor) -> None:
    """A table of learned positions would fail with a bare index error, or stop a GPU."""
    most = getattr(decoder.config, "max_position_embeddings", None)
    tables = [each for each in decoder.children() if isinstance(each, nn.Embedding)]
    if most and len(tables) > 1 and ids.numel() and (largest := int(ids.max())) >= most:
        raise BindError(f"the spec gives a position id of {largest}, but the model has {most}")


def _attach_when_recomputing(decoder: nn.Module, undo: ExitStack) -> None:
    """Gradient checkpointing runs each layer again, after the call has ended."""

    def while_attached(layer: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        with attached(decoder):
            return layer(*args, **keywords)

    def checkpoint(original: Any, layer: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        return original(partial(while_attached, layer), *args, **keywords)

    name = "_gradient_checkpointing_func"
    for module in decoder.modules():
        if original := vars(module).get(name):
            undo.callback(setattr, module, name, original)
            setattr(module, name, partial(checkpoint, original))


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    route: _Route | None = keywords.get(_NAME) or getattr(attention_mask, "route", None)
    if route is None:
        raise BindError(
            f"{type(module).__name__} got no mask: the model was called directly while it is "
            "attached to a spec, or it does not hand its keywords on to attention"
        )
    layer = getattr(module, "layer_idx", None)
    if not isinstance(layer, int) or layer >= len(route.windows):
        refuse(route.model, f"{type(module).__name__} does not say which layer it is")
    if attention_mask is not None and not isinstance(attention_mask, _NoMask):
        refuse(route.model, f"layer {layer} makes a mask of its own")
    window = keywords.get("sliding_window")
    if window and window != route.windows[layer]:
        refuse(route.model, f"layer {layer} has a sliding window that its config does not state")
    for name, value in keywords.items():
        foreign = isinstance(value, Tensor) and name not in route.passed
        if foreign or (name in _REFUSED and value is not None):
            feature = _REFUSED.get(name, f"'{name}'")
            refuse(route.model, f"layer {layer} uses {feature}, which `attend` does not compute")
    route.calls[layer] += 1
    view = within(route.batch, route.windows[layer])
    out = route.attend(q, k, v, view, layer=layer, scale=scaling, dropout_p=dropout)
    return out.transpose(1, 2).contiguous(), None


AttentionInterface.register(_NAME, _attention)
