"""A Hugging Face model under a spec, with each sequence split over the ranks of a group."""

from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.distributed import Shard
from perceive_graph.models.arrangement import Arrangement, flat
from perceive_graph.models.call import Call
from perceive_graph.models.fitness import refuse
from perceive_graph.models.gates import run_call
from perceive_graph.models.inputs import Read
from perceive_graph.models.labels import IGNORED, shift_labels
from perceive_graph.models.loss import share_of, token_losses
from perceive_graph.models.masked import MaskedModel
from perceive_graph.runtime.attention import attend


class ShardedModel(MaskedModel):
    """A `MaskedModel` whose ranks all pass the same inputs, and get the outputs of their own rows.

    The loss is that of the whole batch once gradients are averaged, as DDP and FSDP do.

    Args:
        *arguments, **options: Those of `MaskedModel`.
        group: The ranks that share each sequence; all by default.

    >>> import torch.distributed as dist
    >>> from perceive_graph.models.sharded import ShardedModel
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> model = ShardedModel(llm, pg.load("prefix_lm"))
    >>> model(**model.collate(prefix=[[1, 2]], suffix=[[3]])).logits.shape
    torch.Size([1, 3, 16])
    >>> dist.destroy_process_group()
    """

    def __init__(self, *arguments: Any, group: Any = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.group = group
        if self.share_prefixes:
            raise BindError("a ShardedModel splits each row, so it cannot share their prefixes")
        for name in self.masking.conventions.adaptive_ropes:
            refuse(self.base, f"'{name}' adapts to the largest position, which differs by rank")

    def shard(self, batch: Batch) -> Shard:
        """This rank's rows of the whole `batch`, say to gather the logits.

        >>> import torch.distributed as dist
        >>> from perceive_graph.models.sharded import ShardedModel
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> model = ShardedModel(llm, pg.load("prefix_lm"))
        >>> inputs = model.collate(prefix=[[1, 2]], suffix=[[3]])
        >>> model.shard(inputs["batch"]).gather(model(**inputs).logits.detach()).shape
        torch.Size([1, 3, 16])
        >>> dist.destroy_process_group()
        """
        return batch.kept(("shard", self.group), lambda: Shard(batch, self.group))

    def _outputs(self, read: Read, labels: Tensor | None, total: Any, aligns: bool) -> Any:
        for name in "logits_to_keep", "shift_labels", "output_attentions":
            if read.inputs.get(name, False) is not False:
                raise BindError(f"{name} speaks of the whole sequence, which no rank holds")
        if read.source is not None or (labels is None and total is not None):
            raise BindError("a ShardedModel needs the labels, and ids with latents, from `collate`")
        shard = self.shard(read.batch)
        if "input_ids" in read.inputs:
            shard.require_same("input_ids", read.inputs["input_ids"].numpy(force=True))
        whole, inputs = self.masking.open(self.base, read, aligns=False)
        outputs = run_call(self.model, self._own_rows(whole, shard), inputs | {"return_dict": True})
        if labels is None:
            return outputs
        if outputs.get("aux_loss") is not None or not self.masking.predicts_next:
            refuse(self.base, "its loss needs the rows of all ranks")
        shifted = shift_labels(labels, read.batch)
        targets = shard.take(shifted, fill=IGNORED).to(outputs.logits.device)
        own = token_losses(outputs.logits[targets != IGNORED], targets[targets != IGNORED]).sum()
        own = own * share_of(labels[:, 1:], total) / max(1, int((shifted != IGNORED).sum()))
        loss = own.detach().clone()
        dist.all_reduce(loss, group=self.group)
        # The value of the whole loss, with this rank's gradient scaled to survive averaging.
        return type(outputs)(loss=loss + shard.ranks * (own - own.detach()), **outputs)

    def _own_rows(self, whole: Call, shard: Shard) -> Call:
        """Pictures are merged into the whole sequence, so rows are split at the decoder."""

        def in_layer(q: Tensor, k: Tensor, v: Tensor, view: Batch, **options: Any) -> Tensor:
            k, v = shard.gather_keys(k, v)
            return attend(q, k, v, view, self.backend, queries=shard.columns, **options)

        size, length = whole.batch.shape
        columns = np.broadcast_to(shard.columns.numpy(), (size, len(shard.columns)))
        arrangement = Arrangement((size, length), flat(columns, length), None)
        positions = shard.take(whole.positions, dim=-1)
        return Call(self.masking, whole.batch, positions, in_layer, columns, arrangement)
