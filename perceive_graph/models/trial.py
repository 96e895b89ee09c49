"""Compares a model under a spec that changes nothing with the model as it is, on a few tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from perceive_graph.compiler.spec import Spec, loads
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models import gates, routing
from perceive_graph.models.conventions import Conventions
from perceive_graph.models.fitness import refuse
from perceive_graph.models.labelling import Labelling
from perceive_graph.models.latents import Latents
from perceive_graph.models.loss import main_output
from perceive_graph.models.masking import Masking
from perceive_graph.models.twins import path_to_decoder

_LENGTH, _BEFORE = 6, 3  # tokens of the text, and of the document that is packed before it


def require_same_output(model: Any, conventions: Conventions) -> None:
    """It leaves `model`, which must be a twin, with no masking.

    Under the spec the text follows another document and some padding. So a model also fails if it
    goes by columns and not by position ids, or if anything but attention mixes its tokens.
    """
    weight = next(model.get_input_embeddings().parameters())
    if weight.is_meta and not hasattr(model, "hf_device_map"):
        return  # as on the ranks that get their weights from another, which has run the trial
    path = path_to_decoder(model)
    runner = model if model.get_output_embeddings() is not None else path[-1]
    length = min(_LENGTH, conventions.most_positions or _LENGTH)
    before = min(_BEFORE, length)
    ids = _ordinary_tokens(model, before + 1 + length)
    valid = torch.arange(ids.shape[1])[None] != before
    positions = torch.tensor([[*range(before + 1), *range(length)]])
    with _evaluating(model):
        gates.remove(model)
        path[-1].config._attn_implementation_internal = "eager"  # which alone has every feature
        text = ids[:, -length:].to("cpu" if weight.is_meta else weight.device)
        expected = _output(model, "its own forward", runner, input_ids=text)
        for spec in _unchanging_specs():
            latents = Latents(spec.instance, {}, model.get_input_embeddings())
            masking = Masking(spec, Labelling(spec, {}), latents, "dense", conventions, False)
            gates.install(model, masking, routing.IMPLEMENTATION)
            inputs = {"input_ids": ids, "attention_mask": valid, "position_ids": positions}
            found = _output(model, "a trial", runner, **inputs)[-length:]
            gates.remove(model)
            if _is_close(found, expected, _tolerance(model, weight.device)):
                return
    refuse(model, "on a few packed tokens, its output under a causal or full mask is not its own")


@cache
def _unchanging_specs() -> list[Spec]:
    rules = "text sees text causally", "text sees text"
    return [loads(f"layout: [text]\nrules: [{rule}]") for rule in rules]


def _ordinary_tokens(model: Any, count: int) -> Tensor:
    configs = model.config, model.config.get_text_config()
    special = [value for each in configs for name, value in vars(each).items() if "token" in name]
    size = len(next(model.get_input_embeddings().parameters()))
    ordinary = [
        token for token in range(size // 4, min(size, size // 4 + 64)) if token not in special
    ]
    return torch.tensor([list(islice(cycle(ordinary or [0]), count))])


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        module.training = False
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _output(model: Any, what: str, runner: Any, **inputs: Any) -> Tensor:
    try:
        output = main_output(runner(**inputs, use_cache=False, return_dict=True))
    except BindError:
        raise
    except Exception as error:
        message = f"{what} on text alone raised {type(error).__name__}: {error}"
        raise BindError(f"{type(model).__name__} cannot run under a spec: {message}") from error
    return output[0].float().nan_to_num(neginf=0).cpu()


def _tolerance(model: Any, device: torch.device) -> float:
    is_exact = all(
        each.dtype.itemsize >= 4 and each.is_floating_point() for each in model.parameters()
    )
    is_exact &= device.type == "cpu" and not torch.is_autocast_enabled("cpu")  # a GPU may use TF32
    return 2e-4 if is_exact else 0.2


def _is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if found.shape != expected.shape:
        return False
    errors = (found - expected).flatten(1).norm(dim=1)
    sizes = expected.flatten(1).norm(dim=1)
    # Rounding may send a token to another expert, so a minority of tokens may differ.
    return bool((errors <= tolerance * sizes).float().mean() > 0.5)
