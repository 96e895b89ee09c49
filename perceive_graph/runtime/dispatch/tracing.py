"""Refuses tracers that would record attention as it ran for one batch and one set of values."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd.forward_ad import unpack_dual

from perceive_graph.plugins import BindError

_REFUSAL = (
    "attend cannot be exported or traced, since the program would not carry its mask. Export "
    "scaled_dot_product_attention with pg.dense(batch), or use torch.compile"
)


def require_untraced(q: Tensor) -> None:
    """Covers `torch.jit.trace`, `make_fx` and non-strict export, which builds on `make_fx`."""
    modes = torch._C._TorchDispatchModeKey
    if (
        torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or isinstance(q, FakeTensor)
        or torch._C._get_dispatch_mode(modes.PROXY) is not None
        or torch._C._get_dispatch_mode(modes.FAKE) is not None
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    ):
        raise BindError(_REFUSAL)


def require_no_transform(*tensors: Tensor | None) -> None:
    """Kernels read memory directly, and so would lose a tangent or a mapped dimension."""
    if torch._C._are_functorch_transforms_active():
        raise BindError("attend does not support the transforms of torch.func")
    duals = (unpack_dual(each) for each in tensors if each is not None)  # type: ignore[no-untyped-call]
    if any(dual.tangent is not None for dual in duals):
        raise BindError("attend does not support forward-mode derivatives")


def require_no_export() -> None:
    """For code that dynamo traces. Covers strict export."""
    # Dynamo may replace a call of `is_exporting()` by a constant, so this reads what it returns.
    if torch.compiler._is_exporting_flag:
        raise BindError(_REFUSAL)


def outside_graphs(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Under `torch.compile`, the function ends the graph and runs as it is."""
    if torch.compiler.is_dynamo_compiling():
        require_no_export()
        function = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return function
