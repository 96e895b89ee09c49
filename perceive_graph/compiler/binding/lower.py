"""Hands a batch to a back end."""

from collections.abc import Callable
from functools import lru_cache
from inspect import signature
from typing import TYPE_CHECKING, Any

from perceive_graph.compiler.registry import BACKENDS, load_entry, names_in
from perceive_graph.compiler.support.arguments import require_batch
from perceive_graph.compiler.support.untraced import untraced

if TYPE_CHECKING:  # importing a batch imports torch, which checking and drawing do without
    from perceive_graph.compiler.binding.batch import Batch, Columns


def backend_names() -> list[str]:
    """The names of the installed back ends, for `lower`.

    >>> "dense" in pg.backend_names()
    True
    """
    return names_in(BACKENDS)


@untraced
def lower(
    batch: "Batch",
    backend: str,
    /,
    *,
    layer: int | str | None = None,
    head: int | str | None = None,
    heads: int | None = None,
    queries: "Columns | None" = None,
    keys: "Columns | None" = None,
    **options: Any,
) -> Any:
    """What a registered back end makes of a batch, or of one layer, head or rectangle of it.

    Args:
        batch: What `bind` or `bind_tokens` gave.
        backend: One of `backend_names()`.
        layer: A layer's number or kind, for a spec with `layers`.
        head: A query head's number or kind, for a spec with `heads`.
        heads: The number of query heads. A back end that has no such argument runs once for each
            kind of head, and the result is a tuple with an entry for each head.
        queries: The rows to keep: a selector, a slice, or column numbers with -1 for a filler.
        keys: The keys to keep, in the same forms and in rising order.
        **options: They go to the back end.

    >>> pg.lower(pg.load("causal").bind(text=4), "dense", queries=slice(2, 4)).shape
    torch.Size([1, 1, 2, 4])
    """
    require_batch(batch)
    view = batch.layer(layer).head(head).select(queries, keys)
    build = load_entry(BACKENDS, backend)
    if heads is None:
        return build(view, **options)
    by_head = view.heads(heads)
    if _takes_heads(build):
        return build(view, heads=heads, **options)
    built = {kind: build(kind, **options) for kind in dict.fromkeys(by_head)}
    return tuple(built[by_head[number % len(by_head)]] for number in range(heads))


@lru_cache(maxsize=256)
def _takes_heads(build: Callable[..., Any]) -> bool:
    return "heads" in signature(build).parameters
