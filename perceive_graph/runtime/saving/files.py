"""Writes masks to a file, and reads them back without running anything that the file names."""

import os
import zipfile
from typing import Any

import torch

from perceive_graph.compiler.binding.inputs import as_device
from perceive_graph.compiler.support.errors import BindError
from perceive_graph.compiler.support.files import output_path, replacing
from perceive_graph.runtime.saving.pickled import load_inert
from perceive_graph.runtime.saving.records import from_data, to_data


def save_masks(masks: Any, path: str | os.PathLike[str]) -> None:
    """Save masks as `perceive-graph build -o` does: as data only, and whole or not at all.

    Args:
        masks: What `dense`, `block_mask` or `sparsity_map` gave, a NumPy array, or dicts, lists
            and tuples of those and of numbers and text. Anything else raises a `BindError`.
        path: The file to write. Missing folders are made. A failure raises an `OSError`.

    >>> batch = pg.load("causal").bind(text=3)
    >>> pg.save_masks(pg.dense(batch), "mask.pt")
    >>> torch.load("mask.pt", weights_only=True).shape
    torch.Size([1, 1, 3, 3])
    """
    data = to_data(masks)
    from_data(data, torch.device("meta"))  # refuses now what could not be loaded later
    with replacing(output_path(path)) as scratch, scratch.open("wb") as file:
        try:
            torch.save(data, file)
        except RuntimeError as error:
            # After a failed write, torch fails again on closing the archive, and buries the cause.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def load_masks(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> Any:
    """The masks that `perceive-graph build -o` or `save_masks` saved, in any version.

    No code in the file runs. A file that is damaged or holds something else raises a `BindError`.

    Args:
        path: The file to read.
        device: Where to put the tensors.

    Returns:
        What was saved: a tensor, a `BlockMask`, a `SparsityMap` or a NumPy array, or for several
        back ends a dict of those by name.

    >>> batch = pg.load("causal").bind(text=300)
    >>> pg.save_masks({"dense": pg.dense(batch), "flex": pg.block_mask(batch)}, "masks.pt")
    >>> pg.load_masks("masks.pt")["flex"].shape
    (1, 1, 300, 300)
    """
    # Tried now, so that a wrong device is not blamed on the file.
    device = torch.empty(0, device=as_device(device)).device
    with open(path, "rb") as file:
        try:
            # torch does not look at the checksums, and one flipped bit is another mask.
            if damaged := zipfile.ZipFile(file).testzip():
                raise BindError(f"its part {damaged} is damaged")
            return from_data(load_inert(file), device)
        except BindError as error:
            raise BindError(f"cannot load masks from {path}: {error}") from None
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # zipfile and torch raise many kinds on malformed input
            message = f"cannot load masks from {path}: it is damaged, or holds no saved masks"
            raise BindError(message) from error
