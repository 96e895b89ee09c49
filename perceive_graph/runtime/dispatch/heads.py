"""Splits attention into calls whose heads share one mask, so that a path sees one `Visibility`."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from perceive_graph.plugins import Batch, Scores

_SEED_STEP = 2**40 + 1  # from one group to the next, so that no two drop the same weights


class HeadGroup(NamedTuple):
    """Query heads of one kind, of which each of these key heads serves equally many."""

    kind: str | None
    query_heads: Tensor | None = None  # None: all
    key_heads: Tensor | None = None


class PathCall(NamedTuple):
    """The arguments of an attention path."""

    q: Tensor
    k: Tensor
    v: Tensor
    batch: Batch
    scores: Scores


def head_kinds(batch: Batch, heads: int) -> tuple[str | None, ...]:
    """The kind of each query head, or the one kind of all."""
    return tuple(each.head_kind for each in batch.heads(heads))


def head_groups(
    kinds: Sequence[str | None], key_heads: int, among: Container[int], device: torch.device
) -> list[HeadGroup]:
    """The query heads that are served by the key heads `among`, in as few groups as can be."""
    if len(kinds) == 1:
        return [HeadGroup(kinds[0])]
    served: dict[tuple[str | None, int], list[int]] = defaultdict(list)
    for head, kind in enumerate(kinds):
        if (key_head := head * key_heads // len(kinds)) in among:
            served[kind, key_head].append(head)
    # A path pairs query heads with key heads by dividing, so each count needs a call of its own.
    alike: dict[tuple[str | None, int], dict[int, list[int]]] = defaultdict(dict)
    for (kind, key_head), heads in served.items():
        alike[kind, len(heads)][key_head] = heads
    return [
        HeadGroup(
            kind,
            torch.tensor([*by_key_head.values()]).flatten().to(device),
            torch.tensor([*by_key_head]).to(device) if len(by_key_head) < key_heads else None,
        )
        for (kind, _), by_key_head in alike.items()
    ]


def of_heads(tensor: Tensor, heads: Tensor | None, dim: int = 1) -> Tensor:
    """Some heads of a tensor. One that broadcasts over its heads serves any."""
    if heads is None or tensor.shape[dim] == 1:
        return tensor
    return tensor.index_select(dim, heads)


def joined(groups: Sequence[HeadGroup], parts: list[Tensor]) -> Tensor:
    """One [B, H, n, D] tensor with the heads in their order, from each group's part of it."""
    if len(parts) == 1:
        return parts[0]
    heads = [group.query_heads for group in groups if group.query_heads is not None]
    return torch.cat(parts, dim=1).index_select(1, torch.cat(heads).argsort())


def calls_by_kind(whole: PathCall) -> list[PathCall]:
    """The call itself, or one for each group of heads if the heads have masks of their own."""
    groups = _groups(whole)
    if len(groups) == 1:
        return [whole]
    return [call_of_group(whole, group, number) for number, group in enumerate(groups)]


def attend_by_kind(attend: Callable[[PathCall], Tensor], whole: PathCall) -> Tensor:
    return joined(_groups(whole), [attend(call) for call in calls_by_kind(whole)])


def _groups(call: PathCall) -> list[HeadGroup]:
    batch, heads, key_heads = call.batch, call.q.shape[1], call.k.shape[1]
    return batch.kept(
        ("head groups", heads, key_heads),
        lambda: head_groups(head_kinds(batch, heads), key_heads, range(key_heads), batch.device),
    )


def call_of_group(whole: PathCall, group: HeadGroup, number: int) -> PathCall:
    q, k, v, batch, scores = whole
    kind, query_heads, key_heads = group
    scores = scores._replace(
        bias=None if scores.bias is None else of_heads(scores.bias, query_heads),
        sinks=None if scores.sinks is None else of_heads(scores.sinks, query_heads, dim=0),
        seed=(scores.seed + number * _SEED_STEP) % 2**62,
    )
    k, v = of_heads(k, key_heads), of_heads(v, key_heads)
    return PathCall(of_heads(q, query_heads), k, v, batch.head(kind), scores)
