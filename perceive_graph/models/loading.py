"""Opens the folders that `saving.py` writes, and plain ones with a spec."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoProcessor, GenerationConfig, PreTrainedModel

from perceive_graph.compiler.spec import Spec, loads
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models import gates
from perceive_graph.models.saving import BASE_WEIGHTS, FORMAT, PROCESSOR, SECTION, without_adapters
from perceive_graph.models.twins import pretrained

_OF_THE_HUB = "cache_dir", "force_download", "local_files_only", "revision", "token"
_OF_THE_WRAPPER = "latents", "backend", "markers", "processor", "roles", "share_prefixes"
_OF_AUTO_CLASSES = "adapter_kwargs", "_from_auto", "_from_pipeline", "_commit_hash", "proxies"


def load(
    wrapper: Any, path: str | Path, spec: Spec | None, architecture: Any, options: dict[str, Any]
) -> Any:
    own = {name: options.pop(name) for name in _OF_THE_WRAPPER if name in options}
    for name in _OF_AUTO_CLASSES:
        options.pop(name, None)
    auto_config = options.pop("config", None)
    attention = options.pop("attn_implementation", None) or getattr(
        auto_config, "_attn_implementation", None
    )
    hub = {name: options.pop(name) for name in _OF_THE_HUB if name in options}
    subfolder = options.pop("subfolder", "")
    config = transformers.PreTrainedConfig.get_config_dict(path, subfolder=subfolder, **hub)[0]
    if SECTION not in config:
        options |= hub | {"subfolder": subfolder, "attn_implementation": attention}
        return _wrapped_plain(wrapper, path, spec, architecture, own, options)

    settings = config[SECTION]
    if settings["format"] > FORMAT:
        raise BindError(f"'{path}' has format {settings['format']}; update perceive-graph")
    folder = Path(path if Path(path).is_dir() else snapshot_download(str(path), **hub)) / subfolder
    adapters = settings["adapters"] or {"place": None, "configs": {}}
    state = _tensors(folder / BASE_WEIGHTS if adapters["place"] == "around" else folder)
    architecture = architecture or _architecture(settings["architecture"])
    base = _base(
        architecture, settings, state, adapters, options | {"attn_implementation": attention}
    )
    base.name_or_path = base.config.name_or_path = str(path)
    if (folder / "generation_config.json").exists():
        base.generation_config = GenerationConfig.from_pretrained(folder)
    inner = base if adapters["place"] in (None, "around") else _with_adapters(base, adapters)
    inner.load_state_dict(_under("model.", state, only=adapters["configs"]), strict=False)
    if gates.is_ours(attention) and adapters["place"] != "around":
        return pretrained(inner)  # a trainer's reference, which takes the spec of its policy

    saved = settings["spec"]
    if settings["has_processor"]:
        own.setdefault("processor", AutoProcessor.from_pretrained(folder / PROCESSOR))
    own = (
        {name: settings[name] for name in ("latents", "backend", "share_prefixes")}
        | settings["labelling"]
        | own
    )
    model = wrapper(inner, spec or loads(saved["text"], **saved["params"]), **own)
    if list(model.latents.lengths) != list(settings["latents"]):
        raise BindError(f"'{path}' holds the latents {list(settings['latents'])}, in that order")
    model.latents.load_state_dict(_under("latents.", state))
    if adapters["place"] == "around":
        model = _with_adapters(model, adapters)
        for name in adapters["configs"]:
            model.load_adapter(
                folder if name == "default" else folder / name, name, is_trainable=True
            )
        model.base_model.set_adapter(adapters["active"])
    return model.eval()


def _wrapped_plain(
    wrapper: Any,
    path: str | Path,
    spec: Spec | None,
    architecture: Any,
    own: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    if spec is None:
        raise BindError(f"'{path}' holds a plain model, so give spec=, and latents= if it has any")
    if architecture is None:
        hub = {name: options[name] for name in (*_OF_THE_HUB, "subfolder") if name in options}
        architecture = _architecture(
            (AutoConfig.from_pretrained(path, **hub).architectures or [""])[0]
        )
    model = wrapper(architecture.from_pretrained(path, **options), spec, **own)
    if (file := Path(path) / "latents.pt").exists():
        model.latents.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    return model


def _architecture(name: str) -> Any:
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel)):
        raise BindError(f"transformers has no model '{name}'; give its class as architecture=")
    return found


def _base(
    architecture: Any,
    settings: dict[str, Any],
    state: dict[str, Tensor],
    adapters: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    prefix = "model.base_model.model." if adapters["place"] == "inside" else "model."
    weights = without_adapters(_under(prefix, state), adapters["configs"])
    config = architecture.config_class.from_dict(settings["config"])
    # Beside adapters there are no weights if the base model has a path of its own.
    source = {"state_dict": weights} if weights else {}
    base, report = architecture.from_pretrained(
        None if weights else settings["base_path"],
        config=config,
        output_loading_info=True,
        **source,
        **options,
    )
    if weights and report["missing_keys"]:
        raise BindError(f"the folder has no weights for '{min(report['missing_keys'])}'")
    return base


def _with_adapters(model: Any, adapters: dict[str, Any]) -> Any:
    import peft  # only a folder with adapters needs it

    for name, saved in adapters["configs"].items():
        config = peft.PeftConfig.from_peft_type(**saved | {"inference_mode": False})
        if adapters["place"] != "around" and hasattr(config, "init_lora_weights"):
            config.init_lora_weights = True  # others would change the base weights a second time
        if adapters["place"] == "injected":
            model.add_adapter(config, name)
        elif isinstance(model, peft.PeftModel):
            model.add_adapter(name, config)
        else:
            model = peft.get_peft_model(model, config, name)
    tuner = model if adapters["place"] == "injected" else model.base_model
    tuner.set_adapter(adapters["active"])
    return model


def _tensors(folder: Path) -> dict[str, Tensor]:
    files = {"model.safetensors"}
    if (index := folder / "model.safetensors.index.json").exists():
        files = set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())
    return {name: each for file in files for name, each in load_file(folder / file).items()}


def _under(prefix: str, state: dict[str, Tensor], only: Any = None) -> dict[str, Tensor]:
    """The tensors under a prefix, or `only` those among them of the adapters of these names."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in state.items()
        if name.startswith(prefix) and (only is None or not set(name.split(".")).isdisjoint(only))
    }
