"""Refuses tracers that would record attention as it ran for one batch and one set of values."""

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from perceive_graph.plugins import BindError

NOT_EXPORTABLE = (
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
        raise BindError(NOT_EXPORTABLE)
