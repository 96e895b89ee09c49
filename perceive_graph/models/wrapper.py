"""A `PreTrainedModel` around a twin of the user's model, whose layers hold the mask."""

import hashlib
import inspect
from collections.abc import Iterable, Mapping
from functools import cache, wraps
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arguments import require_spec
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models import gates, references
from perceive_graph.models.call import Attend, Call
from perceive_graph.models.conventions import Conventions
from perceive_graph.models.fitness import require_fit, require_fit_adapters
from perceive_graph.models.inputs import Read
from perceive_graph.models.labelling import Labelling
from perceive_graph.models.latents import Latents, lengths_of
from perceive_graph.models.masking import Masking, in_batch_shape
from perceive_graph.models.origin import Origin
from perceive_graph.models.trial import require_same_output, shifts_labels
from perceive_graph.models.twins import MadeAtRunTime, path_to_decoder, pretrained, twin_of

# What `PreTrainedModel` defines too, but the transformers model inside must answer.
_OF_THE_MODEL = """
    config generation_config base_model can_generate input_modalities loss_function model_tags
    get_input_embeddings set_input_embeddings get_output_embeddings set_output_embeddings
    get_decoder get_encoder resize_token_embeddings tie_weights add_model_tags _get_name
    supports_gradient_checkpointing gradient_checkpointing_enable gradient_checkpointing_disable
    activation_checkpointing_enable activation_checkpointing_disable set_experts_implementation
    add_adapter load_adapter set_adapter enable_adapters disable_adapters active_adapters
    delete_adapter _no_split_modules _keep_in_fp32_modules _skip_keys_device_placement
"""


class ModelWrapper(PreTrainedModel):
    """The part of `MaskedModel` that training and decoding share."""

    base_model_prefix = "model"
    accepts_loss_kwargs = True

    def __init__(
        self,
        model: nn.Module,
        spec: Spec,
        latents: Iterable[str] | Mapping[str, int] | None = None,
        backend: str = "auto",
        *,
        markers: Mapping[str, Any] | None = None,
        processor: Any = None,
        roles: Mapping[str, str] | None = None,
        share_prefixes: bool = False,
    ) -> None:
        nn.Module.__init__(self)  # `PreTrainedModel`'s own would set up a config and new weights
        require_spec(spec)
        earlier = _earlier_wrapper(model)
        if earlier is not None:
            model, had = earlier.model, earlier.masking.labelling
            if latents is None:
                latents = {name: n for name, n in had.latents.items() if name in spec.segments}
            if markers is None and processor is None:
                markers, processor = had.settings()["markers"], had.processor
                roles = had.settings()["roles"] if roles is None else roles
        require_fit(pretrained(model))
        require_fit_adapters(model)
        self.origin: Origin = earlier.origin if earlier else Origin(pretrained(model).state_dict())
        self.model = twin_of(model)
        base, decoder = self.base, path_to_decoder(self.base)[-1]
        spec.definition.require_depth(decoder.config.num_hidden_layers, BindError)
        lengths = lengths_of(spec.instance, () if latents is None else latents)
        bos = getattr(decoder.config, "bos_token_id", None)
        labelling = Labelling(spec, lengths, markers, processor, roles, bos)
        conventions = Conventions(decoder, base.get_input_embeddings())
        require_same_output(base, conventions)
        tables = Latents(spec.instance, lengths, base.get_input_embeddings())
        if earlier is not None:
            tables.share(earlier.masking.latents)
        self.masking: Masking = Masking(
            spec, labelling, tables, backend, conventions, shifts_labels(base), share_prefixes
        )
        self.latents = tables
        gates.install(base, self.masking, references.name_for(self.masking))

        self.training, self.name_or_path = model.training, base.name_or_path
        # The Trainer counts labels by this, and `loss.py` relies on how.
        self.loss_type = "ForCausalLM" if self.masking.predicts_next else "ForMaskedLM"
        # TRL caches a reference's scores by the state dict, so that must differ by spec.
        self.register_buffer("spec_digest", _digest(spec, labelling).to(base.device))
        self.register_load_state_dict_pre_hook(_keep_digest)  # type: ignore[no-untyped-call]
        self.register_state_dict_post_hook(_drop_tied)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_restore_tied)  # type: ignore[no-untyped-call]
        own: Any = type(self)
        if isinstance(self, MadeAtRunTime):  # as in `type(model).from_pretrained(...)`
            _, own, _ = self.recipe
        self.__class__ = _with_arguments_of(own, _forward_class(base))

    @property
    def base(self) -> Any:
        """The transformers model itself, from within wrappers such as peft's."""
        return pretrained(vars(self)["_modules"]["model"])

    @property
    def spec(self) -> Spec:
        """The spec that the layers hold."""
        return self.masking.spec

    @property
    def backend(self) -> str:
        """The attention path."""
        return self.masking.backend

    @backend.setter
    def backend(self, name: str) -> None:
        self.masking.backend = name

    @property
    def share_prefixes(self) -> bool:
        """Whether a forward pass runs the prefixes that rows have in common once."""
        return self.masking.share_prefixes

    @share_prefixes.setter
    def share_prefixes(self, is_on: bool) -> None:
        self.masking.share_prefixes = is_on

    @property
    def _hf_peft_config_loaded(self) -> bool:  # type: ignore[override]
        """The Trainer takes a quantized model only if it has adapters."""
        return hasattr(self.base, "peft_config")

    def read(self, given: dict[str, Any]) -> Read:
        """A call's batch and inputs."""
        require_fit_adapters(self)  # those around this model, which its gates cannot see
        return self.masking.read(self.base, given)

    def checked(self, batch: Batch | None, given: dict[str, Any]) -> tuple[Batch, dict[str, Any]]:
        """The batch, and the model's inputs with a column for each of the batch's."""
        read = self.read(given | {"batch": batch})
        return read.batch, in_batch_shape(read)

    def run(
        self, batch: Batch, inputs: dict[str, Any], attend: Attend, columns: Array | None = None
    ) -> Any:
        """The model's output for some `columns` of the batch, with `attend` in each layer."""
        call = Call(self.masking, batch, inputs["position_ids"], attend, columns)
        # Through `__call__`, on which FSDP and mixed precision have their hooks.
        return gates.run_call(self, call, inputs | {"use_cache": False, "return_dict": True})

    def set_attn_implementation(self, *_: Any, **__: Any) -> None:
        """Refused, since any other attention would lose the spec."""
        raise BindError("another attention would lose the spec; choose a path with backend=")

    def extra_repr(self) -> str:
        return f"under {self.spec!r}"

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # Private names are not handed on, since frameworks look for their own marks by them.
            if name.startswith("_") or "model" not in vars(self).get("_modules", ()):
                raise
            return getattr(self.base, name)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "latents":  # peft swaps them for a wrapper, and back
            self.masking.latents = value

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        gates.install(self.base, self.masking, references.name_for(self.masking))


def _of_the_model(name: str) -> property:
    return property(
        lambda self: getattr(self.base, name), lambda self, value: setattr(self.base, name, value)
    )


for _name in _OF_THE_MODEL.split():
    setattr(ModelWrapper, _name, _of_the_model(_name))


def _earlier_wrapper(model: nn.Module) -> ModelWrapper | None:
    inner = pretrained(model)
    if not isinstance(inner, ModelWrapper):
        return None
    if inner is not model or "peft_config" in vars(inner):
        raise BindError(
            "this model is under a spec already, inside another wrapper; merge its adapters, or "
            "save it and give the new spec to from_pretrained"
        )
    return inner


def _forward_class(model: nn.Module) -> type:
    return next(each for each in type(model).__mro__ if "forward" in vars(each))


@cache
def _with_arguments_of(wrapper: Any, native: Any) -> type:
    """A subclass whose `forward` names the model's own arguments too.

    The Trainer drops each column of a data set that `forward` does not name.
    """

    @wraps(wrapper.forward)
    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        return wrapper.forward(self, *args, **keywords)

    ours = inspect.signature(wrapper.forward).parameters
    theirs = [
        each.replace(kind=each.KEYWORD_ONLY, default=None)
        for name, each in inspect.signature(native.forward).parameters.items()
        if name not in ours and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    in_order = sorted([*ours.values(), *theirs], key=lambda each: each.kind)
    forward.__signature__ = inspect.Signature(in_order)  # type: ignore[attr-defined]
    recipe = _with_arguments_of, wrapper, native
    members = {"forward": forward, "recipe": recipe, "__module__": wrapper.__module__}
    return type(wrapper.__name__, (MadeAtRunTime, wrapper), members)


def _digest(spec: Spec, labelling: Labelling) -> torch.Tensor:
    text = repr((spec.to_yaml(), dict(spec.params), labelling.settings()))
    return torch.tensor(list(hashlib.sha256(text.encode()).digest()), dtype=torch.uint8)


def _keep_digest(module: Any, state: dict[str, torch.Tensor], prefix: str, *_: Any) -> None:
    """Loading weights leaves the spec as it is."""
    state[prefix + "spec_digest"] = module.spec_digest


def _tied(module: nn.Module) -> dict[str, str]:
    """Each further name of a shared parameter, with its first."""
    first = {parameter: name for name, parameter in module.named_parameters()}
    named = module.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in named if name != first[parameter]}


def _drop_tied(module: nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: Any) -> None:
    """safetensors refuses a tensor under two names."""
    for name in _tied(module):
        state.pop(prefix + name, None)


def _restore_tied(module: nn.Module, state: dict[str, torch.Tensor], prefix: str, *_: Any) -> None:
    for name, first in _tied(module).items():
        if prefix + first in state:
            state.setdefault(prefix + name, state[prefix + first])
