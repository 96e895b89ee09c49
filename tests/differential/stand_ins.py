"""Plain versions of kernels that are not ours, and that compile for long or need a GPU."""

import numpy as np
import torch
from torch.nn.attention.flex_attention import AuxOutput

from tests.differential.masks import evaluated, grid


def _by_head(block_mask, name, heads):
    listed = block_mask.shape[1]
    assert listed in (1, heads)
    return np.stack([grid(block_mask, name, head % listed) for head in range(heads)], axis=1)


def flex_attention(q, k, v, score_mod, block_mask, scale, enable_gqa, return_aux):
    """It obeys the block lists as the compiled kernel does, where the uncompiled one would not."""
    size, heads, queries, _ = q.shape
    assert block_mask.seq_lengths == (queries, k.shape[2])
    assert enable_gqa or heads == k.shape[1]
    item, head, query, key = np.indices((size, heads, queries, k.shape[2]), sparse=True)
    height, width = block_mask.BLOCK_SIZE
    on_host = block_mask.to("cpu")
    full, partial = (
        torch.from_numpy(_by_head(on_host, name, heads)[item, head, query // height, key // width])
        for name in ("full_kv", "kv")
    )
    cells = [evaluated(on_host.mask_mod, (size, queries, k.shape[2]), h) for h in range(heads)]
    seen = full | partial & torch.stack(cells, dim=1)
    seen = seen.to(q.device)

    k, v = (each.float().repeat_interleave(heads // k.shape[1], 1) for each in (k, v))
    places = (torch.from_numpy(each).to(q.device) for each in (item, head, query, key))
    scores = score_mod(q.float() @ k.mT * scale, *places).where(seen, -torch.inf)
    has_keys = seen.any(dim=3, keepdim=True)
    scores = scores.where(has_keys, 0)
    out = (scores.softmax(dim=3) * has_keys) @ v
    log_sum = scores.logsumexp(dim=3).where(has_keys[..., 0], -torch.inf)
    return out.to(q.dtype), AuxOutput(log_sum if return_aux.lse else None)
