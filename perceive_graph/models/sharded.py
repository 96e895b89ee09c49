"""A Hugging Face model under a spec, with each sequence split over the ranks of a group."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor, nn

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.distributed import Shard
from perceive_graph.models import routing
from perceive_graph.models.fitness import refuse
from perceive_graph.models.labels import IGNORED, next_token_loss
from perceive_graph.models.masked import MaskedModel
from perceive_graph.runtime.attention import attend

_TOKEN_AXES = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1}


class ShardedModel(MaskedModel):
    """A `MaskedModel` whose ranks all pass the same inputs, and get the outputs of their own rows.

    The loss is that of the whole batch once gradients are averaged, as DDP and FSDP do.

    Args:
        *arguments, **options: Those of `MaskedModel`.
        group: The ranks that share each sequence; all by default.

    >>> import torch.distributed as dist
    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> from perceive_graph.models.sharded import ShardedModel
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> config = LlamaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=1)
    >>> model = ShardedModel(LlamaForCausalLM(config), pg.load("prefix_lm"))
    >>> model(**model.collate(prefix=[[1, 2]], suffix=[[3]])).logits.shape
    torch.Size([1, 3, 16])
    >>> dist.destroy_process_group()
    """

    def __init__(self, *arguments: Any, group: Any = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.group = group
        base = self.base
        for name, module in base.get_decoder().named_modules():
            if any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "long")):
                refuse(base, f"'{name}' adapts to the largest position, which differs by rank")

    def shard(self, batch: Batch) -> Shard:
        """This rank's rows of the whole `batch`, say to gather the logits.

        >>> import torch.distributed as dist
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from perceive_graph.models.sharded import ShardedModel
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> config = LlamaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=1)
        >>> model = ShardedModel(LlamaForCausalLM(config), pg.load("prefix_lm"))
        >>> inputs = model.collate(prefix=[[1, 2]], suffix=[[3]])
        >>> model.shard(inputs["batch"]).gather(model(**inputs).logits.detach()).shape
        torch.Size([1, 3, 16])
        >>> dist.destroy_process_group()
        """
        return batch.kept(("shard", self.group), lambda: Shard(batch, self.group))

    def _loss(self, batch: Batch, outputs: Any, shifted: Tensor, total: Any) -> Tensor:
        if outputs.get("aux_loss") is not None:
            refuse(self.base, "its routers' loss needs the rows of all ranks")
        shard = self.shard(batch)
        total = (shifted != IGNORED).sum().clamp(min=1) if total is None else total
        own = next_token_loss(outputs.logits, shard.take(shifted, fill=IGNORED), total)
        whole = own.detach().clone()
        dist.all_reduce(whole, group=self.group)
        # The value of the whole loss, with this rank's gradient scaled to survive averaging.
        return whole + shard.ranks * (own - own.detach())

    def _run(self, batch: Batch, inputs: dict[str, Any]) -> Any:
        if "logits_to_keep" in inputs:
            raise BindError("logits_to_keep counts rows of the whole sequence, which no rank holds")
        base, shard = self.base, self.shard(batch)
        if "input_ids" in inputs:
            shard.require_same("input_ids", inputs["input_ids"].numpy(force=True))

        def in_layer(q: Tensor, k: Tensor, v: Tensor, view: Batch, **options: Any) -> Tensor:
            k, v = shard.gather_keys(k, v)
            return attend(q, k, v, view, self.backend, queries=shard.columns, **options)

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
            return routing.run(self.model, batch, in_layer, inputs, latents)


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
