"""Keeps the work on the host out of `torch.compile`, which would trace NumPy as torch."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(function: _Function) -> _Function:
    disabled: _Function = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
    return disabled
