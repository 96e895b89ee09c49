"""The records that the kernels take. The host fills them, and a kernel reads them by name."""

from typing import Any, NamedTuple


class Strided(NamedTuple):
    """A [B, H, L, D] tensor. In a bias, the keys take the place of the features."""

    data: Any
    item_stride: int
    head_stride: int
    token_stride: int
    feature_stride: int


class Inputs(NamedTuple):
    """What all the kernels read. A field that is None compiles to nothing."""

    q: Strided
    k: Strided
    v: Strided
    query_columns: Any
    key_columns: Any
    valid_keys: Any
    scale: float
    softcap: float | None
    bias: Strided | None
    sinks: Any
    dropout_p: float | None


class Varying(NamedTuple):
    """The integers that change from batch to batch.

    They reach a kernel one by one. Inside a tuple, Triton would compile again whenever one of
    them became 1 or a multiple of 16.
    """

    items: int
    query_items: int  # 1 if all items share their query columns
    queries: int
    keys: int
    seed: int


class Form(NamedTuple):
    """The constants that a kernel is compiled for."""

    heads: int
    group: int  # query heads for each key head
    head_size: int
    head_width: int  # the size padded to a power of two
    value_size: int
    value_width: int
    lanes: tuple[tuple[int, ...], ...]  # the slots of start, stop, wants and bits
    bands: tuple[tuple[int, ...], ...]  # a lane's number, and the slots of value, low and high


class Side(NamedTuple):
    """How the queries (ROWS) or the keys (COLS) are cut up. These are constants too."""

    block: int  # tokens in a block of the map
    tile: int  # tokens that a program takes at once
    tiles: int  # in a block


class Tokens(NamedTuple):
    """A tile of consecutive queries or keys of one item."""

    item: Any  # int64, like every number that multiplies a stride
    first: Any
    numbers: Any
    present: Any  # False for those that must not be read
