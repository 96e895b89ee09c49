"""Generation under a spec. transformers runs its own loops, on a stand-in for the model."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationMixin

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.label_tokens import TokenIds
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.chat.template import tokenizer_of
from perceive_graph.models.context import text_of
from perceive_graph.models.masking import in_batch_shape
from perceive_graph.models.steps.run import CachedRun
from perceive_graph.models.steps.sampler import Sampler
from perceive_graph.models.steps.stand_in import StandIn
from perceive_graph.models.wrapper import ModelWrapper
from perceive_graph.runtime.cache.cache import KeyCache

_OF_THE_LOOP = {*inspect.signature(GenerationMixin.generate).parameters, "tokenizer"}
_MODES = "greedy_search", "sample", "beam_search", "beam_sample"
_DRAFTS = "speculate with `start`, `draft` and `accept`"
_OWN_CACHE = "the spec decides what the cache holds"
_FOR_SPEED_ALONE = "cache_implementation", "cache_config", "compile_config", "prefill_chunk_size"
# Each with its harmless values, and the reason. Some are options of the loop, some of the config.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "assistant_model": ((), _DRAFTS),
    "assistant_early_exit": ((), _DRAFTS),
    "prompt_lookup_num_tokens": ((), _DRAFTS),
    "use_mtp": ((False,), _DRAFTS),
    "custom_generate": ((), "write a loop of your own with `start`"),
    "guidance_scale": ((1,), "it would run the model a second time, without the mask"),
    "token_healing": ((False,), "it would change tokens that have their labels already"),
    "cache_implementation": (("dynamic",), _OWN_CACHE),
    "cache_config": ((), _OWN_CACHE),
    "compile_config": ((), "a step of the cache ends the graph"),
    "prefill_chunk_size": ((), "feed the prompt in parts with `start` and `feed`"),
    "dola_layers": ((), "generation is greedy, sampled or by beams"),
    "num_beam_groups": ((1,), "generation is greedy, sampled or by beams"),
}


def generate(
    masked: ModelWrapper,
    batch: Batch | None,
    segment: str | None,
    starts_after: TokenIds,
    drop_dead: bool,
    options: dict[str, Any],
) -> Any:
    config, given, options = _sorted_options(masked.base, options)
    prompt, embeddings = given.get("input_ids"), given.get("inputs_embeds")
    if prompt is None and embeddings is None and config.bos_token_id is not None:
        prompt = given["input_ids"] = torch.tensor([[config.bos_token_id]], device=masked.device)
    ends = (
        [] if config.eos_token_id is None else torch.tensor(config.eos_token_id).view(-1).tolist()
    )
    pad = next(each for each in (config.pad_token_id, *ends, 0) if each is not None)
    # As in transformers, the padding id marks padding unless it also ends a text.
    closer = getattr(tokenizer_of(masked.masking.labelling.processor), "eos_token_id", None)
    marks_padding = batch is None and config.pad_token_id is not None and pad not in (*ends, closer)
    if marks_padding and isinstance(prompt, Tensor) and given.get("attention_mask") is None:
        given["attention_mask"] = prompt != pad
    read = masked.read(given | {"batch": batch})

    if prompt is None:
        prompt = text = read.inputs["attention_mask"][:, :0].long()
    elif prompt.shape != read.inputs["attention_mask"].shape:
        raise BindError("'input_ids' and 'inputs_embeds' must hold the same tokens")
    else:
        text = text_of(read, masked.latents.lengths, prompt, with_padding=batch is None)
    if embeddings is not None:
        options["inputs_embeds"] = embeddings[..., :0]  # the loop reads only their number

    def prefill() -> CachedRun:
        is_plain = batch is None and read.inputs.keys() == {"input_ids", "attention_mask"}
        if masked.masking.share_prefixes and is_plain and not isinstance(segment, list | tuple):
            return _prefill_distinct(masked, read.inputs, segment, KeyCache(drop_dead))
        return CachedRun(masked, read.batch, in_batch_shape(read), segment, KeyCache(drop_dead))

    sampler = Sampler(masked, prefill, segment is not None, starts_after, config.num_beams > 1)
    # All ones, since the batch has the padding, on whichever side.
    valid = torch.ones_like(read.inputs["attention_mask"], device=prompt.device)
    output = StandIn(masked, sampler, text, pad).generate(prompt, attention_mask=valid, **options)
    output = _finished(output, prompt.shape[1], pad)
    if ends and config.num_beams == 1 and masked.masking.labelling.reads_samples:
        sequences = output if isinstance(output, Tensor) else output.sequences
        _mark_ends(sequences[:, prompt.shape[1] :], sampler.stopped_after, ends)
    return output


def _mark_ends(new: Tensor, stopped_after: dict[int, int], ends: list[int]) -> None:
    """Trainers score all up to an EOS, so the filler after an item that we stopped begins so."""
    for item, count in stopped_after.items():
        if count < new.shape[1] and set(ends).isdisjoint(new[item, :count].tolist()):
            new[item, count] = ends[0]


def _prefill_distinct(
    masked: ModelWrapper, inputs: dict[str, Tensor], segment: str | None, cache: KeyCache
) -> CachedRun:
    """Runs equal prompts once. GRPO repeats each as rows, and not by `num_return_sequences`."""
    marked = inputs["input_ids"].where(inputs["attention_mask"], -1)
    distinct, items = torch.unique(marked, dim=0, return_inverse=True)
    given = {"input_ids": distinct.clamp(min=0), "attention_mask": distinct >= 0}
    run = CachedRun(masked, *masked.checked(None, given), segment, cache)
    run.reorder(items)
    return run


def _sorted_options(model: Any, options: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The generation config, the model's inputs, and the options of transformers' loop."""
    if not model.can_generate():
        raise BindError(f"{type(model).__name__} does not generate")
    of_loop = {name: value for name, value in options.items() if name in _OF_THE_LOOP}
    others = {name: value for name, value in options.items() if name not in _OF_THE_LOOP}
    config, inputs = model._prepare_generation_config(of_loop.get("generation_config"), **others)
    for name in _FOR_SPEED_ALONE:  # a checkpoint's own config often names a cache
        own = getattr(model.generation_config, name, None)
        if own is not None and getattr(config, name) == own:
            setattr(config, name, None)
            options, others = options | {name: None}, others | {name: None}
    for name, (harmless, reason) in _REFUSED.items():
        if options.get(name, getattr(config, name, None)) not in (None, *harmless):
            raise BindError(f"'{name}' cannot be used under a spec: {reason}")
    if (mode := config.get_generation_mode().value) not in _MODES:
        raise BindError(f"under a spec, generation is greedy, sampled or by beams, not '{mode}'")
    model._validate_model_kwargs(
        {name: inputs[name] for name in inputs.keys() - {"past_key_values"}}
    )
    for name in others:
        if name not in inputs or hasattr(config, name):
            of_loop[name] = others[name]
    if not config.use_cache:  # the results are the same, and beams are reordered only with it
        of_loop["use_cache"] = True
    return config, inputs, of_loop


def _finished(output: Any, width: int, pad: int) -> Any:
    """Without the loop's own empty cache, and with padding where it marks ended beams by -1."""
    if isinstance(output, Tensor):
        new = output[:, width:]
        new.masked_fill_(new < 0, pad)
        return output
    kept = {name: value for name, value in output.items() if not isinstance(value, Cache)}
    return type(output)(**kept | {"sequences": _finished(output.sequences, width, pad)})
