"""Redraws every picture in this folder, and the gallery: `python docs/images/draw.py`."""

from pathlib import Path

import perceive_graph as pg
from perceive_graph.compiler.language.inheritance import bundled
from perceive_graph.pictures.figure import draw

FOLDER = Path(__file__).parent

# Params and inputs for the specs whose default example would show little.
EXAMPLES = {
    "anchored_drafts": ({"block": 4}, ["context=12", "anchor=4,4,4,4,9,9,9,9"]),
    "attention_sinks": ({"window": 8, "sinks": 2}, []),
    "bidirectional_images": ({"window": 8}, []),
    "block_diffusion": ({"block": 3}, ["noisy=3"] * 4 + ["clean=3"] * 4),
    "chunked": ({"chunk": 8}, []),
    "draft_tree": (
        {},
        [
            "prefix=4",
            "node=7",
            "enter=0,8,1,5,9,11,2",
            "exit=7,13,4,6,10,12,3",
            "depth=0,0,1,1,1,1,2",
        ],
    ),
    "feature_pool": ({"hold_out": True}, ["feature=8", "held_out=0,1,0,0,1,1,0,0"]),
    "multi_camera": ({"window": 2}, ["task=3", *["state=1", "front=3", "wrist=2"] * 4]),
    "neighbourhood": ({"kernel": 3, "height": 6, "width": 6}, []),
    "perceive_dialogue": ({"pairs": 2}, []),
    "sliding_window": ({"window": 8}, []),
    "streaming_heads": ({"window": 8, "sinks": 2}, []),
}
GALLERY = """\
# Gallery

Every bundled spec, as `perceive-graph show NAME -o NAME.svg` draws it, some with smaller params
and inputs of their own. [Pictures](pictures.md) says how to read them.
`python docs/images/draw.py` writes this page.
"""


def pictures():
    for name in bundled():
        params, inputs = EXAMPLES.get(name, ({}, []))
        yield name, draw(pg.load(name, **params), *inputs)
    deliberate, long = pg.load("perceive_deliberate"), pg.load("perceive_deliberate", pairs=32)
    yield "look_think", draw(pg.load(FOLDER / "look_think.yaml"))
    yield "example_witness", draw(pg.load(FOLDER / "leaky.yaml"), witness="bottleneck")
    yield "example_diff", draw(pg.load("local_visual_chain"), against=deliberate)
    yield "example_variants", draw([deliberate, pg.load("local_visual_chain")])
    lengths = "prompt=100000", "visual=20:99000", "question=64", "answer=200"
    yield "example_long", draw(long, *lengths)
    yield "example_blocks", draw(pg.load("attention_sinks", window=1024), blocks=128)


def gallery():
    sections = (
        f"\n## {name}\n\n{pg.load(name).doc} ([source](../specs/{name}.yaml))\n\n"
        f"![The flow graph and mask of {name}](images/{name}.svg)\n"
        for name in bundled()
    )
    return GALLERY + "".join(sections)


if __name__ == "__main__":
    for name, picture in pictures():
        picture.save(FOLDER / f"{name}.svg")
    (FOLDER.parent / "gallery.md").write_text(gallery(), encoding="utf-8")
