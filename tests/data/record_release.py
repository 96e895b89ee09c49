"""Records a release's examples and saved files: `python record_release.py CHECKOUT FOLDER`.

Run it with that release installed, and its example plug-in too.
"""

import re
import subprocess
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import perceive_graph as pg
from perceive_graph.models import MaskedModel

SPEC = """\
layout: [image, text]
rules:
  - image sees image
  - text sees image
  - text sees text causally where key.pos % 3 == query.pos % 3
"""
BUILDS = {
    "dense": "-b dense",
    "additive": "-b dense --option dtype=bfloat16",
    "flex": "-b flex --option block_size=4,8",
    "triton": "-b triton --option block_size=4,8",
    "numpy": "-b numpy",
    "all": "-b dense -b flex -b triton -b numpy --option block_size=4,8",
    "pool": "-b pool",
    "attention": "-b attention",
}


def record_examples(checkout, folder):
    """Each page's blocks of code, without its prose."""
    folder.mkdir(exist_ok=True)
    for page in checkout / "README.md", *(checkout / "docs").glob("*.md"):
        text = page.read_text()
        if blocks := re.findall(r"(?ms)^```(?:python|sh|yaml)\n.*?^```\n", text):
            (folder / f"{page.stem}.txt").write_text("\n".join(blocks))


def record_masks(folder):
    (folder / "spec.yaml").write_text(SPEC)
    for name, options in BUILDS.items():
        command = f"-m perceive_graph build spec.yaml image=9,5 text=11,7 {options} -o {name}.pt"
        subprocess.run([sys.executable, *command.split()], cwd=folder, check=False)


def record_model(folder):
    torch.manual_seed(0)
    config = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 8, "initializer_range": 0.5}
    config |= {"num_hidden_layers": 3, "num_attention_heads": 2, "tie_word_embeddings": True}
    llm = LlamaForCausalLM(LlamaConfig(**config))
    model = MaskedModel(llm, pg.load("perceive_deliberate"), ["look", "think"]).eval()
    inputs = {"prompt": [[1, 2, 3]], "question": [[4, 5]], "answer": [[6, 7]]}
    logits = model(**model.collate(**inputs)).logits.detach()
    torch.save(model.latents.state_dict(), folder / "latents.pt")
    saved = {"config": config, "inputs": inputs, "logits": logits, "llm": llm.state_dict()}
    torch.save(saved | {"state_dict": model.state_dict()}, folder / "model.pt")


if __name__ == "__main__":
    checkout, folder = map(Path, sys.argv[1:])
    record_examples(checkout, folder / "examples")
    record_masks(folder)
    record_model(folder)
