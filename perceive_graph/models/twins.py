"""Copies of a model that share its weights, and classes that add to a model's own."""

import copy
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain
from typing import Any, ClassVar

from torch import nn
from transformers import PreTrainedModel

from perceive_graph.compiler.support.errors import BindError


def pretrained(model: nn.Module) -> Any:
    """The transformers model itself, from within wrappers such as peft's."""
    if isinstance(model, nn.Module):
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                return module
    raise BindError(f"expected a transformers model, not {type(model).__name__}")


def twin_of(model: nn.Module) -> Any:
    """A model with modules and a config of its own, and the same tensors."""
    if any(
        type(module).__name__.startswith(("FSDP", "FullySharded")) for module in model.modules()
    ):
        raise BindError("this model is sharded already; make the MaskedModel first, and shard that")
    shared = chain(model.parameters(), model.buffers(), _lists_of_merged_adapters(model))
    return copy.deepcopy(model, {id(each): each for each in shared})


def _lists_of_merged_adapters(model: nn.Module) -> Iterator[list[str]]:
    """peft merges into a weight in place, so both twins must then stop adding that adapter.

    A quantized weight is replaced instead, which leaves the other twin as it was.
    """
    for layer in model.modules():
        if "merged_adapters" in vars(layer) and hasattr(layer, "base_layer"):
            weights = layer.get_submodule("base_layer").parameters()
            if all(type(each) is nn.Parameter and each.is_floating_point() for each in weights):
                yield vars(layer)["merged_adapters"]


def path_to_decoder(model: PreTrainedModel) -> list[Any]:
    """The model and each transformers model in it that holds its text embeddings, outermost first.

    The last one runs the layers. It is called the decoder here even if it is an encoder.
    """
    embedding = model.get_input_embeddings()
    models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return [each for each in models if embedding in each.modules()]


class MadeAtRunTime:
    """For a class that pickle cannot find by its name, and so has to make again."""

    recipe: ClassVar[tuple[Any, ...]]  # the function that made the class, and its arguments

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, self.recipe, self.__getstate__()


def _blank(make_class: Callable[..., type], *arguments: Any) -> Any:
    return object.__new__(make_class(*arguments))


def mix_in(instance: Any, mixin: type) -> None:
    """Gives one object the mixin's methods. Its class keeps its name, which frameworks go by."""
    if not isinstance(instance, mixin):
        instance.__class__ = _mixed(mixin, instance.__class__)


@cache
def _mixed(mixin: type, own: type) -> type:
    members = {"__module__": own.__module__, "recipe": (_mixed, mixin, own)}
    return type(own.__name__, (mixin, MadeAtRunTime, own), members)
