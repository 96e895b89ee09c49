"""Tells which tokens show the same picture, from the pixels that a processor gave.

Equal embeddings do not show that. A projector that starts at zero gives every picture the same
ones, and still owes each its own gradient.
"""

from typing import Any

import torch
from torch import Tensor

# The pixels' keyword, their grids' keyword, and the config's name for their placeholder token.
PICTURE_INPUTS = {
    "pixel_values": ("image_grid_thw", "image_token_id"),
    "pixel_values_videos": ("video_grid_thw", "video_token_id"),
}


def picture_numbers(config: Any, inputs: dict[str, Any]) -> Tensor | None:
    """[B, L]: one number for the tokens of equal pictures, 0 for text, or None if it is unclear."""
    ids = inputs["input_ids"].cpu()
    numbers = torch.zeros(ids.shape, dtype=torch.int64)
    for name, (grids, placeholder) in PICTURE_INPUTS.items():
        if name not in inputs:
            continue
        token = getattr(config, placeholder, None)
        if token is None or not isinstance(inputs[name], Tensor):
            return None
        pictures, sizes = _pictures(inputs[name], inputs.get(grids))
        # Pictures fill the placeholders in order, each in proportion to its size.
        scaled, total = sizes * (ids == token).sum(), int(sizes.sum())
        if not total or not scaled.all() or (scaled % total).any():
            return None
        numbers[ids == token] = _numbered(pictures).repeat_interleave(scaled // total)
    return numbers


def _pictures(pixels: Tensor, grids: Tensor | None) -> tuple[list[Tensor], Tensor]:
    """The parts that a vision tower encodes apart, and their sizes."""
    if grids is not None and pixels.ndim == 2 and grids.prod(dim=1).sum() == len(pixels):
        parts = pixels.split(grids.prod(dim=1).tolist())  # type: ignore[no-untyped-call]
        shaped = [part.unflatten(0, grid) for part, grid in zip(parts, grids.tolist(), strict=True)]
        return shaped, grids.prod(dim=1).cpu()
    if pixels.ndim == 5:  # tiles or frames, which processors pad with blank ones
        pixels = pixels[pixels.flatten(2).any(dim=2)]
    if pixels.ndim < 3:
        return [], torch.zeros(0, dtype=torch.int64)
    return list(pixels), torch.ones(len(pixels), dtype=torch.int64)


def _numbered(pictures: list[Tensor]) -> Tensor:
    distinct: list[Tensor] = []
    numbers = []
    for picture in pictures:
        number = next((n for n, each in enumerate(distinct) if each.equal(picture)), len(distinct))
        if number == len(distinct):
            distinct.append(picture)
        numbers.append(number + 1)
    return torch.tensor(numbers)
