"""All that a back end needs of the compiler. The built-in ones import nothing else from it."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch
from perceive_graph.compiler.binding.lower import lower
from perceive_graph.compiler.lowering.visibility import Band, Lane, Visibility
from perceive_graph.compiler.registry import ATTENTION_PATHS, load_entry
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.arrays import Array, chunks, ranges
from perceive_graph.compiler.support.errors import BindError

__all__ = [
    "Array",
    "AttentionPath",
    "Band",
    "Batch",
    "BindError",
    "Lane",
    "Scores",
    "Visibility",
    "attention_path",
    "chunks",
    "limits",
    "lower",
    "ranges",
]


class Scores(NamedTuple):
    """How an attention path turns products into weights, in the order of these fields.

    A path that cannot honour a field raises a `BindError` that names it.

    >>> from perceive_graph.plugins import Scores
    >>> Scores(scale=0.125, softcap=50.0).dropout_p
    0.0
    """

    scale: float  # multiplies q @ k.mT
    softcap: float | None = None  # then softcap * tanh(scores / softcap)
    bias: Tensor | None = None  # is added; [B, H, queries, keys], with 1 to broadcast
    sinks: Tensor | None = None  # [H]: one more score in each row's softmax, with a value of zero
    dropout_p: float = 0.0
    seed: int = 0  # alone decides which weights are dropped


AttentionPath: TypeAlias = Callable[[Tensor, Tensor, Tensor, Batch, Scores], Tensor]
"""`attend(q, k, v, batch, scores)`, on [B, H, L, D]."""


def attention_path(name: str) -> AttentionPath:
    """The installed attention path of this `name`.

    >>> from perceive_graph.plugins import Scores, attention_path
    >>> q, k, v = torch.randn(3, 1, 2, 4, 8)
    >>> attention_path("dense")(q, k, v, pg.load("causal").bind(text=4), Scores(scale=1.0)).shape
    torch.Size([1, 2, 4, 8])
    """
    return load_entry(ATTENTION_PATHS, str(name))
