"""A spec bound to data."""

import operator
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from perceive_graph.compiler.binding.handle import handle_to
from perceive_graph.compiler.binding.inputs import as_device, to_host
from perceive_graph.compiler.binding.keeping import for_keeping
from perceive_graph.compiler.ir.definition import LAST_FIELDS, MaskKind, Selection, select_given
from perceive_graph.compiler.ir.expr import scopes, variables
from perceive_graph.compiler.ir.instance import Instance
from perceive_graph.compiler.language.loader import read_selector
from perceive_graph.compiler.lowering.lowering import lower
from perceive_graph.compiler.lowering.plan import plan_for
from perceive_graph.compiler.lowering.selector_bits import selected
from perceive_graph.compiler.lowering.tokens import Tokens
from perceive_graph.compiler.lowering.visibility import Visibility
from perceive_graph.compiler.registry import DISPLAYS, load_entry
from perceive_graph.compiler.support.arrays import Array, numbered
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.compiler.support.untraced import untraced

Columns: TypeAlias = str | slice | torch.Tensor
"""A selector, a slice, or column numbers as [n] or [B, n] with -1 for a filler."""
_Kept = TypeVar("_Kept")
_MOST_HEADS = 2**16


@dataclass(frozen=True, eq=False)
class Batch:
    """A spec bound to data. Its arrays live on the host; `device` is where results go.

    >>> pg.load("prefix_lm").bind(prefix=pg.from_lengths([3, 2]), suffix=2)
    Batch('prefix_lm', 2 x 5, cpu)
    """

    instance: Instance
    tokens: Tokens
    device: torch.device
    layer_kind: str | None = None
    query_columns: Array | None = None  # None: all
    key_columns: Array | None = None
    head_kind: str | None = None
    _by_kind: dict[MaskKind, Visibility] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Made now, since a graph that is being traced cannot make it. It leads to a twin of this
        # batch, because the batch itself holds the handle.
        fields = {name: vars(self)[name] for name in self.__dataclass_fields__}
        self.memo["handle"] = handle_to(cache(partial(type(self), **fields)))

    @cached_property
    def memo(self) -> dict[Any, Any]:
        return {}  # what `kept` has made

    def kept(self, key: object, make: Callable[[], _Kept]) -> _Kept:
        """What `make()` gives, made once for each `key` and kept for as long as the batch lives.

        >>> batch = pg.load("causal").bind(text=3)
        >>> batch.kept("my plan", dict) is batch.kept("my plan", dict)
        True
        """
        if key not in self.memo:
            with for_keeping():
                self.memo[key] = make()
        made: _Kept = self.memo[key]
        return made

    def require_whole(self, user: str) -> None:
        if self.query_columns is not None or self.key_columns is not None:
            raise BindError(f"{user} takes the whole batch, not a rectangle")

    @property
    def shape(self) -> tuple[int, int]:
        """Items and tokens."""
        return self.tokens.shape

    @property
    def valid(self) -> torch.Tensor:
        """Bool [B, L]: False for padding."""
        return torch.tensor(self.tokens.valid, device=self.device)

    @property
    def kinds(self) -> list[MaskKind]:
        """The (layer, head) kinds of its masks: all, unless `layer` or `head` has chosen."""
        return self.instance.definition.kinds_like(MaskKind(self.layer_kind, self.head_kind))

    @cached_property
    def visibility(self) -> Visibility:
        """The mask as back ends read it. Of several masks, first choose by `layer` and `head`."""
        definition = self.instance.definition
        if self.layer_kind is None and len(kinds := definition.layer_kinds) > 1:
            raise BindError(
                f"this spec has a mask for each kind of layer ({', '.join(kinds)}); "
                "choose one with layer= (--layer on the command line)"
            )
        if self._has_several_heads:
            raise BindError(
                f"this spec has a mask for each kind of head ({', '.join(definition.head_kinds)}); "
                "give heads=COUNT, or choose one with batch.head(...)"
            )
        visibility = self._whole(self.kinds[0])
        if self.query_columns is not None:
            visibility = visibility.of_queries(self.query_columns)
        if self.key_columns is not None:
            visibility = visibility.of_keys(self.key_columns)
        return visibility

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """The batch with its results on another device. Nothing is copied yet.

        So `non_blocking` has no effect; it is there for loaders that pass it.

        >>> pg.dense(pg.load("causal").bind(text=3).to("meta")).is_meta
        True
        """
        target = as_device(device)
        return self if target == self.device else replace(self, device=target)

    def layer(self, layer: int | str | None) -> "Batch":
        """The batch as one layer sees it, given the layer's number or kind.

        >>> pg.load("bidirectional_images").bind_tokens(torch.tensor([[0]])).layer(5).layer_kind
        'global'
        """
        definition = self.instance.definition
        if isinstance(layer, str):
            definition.require_layer(layer, BindError)
        if layer is None or not definition.layers:
            return self
        if isinstance(layer, str):
            kind: str | None = layer
        else:
            kind = definition.kind_of_layer(_number("layer", layer), BindError)
        return self.kept(("layer", kind), lambda: replace(self, layer_kind=kind))

    def head(self, head: int | str | None) -> "Batch":
        """The batch as one query head sees it, given the head's number or kind.

        >>> pg.loads("{layout: [text], heads: [far: 1, near: 3]}").bind(text=2).head(5).head_kind
        'near'
        """
        pattern = self.instance.definition.heads
        if isinstance(head, str):
            self.instance.definition.require_head(head, BindError)
        if head is None or not pattern:
            return self
        kind = head if isinstance(head, str) else pattern[_number("head", head) % len(pattern)]
        return self.kept(("head", kind), lambda: replace(self, head_kind=kind))

    def heads(self, count: int | None) -> tuple["Batch", ...]:
        """The batch as each of `count` query heads sees it. Heads of one kind get one object.

        Where one mask serves all heads, this is the batch alone, and `count` may be None.

        >>> batch = pg.loads("{layout: [text], heads: [far: 1, near: 1]}").bind(text=2)
        >>> [each.head_kind for each in batch.heads(3)]
        ['far', 'near', 'far']
        """
        if count is not None:
            is_integer = isinstance(count, int | np.integer) and not isinstance(count, bool)
            if not is_integer or not 1 <= count <= _MOST_HEADS:
                raise BindError(
                    f"heads must be an integer from 1 to {_MOST_HEADS:,}, not {count!r}"
                )
        if not self._has_several_heads:
            return (self,)
        definition = self.instance.definition
        if count is None:
            raise BindError(
                f"this spec has a mask for each kind of head ({', '.join(definition.head_kinds)}); "
                "give the number of query heads as heads=COUNT"
            )
        return tuple(map(self.head, definition.kinds_of_heads(count, BindError)))

    def select(self, queries: Columns | None = None, keys: Columns | None = None) -> "Batch":
        """The batch cut to a rectangle. Columns are always those of the whole sequence.

        Args:
            queries: The rows to keep: a selector, a slice, or column numbers with -1 for a filler.
            keys: The keys to keep, in the same forms and in rising order.

        >>> batch = pg.load("prefix_lm").bind(prefix=3, suffix=2)
        >>> pg.dense(batch.select("suffix", "prefix")).shape
        torch.Size([1, 1, 2, 3])
        """
        if queries is None and keys is None:
            return self
        rows, columns = self.query_columns, self.key_columns
        rows = rows if queries is None else self.column_numbers(queries, ordered=False)
        columns = columns if keys is None else self.column_numbers(keys, ordered=True)
        return replace(self, query_columns=rows, key_columns=columns)

    @untraced
    def columns(self, selector: str) -> torch.Tensor:
        """[B, n]: the columns that a selector picks in each item, then -1 where it picks fewer.

        With spans side by side, a span's padding is among them. `where` leaves it out.

        >>> pg.load("prefix_lm").bind(prefix=3, suffix=2).columns("suffix").tolist()
        [[3, 4]]
        """
        columns = self.column_numbers(selector, ordered=True)
        return torch.tensor(columns, device=self.device).expand(self.shape[0], -1)

    @untraced
    def where(self, selector: str) -> torch.Tensor:
        """Bool [B, L]: the valid tokens that a selector picks.

        >>> pg.load("prefix_lm").bind(prefix=1, suffix=2).where("suffix").tolist()
        [[False, True, True]]
        """
        return torch.from_numpy(self._selected(selector) & self.tokens.valid).to(self.device)

    def __repr__(self) -> str:
        size, length = self.shape
        return f"Batch({self.instance.definition.name!r}, {size} x {length}, {self.device})"

    def _repr_svg_(self) -> str:
        return str(load_entry(DISPLAYS, "picture")(self).svg())

    def __getstate__(self) -> dict[str, Any]:
        # A loader's workers should do the lowering, and leave none of it to the training process.
        for kind in self.instance.definition.kinds:
            self._whole(kind)
        state = {name: value for name, value in vars(self).items() if name != "memo"}
        return state | {"instance": _pickled(self.instance)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, instance=_unpickled(state["instance"]))
        self.__post_init__()

    @property
    def _has_several_heads(self) -> bool:
        return self.head_kind is None and len(self.instance.definition.head_kinds) > 1

    def _whole(self, kind: MaskKind) -> Visibility:
        if kind not in self._by_kind:
            self._by_kind[kind] = lower(plan_for(self.instance, *kind), self.tokens)
        return self._by_kind[kind]

    def _selected(self, selector: str) -> Array:
        ids = self.instance.definition.segment_ids
        return selected(_selection(self.instance, selector), ids, self.tokens)

    def column_numbers(self, columns: Columns, ordered: bool) -> Array:
        size, length = self.shape
        if isinstance(columns, str):
            return numbered(self._selected(columns))
        if isinstance(columns, slice):
            try:
                picked = np.arange(*columns.indices(length))[None]
            except (TypeError, ValueError):
                raise BindError(f"{columns} must hold integers, and no step of 0") from None
        elif isinstance(columns, torch.Tensor) and columns.dtype in (torch.int32, torch.int64):
            picked = np.atleast_2d(to_host("columns", columns)).astype(np.int64)
        else:
            raise BindError("give columns as a selector, a slice or a tensor of int32 or int64")
        if picked.ndim != 2 or len(picked) not in (1, size):
            raise BindError(f"columns must have shape [n] or [{size}, n], not {list(picked.shape)}")
        if picked.min(initial=-1) < -1 or picked.max(initial=-1) >= length:
            raise BindError(f"columns must lie between 0 and {length - 1}, or be -1 for a filler")
        earlier, later = picked[:, :-1], picked[:, 1:]
        if ordered and ((later >= 0) & ((later <= earlier) | (earlier < 0))).any():
            raise BindError("key columns must increase, with any -1 at the end")
        return picked


def _number(what: str, value: Any) -> int:
    """The number of a layer or head. It may be of any integer type, a tensor's included."""
    try:
        number = operator.index(value)
    except TypeError:
        raise BindError(f"give a {what} by its number or kind, not as {value!r}") from None
    if number < 0:
        raise BindError(f"{what}s count from 0, so there is no {what} {number}")
    return number


# Plans and proofs are cached by instance, so the batches that a worker sends must share one.
_pickled = lru_cache(maxsize=256)(pickle.dumps)
_unpickled = lru_cache(maxsize=256)(pickle.loads)


@lru_cache(maxsize=256)
def _selection(instance: Instance, selector: str) -> Selection:
    selection = select_given(
        read_selector(instance.definition, selector, "selector", instance.params), instance.values
    )
    reads_last = any(var.name in LAST_FIELDS for var in variables(*selection.values()))
    if reads_last or scopes(*selection.values()) - {"key"}:
        raise BindError(f"'{selector}' cannot use 'i' here, nor 'last' unless params fix the count")
    return selection
