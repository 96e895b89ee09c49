"""Records what the hand-written LOOK/THINK module returns: `python record_perceive.py MODULE.py`.

perceive.npz holds each scene's inputs, and its outputs under every combination of flags.
"""

import itertools
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

RECORD = Path(__file__).with_name("perceive.npz")
SCENES = [(1, 1, 1, 0), (1, 1, 1, 1), (5, 3, 2, 0), (7, 4, 3, 5), (12, 5, 5, 3)]
VARIANTS = ["local_visual_chain", "transition_conditioned", "final_pair_only"]
SWITCHES = ["disable_chain_links", "disable_late_visual"]
INPUTS = ["prompt", "question", "answer", "visual", "ids"]


def combinations(names):
    for values in itertools.product([False, True], repeat=len(names)):
        yield dict(zip(names, values, strict=True))


def draw(sizes, rng):
    """Four items: a full one, two with padding anywhere, and one that is all padding."""
    kept = np.array([[1], [0.7], [0.4], [0]])
    prompt, question, _, answer = (rng.random((4, size)) < kept for size in sizes)
    visual = prompt & (rng.random(prompt.shape) < 0.6)
    ids = rng.integers(-3, 20, (3, *prompt.shape))
    return dict(zip(INPUTS, [prompt, question, answer, visual, ids], strict=True))


def outputs(module, sizes, inputs):
    prompt, question, answer, visual, ids = (torch.from_numpy(inputs[name]) for name in INPUTS)
    layout = module.PerceiveDeliberateLayout(*sizes)
    masks = [
        module.build_perceive_deliberate_mask(
            layout,
            prompt,
            question,
            answer,
            multimodal_visual_mask=visual,
            question_visible_through_pair=through,
            **flags,
        )
        for flags in combinations(VARIANTS + SWITCHES)
        for through in range(1, layout.num_pairs + 1)
    ]
    found = {
        "masks": torch.stack(masks),
        "positions": module.build_perceive_deliberate_positions(
            layout, ids, prompt, question, answer
        ),
    }
    for step in range(layout.answer_input_length + 1):
        rows = [
            module.build_answer_decode_mask(layout, question, answer[:, :step], **flags)
            for flags in combinations(VARIANTS)
        ]
        found[f"step{step}"] = torch.stack(rows)
    return {name: tensor.numpy() for name, tensor in found.items()}


if __name__ == "__main__":
    reference = SimpleNamespace(**runpy.run_path(sys.argv[1]))
    arrays = {}
    for scene, sizes in enumerate(SCENES):
        inputs = draw(sizes, np.random.default_rng(scene))
        recorded = inputs | outputs(reference, sizes, inputs)
        arrays |= {f"{scene}.{name}": array for name, array in recorded.items()}
    np.savez_compressed(RECORD, **arrays)
