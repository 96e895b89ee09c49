"""Runs Hugging Face models under a spec. This needs the extra `models`."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError(
        'this needs transformers; in a clone, pip install ".[models]"', name="transformers"
    )

from perceive_graph.models.decoding import Decoding
from perceive_graph.models.labels import shift_labels
from perceive_graph.models.masked import MaskedModel

__all__ = ["Decoding", "MaskedModel", "shift_labels"]
