"""Block grids worked out the slow way, and batches of a realistic shape to try them on."""

import torch
import torch.nn.functional as F

import perceive_graph as pg

HEADED = """
layout: [text]
heads: [far, near]
rules:
  - text sees text causally if far
  - text sees text causally where key.pos > query.pos - 40 if near
"""


def exact_blocks(mask, block):
    """Which blocks of a bool [B, Q, K] mask are full, and which partial."""
    size, queries, keys = mask.shape
    mask = F.pad(mask, (0, -keys % block[1], 0, -queries % block[0]))
    tiles = mask.view(size, mask.shape[1] // block[0], block[0], -1, block[1])
    full = tiles.all(dim=4).all(dim=2)
    return full, tiles.any(dim=4).any(dim=2) & ~full


def assert_safe(full, partial, mask, block):
    truly_full, truly_partial = exact_blocks(mask, block)
    assert not (full & partial).any()
    assert not (full & ~truly_full).any()
    assert not ((truly_full | truly_partial) & ~(full | partial)).any()


def grid_of(counts, indices):
    """One of a BlockMask's lists as bool [B, lines, blocks]. Entries must not repeat."""
    listed = torch.arange(indices.shape[-1]) < counts[..., None]
    grid = torch.zeros(indices.shape, dtype=torch.int32).scatter_add(
        -1, indices.long(), listed.int()
    )
    assert grid.le(1).all()
    return grid[:, 0].bool()


def ragged(generator, size, width):
    lengths = torch.randint(width // 2, width + 1, (size, 1), generator=generator)
    return torch.arange(width) < lengths


def look_think(size, prompt, question, answer, name="perceive_deliberate", seed=0, **params):
    generator = torch.Generator().manual_seed(seed)
    valid = ragged(generator, size, prompt)
    columns = torch.arange(prompt)
    return pg.load(name, **params).bind(
        prompt=valid,
        visual=valid & (columns >= prompt // 10) & (columns < prompt * 7 // 10),
        question=ragged(generator, size, question),
        answer=ragged(generator, size, answer),
    )


def random_rectangle(batch, mask, seed):
    """Rows in any order and some of the keys, with fillers on both sides."""
    generator = torch.Generator().manual_seed(seed)
    size, length = batch.shape
    rows = torch.randint(-1, length, (size, length), generator=generator)
    rows = rows.sort().values if seed % 2 else rows
    keys = torch.rand(size, length, generator=generator).argsort()[:, : length // 2 + 1]
    keys = keys.sort().values
    keys[0, length // 3 :] = -1
    items = torch.arange(size)[:, None, None]
    return batch.select(rows, keys), F.pad(mask, (0, 1, 0, 1))[
        items, rows[..., None], keys[:, None]
    ]
