"""One forward pass under a spec: what the decoder and each of its layers need to know of it."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from torch import Tensor, nn

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.support.arrays import Array
from perceive_graph.models.arrangement import Arrangement

Attend = Callable[..., Any]
"""Called as `pg.attend` is, with no `backend`. It may return the weights too, as a pair."""


class Call:
    """It is no dataclass, since FSDP2's mixed precision would rebuild one for each layer.

    Args:
        owner: The `Masking` of the model that it is meant for.
        batch: The whole sequence.
        positions: The spec's ids of the rows that the decoder runs, as [B, n] or [axes, B, n].
        attend: What each layer calls.
        columns: [B, n]: which of the batch's columns those rows are, if not all.
        arrangement: How they differ from the caller's rows, if they do.
    """

    def __init__(
        self,
        owner: object,
        batch: Batch,
        positions: Tensor,
        attend: Attend,
        columns: Array | None = None,
        arrangement: Arrangement | None = None,
    ) -> None:
        self.owner, self.batch, self.positions, self.attend = owner, batch, positions, attend
        self.columns, self.arrangement = columns, arrangement
        # It may change the rows to run, once the decoder and its inputs are known.
        self.rearrange: Callable[[Call, nn.Module, dict[str, Any]], None] | None = None
        self.hooks = ExitStack()  # which stay until the outermost model returns
        self.passed: set[str] = set()  # the keywords that the decoder got
        self.decoder_runs = 0
        self.is_in_decoder = False
        self.layer_runs: Counter[int] = Counter()
        self.layers_of: dict[nn.Module, list[int]] = {}  # for attention that has no `layer_idx`

    def at_rows(self, per_token: Array) -> Array:
        """A column of the token table, at the rows that the decoder runs."""
        per_token = np.broadcast_to(per_token, self.batch.shape)
        if self.columns is None:
            return per_token
        return np.take_along_axis(per_token, self.columns, axis=1)


current: ContextVar[Call | None] = ContextVar("perceive_graph_call", default=None)


@contextmanager
def running(call: Call) -> Iterator[None]:
    before = current.set(call)
    try:
        with call.hooks:
            yield
    finally:
        current.reset(before)


def call_for(owner: object) -> Call | None:
    """The call that is on its way to this owner's decoder, in this thread."""
    call = current.get()
    return call if call is not None and call.owner is owner and not call.decoder_runs else None
