"""A Hugging Face model that runs under a spec."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.label_tokens import TokenIds
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models import routing
from perceive_graph.models.collate import collate
from perceive_graph.models.decoding import Decoding
from perceive_graph.models.generation import generate
from perceive_graph.models.labels import next_token_loss, shift_labels
from perceive_graph.models.numbering import numbering
from perceive_graph.models.rows import collate_rows
from perceive_graph.models.wrapper import ModelWrapper
from perceive_graph.runtime.attention import attend


class MaskedModel(ModelWrapper):
    """A decoder or vision-language model under a spec. Between calls, the model is as it was.

    Args:
        model: A transformers model, perhaps inside peft's wrapper.
        spec: What its decoder's layers may see.
        latents: The segments whose embeddings are learned. Where the layout leaves their length
            open, a mapping from each to its length.
        backend: The attention path, as in `attend`.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> from perceive_graph.models import MaskedModel
    >>> config = LlamaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=1)
    >>> model = MaskedModel(LlamaForCausalLM(config), pg.load("gist"), {"gist": 2})
    >>> model(**model.collate(prompt=[[1, 2]], output=[[3]])).loss.backward()
    >>> model.latents["gist"].grad.shape
    torch.Size([1, 2, 64])
    """

    main_input_name = "input_ids"

    def collate(self, rows: Sequence[Any] | None = None, /, **segments: Any) -> dict[str, Any]:
        """The keywords of `forward`, from a row of token ids per item, or a batch per segment.

        Latent segments are filled in. The labels are the tokens of `generated` segments.

        Args:
            rows: For each item, a dict by segment or a list of `(segment, ids)` pairs.
            **segments: In place of `rows`: each segment's ids for all items, and tags and attrs.

        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from perceive_graph.models import MaskedModel
        >>> config = LlamaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=1)
        >>> model = MaskedModel(LlamaForCausalLM(config), pg.load("prefix_lm"))
        >>> model.collate([{"prefix": [1, 2], "suffix": [3]}])["labels"].tolist()
        [[-100, -100, 3]]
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
        """The model's output under the batch's mask.

        Args:
            input_ids: [B, L] token ids.
            batch: From `collate`, `bind` or `bind_tokens`, of the same shape.
            labels: They line up with `input_ids`, with -100 where there is none.
            **inputs: They go to the model, as `pixel_values` does.

        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from perceive_graph.models import MaskedModel
        >>> config = LlamaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=1)
        >>> model = MaskedModel(LlamaForCausalLM(config), pg.load("prefix_lm"))
        >>> model(torch.tensor([[1, 2, 3]]), model.spec.bind(prefix=2, suffix=1)).logits.shape
        torch.Size([1, 3, 16])
        """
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

        Args:
            input_ids: [B, L] token ids of the sequence so far.
            batch: Its batch, as `collate` gives it.
            segment: Where the new tokens go; by default the next generated segment.
            starts_after: For a segment, the tokens that lead into it. Latents on the way are run,
                but not returned.
            drop_dead: Whether the cache drops the keys that no later token can see.
            **options: Those of transformers' `generate`, and the model's further inputs.

        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from perceive_graph.models import MaskedModel
        >>> config = LlamaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=1)
        >>> model = MaskedModel(LlamaForCausalLM(config), pg.load("prefix_lm"))
        >>> model.generate(**model.collate(prefix=[[1, 2]]), max_new_tokens=1).shape
        torch.Size([1, 3])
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
        """Runs the prefill, for a decoding loop of your own.

        Args:
            input_ids, batch, segment, drop_dead: As in `generate`.
            **inputs: They go to the model, as `pixel_values` does.

        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from perceive_graph.models import MaskedModel
        >>> config = LlamaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=1)
        >>> model = MaskedModel(LlamaForCausalLM(config), pg.load("prefix_lm"))
        >>> model.start(**model.collate(prefix=[[1, 2]])).segments
        ['suffix']
        """
        batch, inputs = self.checked(batch, inputs | {"input_ids": input_ids, "labels": None})
        return Decoding(self, batch, inputs, segment, drop_dead)

    def attached(self) -> AbstractContextManager[Any]:
        """Keeps our attention in place, for wrappers that run layers again in the backward pass.

        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from perceive_graph.models import MaskedModel
        >>> config = LlamaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=1)
        >>> model = MaskedModel(LlamaForCausalLM(config), pg.load("prefix_lm"))
        >>> with model.attached():
        ...     model(**model.collate(prefix=[[1, 2]], suffix=[[3]])).loss.backward()
        """
        return routing.attached(self.base.get_decoder())
