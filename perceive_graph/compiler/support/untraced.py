"""Keeps `torch.compile` out of host code, whose NumPy it would trace as torch."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """As `torch.compiler.disable`, without importing dynamo, which takes a second."""
    disabled: Callable[_Arguments, _Result] | None = None

    @wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        nonlocal disabled
        # `is_dynamo_compiling` would not do: dynamo may skip this frame and still trace the next.
        if disabled is None and "torch._dynamo" in sys.modules:
            disabled = sys.modules["torch"].compiler.disable(function)
        return (disabled or function)(*arguments, **keywords)

    return call
