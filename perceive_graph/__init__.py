"""A compiler for attention visibility: write who sees whom, prove it, and get fast masks.

Names load on first use, so that checking a spec never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perceive_graph.analysis.audit import audit as audit
    from perceive_graph.analysis.diff import diff as diff
    from perceive_graph.attention import attend as attend
    from perceive_graph.binding.batch import Batch as Batch
    from perceive_graph.binding.collate import documents as documents
    from perceive_graph.binding.collate import from_lengths as from_lengths
    from perceive_graph.binding.collate import label_tokens as label_tokens
    from perceive_graph.binding.decoding import decode_mask as decode_mask
    from perceive_graph.binding.decoding import decode_positions as decode_positions
    from perceive_graph.binding.positions import positions as positions
    from perceive_graph.caching.cache import KeyCache as KeyCache
    from perceive_graph.caching.slots import live_keys as live_keys
    from perceive_graph.distributed import Shard as Shard
    from perceive_graph.errors import BindError as BindError
    from perceive_graph.errors import SpecError as SpecError
    from perceive_graph.pictures.figure import draw as draw
    from perceive_graph.pictures.text import dot as dot
    from perceive_graph.pictures.text import mermaid as mermaid
    from perceive_graph.probing.run import probe as probe
    from perceive_graph.proof.verdicts import Report as Report
    from perceive_graph.registry import backend_names as backend_names
    from perceive_graph.registry import lower as lower
    from perceive_graph.spec import Spec as Spec
    from perceive_graph.spec import load as load
    from perceive_graph.spec import loads as loads
    from perceive_graph.targets import block_mask as block_mask
    from perceive_graph.targets import dense as dense
    from perceive_graph.targets import sparsity_map as sparsity_map

_HOMES = {
    "Batch": "binding.batch",
    "BindError": "errors",
    "KeyCache": "caching.cache",
    "Report": "proof.verdicts",
    "Shard": "distributed",
    "Spec": "spec",
    "SpecError": "errors",
    "attend": "attention",
    "audit": "analysis.audit",
    "backend_names": "registry",
    "block_mask": "targets",
    "decode_mask": "binding.decoding",
    "decode_positions": "binding.decoding",
    "dense": "targets",
    "diff": "analysis.diff",
    "documents": "binding.collate",
    "dot": "pictures.text",
    "draw": "pictures.figure",
    "from_lengths": "binding.collate",
    "label_tokens": "binding.collate",
    "live_keys": "caching.slots",
    "load": "spec",
    "loads": "spec",
    "lower": "registry",
    "mermaid": "pictures.text",
    "positions": "binding.positions",
    "probe": "probing.run",
    "sparsity_map": "targets",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
