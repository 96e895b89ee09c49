"""Attention by its definition in float64, and a comparison of outputs and gradients with it."""

import torch

import perceive_graph as pg

TOLERANCE = {torch.float64: 1e-10, torch.float32: 3e-5, torch.float16: 8e-3, torch.bfloat16: 6e-2}


def tensors(size, queries, keys, heads=(4, 2), width=8, dtype=torch.float64, seed=0):
    """q, k, v and a gradient for the output."""
    generator = torch.Generator().manual_seed(seed)
    shapes = [(heads[0], queries), (heads[1], keys), (heads[1], keys), (heads[0], queries)]
    return [torch.randn(size, *shape, width, generator=generator).to(dtype) for shape in shapes]


def by_definition(q, k, v, mask, scale=None):
    """`mask` is bool [B, queries, keys], and False throughout for a padding row."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    mask = mask[:, None]
    hidden = ~mask & mask.any(-1, keepdim=True)
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) * mask) @ v


def with_gradients(attend, q, k, v, grad):
    inputs = [each.detach().requires_grad_() for each in (q, k, v)]
    out = attend(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, grad.to(out))]


def assert_right(attend, mask, inputs, scale=None, dtype=None):
    expected = with_gradients(
        lambda *qkv: by_definition(*qkv, mask, scale), *(each.cpu().double() for each in inputs)
    )
    with torch.no_grad():
        inferred = attend(*inputs[:3])
    found = [inferred, *with_gradients(attend, *inputs)]
    dtype = dtype or inputs[0].dtype
    assert found[0].dtype == found[1].dtype == dtype
    for ours, wanted in zip(found, [expected[0], *expected], strict=True):
        tolerance = TOLERANCE[dtype]
        torch.testing.assert_close(ours.cpu().double(), wanted, atol=tolerance, rtol=tolerance)


def mask_of(batch):
    return (pg.dense(batch)[:, 0] & batch.valid[:, :, None]).cpu()
