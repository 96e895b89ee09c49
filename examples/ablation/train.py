"""Trains `perceive_deliberate` and two ablations from scratch, and writes their table.

A picture holds four shapes, each in a random colour. The question names one shape, and the answer
is its colour. `blind.yaml` is proved to keep the picture from the answer, so it must stay at
chance. `unguided.yaml` keeps the question from the latents.

Run `python examples/ablation/train.py`. It needs the extra `examples` and downloads nothing.
"""

import time
from pathlib import Path
from typing import Annotated

import torch
import typer
from tqdm import trange
from transformers import LlamaConfig, LlamaForCausalLM, get_cosine_schedule_with_warmup

import perceive_graph as pg
from perceive_graph.models import MaskedModel

HERE = Path(__file__).parent
VARIANTS = ["perceive_deliberate", HERE / "unguided.yaml", HERE / "blind.yaml"]
PAIRS, WIDTH, LAYERS, BATCH = 2, 64, 4, 64

DRAWINGS = {
    "ring": "### #.# ###",
    "plus": ".#. ### .#.",
    "cross": "#.# .#. #.#",
    "tee": "### .#. .#.",
    "corner": "#.. #.. ###",
    "diamond": ".#. #.# .#.",
}
SHAPES = torch.tensor([[dot == "#" for dot in rows if dot != " "] for rows in DRAWINGS.values()])
COLOURS = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3)  # RGB, on a grey ground of 0
PATCHES, PIXELS, NOISE = 4, 3 * 3 * 3, 0.1
# A colour's token is its number. The shapes' tokens follow, and then two more.
FIRST_SHAPE = len(COLOURS)
IMAGE = FIRST_SHAPE + len(SHAPES)
IT_IS = IMAGE + 1


def scenes(count):
    """At most `count` scenes, no two alike, as [scenes, 2, patches]: the shapes and the colours."""
    shapes = torch.rand(count, len(SHAPES)).argsort()[:, :PATCHES]
    colours = torch.randint(len(COLOURS), (count, PATCHES))
    distinct = torch.stack([shapes, colours], dim=1).unique(dim=0)
    return distinct[torch.randperm(len(distinct))]


def questions(scenes):
    """Each scene's noisy pixels by patch, the token of one of its shapes, and that one's colour."""
    shapes, colours = scenes.unbind(dim=1)
    pixels = (SHAPES[shapes][..., None] * COLOURS[colours][..., None, :]).flatten(2)
    asked = torch.randint(PATCHES, (len(scenes), 1))
    noisy = pixels + NOISE * torch.randn_like(pixels)
    return noisy, FIRST_SHAPE + shapes.gather(1, asked), colours.gather(1, asked)


class Reader(torch.nn.Module):
    """A small Llama under a spec, with a two-layer encoder that makes a token of each patch."""

    def __init__(self, spec):
        super().__init__()
        config = LlamaConfig(
            vocab_size=IT_IS + 1,
            hidden_size=WIDTH,
            intermediate_size=WIDTH,
            num_hidden_layers=LAYERS,
            num_attention_heads=4,
            initializer_range=WIDTH**-0.5,
        )
        self.llm = MaskedModel(LlamaForCausalLM(config), spec, ["look", "think"], backend="dense")
        self.encoder = torch.nn.Sequential(
            torch.nn.Linear(PIXELS, 2 * WIDTH), torch.nn.ReLU(), torch.nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, pixels, shape):
        """The logits of the colour that follows "it is". They come from a row of the answer."""
        prompt, answer = torch.full(pixels.shape[:2], IMAGE), torch.full_like(shape, IT_IS)
        inputs = self.llm.collate(
            prompt=prompt, visual=prompt == IMAGE, question=shape, answer=answer
        )
        words = self.llm.model.get_input_embeddings()(inputs["input_ids"][:, PATCHES:])
        embeddings = torch.cat([self.encoder(pixels), words], dim=1)
        logits = self.llm(inputs_embeds=embeddings, batch=inputs["batch"]).logits
        return logits[:, -1, : len(COLOURS)]


def train(spec, seen, steps):
    model = Reader(spec).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 20, steps)
    for _ in (progress := trange(steps, desc=spec.name)):
        pixels, shape, colour = questions(seen[torch.randint(len(seen), (BATCH,))])
        loss = torch.nn.functional.cross_entropy(model(pixels, shape), colour[:, 0])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    return model.eval()


@torch.no_grad()
def accuracy(model, pixels, shape, colour):
    return (model(pixels, shape).argmax(dim=1) == colour[:, 0]).float().mean().item()


def main(
    steps: Annotated[int, typer.Option(min=1, help="For each variant.")] = 1_000,
    held_out: Annotated[int, typer.Option(min=2, max=20_000, help="Unseen scenes.")] = 4_000,
    output: Annotated[Path, typer.Option(help=".md, .csv, .tex or .txt")] = Path("ablation.md"),
    seed: int = 0,
):
    began = time.perf_counter()
    torch.manual_seed(seed)
    every_scene = scenes(50_000)
    seen, (pixels, shape, colour) = every_scene[held_out:], questions(every_scene[:held_out])
    specs = [pg.load(variant, pairs=PAIRS) for variant in VARIANTS]
    right, swapped = [], []
    for spec in specs:
        torch.manual_seed(seed)  # each variant gets the same first weights and the same batches
        model = train(spec, seen, steps)
        right.append(accuracy(model, pixels, shape, colour))
        swapped.append(accuracy(model, pixels.roll(1, dims=0), shape, colour))

    table = pg.table(
        specs,
        prompt=PATCHES,
        visual=1,
        question=1,
        answer=1,
        layers=[("answer", "image")],
        columns={"accuracy": right, "with another picture": swapped},
    )
    print(table.transposed())
    print(f"\n{held_out:,} held-out scenes, where chance is {1 / len(COLOURS)}")
    print(f"{time.perf_counter() - began:.0f} s in all, {time.process_time():.0f} s of CPU time")
    table.save(output)


if __name__ == "__main__":
    typer.run(main)
