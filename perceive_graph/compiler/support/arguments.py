"""Refuses the wrong kind of object at a public function. Naming the classes would import torch."""

from typing import Any

from perceive_graph.compiler.support.errors import BindError, SpecError


def require_spec(value: Any, name: str = "spec") -> None:
    if not hasattr(type(value), "bind_tokens"):
        raise SpecError(f"'{name}' must come from pg.load or pg.loads, not {type(value).__name__}")


def require_batch(value: Any) -> None:
    if not hasattr(type(value), "visibility"):
        raise BindError(f"'batch' must come from bind or bind_tokens, not {type(value).__name__}")
