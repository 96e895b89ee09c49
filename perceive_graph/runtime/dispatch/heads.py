"""Splits attention into calls whose heads share one mask, so that a path sees one `Visibility`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from perceive_graph.plugins import Batch, Scores

_SEED_STEP = 2**40 + 1  # from one group to the next, so that no two drop the same weights


class HeadGroup(NamedTuple):
    """Query heads of one kind, of which each of these key heads serves equally many."""

    batch: Batch
    query_heads: Tensor
    key_heads: Tensor


class Call(NamedTuple):
    """The arguments of an attention path."""

    q: Tensor
    k: Tensor
    v: Tensor
    batch: Batch
    scores: Scores


def calls_by_kind(whole: Call) -> list[Call]:
    """The call itself, or one for each group of heads if the heads have masks of their own."""
    groups = _groups(whole)
    if not groups:
        return [whole]
    return [_of_group(whole, group, number) for number, group in enumerate(groups)]


def attend_by_kind(attend: Callable[[Call], Tensor], whole: Call) -> Tensor:
    """Runs `attend` on each of `calls_by_kind`, and puts the heads back in their order."""
    outputs = [attend(call) for call in calls_by_kind(whole)]
    if len(outputs) == 1:
        return outputs[0]
    order = torch.cat([group.query_heads for group in _groups(whole)]).argsort()
    return torch.cat(outputs, dim=1).index_select(1, order)


def _groups(call: Call) -> list[HeadGroup]:
    heads, key_heads = call.q.shape[1], call.k.shape[1]
    name = "head groups", heads, key_heads
    return call.batch.kept(name, lambda: _grouped(call.batch.heads(heads), key_heads))


def _grouped(by_head: Sequence[Batch], key_heads: int) -> list[HeadGroup]:
    if len(by_head) == 1:
        return []
    served: dict[tuple[Batch, int], list[int]] = defaultdict(list)
    for head, batch in enumerate(by_head):
        served[batch, head * key_heads // len(by_head)].append(head)
    # A path pairs query heads with key heads by dividing, so each count needs a call of its own.
    alike: dict[tuple[Batch, int], dict[int, list[int]]] = defaultdict(dict)
    for (batch, key_head), heads in served.items():
        alike[batch, len(heads)][key_head] = heads
    return [
        HeadGroup(
            batch,
            torch.tensor([*heads_by_key.values()]).flatten().to(batch.device),
            torch.tensor([*heads_by_key]).to(batch.device),
        )
        for (batch, _), heads_by_key in alike.items()
    ]


def _of_group(whole: Call, group: HeadGroup, number: int) -> Call:
    q, k, v, _, scores = whole
    bias, sinks = scores.bias, scores.sinks
    if len(group.key_heads) < k.shape[1]:
        k, v = k.index_select(1, group.key_heads), v.index_select(1, group.key_heads)
    if bias is not None and bias.shape[1] > 1:
        bias = bias.index_select(1, group.query_heads)
    if sinks is not None:
        sinks = sinks.index_select(0, group.query_heads)
    seed = (scores.seed + number * _SEED_STEP) % 2**62
    scores = scores._replace(bias=bias, sinks=sinks, seed=seed)
    return Call(q.index_select(1, group.query_heads), k, v, group.batch, scores)
