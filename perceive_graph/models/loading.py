"""Opens the folders that `saving.py` writes, and plain ones with a spec."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoProcessor, GenerationConfig, PreTrainedConfig, PreTrainedModel

from perceive_graph.compiler.spec import Spec, loads
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models import gates
from perceive_graph.models.saving import BASE_WEIGHTS, FORMAT, PROCESSOR, SECTION, without_adapters
from perceive_graph.models.twins import pretrained

_OF_THE_HUB = "cache_dir", "force_download", "local_files_only", "revision", "token"
_OF_THE_WRAPPER = "latents", "backend", "markers", "processor", "roles", "share_prefixes"
_OF_LOADING = {"dtype", "torch_dtype", "quantization_config"}  # a config has these names too
_OF_AUTO_CLASSES = "adapter_kwargs", "_from_auto", "_from_pipeline", "_commit_hash", "proxies"


class _Folder:
    """A folder that `save_pretrained` wrote."""

    def __init__(self, path: str | Path, settings: dict[str, Any], hub: dict[str, Any]) -> None:
        if settings["format"] > FORMAT:
            raise BindError(f"'{path}' has format {settings['format']}; update perceive-graph")
        self.name, self.settings = str(path), settings
        subfolder = hub.pop("subfolder", "")
        root = path if Path(path).is_dir() else snapshot_download(str(path), **hub)
        self.path: Path = Path(root) / subfolder
        self.adapters = settings["adapters"] or {"place": None, "configs": {}}
        self.is_around = self.adapters["place"] == "around"
        weights = self.path / BASE_WEIGHTS if self.is_around else self.path
        has_none = self.is_around and settings["base_path"] and not settings["latents"]
        self.state = {} if has_none else _tensors(weights)

    def inner_model(self, architecture: Any, options: dict[str, Any]) -> Any:
        """What the MaskedModel was made from."""
        architecture = architecture or _architecture(self.settings["architecture"])
        base = self._base(architecture, options)
        # Adapters that are saved again must name the base that they have now.
        name = self.settings["base_path"] if self.is_around else self.name
        base.name_or_path = base.config.name_or_path = name
        if (self.path / "generation_config.json").exists():
            base.generation_config = GenerationConfig.from_pretrained(self.path)
        if self.adapters["place"] in (None, "around"):
            return base
        model = self.with_adapters(base)
        state = _under("model.", self.state)
        names = self.adapters["configs"].keys()
        own = {key: each for key, each in state.items() if not names.isdisjoint(key.split("."))}
        model.load_state_dict(own, strict=False)
        return model

    def _base(self, architecture: Any, options: dict[str, Any]) -> Any:
        prefix = "model.base_model.model." if self.adapters["place"] == "inside" else "model."
        weights = without_adapters(_under(prefix, self.state), self.adapters["configs"])
        path = None if weights else self.settings["base_path"]  # adapters only name their base
        if path is not None and (earlier := _config_of(path, {}).get(SECTION)) is not None:
            return _Folder(path, earlier, {}).inner_model(architecture, options)
        config = architecture.config_class.from_dict(self.settings["config"])
        # transformers hands options on to a config only if it has read that config itself.
        of_config = {name for name in options if hasattr(config, name)} - _OF_LOADING
        config.update({name: options[name] for name in of_config})
        options = {name: options[name] for name in options.keys() - of_config}
        may_differ = options.get("ignore_mismatched_sizes")
        options |= {"config": config, "output_loading_info": True, "ignore_mismatched_sizes": True}
        base, report = architecture.from_pretrained(path, state_dict=weights or None, **options)
        lacking = set(report["missing_keys"])
        if not may_differ:
            lacking |= {name for name, *_ in report["mismatched_keys"]}
        if architecture.__name__ != self.settings["architecture"]:  # it gets a new head
            lacking = {name for name in lacking if name.startswith(f"{base.base_model_prefix}.")}
        if lacking and self.is_around:
            lacking -= self._saved_by_peft()
        if lacking:
            raise BindError(f"'{self.name}' has no weights that fit '{min(lacking)}'")
        return base

    def _saved_by_peft(self) -> set[str]:
        """The base's weights among those of the adapters, such as embeddings that were resized."""
        from peft import load_peft_weights

        saved: dict[str, Tensor] = {}
        for name in self.adapters["active"]:
            saved |= load_peft_weights(str(self._folder_of(name)), device="cpu")
        return set(without_adapters(_under("base_model.model.model.", saved), ()))

    def _folder_of(self, adapter: str) -> Path:
        return self.path if adapter == "default" else self.path / adapter

    def with_adapters(self, model: Any) -> Any:
        import peft  # only a folder with adapters needs it

        is_injected = self.adapters["place"] == "injected"
        for name, saved in self.adapters["configs"].items():
            config = peft.PeftConfig.from_peft_type(**saved | {"inference_mode": False})
            if hasattr(config, "init_lora_weights") and _under("model.", self.state):
                config.init_lora_weights = True  # some would change the saved weights again
            if is_injected:
                model.add_adapter(config, name)
            elif isinstance(model, peft.PeftModel):
                model.add_adapter(name, config)
            else:
                model = peft.get_peft_model(model, config, name)
            if self.is_around:
                model.load_adapter(self._folder_of(name), name, is_trainable=True)
        (model if is_injected else model.base_model).set_adapter(self.adapters["active"])
        return model

    def spec(self) -> Spec:
        saved = self.settings["spec"]
        spec = loads(saved["text"], **saved["params"])
        return Spec(replace(spec.definition, name=saved["name"]), spec.fixed)

    def wrapper_options(self) -> dict[str, Any]:
        options = {name: self.settings[name] for name in _OF_THE_WRAPPER if name in self.settings}
        if self.settings["has_processor"]:
            options["processor"] = AutoProcessor.from_pretrained(self.path / PROCESSOR)
        return {**options, **self.settings["labelling"]}


def load(
    wrapper: Any, path: str | Path, spec: Spec | None, architecture: Any, options: dict[str, Any]
) -> Any:
    own = {name: options.pop(name) for name in _OF_THE_WRAPPER if name in options}
    hub = {name: options.pop(name) for name in (*_OF_THE_HUB, "subfolder") if name in options}
    for name in *_OF_AUTO_CLASSES, "is_trainable":  # adapters always are
        options.pop(name, None)
    # An Auto class hands this on within the config that it has read.
    attention = getattr(options.pop("config", None), "_attn_implementation", None)
    attention = options.setdefault("attn_implementation", attention)
    config = _config_of(path, hub)
    if SECTION not in config:
        if spec is None:
            raise BindError(f"'{path}' holds a plain model, so give spec=, and any latents=")
        architecture = architecture or _architecture((config.get("architectures") or [""])[0])
        model = wrapper(architecture.from_pretrained(path, **hub, **options), spec, **own)
        if (file := Path(path) / "latents.pt").exists():
            model.latents.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
        return model

    folder = _Folder(path, config[SECTION], hub)
    inner = folder.inner_model(architecture, options)
    if gates.is_ours(attention) and not folder.is_around:
        return pretrained(inner)  # a trainer's reference, which takes the spec of its policy
    model = wrapper(inner, spec or folder.spec(), **folder.wrapper_options() | own)
    if list(model.latents.lengths) != list(folder.settings["latents"]):
        raise BindError(f"'{path}' holds the latents {list(folder.settings['latents'])}, in order")
    model.latents.load_state_dict(_under("latents.", folder.state))
    return (folder.with_adapters(model) if folder.is_around else model).eval()


def load_plain(path: str, options: dict[str, Any]) -> Any:
    """The transformers model within a saved one, without the spec and what stood around it."""
    folder = _Folder(path, _config_of(path, {})[SECTION], {})
    return pretrained(folder.inner_model(None, options))


def _config_of(path: str | Path, hub: dict[str, Any]) -> dict[str, Any]:
    return PreTrainedConfig.get_config_dict(path, **hub)[0]


def _architecture(name: str) -> Any:
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel)):
        raise BindError(f"transformers has no model '{name}'; give its class as architecture=")
    return found


def _tensors(folder: Path) -> dict[str, Tensor]:
    files = {"model.safetensors"}
    if (index := folder / "model.safetensors.index.json").exists():
        files = set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())
    return {name: each for file in files for name, each in load_file(folder / file).items()}


def _under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): each for key, each in state.items() if key.startswith(prefix)}
