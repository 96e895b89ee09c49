"""The `>>>` examples in the docstrings of public names run, and print what they show."""

import doctest
import inspect
from importlib import import_module

import pytest
import torch

import perceive_graph as pg

# Besides each of these modules' `__all__`, the names that the docs show.
DOCUMENTED = {
    "perceive_graph": [],
    "perceive_graph.conformance": ["attended_keys", "check_backend"],
    "perceive_graph.distributed": ["split_rows"],
    "perceive_graph.models": [],
    "perceive_graph.models.sharded": ["ShardedModel"],
    "perceive_graph.perceive": [],
    "perceive_graph.testing": ["spec_tests"],
}


def public_objects():
    for module_name, documented in DOCUMENTED.items():
        module = import_module(module_name)
        for name in *getattr(module, "__all__", []), *documented:
            value = getattr(module, name)
            yield name, value
            if inspect.isclass(value):
                for member in vars(value):
                    if not member.startswith("_") or member in ("__init__", "__call__"):
                        yield f"{name}.{member}", getattr(value, member)


DOCSTRINGS = {name: value.__doc__ or "" for name, value in public_objects()}


@pytest.mark.usefixtures("scratch_folder")
@pytest.mark.parametrize("name", [name for name, text in DOCSTRINGS.items() if ">>>" in text])
def test_the_example_runs(name):
    names = {"pg": pg, "torch": torch, "__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], names, name, None, 0)
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []
    failed, attempted = runner.run(example, out=report.append)
    assert not failed, "".join(report)
    assert attempted
