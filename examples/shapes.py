"""Teaches SmolVLM to name the colour and the shape in a picture through LOOK/THINK latents.

The answer never sees the picture, so all that it knows of it has passed through THINK. With the
same weights under a spec that cuts the picture from the latents, accuracy must fall to chance.

Run `python examples/shapes.py`. It needs the extra `examples` and downloads the model.
"""

import itertools
import random
import time
from typing import Annotated

import peft
import torch
import typer
from PIL import Image, ImageDraw
from tqdm import tqdm
from transformers import AutoModelForImageTextToText, AutoProcessor, get_cosine_schedule_with_warmup

import perceive_graph as pg
from perceive_graph.models import MaskedModel

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIDE, IMAGE_TOKENS = 128, 4  # a sixteenth of the usual pixels, to suit a CPU
BATCH, PAIRS, LATENTS = 16, 1, ["look", "think"]
ANSWERS = {
    "colour": ["red", "green", "blue", "yellow"],
    "shape": ["circle", "square", "triangle", "cross"],
}
CHANCE = 1 / 4
BLIND = """
extends: local_visual_chain
drop: [latent sees image]
checks:
  blind: answer never reaches image
"""


def draw(colour, shape, rng):
    picture = Image.new("RGB", (SIDE, SIDE), (rng.randint(170, 240),) * 3)
    pen, radius = ImageDraw.Draw(picture), rng.randint(SIDE // 4, SIDE * 2 // 5)
    x, y = (rng.randint(radius, SIDE - radius) for _ in "xy")
    if shape == "circle":
        pen.circle((x, y), radius, colour)
    elif shape == "cross":
        pen.line((x - radius, y, x + radius, y), colour, radius // 2)
        pen.line((x, y - radius, x, y + radius), colour, radius // 2)
    else:
        corners = 4 if shape == "square" else 3
        pen.regular_polygon((x, y, radius), corners, rng.randint(-10, 10), colour)
    return picture


class Task:
    """Pictures pass the frozen vision tower once. An example is (features, topic, answer)."""

    def __init__(self, vlm, processor):
        self.vlm, self.processor, self.tokenizer = vlm, processor, processor.tokenizer
        self.prompt = self._process([Image.new("RGB", (SIDE, SIDE))])["input_ids"]

    def _process(self, pictures):
        size = {"longest_edge": SIDE}
        return self.processor(
            text=["<image>"] * len(pictures),
            images=[[picture] for picture in pictures],
            size=size,
            max_image_size=size,
            return_tensors="pt",
        )

    @torch.no_grad()
    def examples(self, rounds, rng, label):
        """Each round has one new picture of every colour and shape."""
        kinds, examples = list(itertools.product(*ANSWERS.values())), []
        for _ in tqdm(range(rounds), label):
            pixels = self._process([draw(*kind, rng) for kind in kinds])["pixel_values"]
            encoded = self.vlm.model.get_image_features(pixels, return_dict=True).pooler_output
            for features, kind in zip(encoded, kinds, strict=True):
                examples += [(features, *asked) for asked in zip(ANSWERS, kind, strict=True)]
        return examples

    def ids(self, texts):
        return self.tokenizer(texts, add_special_tokens=False)["input_ids"]

    def inputs(self, model, examples, answered):
        features, topics, answers = zip(*examples, strict=True)
        prompt, image = self.prompt.expand(len(examples), -1), self.vlm.config.image_token_id
        inputs = model.collate(
            prompt=prompt,
            visual=prompt == image,
            question=self.ids([f"Which {topic}?" for topic in topics]),
            answer=self.ids([f" {answer}" for answer in answers]) if answered else None,
        )
        ids = inputs.pop("input_ids")
        embeddings = self.vlm.get_input_embeddings()(ids)
        in_picture = (ids == image)[..., None]
        return inputs | {
            "inputs_embeds": embeddings.masked_scatter(in_picture, torch.cat(features))
        }

    def accuracy(self, model, examples, topic):
        """The share of questions on a topic where the right word is the likeliest of its four."""
        examples, words = [each for each in examples if each[1] == topic], ANSWERS[topic]
        choices = [token for (token,) in self.ids([f" {word}" for word in words])]
        right = 0
        for start in range(0, len(examples), BATCH):
            part = examples[start : start + BATCH]
            logits = model.start(**self.inputs(model, part, answered=False)).logits
            chosen = logits[:, choices].argmax(dim=1).tolist()
            right += sum(words[at] == each[2] for at, each in zip(chosen, part, strict=True))
        return right / len(examples)


def train(model, task, examples, steps, rng):
    adapters = [p for p in model.model.parameters() if p.requires_grad]
    groups = [{"params": adapters, "lr": 1e-3}, {"params": model.latents.parameters(), "lr": 1e-2}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 15, steps)
    model.train()
    for _ in (progress := tqdm(range(steps), "training")):
        inputs = task.inputs(model, rng.sample(examples, BATCH), answered=True)
        loss = model(**inputs, logits_to_keep=2).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    model.eval()


def main(
    steps: Annotated[int, typer.Option(min=1)] = 100,
    rounds: Annotated[int, typer.Option(min=1, help="Of 16 training pictures each.")] = 16,
    held_out: Annotated[int, typer.Option(min=1, help="Rounds of 16 unseen pictures.")] = 6,
    seed: int = 0,
):
    began, rng = time.perf_counter(), random.Random(seed)
    torch.manual_seed(seed)
    processor = AutoProcessor.from_pretrained(
        MODEL, image_seq_len=IMAGE_TOKENS, do_image_splitting=False
    )
    vlm = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    task = Task(vlm, processor)
    seen = task.examples(rounds, rng, "training pictures")
    unseen = task.examples(held_out, rng, "held-out pictures")

    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=r".*text_model.*\.[qkvo]_proj")
    adapted = peft.get_peft_model(vlm, lora).eval()
    model = MaskedModel(adapted, pg.load("local_visual_chain", pairs=PAIRS), LATENTS)
    blind = MaskedModel(adapted, pg.loads(BLIND, pairs=PAIRS), LATENTS)
    blind.latents = model.latents

    def report(label, model):
        scores = [f"{topic} {task.accuracy(model, unseen, topic):.1%}" for topic in ANSWERS]
        print(f"{label}: {', '.join(scores)}", flush=True)

    print(f"Accuracy on {len(unseen) // 2} held-out pictures, where chance is {CHANCE:.0%}")
    report("before training", model)
    train(model, task, seen, steps, rng)
    report("after training", model)
    verdict = blind.spec.check()["blind"].verdict
    report(f"picture cut from the latents ('answer never reaches image' is {verdict})", blind)
    print(f"{time.perf_counter() - began:.0f} s in all, {time.process_time():.0f} s of CPU time")


if __name__ == "__main__":
    typer.run(main)
