"""Random tensors, and their comparison with results worked out in float64."""

import torch

# As a share of the largest expected value, since sums and their roundings grow together.
_TOLERANCE = {torch.float64: 1e-10, torch.float32: 5e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def normal(shape, dtype):
    """Drawn from torch's generator, which the runner seeds for each check."""
    return torch.randn(shape).to(dtype)


def results(function, inputs, grad, learned):
    """The output, and the gradients of the inputs that `learned` names."""
    leaves = {name: inputs[name].detach().requires_grad_() for name in learned}
    with torch.set_grad_enabled(bool(learned)):
        out = function(**inputs | leaves)
    grads = torch.autograd.grad(out, list(leaves.values()), grad.to(out.dtype)) if learned else ()
    return {"out": out.detach(), **dict(zip(leaves, grads, strict=True))}


def some_of(inputs, rng):
    """Which inputs are learned: mostly all, but also some or none."""
    share = rng.choice([1, 1, 1, 1, 0.5, 0])
    return [name for name in inputs if rng.random() < share]


def in_float64(inputs):
    return {name: each.double() for name, each in inputs.items()}


def assert_close(found, expected, dtype):
    for name, wanted in expected.items():
        assert found[name].shape == wanted.shape, f"'{name}' has shape {found[name].shape}"
        if wanted.numel():
            error = float((found[name] - wanted).abs().max())
            share = max(_TOLERANCE[dtype], _TOLERANCE[found[name].dtype])  # a bias may be narrower
            largest = max(1, float(wanted.abs().max()))
            if name == "bias":  # broadcast, it sums many rows' roundings while their values cancel
                rows = expected["out"].shape[:3].numel() / wanted.numel()
                largest = max(largest, rows**0.5 / 4)
            allowed = share * largest
            assert error <= allowed, f"the result for '{name}' is off by {error:.3g} in {dtype}"
