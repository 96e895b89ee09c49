"""Sampling under a spec. transformers prepares the processors and criteria, and we run the loop."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList, StopStringCriteria
from transformers.generation.utils import GenerateDecoderOnlyOutput

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.label_tokens import TokenIds, markers
from perceive_graph.compiler.layout.automaton import automaton_of
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.context import could_leak, text_of, visible_text
from perceive_graph.models.decoding import Decoding
from perceive_graph.models.sampling import require_safe_to_sample
from perceive_graph.models.wrapper import ModelWrapper

_MODES = "greedy_search", "sample"


def generate(
    masked: ModelWrapper,
    batch: Batch | None,
    segment: str | None,
    starts_after: TokenIds,
    drop_dead: bool,
    options: dict[str, Any],
) -> Any:
    base = masked.base
    options.pop("labels", None)
    streamer = options.pop("streamer", None)
    model_inputs = options.keys() & inspect.signature(base.forward).parameters.keys()
    batch, inputs = masked.checked(batch, {name: options.pop(name) for name in model_inputs})
    listed = markers(masked.spec, starts_after)
    if any(len(marker) > 1 for marker in listed):
        raise BindError("in generation, a marker in starts_after is one token")
    delimiters = {token: name for (token,), name in listed.items()}
    if options.get("assistant_model") is not None:
        raise BindError("'assistant_model' cannot be used under a spec")
    # transformers does not hand the tokenizer on when the loop is not its own.
    config = options.get("generation_config") or base.generation_config
    if strings := options.get("stop_strings", config.stop_strings):
        if options.get("tokenizer") is None:
            raise BindError("'stop_strings' needs tokenizer=")
        criteria = options.get("stopping_criteria") or []
        stop = StopStringCriteria(options["tokenizer"], strings)
        options |= {"stopping_criteria": StoppingCriteriaList([*criteria, stop])}
        options |= {"stop_strings": None}
    prompt = inputs.get("input_ids", torch.zeros_like(inputs["attention_mask"], dtype=torch.int64))

    def loop(
        _: Any,
        ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **__: Any,
    ) -> Any:
        _require_plain(generation_config)
        decoding = Decoding(masked, batch, inputs, segment, drop_dead)
        if None in decoding.segments or (segment is None and not decoding.generates):
            raise BindError("no generated span can follow these inputs; is a segment missing?")
        sampled = {*filter(None, decoding.segments), *delimiters.values()}
        if not any(each.generated for each in masked.spec.instance.segments.values()):
            sampled |= _from_here_on(masked.spec.instance, sampled)
        require_safe_to_sample(
            masked.spec.instance, frozenset(sampled - masked.latents.lengths.keys())
        )
        items = torch.arange(len(prompt)).repeat_interleave(len(ids) // len(prompt))
        if len(items) > len(prompt):
            decoding.reorder(items)
        if streamer is not None:
            streamer.put(prompt[items].cpu())
        settings = logits_processor, stopping_criteria, generation_config, streamer
        output = _sample(masked, decoding, ids, delimiters, *settings)
        sequences = torch.cat([prompt[items], output.pop("ids")[:, prompt.shape[1] :]], dim=1)
        if generation_config.return_dict_in_generate:
            return GenerateDecoderOnlyOutput(sequences, **output)  # type: ignore[arg-type]
        return sequences

    text = text_of(batch, masked.latents.lengths, prompt)
    # With these given, `generate` works out no positions of its own and stores none on the model.
    unused = {"attention_mask": torch.ones_like(prompt), "position_ids": torch.zeros_like(prompt)}
    return base.generate(text, custom_generate=loop, **unused, **options)


def _sample(
    masked: ModelWrapper,
    decoding: Decoding,
    ids: Tensor,
    delimiters: Mapping[int, str],
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
) -> dict[str, Any]:
    fillers = config.pad_token_id, config.eos_token_id, 0
    pad = int(torch.as_tensor(next(each for each in fillers if each is not None)).flatten()[0])
    wanted = {"scores": config.output_scores, "logits": config.output_logits}
    kept: dict[str, Any] = {name: () for name in wanted if wanted[name]}
    running = torch.ones(len(ids), dtype=torch.bool, device=ids.device)
    hides_ids = could_leak(masked.spec.definition, processors)
    if hides_ids and any(type(each).__name__.startswith("Encoder") for each in processors):
        raise BindError("the options 'encoder_...' read the whole prompt, which a check forbids")
    is_proved = masked.spec.check_at_params().ok
    while running.any():
        shown = ids
        if hides_ids or not is_proved:  # binding tries unproved checks on the token to come
            upcoming, columns = decoding.upcoming(running.tolist())
            if hides_ids:
                shown = visible_text(upcoming, columns, masked.latents.lengths, ids)
        logits = decoding.logits.to(ids.device, torch.float32)
        scores = processors(shown, logits.clone())
        latest = {"scores": scores, "logits": logits}
        kept = {name: (*earlier, latest[name]) for name, earlier in kept.items()}
        chosen = scores.softmax(-1).multinomial(1)[:, 0] if config.do_sample else scores.argmax(-1)
        chosen = chosen.where(running, pad)
        ids = torch.cat([ids, chosen[:, None]], dim=1)
        if streamer is not None:
            streamer.put(chosen.cpu())
        running = running & ~criteria(ids, kept.get("scores"))
        pairs = zip(chosen.tolist(), running.tolist(), strict=True)
        decoding.feed([[token] if goes_on else [] for token, goes_on in pairs], delimiters)
        running &= torch.tensor([each is not None for each in decoding.segments]).to(running)
    if streamer is not None:
        streamer.end()
    return kept | {"ids": ids}


def _from_here_on(instance: Instance, segments: set[str]) -> set[str]:
    """Where no segment is marked, a full span leads into whichever comes next."""
    automaton, ids = automaton_of(instance), instance.definition.segment_ids
    first = min(ids[name] for name in segments)
    return {name for name in ids if not automaton.comes_too_late(first, ids[name])}


def _require_plain(config: Any) -> None:
    if (mode := config.get_generation_mode().value) not in _MODES:
        raise BindError(f"under a spec, generation is greedy or sampled, not '{mode}'")
    if config.guidance_scale not in (None, 1):
        raise BindError("'guidance_scale' would run the model a second time, without the mask")
    for name in "output_attentions", "output_hidden_states":
        if getattr(config, name):
            raise BindError(f"generation under a spec has no '{name}'")
