"""A spec's generated module, ready to call."""

import runpy
import sys
from types import ModuleType, SimpleNamespace

import torch

from perceive_graph.codegen.module import Module


def generated(spec, labels=False, attention=False):
    # The compiler of torch 2.11 imports a function's module by its name.
    name = f"generated_{len(sys.modules)}"
    masks = sys.modules[name] = ModuleType(name)
    exec(compile(Module(spec, labels, attention).text, "generated.py", "exec"), vars(masks))
    return masks


def load(path):
    return SimpleNamespace(**runpy.run_path(str(path)))


def for_module(spec, inputs):
    """The keywords of `spec.bind`, with each tag's and attr's list joined as a module takes it."""
    joined = {name: value for name, value in inputs.items() if name in spec.segments}
    for name in inputs.keys() - joined.keys():
        value = inputs[name]
        if not isinstance(value, list):
            joined[name] = value
        elif tensors := _tensors(value):
            joined[name] = torch.cat(tensors, dim=1)
    return joined


def _tensors(value):
    return [x for each in value for x in _tensors(each)] if isinstance(value, list) else [value]
