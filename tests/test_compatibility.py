"""Programs that follow the docs of the last release still run, and its saved models still open.

tests/data/record_release.py recorded both. compiler/test_saving.py opens its saved masks.
"""

from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import perceive_graph as pg
from perceive_graph.models import MaskedModel
from tests.support.examples import PAGES, blocks, commands, named_files, run_command, run_python

RELEASED = Path(__file__).parent / "data" / "a200c76"

# One for each upgrade step in CHANGELOG.md that an example needs: its page, old text and new text.
UPGRADES = [
    ("attention", "call.causal, ", ""),
    ("attention", 'choice.path == "sdpa"', 'choice.path == "fused"'),
]


def upgraded(page):
    text = page.read_text()
    for name, old, new in UPGRADES:
        if name == page.stem:
            text = text.replace(old, new)
    return text


EXAMPLES = {page.stem: upgraded(page) for page in sorted((RELEASED / "examples").iterdir())}
TODAY = {page.stem: page.read_text() for page in PAGES}


def runs_in_todays_docs(name):
    """Whether today's page starts with the same program, which test_docs.py then runs."""
    old, new = EXAMPLES[name], TODAY.get(name, "")
    same_files = named_files(old).items() <= named_files(new).items()
    return same_files and "".join(blocks(new, "python")).startswith("".join(blocks(old, "python")))


# The README always runs, so that neither list is ever empty.
PROGRAMS = [
    name
    for name, text in EXAMPLES.items()
    if name == "README" or (blocks(text, "python") and not runs_in_todays_docs(name))
]
COMMANDS = [
    command
    for name, text in EXAMPLES.items()
    for command in commands(text)
    if name == "README" or command not in commands(TODAY.get(name, ""))
]


@pytest.mark.usefixtures("scratch_folder")
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_releases_python_examples_run(name):
    run_python(blocks(EXAMPLES[name], "python"), named_files(EXAMPLES[name]))


@pytest.mark.usefixtures("scratch_folder")
@pytest.mark.parametrize("command", COMMANDS)
def test_the_releases_commands_run(command):
    run_command(command)


def test_each_upgrade_applies_to_an_example():
    for name, old, _ in UPGRADES:
        assert old in (RELEASED / "examples" / f"{name}.txt").read_text()


@pytest.mark.parametrize("saved_as", ["latents", "state_dict"])
def test_a_model_that_the_release_saved_gives_the_same_logits(saved_as):
    saved = torch.load(RELEASED / "model.pt")
    llm = LlamaForCausalLM(LlamaConfig(**saved["config"]))
    model = MaskedModel(llm, pg.load("perceive_deliberate"), ["look", "think"]).eval()
    if saved_as == "latents":
        llm.load_state_dict(saved["llm"])
        model.latents.load_state_dict(torch.load(RELEASED / "latents.pt"))
    else:
        model.load_state_dict(saved["state_dict"])
    logits = model(**model.collate(**saved["inputs"])).logits
    torch.testing.assert_close(logits, saved["logits"], atol=1e-4, rtol=1e-4)
