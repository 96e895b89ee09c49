"""A Hugging Face model under a spec, with each sequence split over the ranks of a group."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from perceive_graph.attention import attend
from perceive_graph.binding.batch import Batch
from perceive_graph.distributed import Shard
from perceive_graph.errors import BindError
from perceive_graph.models import routing
from perceive_graph.models.fitness import own_windows, pretrained, refuse
from perceive_graph.models.labels import IGNORED, next_token_loss, shift_labels
from perceive_graph.models.masked import MaskedModel, take_label_count
from perceive_graph.models.numbering import numbering
from perceive_graph.models.windows import within

_TOKEN_AXES = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1}


class ShardedModel(MaskedModel):
    """All ranks of `group` pass the same whole inputs, and get the outputs of their own rows.

    The loss is that of the whole batch once gradients are averaged, as DDP and FSDP do.
    """

    def __init__(self, *arguments: Any, group: Any = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.group = group
        base = pretrained(self.model)
        for name, module in base.get_decoder().named_modules():
            if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "long")):
                refuse(base, f"'{name}' adapts to the largest position, which differs by rank")

    def shard(self, batch: Batch) -> Shard:
        """This rank's rows of a batch, say to gather the logits."""
        if ("shard", self.group) not in batch.memo:
            batch.memo["shard", self.group] = Shard(batch, self.group)
        shard: Shard = batch.memo["shard", self.group]
        return shard

    def forward(
        self,
        input_ids: Tensor | None = None,
        batch: Batch | None = None,
        labels: Tensor | None = None,
        **inputs: Any,
    ) -> Any:
        total = take_label_count(inputs, labels)
        batch, inputs = self.checked(batch, inputs | {"input_ids": input_ids})
        if "logits_to_keep" in inputs:
            raise BindError("logits_to_keep counts rows of the whole sequence, which no rank holds")
        shifted = None if labels is None else shift_labels(labels, batch)
        outputs = self._run(batch, inputs)
        if shifted is None:
            return outputs
        if outputs.get("aux_loss") is not None:
            refuse(pretrained(self.model), "its routers' loss needs the rows of all ranks")
        shard = self.shard(batch)
        total = (shifted != IGNORED).sum().clamp(min=1) if total is None else total
        own = next_token_loss(outputs.logits, shard.take(shifted, fill=IGNORED), total)
        dist.all_reduce(whole := own.detach().clone(), group=self.group)
        return type(outputs)(loss=whole + shard.ranks * (own - own.detach()), **outputs)

    def _run(self, batch: Batch, inputs: dict[str, Any]) -> Any:
        base, shard = pretrained(self.model), self.shard(batch)
        if "input_ids" in inputs:
            shard.require_same("input_ids", inputs["input_ids"].numpy(force=True))
        windows = own_windows(base.get_decoder().config)

        def in_layer(q: Tensor, k: Tensor, v: Tensor, layer: int, **options: Any) -> Tensor:
            k, v = shard.gather_keys(k, v)
            view, rows = within(batch, windows[layer]), shard.columns
            return attend(q, k, v, view, self.backend, layer=layer, queries=rows, **options)

        ids = numbering(base, batch, inputs).ids(batch)
        inputs["position_ids"] = torch.tensor(ids, device=inputs["attention_mask"].device)
        with ExitStack() as undo:
            if base.config.get_text_config() is base.config:
                inputs = _own_rows(shard, inputs)
                columns = np.broadcast_to(
                    shard.columns.numpy(), (batch.shape[0], len(shard.columns))
                )
                latents = self.latents.writer(batch, columns)
            else:
                # Images are merged into the whole sequence, so rows are split at the decoder.
                hook = partial(_enter_decoder, base, shard, {*inputs, *_TOKEN_AXES})
                decoder = base.get_decoder()
                undo.enter_context(decoder.register_forward_pre_hook(hook, with_kwargs=True))
                latents = self.latents.writer(batch)
            return routing.run(self.model, in_layer, inputs, latents)


def _own_rows(shard: Shard, inputs: dict[str, Any]) -> dict[str, Any]:
    present = (name for name in _TOKEN_AXES if inputs.get(name) is not None)
    return inputs | {name: shard.take(inputs[name], _TOKEN_AXES[name]) for name in present}


def _enter_decoder(
    base: Any, shard: Shard, known: set[str], _: nn.Module, args: Any, keywords: dict[str, Any]
) -> Any:
    for name, value in keywords.items():
        if isinstance(value, Tensor) and name not in known:
            refuse(base, f"its decoder takes '{name}', which cannot be split over ranks")
    return args, _own_rows(shard, keywords)
