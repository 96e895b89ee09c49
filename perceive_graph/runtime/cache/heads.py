"""Splits a layer's key heads into groups whose keys die together."""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor


class HeadGroup(NamedTuple):
    """Key heads that serve the same kinds of query head, in the same order. None is all heads.

    So each of them has as many query heads of a kind as the others, as grouped attention needs.
    """

    keys: Tensor | None
    queries: dict[str | None, Tensor | None]  # by kind


@lru_cache(maxsize=256)
def head_groups(
    kinds: tuple[str | None, ...], key_heads: int, device: torch.device
) -> tuple[HeadGroup, ...]:
    """`kinds` has the kind of each query head, or the one kind of all."""
    if len(kinds) == 1:
        return (HeadGroup(None, {kinds[0]: None}),)
    share = len(kinds) // key_heads
    by_pattern = defaultdict(list)
    for head in range(key_heads):
        by_pattern[kinds[head * share : (head + 1) * share]].append(head)
    groups = []
    with torch.inference_mode(False):  # a later step may need gradients
        for pattern, heads in by_pattern.items():
            served = [n for n in range(len(kinds)) if n // share in heads]
            queries: dict[str | None, Tensor | None] = {
                kind: torch.tensor([n for n in served if kinds[n] == kind], device=device)
                for kind in pattern
            }
            groups.append(HeadGroup(torch.tensor(heads, device=device), queries))
    return tuple(groups)


def of_heads(tensor: Tensor, heads: Tensor | None, dim: int = 1) -> Tensor:
    """Some heads of a tensor. One that broadcasts over its heads serves any."""
    if heads is None or tensor.shape[dim] == 1:
        return tensor
    return tensor.index_select(dim, heads)


def joined(parts: list[tuple[Tensor | None, Tensor]]) -> Tensor:
    """One [B, H, n, D] tensor, from pairs of some heads and their part of it."""
    if len(parts) == 1:
        return parts[0][1]
    order = torch.cat([heads for heads, _ in parts if heads is not None]).argsort()
    return torch.cat([part for _, part in parts], dim=1).index_select(1, order)
