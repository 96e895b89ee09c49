"""What is worked out once for a batch, and shared by all the layers."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from perceive_graph.backends.attention.costs import costs_for
from perceive_graph.backends.attention.plan import Plan
from perceive_graph.plugins import Batch

T = TypeVar("T")


def kept(batch: Batch, key: tuple[Any, ...], make: Callable[[], T]) -> T:
    """As `batch.kept`, for tensors, which may be made in inference and used in training."""

    def outside_inference() -> T:
        with torch.inference_mode(False):
            return make()

    return batch.kept(key, outside_inference)


def plan_for(batch: Batch, q: torch.Tensor) -> Plan:
    costs = costs_for(batch.device.type, q.shape[1] * q.shape[3])
    return kept(
        batch, ("attention plan", costs), lambda: Plan(batch.visibility, costs, batch.device)
    )
