"""Writes api.md from the docstrings of the public names: `python docs/write_api.py`."""

import inspect
import re
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name

PAGE = Path(__file__).with_name("api.md")

SETUP = """\
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import perceive_graph as pg
from perceive_graph.models import MaskedModel

llm = LlamaForCausalLM(LlamaConfig(vocab_size=16, hidden_size=64, num_hidden_layers=1))
"""

INTRODUCTION = f"""\
# API reference

Look up a function's arguments here. In a shape, `B` counts the items of a batch, `H` the heads and
`L` the tokens, and `D` is the size of a head. The examples assume these names:

```python
{SETUP}```

`python docs/write_api.py` writes this page from the docstrings, so make changes there."""

# For each section, the names that it takes from each module of the package.
SECTIONS = {
    "Specs and checks": {"": "load loads Spec Report diff audit probe SpecError"},
    "Binding": {"": "Batch from_lengths documents label_tokens positions BindError"},
    "Masks": {"": "dense block_mask sparsity_map lower backend_names save_masks load_masks"},
    "Running attention": {
        "": "attend",
        "runtime.dispatch.choice": "Attention",
        "backends.triton.attention": "attention block_sizes",
    },
    "Hugging Face models": {"models": "MaskedModel Decoding shift_labels"},
    "Decoding with your own model": {"": "KeyCache live_keys decode_mask decode_positions"},
    "Several devices": {"": "Shard", "distributed": "split_rows", "models.sharded": "ShardedModel"},
    "Pictures and tables": {
        "": "draw dot mermaid table",
        "pictures.canvas": "Picture",
        "ablations.formats": "Table",
    },
    "Generated code and tests": {"": "write_module", "testing": "spec_tests"},
    "Plug-ins": {
        "": "Visibility Lane",
        "plugins": "Band Scores attention_path chunks ranges",
        "conformance": "check_backend check_attention attended_keys",
    },
    "LOOK and THINK": {
        "perceive": "PerceiveDeliberateLayout build_perceive_deliberate_mask "
        "build_perceive_deliberate_positions build_answer_decode_mask"
    },
}


def entries(modules):
    """Each name, with the path by which a program reaches it, and its value."""
    for module, names in modules.items():
        for name in names.split():
            if module:
                path = f"perceive_graph.{module}.{name}"
                yield name, path, resolve_name(f"perceive_graph.{module}:{name}")
            else:
                yield name, f"pg.{name}", resolve_name(f"perceive_graph:{name}")


def signature(path, value):
    """The call without annotations, which print differently in each version of Python."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    text = str(inspect.Signature(parameters))
    text = re.sub(r"<function .*? at 0x\w+>", "...", text)  # The address differs in each run.
    return f"`{path}{text}`"


def arguments(section):
    """The lines under `Args:` as a list. A line that is indented further continues an argument."""
    for line in re.sub(r"\n {8,}", " ", section).splitlines()[1:]:
        names, meaning = line.strip().split(": ", 1)
        quoted = ", ".join(f"`{name}`" for name in names.split(", "))
        yield f"- {quoted}: {meaning}"


def paragraphs(value):
    prose, prompt, example = inspect.cleandoc(value.__doc__).partition(">>>")
    for paragraph in prose.strip().split("\n\n"):
        yield "\n".join(arguments(paragraph)) if paragraph.startswith("Args:") else paragraph
    yield f"```pycon\n{prompt}{example}\n```"


def members(name, cls):
    """A class's properties that have a docstring, and its methods that have an example."""
    own = {member: getattr(cls, member) for member in vars(cls) if not member.startswith("_")}
    properties = [
        f"- `{member}`: {inspect.getdoc(value).splitlines()[0]}"
        for member, value in own.items()
        if isinstance(value, property | cached_property) and value.__doc__
    ]
    if properties:
        yield "Properties:"
        yield "\n".join(properties)
    for member, value in own.items():
        if inspect.isroutine(value) and ">>>" in (value.__doc__ or ""):
            yield f"#### `{name}.{member}`"
            yield signature(f"{name}.{member}", value)
            yield from paragraphs(value)


def entry(name, path, value):
    yield f"### `{name}`"
    # A class that explains no arguments is one that programs receive and do not call.
    if inspect.isclass(value) and "Args:" not in value.__doc__ and not issubclass(value, tuple):
        yield f"`class {path}`"
    else:
        yield signature(path, value)
    yield from paragraphs(value)
    if inspect.isclass(value):
        yield from members(name, value)


def page():
    contents, body = ["| topic | names |", "| --- | --- |"], []
    for title, modules in SECTIONS.items():
        links = []
        body.append(f"## {title}")
        for name, path, value in entries(modules):
            links.append(f"[`{name}`](#{anchor(name, body)})")
            body.extend(entry(name, path, value))
        contents.append(f"| {title} | {', '.join(links)} |")
    return "\n\n".join([INTRODUCTION, "\n".join(contents), *body]) + "\n"


def anchor(name, earlier):
    """GitHub numbers a heading that differs from an earlier one only in case."""
    repeats = sum(text.lower() == f"### `{name.lower()}`" for text in earlier)
    return f"{name.lower()}-{repeats}" if repeats else name.lower()


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
