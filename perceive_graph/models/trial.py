"""Compares a model under a spec that changes nothing with the model as it is, on a few tokens."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
from perceive_graph.models.loss import main_output, token_losses
from perceive_graph.models.masking import Masking
from perceive_graph.models.twins import path_to_decoder

_LENGTH, _BESIDE = 6, 2  # tokens of the text, and of each document that is packed beside it


def require_same_output(model: Any, conventions: Conventions) -> None:
    """It leaves `model`, which must be a twin, with no masking.

    Under the spec the text stands between two other documents. So a model also fails if it
    goes by columns and not by position ids, or if anything but attention mixes its tokens.
    """
    if _has_no_weights(model):
        return
    length = min(_LENGTH, conventions.most_positions or _LENGTH)
    beside = range(min(_BESIDE, length))
    positions = torch.tensor([[0, *beside, *range(length), *beside]])
    text = slice(1 + len(beside), -len(beside))
    ids = _ordinary_tokens(model, positions.shape[1])
    valid = torch.arange(ids.shape[1])[None] > 0
    inputs = {"input_ids": ids, "attention_mask": valid, "position_ids": positions}
    with _as_it_is(model):
        runner, expected = _own_output(model, ids[:, text])
        for spec in _unchanging_specs():
            latents = Latents(spec.instance, {}, model.get_input_embeddings())
            masking = Masking(spec, Labelling(spec, {}), latents, "dense", conventions, False)
            gates.install(model, masking, routing.IMPLEMENTATION)
            found = _output(runner, **inputs)[text]
            if _is_close(model, found, expected):
                break
        else:
            refuse(model, "on a few packed tokens, its output under a plain mask is not its own")
        # No tolerance hides a leak from this, since the arithmetic is the same.
        others = ids.flip(1)
        others[:, text] = ids[:, text]
        again = _output(runner, **inputs | {"input_ids": others})[text]
        if not again.equal(found) and not _rounds_by_batch(model):
            refuse(model, "something other than attention carries one token's content to another")


def shifts_labels(model: Any) -> bool:
    """Whether the model's loss pairs each row with the next label. Whisper's decoder does not."""
    if not model.can_generate() or _has_no_weights(model):
        return bool(model.can_generate())
    ids = _ordinary_tokens(model, 2)
    with _as_it_is(model), suppress(Exception):  # one that needs more than text is taken as usual
        outputs = model(input_ids=ids, labels=ids, use_cache=False, return_dict=True)
        loss, logits = outputs.loss, outputs.logits[0]
        shifted, aligned = token_losses(logits[:1], ids[0, 1:]), token_losses(logits, ids[0])
        return not (torch.isclose(loss, aligned.mean()) and not torch.isclose(loss, shifted))
    return True


def _has_no_weights(model: Any) -> bool:
    """As on the ranks that get their weights from another, which has run the trial."""
    return any(each.is_meta for each in model.parameters()) and not hasattr(model, "hf_device_map")


@cache
def _unchanging_specs() -> list[Spec]:
    rules = "text sees text causally", "text sees text"
    return [loads(f"layout: [text]\nrules: [{rule}]") for rule in rules]


def _ordinary_tokens(model: Any, count: int) -> Tensor:
    configs = model.config, model.config.get_text_config()
    special = [value for each in configs for name, value in vars(each).items() if "token" in name]
    weight = next(model.get_input_embeddings().parameters())
    some = range(len(weight) // 4, len(weight))[:64]
    ordinary = [token for token in some if token not in special] or [0]
    ids = torch.tensor([list(islice(cycle(ordinary), count))])
    return ids if weight.is_meta else ids.to(weight.device)


@contextmanager
def _as_it_is(model: Any) -> Iterator[None]:
    """In evaluation, and with eager attention, which alone has each feature of every model."""
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        module.training = False
    gates.remove(model)
    path_to_decoder(model)[-1].config._attn_implementation_internal = "eager"
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        gates.remove(model)
        for module, mode in modes.items():
            module.training = mode


def _own_output(model: Any, ids: Tensor) -> tuple[Any, Tensor]:
    """The outermost part of the model that gives an output for each token of a text alone."""
    *outer, decoder = path_to_decoder(model)
    for runner in outer:
        if runner.get_output_embeddings() is not None:
            with suppress(BindError):
                return runner, _output(runner, input_ids=ids)
    return decoder, _output(decoder, input_ids=ids)


def _output(runner: Any, **inputs: Any) -> Tensor:
    try:
        output = main_output(runner(**inputs, use_cache=False, return_dict=True))
    except BindError:
        raise
    except Exception as error:
        refuse(runner, f"a trial on text alone raised {type(error).__name__}: {error}")
    return output[0].float().nan_to_num(neginf=0).cpu()


def _is_close(model: Any, found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    errors = (found - expected).flatten(1).norm(dim=1)
    sizes = expected.flatten(1).norm(dim=1)
    # A GPU may multiply float32 with the precision of 16 bits.
    parameters = list(model.parameters())
    is_exact = all(each.dtype in (torch.float32, torch.float64) for each in parameters)
    if is_exact and parameters[0].is_cpu and not torch.is_autocast_enabled("cpu"):
        return bool((errors <= 2e-4 * sizes).all())
    close = errors <= 0.2 * sizes
    return bool(close.float().mean() > 0.5 if _rounds_by_batch(model) else close.all())


def _rounds_by_batch(model: Any) -> bool:
    """Experts and quantized layers round a token by its company, which may change its expert."""
    has_experts = any("expert" in name or "moe" in name for name, _ in model.named_modules())
    return has_experts or any(each.dtype.itemsize == 1 for each in model.parameters())
