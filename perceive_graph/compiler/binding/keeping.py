"""Makes a batch's kept results independent of the call that first asks for them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

_SELECTIVE_CHECKPOINTING = _CachingTorchDispatchMode, _CachedTorchDispatchMode


@contextmanager
def for_keeping() -> Iterator[None]:
    with ExitStack() as stack:
        # A tensor that is made in inference mode could not serve a training step later.
        stack.enter_context(torch.inference_mode(False))
        # Checkpointing pairs up the operations of two passes, but what is kept is made in one.
        while isinstance(_get_current_dispatch_mode(), _SELECTIVE_CHECKPOINTING):
            stack.enter_context(_pop_mode_temporarily())
        yield
