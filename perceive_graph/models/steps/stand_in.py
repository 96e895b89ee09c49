"""What transformers' sampling and beam search take for the model."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutput

from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.context import guards_the_past, reads_ids, visible_text
from perceive_graph.models.steps.sampler import Sampler
from perceive_graph.models.wrapper import ModelWrapper


class StandIn(GenerationMixin):
    """The loop holds the caller's ids. Its processors and criteria are shown `text` instead."""

    def __init__(self, masked: ModelWrapper, sampler: Sampler, text: Tensor, pad: int) -> None:
        self._masked, self._base = masked, masked.base
        self._sampler, self._text, self._pad = sampler, text, pad
        self._ids: Tensor | None = None  # those of the latest step
        self._shows_own_ids = False  # whether the text is just the caller's ids

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """transformers reads this signature and the next, to tell which options it may pass."""
        return {"input_ids": input_ids}

    def forward(self, input_ids: Tensor, attention_mask: Any = None, **_: Any) -> CausalLMOutput:
        sampler, items = self._sampler, None
        if self._ids is None:
            items = self._prompts_of(input_ids)
            self._shows_own_ids = input_ids.equal(self._text[items])
            sampler.start(items)
        elif input_ids.shape[1] == self._ids.shape[1]:  # `synced_gpus`, and this rank is done
            sampler.idle()
        else:
            sampler.feed(input_ids[:, self._text.shape[1] :])
        self._ids, outputs = input_ids, sampler.run.outputs
        by_layer: dict[str, Any] = {
            name: tuple(each if items is None else each[items] for each in outputs[name])
            for name in outputs.keys() & {"attentions", "hidden_states"}
        }
        return CausalLMOutput(logits=sampler.run.state.prediction["logits"][:, None], **by_layer)

    __call__ = forward

    def _reorder_cache(self, cache: Any, items: Tensor) -> Any:
        self._sampler.reorder(items)
        return cache

    def _get_logits_processor(self, *arguments: Any, **options: Any) -> Any:
        if options.get("encoder_input_ids") is not None:
            options["encoder_input_ids"] = self._text
        processors: Any = super()._get_logits_processor(*arguments, **options)
        spec, sampler = self._masked.spec, self._sampler
        hides_ids = guards_the_past(spec.definition) and reads_ids(processors)
        if hides_ids and any(type(each).__name__.startswith("Encoder") for each in processors):
            raise BindError(
                "the options 'encoder_...' read the whole prompt, which a check forbids"
            )
        is_proved = spec.check_at_params().ok

        def process(ids: Tensor, scores: Tensor) -> Tensor:
            shown = self._shown(ids)
            if hides_ids or not is_proved:  # binding tries unproved checks on the token to come
                batch, columns = sampler.upcoming()
                if hides_ids:
                    shown = visible_text(batch, columns, self._masked.latents.lengths, shown)
            scores = processors(shown, scores)
            if any(sampler.stopped):  # the loop pads such items only if it has an `eos_token_id`
                only_pad = torch.full_like(scores[0], -torch.inf)
                only_pad[self._pad] = 0
                stopped = torch.tensor(sampler.stopped, device=scores.device)
                scores = only_pad.where(stopped[:, None], scores)
            return scores

        return process

    def _get_stopping_criteria(self, *arguments: Any, **options: Any) -> Any:
        criteria = super()._get_stopping_criteria(*arguments, **options)
        return _Criteria(criteria, self)

    def stops(self, ids: Tensor, criteria: Any, scores: Any) -> Tensor:
        """Which sequences end here. In beam search they are candidates, several for each beam."""
        done: Tensor = criteria(self._shown(ids), scores)
        if not self._sampler.may_stop:
            return done
        assert self._ids is not None
        items, width = list(range(len(ids))), self._text.shape[1]
        if len(ids) != len(self._ids):
            beams = torch.unflatten(self._ids[:, width:], 0, (len(self._text), 1, -1))
            candidates = torch.unflatten(ids[:, width:-1], 0, (len(self._text), -1, 1))
            beam = (candidates == beams).all(dim=3).int().argmax(dim=2).flatten().cpu()
            items = (self._prompts_of(ids) * beams.shape[2] + beam).tolist()
        return done | self._sampler.stops(ids[:, width:], items)

    def _prompts_of(self, ids: Tensor) -> Tensor:
        """The number of each sequence's prompt."""
        return torch.arange(len(self._text)).repeat_interleave(len(ids) // len(self._text))

    def _shown(self, ids: Tensor) -> Tensor:
        text = self._text
        if self._shows_own_ids:
            return ids
        if len(ids) > len(text):
            text = text.repeat_interleave(len(ids) // len(text), dim=0)
        return torch.cat([text, ids[:, text.shape[1] :]], dim=1)


class _Criteria(StoppingCriteriaList):
    """The loop also looks through the list, for the length and the ids that end a text."""

    def __init__(self, criteria: StoppingCriteriaList, model: StandIn) -> None:
        super().__init__(criteria)
        self._criteria, self._model = criteria, model

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        return self._model.stops(input_ids, self._criteria, scores)
