"""A Hugging Face model that runs under a spec."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.label_tokens import TokenIds
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.arguments import require_spec
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models import routing
from perceive_graph.models.collate import collate
from perceive_graph.models.decoding import Decoding
from perceive_graph.models.fitness import pretrained, require_fit
from perceive_graph.models.generation import generate
from perceive_graph.models.labels import next_token_loss, require_tokens, shift_labels
from perceive_graph.models.latents import Latents, lengths_of
from perceive_graph.models.numbering import numbering
from perceive_graph.models.rows import collate_rows
from perceive_graph.runtime.attention import attend

_NOT_TAKEN = {
    "past_key_values": "`generate` and `start` keep a cache of their own",
    "cache": "`generate` and `start` keep a cache of their own",
    "use_cache": "`generate` and `start` keep a cache of their own",
    "output_attentions": "`attend` never forms the attention weights",
}


class MaskedModel(nn.Module):
    """A decoder or vision-language model under a spec. Between calls, the model is as it was.

    `latents` names the segments whose embeddings are learned, with a length for each where the
    layout leaves that open. `backend` is that of `attend`.
    """

    main_input_name = "input_ids"

    def __init__(
        self,
        model: nn.Module,
        spec: Spec,
        latents: Iterable[str] | Mapping[str, int] = (),
        backend: str = "auto",
    ) -> None:
        super().__init__()
        require_spec(spec)
        base = pretrained(model)
        require_fit(base)
        self.model, self.spec, self.backend = model, spec, backend
        lengths = lengths_of(spec.instance, latents)
        self.latents = Latents(spec.instance, lengths, base.get_input_embeddings())
        self.training = model.training
        self.register_state_dict_post_hook(_drop_tied)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_restore_tied)  # type: ignore[no-untyped-call]

    @property
    def base(self) -> Any:
        """The transformers model itself, from within wrappers such as peft's."""
        return pretrained(self.model)

    def __getattr__(self, name: str) -> Any:
        # What the Trainer asks for. Handing on more could run the model without its mask.
        if name in ("config", "device", "dtype") or "_checkpointing" in name:
            return getattr(self.base, name)
        return super().__getattr__(name)

    def collate(self, rows: Sequence[Any] | None = None, /, **segments: Any) -> dict[str, Any]:
        """The keywords of `forward`, from a row of token ids per item, or a batch per segment.

        Latent segments are filled in. The labels are the tokens of `generated` segments.
        """
        if rows is None:
            return collate(self.spec, self.latents.lengths, segments)
        if segments:
            raise BindError("give collate either rows or keywords, not both")
        return collate_rows(self.spec, self.latents.lengths, rows)

    def forward(
        self,
        input_ids: Tensor | None = None,
        batch: Batch | None = None,
        labels: Tensor | None = None,
        **inputs: Any,
    ) -> Any:
        """The model's output under the batch's mask. `labels` line up with `input_ids`."""
        total = inputs.pop("num_items_in_batch", None)
        if total is not None and labels is None:
            raise BindError(
                "the Trainer kept the labels for a loss of its own (label smoothing or "
                "compute_loss_func), which would pair them with the wrong rows; override "
                "compute_loss and use shift_labels"
            )
        batch, inputs = self.checked(batch, inputs | {"input_ids": input_ids})
        if labels is not None and not isinstance(inputs.get("logits_to_keep", 0), int):
            raise BindError("with labels, logits_to_keep must be a number of last rows")
        shifted = None if labels is None else shift_labels(labels, batch)
        ids = numbering(self.base, batch, inputs).ids(batch)
        inputs["position_ids"] = torch.tensor(ids, device=inputs["attention_mask"].device)
        outputs = self._run(batch, inputs)
        if shifted is None:
            return outputs
        if "logits" not in outputs:
            raise BindError(f"{type(self.base).__name__} gives no logits, so it takes no labels")
        return type(outputs)(loss=self._loss(batch, outputs, shifted, total), **outputs)

    def _run(self, batch: Batch, inputs: dict[str, Any]) -> Any:
        in_layer = partial(attend, backend=self.backend)
        return routing.run(self.model, batch, in_layer, inputs, self.latents.writer(batch))

    def _loss(self, batch: Batch, outputs: Any, shifted: Tensor, total: Any) -> Tensor:
        loss = next_token_loss(outputs.logits, shifted, total)
        if outputs.get("aux_loss") is not None:
            weight = self.base.get_decoder().config.router_aux_loss_coef
            loss = loss + weight * outputs.aux_loss.to(loss)
        return loss

    def generate(
        self,
        input_ids: Tensor | None = None,
        batch: Batch | None = None,
        *,
        segment: str | None = None,
        starts_after: TokenIds | None = None,
        drop_dead: bool = True,
        **options: Any,
    ) -> Any:
        """As transformers' `generate`, greedy or sampled: `input_ids` and then the new tokens.

        They go into `segment`, by default the next generated one. `starts_after` names the tokens
        that lead into another segment. Latents on the way are run, but not returned.
        """
        options["input_ids"] = input_ids
        return generate(self, batch, segment, starts_after or {}, drop_dead, options)

    def start(
        self,
        input_ids: Tensor | None = None,
        batch: Batch | None = None,
        *,
        segment: str | None = None,
        drop_dead: bool = True,
        **inputs: Any,
    ) -> Decoding:
        """Runs the prefill, for a decoding loop of your own."""
        batch, inputs = self.checked(batch, inputs | {"input_ids": input_ids, "labels": None})
        return Decoding(self, batch, inputs, segment, drop_dead)

    def checked(self, batch: Batch | None, given: dict[str, Any]) -> tuple[Batch, dict[str, Any]]:
        """The batch and the model's inputs, once it is certain that they belong together."""
        if isinstance(given.get("input_ids"), Batch):
            raise BindError("the arguments are (input_ids, batch), in that order")
        if not isinstance(batch, Batch):
            raise BindError("'batch' is missing: take it from `collate`, `bind` or `bind_tokens`")
        batch.require_whole("a model")
        if batch.layer_kind:
            raise BindError("a model takes the whole batch, not that of one layer")
        if _meaning(batch.instance) != _meaning(self.spec.instance):
            raise BindError(
                f"the batch was bound by another spec or at other params than {self.spec!r}"
            )
        inputs = {name: value for name, value in given.items() if value is not None}
        inputs.pop("return_dict", None)
        for name, reason in _NOT_TAKEN.items():
            if inputs.pop(name, False) is not False:
                raise BindError(f"'{name}' cannot be used under a spec: {reason}")
        name = "inputs_embeds" if "inputs_embeds" in inputs else "input_ids"
        require_tokens(name, inputs.get(name), batch, further_axes=name != "input_ids")
        valid = batch.valid.to(inputs[name].device)
        if not inputs.get("attention_mask", valid).to(valid).equal(valid):
            raise BindError("'attention_mask' differs from the padding that the batch was bound to")
        return batch, inputs | {"attention_mask": valid}

    def attached(self) -> AbstractContextManager[Any]:
        """Keeps our attention in place, for wrappers that run layers again in the backward pass."""
        return routing.attached(self.base.get_decoder())


@lru_cache(maxsize=256)
def _meaning(instance: Instance) -> tuple[Any, ...]:
    """By value and less its places, since a batch from a loader's worker holds a copy."""
    definition = instance.definition
    layout = [
        (block.count, [[vars(each) | {"place": None} for each in unit] for unit in block.units])
        for block in instance.layout
    ]
    clauses = [
        vars(clause) | {"rule": kind}
        for kind in definition.mask_kinds
        for clause in instance.clauses(kind)
    ]
    return layout, clauses, definition.layers, definition.self_edges


def _tied(module: nn.Module) -> dict[str, str]:
    """Each further name of a shared parameter, with its first."""
    first: dict[int, str] = {}
    named = module.named_parameters(remove_duplicate=False)
    return {name: first[id(p)] for name, p in named if first.setdefault(id(p), name) != name}


def _drop_tied(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """The Trainer saves with safetensors, which refuses a tensor under two names."""
    for name in _tied(module):
        state.pop(prefix + name, None)


def _restore_tied(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, first in _tied(module).items():
        if prefix + first in state:
            state.setdefault(prefix + name, state[prefix + first])
