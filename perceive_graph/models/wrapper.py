"""What a model under a spec holds, and the inputs that it admits."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arguments import require_spec
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.fitness import pretrained, require_fit
from perceive_graph.models.labels import require_tokens
from perceive_graph.models.latents import Latents, lengths_of

_NOT_TAKEN = {
    "past_key_values": "`generate` and `start` keep a cache of their own",
    "cache": "`generate` and `start` keep a cache of their own",
    "use_cache": "`generate` and `start` keep a cache of their own",
    "output_attentions": "`attend` never forms the attention weights",
}


class ModelWrapper(nn.Module):
    """The part of `MaskedModel` that training and decoding share."""

    def __init__(
        self,
        model: nn.Module,
        spec: Spec,
        latents: Iterable[str] | Mapping[str, int] = (),
        backend: str = "auto",
    ) -> None:
        super().__init__()
        require_spec(spec)
        base = pretrained(model)
        require_fit(base)
        self.model, self.spec, self.backend = model, spec, backend
        lengths = lengths_of(spec.instance, latents)
        self.latents = Latents(spec.instance, lengths, base.get_input_embeddings())
        self.training = model.training
        self.register_state_dict_post_hook(_drop_tied)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_restore_tied)  # type: ignore[no-untyped-call]

    @property
    def base(self) -> Any:
        """The transformers model itself, from within wrappers such as peft's."""
        return pretrained(self.model)

    def __getattr__(self, name: str) -> Any:
        # What the Trainer asks for. Handing on more could run the model without its mask.
        if name in ("config", "device", "dtype") or "_checkpointing" in name:
            return getattr(self.base, name)
        return super().__getattr__(name)

    def checked(self, batch: Batch | None, given: dict[str, Any]) -> tuple[Batch, dict[str, Any]]:
        """The batch and the model's inputs, once it is certain that they belong together."""
        if isinstance(given.get("input_ids"), Batch):
            raise BindError("the arguments are (input_ids, batch), in that order")
        if not isinstance(batch, Batch):
            raise BindError("'batch' is missing: take it from `collate`, `bind` or `bind_tokens`")
        batch.require_whole("a model")
        if batch.layer_kind:
            raise BindError("a model takes the whole batch, not that of one layer")
        if batch.instance.meaning != self.spec.instance.meaning:
            raise BindError(
                f"the batch was bound by another spec or at other params than {self.spec!r}"
            )
        inputs = {name: value for name, value in given.items() if value is not None}
        inputs.pop("return_dict", None)
        for name, reason in _NOT_TAKEN.items():
            if inputs.pop(name, False) is not False:
                raise BindError(f"'{name}' cannot be used under a spec: {reason}")
        name = "inputs_embeds" if "inputs_embeds" in inputs else "input_ids"
        require_tokens(name, inputs.get(name), batch, has_width=name == "inputs_embeds")
        valid = batch.valid.to(inputs[name].device)
        if not inputs.get("attention_mask", valid).to(valid).equal(valid):
            raise BindError("'attention_mask' differs from the padding that the batch was bound to")
        return batch, inputs | {"attention_mask": valid}


def _tied(module: nn.Module) -> dict[str, str]:
    """Each further name of a shared parameter, with its first."""
    first = {parameter: name for name, parameter in module.named_parameters()}
    named = module.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in named if name != first[parameter]}


def _drop_tied(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """The Trainer saves with safetensors, which refuses a tensor under two names."""
    for name in _tied(module):
        state.pop(prefix + name, None)


def _restore_tied(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, first in _tied(module).items():
        if prefix + first in state:
            state.setdefault(prefix + name, state[prefix + first])
