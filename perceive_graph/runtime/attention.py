"""`attend`: attention under a batch's mask."""

import torch
from torch import Tensor

from perceive_graph.compiler.binding.batch import Batch, Columns
from perceive_graph.compiler.support.arguments import require_batch
from perceive_graph.runtime.dispatch.choice import Attention
from perceive_graph.runtime.dispatch.operator import attend_in_graph
from perceive_graph.runtime.dispatch.rectangles import rectangle


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    backend: str = "auto",
    *,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    layer: int | str | None = None,
    queries: Columns | None = None,
    keys: Columns | None = None,
) -> Tensor:
    """Attention under the batch's mask. Padding rows, and rows that see nothing, give zeros.

    Args:
        q, k, v: [B, H, L, D]. `k` and `v` may have fewer heads, and `v` another head size.
        batch: From `bind` or `bind_tokens`. If its spec has `heads`, each head of `q` gets the
            mask of its kind.
        backend: "auto", or the name of an attention path.
        scale: Multiplies the scores; `D ** -0.5` by default.
        softcap: Turns the scaled scores into `softcap * tanh(scores / softcap)`.
        bias: Is added to the scores after that. It broadcasts to [B, H, queries, keys].
        sinks: [H]: one more score in each row's softmax, whose value is zero.
        dropout_p: The share of weights to drop. Which ones follows `torch.manual_seed`.
        layer: The layer's number or kind, for a spec with `layers`.
        queries: The tokens that `q` holds: a selector, a slice, or columns with -1 for a filler.
        keys: Likewise the tokens that `k` and `v` hold.

    >>> batch = pg.load("prefix_lm").bind(prefix=3, suffix=2)
    >>> q, k, v = torch.randn(3, 1, 4, 5, 16)
    >>> pg.attend(q, k, v, batch, softcap=50.0).shape
    torch.Size([1, 4, 5, 16])
    """
    require_batch(batch)
    if torch.compiler.is_dynamo_compiling():
        return attend_in_graph(
            q, k, v, bias, sinks, batch, backend, scale, softcap, dropout_p, layer, queries, keys
        )
    attention = Attention(rectangle(batch, layer, queries, keys))
    return attention(
        q, k, v, backend, scale=scale, softcap=softcap, bias=bias, sinks=sinks, dropout_p=dropout_p
    )
