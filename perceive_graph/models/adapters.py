"""Keeps the spec and the latents when peft puts adapters around a `MaskedModel`.

peft freezes all else, and saves its adapters alone. Loaded on the plain model that they name, they
would run with no mask.
"""

import json
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import save_torch_state_dict
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models import saving
from perceive_graph.models.fitness import SOFT_PROMPT, require_fit_adapters
from perceive_graph.models.twins import mix_in, pretrained
from perceive_graph.models.wrapper import ModelWrapper


class _AroundTheSpec:
    def _enable_peft_forward_hooks(self, *args: Any, **options: Any) -> Any:
        holder: Any = self
        if options.get("adapter_names") is not None:
            model = pretrained(holder)
            if model.latents.lengths or model.share_prefixes or (options.get("num_beams") or 1) > 1:
                raise BindError(
                    "'adapter_names' cannot be used with latents, share_prefixes or beams; choose "
                    "one adapter for the whole batch with `set_adapter`"
                )
        return super()._enable_peft_forward_hooks(*args, **options)  # type: ignore[misc]

    def add_adapter(self, adapter_name: str, peft_config: Any, *args: Any, **options: Any) -> None:
        holder: Any = self
        if pretrained(holder).latents.lengths:
            _train_latents_too(peft_config)
        super().add_adapter(adapter_name, peft_config, *args, **options)  # type: ignore[misc]

    def save_pretrained(self, save_directory: str | Path, *args: Any, **options: Any) -> None:
        holder: Any = self
        folder, model = Path(save_directory), pretrained(holder)
        given = options.get("state_dict") or holder.state_dict()
        state = {key.removeprefix("base_model.model."): each for key, each in given.items()}
        state = saving.without_adapters(state, holder.peft_config)
        if not model.base.name_or_path:
            saving.require_unmerged(model)
        elif Path(model.base.name_or_path).resolve() == folder.resolve():
            raise BindError(f"'{folder}' holds these adapters' base model; save them elsewhere")
        else:
            state = {key: each for key, each in state.items() if key.startswith("latents.")}
        state = saving.whole_tensors(state)
        adapters = saving.adapters_of(holder, "around")
        selected = options.get("selected_adapters") or list(adapters["configs"])
        adapters["configs"] = {name: adapters["configs"][name] for name in selected}
        active = [name for name in adapters["active"] if name in selected]
        adapters["active"] = active or selected[:1]
        is_main_process = options.get("is_main_process", True)
        if is_main_process:
            saving.write_settings(model, folder, adapters)
        if is_main_process and state:
            (folder / saving.BASE_WEIGHTS).mkdir(exist_ok=True)
            save_torch_state_dict(state, folder / saving.BASE_WEIGHTS)
        super().save_pretrained(save_directory, *args, **options)  # type: ignore[misc]
        for name in selected if is_main_process else ():
            # peft refuses a task that it does not know, and quotes it.
            file = (folder if name == "default" else folder / name) / "adapter_config.json"
            config = json.loads(file.read_text(encoding="utf-8")) | {"task_type": saving.ADVICE}
            file.write_text(json.dumps(config, indent=2), encoding="utf-8")


class _BySegment:
    """peft's wrapper around the latents hands on attributes, but not subscripts."""

    def __getitem__(self: Any, segment: str) -> Any:
        return self.__getattr__("__getitem__")(segment)


def _adopt(module: nn.Module, name: str, tuner: Any) -> None:
    """Called whenever any module gets a child. A PeftModel's is its tuner, with adapters made."""
    peft = sys.modules.get("peft")
    if name != "base_model" or not isinstance(module, getattr(peft, "PeftModel", ())):
        return
    model = next((each for each in tuner.modules() if isinstance(each, ModelWrapper)), None)
    if model is None:
        return
    from peft import LoraConfig
    from peft.utils.other import set_additional_trainable_modules

    if tuner is model:  # prompt learning has no tuner
        raise BindError(f"this adapter cannot run under a spec: {SOFT_PROMPT}")
    require_fit_adapters(tuner)
    mix_in(module, _AroundTheSpec)
    weights = saving.without_adapters(model.base.state_dict(), tuner.peft_config)
    if not model.origin.matches(weights):
        model.base.name_or_path = ""  # its path has other weights, so they are saved too
    if model.latents.lengths:
        for adapter, config in tuner.peft_config.items():
            _train_latents_too(config)
            # peft has seen to all else that the config names.
            rest = LoraConfig(modules_to_save=["latents"], inference_mode=config.inference_mode)
            set_additional_trainable_modules(model, rest, {}, adapter)
        mix_in(model.latents, _BySegment)


def _train_latents_too(config: Any) -> None:
    """peft then gives the adapter a copy of the latents, which it trains and saves."""
    config.modules_to_save = list(dict.fromkeys([*(config.modules_to_save or ()), "latents"]))


register_module_module_registration_hook(_adopt)
