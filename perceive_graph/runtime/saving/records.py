"""Masks as plain data, which `torch.load(weights_only=True)` reads, and back.

A tensor stays a tensor. Any other mask becomes a record: a dict of its fields, with its kind and
the format's version. Kernels index with these fields unchecked, so they are checked here.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from perceive_graph.backends.blocks import block_counts, block_shape
from perceive_graph.backends.columns import OWN
from perceive_graph.backends.triton.sparsity import BlockLists, SparsityMap
from perceive_graph.plugins import Array, Band, BindError, Lane

KIND = "perceive_graph_kind"  # the key that marks a record
VERSION = 1

Record = dict[str, Any]
_SCALARS = type(None), bool, int, float, str
_INTEGER_BITS = 2039  # a longer one is pickled in a form that `weights_only` does not read
_LISTS = "kv", "full_kv", "q", "full_q"  # a BlockMask has NAME_num_blocks and NAME_indices of each


def record(kind: str, **fields: Any) -> Record:
    return {KIND: kind, "version": VERSION, **fields}


def array_record(array: Array) -> Record:
    native = array.astype(array.dtype.newbyteorder("="), order="C")
    return record("ndarray", values=torch.from_numpy(native))


def to_data(value: Any) -> Any:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return value.item()
    if type(value) is int and value.bit_length() > _INTEGER_BITS:
        raise BindError(f"an integer of more than {_INTEGER_BITS:,} bits cannot be saved")
    if type(value) is Tensor and value.is_meta:
        raise BindError("a tensor on the device 'meta' has no values to save")
    if type(value) in (Tensor, *_SCALARS):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(to_data, value))
    if type(value) is dict and KIND not in value:
        return {to_data(name): to_data(each) for name, each in value.items()}
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return array_record(value)
    if isinstance(value, SparsityMap):
        fields = value._asdict() | {
            "forward": tuple(value.forward),
            "backward": tuple(value.backward),
            "lanes": _plain_lanes(value.lanes),
        }
        return record("SparsityMap", **fields)
    return _block_mask_record(value)


def from_data(data: Any, device: torch.device) -> Any:
    if isinstance(data, Tensor):
        return data.to(device)
    if type(data) in _SCALARS:
        return data
    if type(data) in (list, tuple):
        return type(data)(from_data(each, device) for each in data)
    if not isinstance(data, dict):
        raise BindError(f"it holds a {type(data).__name__}, which is no mask")
    if KIND not in data:
        return {name: from_data(each, device) for name, each in data.items()}
    readers = {"ndarray": _read_array, "BlockMask": _read_block_mask, "SparsityMap": _read_map}
    if data["version"] != VERSION:
        raise BindError(
            f"its format has version {data['version']}, and this perceive-graph reads {VERSION}; "
            "upgrade it"
        )
    return readers[data[KIND]](data, device)


def _block_mask_record(mask: Any) -> Record:
    from perceive_graph.backends import flex  # slow to import

    mask_mod = getattr(mask, "mask_mod", None)
    read: Record
    if columns := flex.columns_behind(mask_mod):
        read = {"columns": columns[0], "lanes": _plain_lanes(columns[1])}
    elif tensors := flex.bounds_behind(mask_mod):
        read = {"bounds": tensors[0], "kind_of_head": tensors[1]}
    elif mask_mod is not None:
        raise BindError(
            "this BlockMask is not data: it was sliced, or its mask_mod is not from `block_mask`"
        )
    else:
        raise BindError(
            f"a result of type {type(mask).__name__} is not data, so it cannot be saved; make it "
            "where it is used, with pg.lower"
        )
    parts = [f"{name}_{part}" for name in _LISTS for part in ("num_blocks", "indices")]
    return record(
        "BlockMask",
        seq_lengths=mask.seq_lengths,
        block_size=mask.BLOCK_SIZE,
        **read,
        **{part: getattr(mask, part) for part in parts},
    )


def _plain_lanes(lanes: tuple[Lane, ...]) -> tuple[Any, ...]:
    return tuple((*lane[:4], tuple(map(tuple, lane.bands))) for lane in lanes)


def _read_array(fields: Record, device: torch.device) -> Any:
    return fields["values"].numpy()


def _read_block_mask(fields: Record, device: torch.device) -> Any:
    from perceive_graph.backends import flex  # slow to import

    size, heads = fields["kv_indices"].shape[:2]
    queries, keys = fields["seq_lengths"]
    _require_sizes("seq_lengths", queries, keys)
    block = block_shape(fields["block_size"])
    height, width = block_counts((size, queries, keys), block)
    lists: dict[str, Any] = {}
    for name in _LISTS:
        lines, blocks = (height, width) if name.endswith("kv") else (width, height)
        counts, indices = f"{name}_num_blocks", f"{name}_indices"
        _require_int32(counts, fields[counts], (size, heads, lines), below=blocks + 1)
        _require_int32(indices, fields[indices], (size, heads, lines, blocks), below=blocks)
        lists |= {part: fields[part].to(device) for part in (counts, indices)}

    if "bounds" in fields:
        bounds, kind_of_head = fields["bounds"], fields["kind_of_head"]
        lines, _, kinds, _ = bounds.shape
        _require("bounds", lines % 2 == 1 and bounds.numel())
        _require_int32("bounds", bounds, (lines, size, kinds, queries))
        _require_int32("kind_of_head", kind_of_head, (heads,), below=kinds)
        _require("kind_of_head", heads)
        mask_mod = flex.mask_mod_within(bounds.to(device), kind_of_head.to(device))
    else:
        mask_mod = _read_mask_mod(fields, (size, heads, queries, keys), device)
    return flex.MovableBlockMask((queries, keys), BLOCK_SIZE=block, mask_mod=mask_mod, **lists)


def _read_mask_mod(fields: Record, shape: tuple[int, ...], device: torch.device) -> Any:
    from perceive_graph.backends import flex  # slow to import

    size, heads, queries, keys = shape
    buffer = fields["columns"]
    lanes, query_slots, key_slots = _read_lanes(fields["lanes"])
    _require_int32("columns", buffer, (len(buffer),))
    _require("columns", int(buffer[flex.LAST_INDEX]) == len(buffer) - 1)
    items = size
    if heads != 1:
        kinds, table = buffer[[flex.KINDS, flex.HEAD_TABLE]].tolist()
        _require_int32("columns", buffer[table:], (heads,), below=kinds)
        _require("columns", table >= 0 and int(buffer[flex.LAST_ITEM]) == size - 1)
        items *= kinds
    sides = (flex.QUERY_STEPS, query_slots, queries), (flex.KEY_STEPS, key_slots, keys)
    for at, slots, length in sides:
        origin, per_slot, per_item = buffer[at : at + 3].tolist()
        _require("columns", (per_slot, per_item) in ((length, 0), (items * length, length)))
        _require("columns", 0 <= origin <= len(buffer) - slots * per_slot)
    return flex.mask_mod_over(buffer.to(device), lanes, heads)


def _read_map(fields: Record, device: torch.device) -> SparsityMap:
    size, queries, keys = fields["shape"]
    _require_sizes("shape", size, queries, keys)
    heads = fields.get("heads", 1)
    _require("heads", type(heads) is int and heads >= 1 and size % heads == 0)
    block = block_shape(fields["block_size"])
    height, width = block_counts((size, queries, keys), block)
    lanes, query_slots, key_slots = _read_lanes(fields["lanes"])
    by_query, by_key = fields["query_columns"], fields["key_columns"]
    items = 1 if by_query.shape[1] == 1 else size
    _require_int32("query_columns", by_query, (max(query_slots, len(by_query)), items, queries))
    _require_int32("key_columns", by_key, (max(key_slots, len(by_key)), size, keys))
    if (valid_keys := fields.get("valid_keys")) is not None:
        _require_int32("valid_keys", valid_keys, (size, keys))
        valid_keys = valid_keys.to(device)
    return SparsityMap(
        (size, queries, keys),
        block,
        _read_lists("forward", fields["forward"], size * height, width, device),
        _read_lists("backward", fields["backward"], size * width, height, device),
        by_query.to(device),
        by_key.to(device),
        lanes,
        valid_keys,
        heads,
    )


def _read_lists(
    name: str, tensors: Any, lines: int, blocks: int, device: torch.device
) -> BlockLists:
    offsets, indices, order = tensors
    _require_int32(name, offsets, (2 * lines + 1,), below=len(indices) + 1)
    _require(name, offsets[0] == 0 and offsets[-1] == len(indices) and (offsets.diff() >= 0).all())
    _require_int32(name, indices, (len(indices),), below=blocks)
    _require_int32(name, order, (lines,), below=lines)
    _require(name, len(order.unique()) == lines)
    return BlockLists(offsets.to(device), indices.to(device), order.to(device))


def _read_lanes(saved: Any) -> tuple[tuple[Lane, ...], int, int]:
    """The lanes, and how many query slots and key slots they need."""
    lanes = tuple(
        Lane(start, stop, wants, bits, tuple(Band(*band) for band in bands))
        for start, stop, wants, bits, bands in saved
    )
    query_slots, key_slots = [OWN], []
    for lane in lanes:
        query_slots += [lane.start, lane.stop, lane.wants]
        key_slots.append(lane.bits)
        for band in lane.bands:
            query_slots += [band.low, band.high]
            key_slots.append(band.value)
    _require_sizes("lanes", *query_slots, *key_slots)
    return lanes, max(query_slots) + 1, max(key_slots, default=-1) + 1


def _require_sizes(name: str, *numbers: Any) -> None:
    _require(name, all(type(number) is int and 0 <= number < 2**31 for number in numbers))


def _require_int32(
    name: str, tensor: Tensor, shape: tuple[int, ...], below: int | None = None
) -> None:
    _require(name, tensor.dtype == torch.int32 and tensor.shape == shape and tensor.is_contiguous())
    if below is not None and tensor.numel():
        _require(name, int(tensor.min()) >= 0 and int(tensor.max()) < below)


def _require(name: str, holds: object) -> None:
    if not holds:
        raise BindError(f"the field '{name}' does not fit the rest of its mask")
