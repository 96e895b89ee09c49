"""The folder that holds a model with its spec, latents, labelling and adapters.

Its `config.json` is of a model type of its own. So transformers' Auto classes hand the folder to
`MaskedModel` where that is imported, and refuse it elsewhere.
"""

import json
from pathlib import Path
from typing import Any, ClassVar

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig

from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.wrapper import ModelWrapper

FORMAT = 2
SECTION = "perceive_graph"  # the model type, and the key of all that is ours
PROCESSOR = "labelling"  # a folder, since the Trainer saves its own processor beside the weights
BASE_WEIGHTS = "base"  # beside adapters that were put around the model
ADVICE = "load-this-with-MaskedModel.from_pretrained"


class SavedConfig(PreTrainedConfig):
    """What `AutoConfig` makes of such a folder."""

    model_type = SECTION
    auto_map: ClassVar[dict[str, str]] = {}  # TRL reads it where transformers has no such class


def save(
    model: ModelWrapper,
    folder: Path,
    state: dict[str, Tensor] | None,
    is_main_process: bool,
    max_shard_size: int | str,
) -> None:
    if "peft_config" in vars(model):
        raise BindError("peft has put adapters around this model; save the PeftModel")
    place = "inside" if model.model is not model.base else "injected"
    adapters = adapters_of(model.model, place) if hasattr(model.base, "peft_config") else None
    require_unmerged(model)
    if adapters is None and place == "inside":
        raise BindError(
            "peft's wrapper inside this model has no adapters left; drop it before you save, with "
            "`model.model = model.base`"
        )
    state = whole_tensors(model.state_dict() if state is None else state)
    if is_main_process:
        # First, so that a save that is cut short leaves no folder that loads as a plain model.
        write_settings(model, folder, adapters)
        save_torch_state_dict(state, folder, max_shard_size=max_shard_size)


def require_unmerged(model: nn.Module) -> None:
    """Loading would add a merged adapter to weights that hold it already."""
    if any(vars(layer).get("merged_adapters") for layer in model.modules()):
        raise BindError(
            "an adapter is merged into the weights; call `unmerge_adapter` or `merge_and_unload` "
            "on the PeftModel before you save"
        )


def whole_tensors(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Every rank must call this, since it gathers sharded tensors."""
    for name, tensor in state.items():
        if tensor.is_meta:
            raise BindError(f"'{name}' is offloaded, so the model cannot be saved")
    return {
        name: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        for name, tensor in state.items()
    }


def adapters_of(holder: Any, place: str) -> dict[str, Any]:
    """`place` is "around" the MaskedModel, "inside" it as a PeftModel, or "injected" in place."""
    active = holder.active_adapters
    return {
        "place": place,
        "configs": {name: config.to_dict() for name, config in holder.peft_config.items()},
        "active": active() if callable(active) else active,
    }


def write_settings(model: ModelWrapper, folder: Path, adapters: dict[str, Any] | None) -> None:
    spec, labelling, base = model.spec, model.masking.labelling, model.base
    settings = {
        "format": FORMAT,
        "spec": {"name": spec.name, "text": spec.to_yaml(), "params": dict(spec.fixed)},
        "latents": model.latents.lengths,
        "labelling": labelling.settings(),
        "has_processor": labelling.processor is not None,
        "backend": model.backend,
        "share_prefixes": model.share_prefixes,
        "adapters": adapters,
        "architecture": type(base).__name__.removeprefix("FSDP"),
        "base_path": base.name_or_path,
        "config": json.loads(base.config.to_json_string(use_diff=False)) | {"dtype": _dtype(base)},
    }
    config = {
        "model_type": SECTION,
        "architectures": ["MaskedModel"],
        # A model's own class would go by the weights alone. It looks for them under this name.
        "transformers_weights": f"{ADVICE}.safetensors",
        # peft reads it, and saves the embeddings if they seem resized.
        "vocab_size": getattr(base.config.get_text_config(), "vocab_size", None),
        SECTION: settings,
    }
    text = json.dumps(config, indent=2, default=_as_json)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(text + "\n", encoding="utf-8")
    if base.can_generate():
        base.generation_config.to_json_file(folder / "generation_config.json")
    if labelling.processor is not None:
        labelling.processor.save_pretrained(folder / PROCESSOR)
        labelling.processor.save_pretrained(folder)


def without_adapters(state: dict[str, Tensor], names: Any) -> dict[str, Tensor]:
    """The tensors that are no adapter's, under the names that they had before peft came."""
    plain = {}
    for key, tensor in state.items():
        parts = key.split(".")
        if set(parts).isdisjoint(names):
            kept = [part for part in parts if part not in ("base_layer", "original_module")]
            plain[".".join(part for part in kept if part != "token_adapter")] = tensor
    return plain


def _dtype(model: nn.Module) -> str:
    dtype: torch.dtype = model.dtype  # type: ignore[assignment]
    return str(dtype).removeprefix("torch.")


def _as_json(value: Any) -> Any:
    if isinstance(value, set):
        return sorted(value)
    raise BindError(f"a {type(value).__name__} among the model's settings cannot be saved")
