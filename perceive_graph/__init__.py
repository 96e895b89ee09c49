"""A compiler for attention visibility: write who sees whom, prove it, and get fast masks.

Names load on first use, so that checking a spec never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perceive_graph.binding.batch import Batch as Batch
    from perceive_graph.errors import BindError as BindError
    from perceive_graph.errors import SpecError as SpecError
    from perceive_graph.registry import lower as lower
    from perceive_graph.spec import Spec as Spec
    from perceive_graph.spec import load as load
    from perceive_graph.spec import loads as loads
    from perceive_graph.targets import dense as dense

_HOMES = {
    "Batch": "binding.batch",
    "BindError": "errors",
    "Spec": "spec",
    "SpecError": "errors",
    "dense": "targets",
    "load": "spec",
    "loads": "spec",
    "lower": "registry",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
