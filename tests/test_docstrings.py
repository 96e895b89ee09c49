"""Public names explain their arguments, and have `>>>` examples that print what they show."""

import doctest
import inspect
import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
API = ROOT / "docs" / "api.md"  # It is made from the docstrings, so it makes no name public.
WRITER = runpy.run_path(str(API.with_name("write_api.py")))
PAGES = [page for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if page != API]
DOCS = "".join(page.read_text("utf-8") for page in PAGES)
WITH_ALL = ["perceive_graph", "perceive_graph.models", "perceive_graph.perceive"]
WITH_ALL += ["perceive_graph.plugins"]
# The docs call methods of these, though no program imports them.
RETURNED = {
    "perceive_graph.ablations.formats": "Table",
    "perceive_graph.pictures.canvas": "Picture",
    "perceive_graph.runtime.dispatch.choice": "Attention",
}


def public_names():
    for module in WITH_ALL:
        yield from ((module, name) for name in import_module(module).__all__)
    for module, names in re.findall(r"^from (perceive_graph\.\S+) import (.+)", DOCS, re.M):
        yield from ((module, name) for name in re.findall(r"\w+", names.partition("#")[0]))
    yield from RETURNED.items()


def is_ours(value):
    can_be_called = inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))
    return can_be_called and value.__module__.startswith("perceive_graph")


def public_objects():
    """Each name with its value, and whether it must have an example."""
    for module, name in public_names():
        value = getattr(import_module(module), name)
        if not is_ours(value):  # a type alias, or a module of constants
            continue
        yield name, value, True
        for member in vars(value) if inspect.isclass(value) else ():
            if not member.startswith("_") or member in ("__init__", "__call__"):
                own = getattr(value, member)
                is_shown = is_ours(own) and re.search(rf"[.`]{member}\(|`{member}`", DOCS)
                yield f"{name}.{member}", own, bool(is_shown)


DOCSTRINGS = {name: value.__doc__ or "" for name, value, _ in public_objects()}
REQUIRED = {name: value for name, value, is_required in public_objects() if is_required}


def test_the_docs_lead_to_functions_classes_and_methods():
    assert {"load", "BindError", "attended_keys", "ShardedModel.shard", "Picture.save"} <= {
        *REQUIRED
    }


def test_the_api_page_is_current():
    assert API.read_text("utf-8") == WRITER["page"](), "run `python docs/write_api.py`"


def test_the_api_page_has_each_public_name():
    headings = re.findall(r"^#+ `(\S+)`$", API.read_text("utf-8"), re.M)
    assert not REQUIRED.keys() - set(headings), "add it to SECTIONS in docs/write_api.py"


@pytest.mark.parametrize("name", REQUIRED)
def test_there_is_an_example_and_each_argument_is_named(name):
    prose, prompt, _ = DOCSTRINGS[name].partition(">>>")
    assert prompt, f"{name} has no example"
    if not inspect.isclass(REQUIRED[name]):
        arguments = inspect.signature(REQUIRED[name]).parameters.keys() - {"self"}
        assert not arguments - set(re.findall(r"\w+", prose))


@pytest.mark.usefixtures("scratch_folder")
@pytest.mark.parametrize("name", [name for name, text in DOCSTRINGS.items() if ">>>" in text])
def test_the_example_runs(name):
    names = {"__name__": "__main__"}
    exec(WRITER["SETUP"], names)
    example = doctest.DocTestParser().get_doctest(DOCSTRINGS[name], names, name, None, 0)
    runner = doctest.DocTestRunner(
        verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    report = []
    failed, attempted = runner.run(example, out=report.append)
    assert not failed, "".join(report)
    assert attempted
