"""Learned embeddings for the segments that hold no tokens."""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError, unknown
from perceive_graph.compiler.support.untraced import untraced

_SAMPLED_TOKENS = 4096


class Latents(nn.Module):
    """A [spans, length, width] table per segment. Rounds whose number is open share their rows."""

    def __init__(self, instance: Instance, lengths: dict[str, int], embedding: nn.Module) -> None:
        super().__init__()
        self.lengths = lengths
        self.tables = nn.ParameterList()
        if not self.lengths:
            return
        weight = next(embedding.parameters())
        step = math.ceil(len(weight) / _SAMPLED_TOKENS)
        ids = torch.arange(0, len(weight), step, device=weight.device)
        with torch.no_grad():  # through the module, since some scale what they look up
            sample = embedding(ids).to(torch.promote_types(weight.dtype, torch.float32))
        spread, mean = torch.std_mean(sample, dim=0)
        for name, length in self.lengths.items():
            # A reference model starts from these, so they must be the same on each rank and in a
            # resumed run, whatever its seed.
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            shape = instance.fixed_rounds[name], length, len(mean)
            noise = torch.randn(shape, generator=generator, device="cpu").to(mean)
            self.tables.append(nn.Parameter(mean + spread * noise))

    def share(self, other: "Latents") -> None:
        """Takes the other's table for each segment that both have."""
        for number, name in enumerate(self.lengths):
            if name not in other.lengths:
                continue
            had, needed = list(other[name].shape[:2]), list(self[name].shape[:2])
            if had != needed:
                raise BindError(
                    f"the model's latents for '{name}' have {had} spans and tokens, but this spec "
                    f"needs {needed}; to start with new ones, wrap `model.model`"
                )
            self.tables[number] = other[name]

    def __getitem__(self, segment: str) -> nn.Parameter:
        if segment not in self.lengths:
            raise BindError(unknown("latent segment", segment, self.lengths))
        table: nn.Parameter = self.tables[list(self.lengths).index(segment)]
        return table

    def where(self, batch: Batch) -> Tensor:
        """Bool [B, L] on the host: the batch's latent tokens."""
        numbers = [batch.instance.definition.segment_ids[name] for name in self.lengths]
        return torch.from_numpy(np.isin(batch.tokens.segment, numbers) & batch.tokens.valid)

    @untraced
    def writer(
        self, batch: Batch, columns: Array | None = None
    ) -> Callable[[Tensor], Tensor] | None:
        """What puts the latents into the embeddings of some [B, n] columns, or of all."""
        tokens = batch.tokens

        def cut(values: Array) -> Array:
            values = np.broadcast_to(values, tokens.shape)
            return values if columns is None else np.take_along_axis(values, columns, axis=1)

        if not self.lengths:
            return None
        segment, valid = cut(tokens.segment), cut(tokens.valid)
        if columns is not None:
            valid = valid & (columns >= 0)
        places = []
        for name, table in zip(self.lengths, self.tables, strict=True):
            at = (valid & (segment == batch.instance.definition.segment_ids[name])).nonzero()
            # In training, even a table with no rows to fill takes part, as DDP expects.
            if len(at[0]) or torch.is_grad_enabled():
                offset = cut(tokens.offset)[at]
                index = np.zeros_like(offset)
                for block, own in zip(
                    batch.instance.blocks_around[name], tokens.indices, strict=False
                ):
                    if isinstance(block.count, int):
                        index = index * block.count + cut(own)[at]
                if (index >= len(table)).any() or (offset >= table.shape[1]).any():
                    raise BindError(
                        f"'{name}' has embeddings for {len(table)} span(s) of {table.shape[1]}, "
                        f"but the batch has {index.max() + 1} of up to {offset.max() + 1}"
                    )
                places.append((table, at, (index, offset)))

        def write(embeddings: Tensor) -> Tensor:
            for table, at, rows in places:
                where = tuple(torch.from_numpy(each).to(embeddings.device) for each in at)
                embeddings = embeddings.index_put(where, table[rows].to(embeddings))
            return embeddings

        return write if places else None


def lengths_of(instance: Instance, segments: Iterable[str] | Mapping[str, int]) -> dict[str, int]:
    names = [segments] if isinstance(segments, str) else segments
    given = segments if isinstance(segments, Mapping) else {}
    return {name: _length(instance, name, given.get(name)) for name in names}


def _length(instance: Instance, name: str, length: int | None) -> int:
    if name not in instance.segments:
        raise BindError(unknown("segment", name, instance.segments))
    if instance.segments[name].generated:
        raise BindError(f"'{name}' is generated, so it cannot be latent")
    shortest, longest = instance.lengths[name]
    if length is None:
        if shortest != longest:
            raise BindError(f"the length of '{name}' is open, so give latents={{'{name}': length}}")
        return shortest
    if (
        not isinstance(length, int)
        or length < shortest
        or (longest is not None and length > longest)
    ):
        raise BindError(f"the layout does not admit a length of {length!r} for '{name}'")
    return length
