"""Compares every architecture of the installed transformers with itself under a spec.

`python -m tests.models.sweep` prints a line for each, and then the table of docs/architectures.md.
"""

import argparse
import json
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers as hf

import perceive_graph as pg
from perceive_graph.models import MaskedModel
from tests.models.architectures import FAMILIES, ORDINARY, build

CAUSAL, FULL = pg.load("causal"), pg.loads("layout: [text]\nrules: [text sees text]")
LENGTHS = 13, 7, 10
ORDER = "FAULT", "refused", "equal", "not built"
REASONS = {
    "bypasses": "recurrent, convolution, linear or sparse attention layers",
    "other than attention": "tokens mix outside attention",
    "cross-attention": "cross-attention",
    "AttentionInterface": "attention outside `AttentionInterface`",
    "no position_ids": "takes no position ids",
    "called attention": "not one attention in each layer",
    "mask itself": "makes a mask of its own",
    "mask of its own": "makes a mask of its own",
    "not its own": "differs in the trial",
}


def assert_same(found, expected, what):
    error = (found - expected).nan_to_num().abs().max().item()
    scale = max(1.0, expected.nan_to_num(0, 0, 0).abs().max().item()) if what != "loss" else 1.0
    assert found.isnan().equal(expected.isnan()), f"{what}: NaN"
    assert error < 3e-4 * min(scale, 100), f"{what}: an error of {error:.2g}"


def padded(rows, side, pad):
    pad_rows = torch.nn.utils.rnn.pad_sequence
    ids = pad_rows(rows, batch_first=True, padding_value=pad, padding_side=side)
    mask = pad_rows([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side)
    return {"input_ids": ids, "attention_mask": mask}


def own_results(model, rows):
    """Each row's logits when run alone, and whether the model is causal."""
    alone = [model(input_ids=row[None], use_cache=False).logits[0] for row in rows]
    changed = torch.cat([rows[0][:-1], rows[0][-1:] + 1])
    other = model(input_ids=changed[None], use_cache=False).logits[0]
    return alone, bool((other[:-1] - alone[0][:-1]).nan_to_num().abs().max() < 1e-5)


def compare_logits(model, masked, rows, alone):
    pad = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    for side in "left", "right":
        inputs = padded(rows, side, pad)
        logits = masked(**inputs).logits[inputs["attention_mask"].bool()]
        assert_same(logits, torch.cat(alone), f"{side} padding")
    positions = torch.cat([torch.arange(len(row)) for row in rows])
    logits = masked(torch.cat(rows)[None], position_ids=positions[None]).logits[0]
    assert_same(logits, torch.cat(alone), "packing")
    labels = inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)
    try:
        loss = model(**inputs, labels=labels, use_cache=False).loss
    except Exception:  # then there is nothing to compare with
        return
    if loss is not None:
        assert_same(masked(**inputs, labels=labels).loss, loss, "loss")


def compare_generation(model, masked, rows):
    """Each step of a ragged batch, against the model's own pass over that item alone."""
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "num_beams": 1}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    found = masked.generate(**padded(rows, "left", 0), **options)
    for item, row in enumerate(rows):
        logits = torch.stack(found.logits)[:, item]
        whole = torch.cat([row, found.sequences[item, -4:-1]])
        expected = model(input_ids=whole[None], use_cache=False).logits[0, -4:]
        assert_same(logits, expected, "generation")


def compare_picture(model, masked):
    """For models that take plain pixels, and under whose own mask a picture is causal."""
    config = model.config
    try:
        size = config.vision_config.image_size
        pixels = torch.randn(1, 3, size, size)
        features = model.get_image_features(pixels, return_dict=True).pooler_output
        count = features[0].numel() // config.get_text_config().hidden_size
        ids = torch.tensor([[11, *[config.image_token_id] * count, 12, 13]])
        inputs = {"input_ids": ids, "pixel_values": pixels, "use_cache": False}
        expected = model(**inputs).logits
    except Exception:  # it needs inputs of its own
        return False
    assert_same(masked(**inputs).logits, expected, "a picture")
    return True


@torch.no_grad()
def outcome(family, kind, small_windows):
    """One of "equal", "refused", "not built" or "FAULT" with a detail, or None for no window."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(ORDINARY[0], ORDINARY[-1], (n,), generator=generator) for n in LENGTHS]
    try:
        model = build(family, kind, small_windows)
    except Exception as error:
        return "not built", f"{type(error).__name__}: {error}"
    if model is None:
        return None
    try:
        alone, is_causal = own_results(model, rows)
    except Exception as error:
        alone, is_causal, failure = None, True, f"{type(error).__name__}: {error}"
    try:
        masked = MaskedModel(model, CAUSAL if is_causal else FULL)
        if alone is None:
            return "not built", failure
        compare_logits(model, masked, rows, alone)
        if is_causal and model.can_generate():
            compare_generation(model, masked, rows)
        has_picture = family == "image-text" and is_causal and compare_picture(model, masked)
    except pg.BindError as error:
        if alone is None and "on text alone" in str(error):
            return "not built", failure
        return "refused", str(error)
    except Exception as error:
        return "FAULT", f"{type(error).__name__}: {error}"
    return "equal", "with a picture" if has_picture else ""


def table(results):
    """Markdown: the model types by outcome. One that is refused with any window counts as that."""
    worst = {}
    for (_, kind, _), result in results.items():
        if result and (kind not in worst or ORDER.index(result[0]) < ORDER.index(worst[kind][0])):
            worst[kind] = result
    groups = defaultdict(list)
    for kind, (word, detail) in sorted(worst.items()):
        reason = next((text for key, text in REASONS.items() if key in detail), "other")
        groups[ORDER.index(word), f"{word}: {reason}" if word == "refused" else word].append(kind)
    lines = ["| outcome | count | model types |", "| --- | --- | --- |"]
    for (_, title), kinds in sorted(groups.items()):
        lines.append(f"| {title} | {len(kinds)} | {', '.join(kinds)} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types; all by default")
    parser.add_argument("--log", type=Path, help="keeps the results, and skips those that it has")
    arguments = parser.parse_args()
    hf.logging.set_verbosity(50)
    warnings.simplefilter("ignore")
    log = arguments.log
    lines = log.read_text().splitlines() if log and log.exists() else []
    results = {tuple(line[:3]): line[3] for line in map(json.loads, lines)}
    for family, kinds in FAMILIES.items():
        for kind in kinds:
            for small in False, True:
                if (family, kind, small) in results or kind not in (arguments.kinds or kinds):
                    continue
                result = results[family, kind, small] = outcome(family, kind, small)
                if log:
                    with log.open("a") as file:
                        print(json.dumps([family, kind, small, result]), file=file)
                if result:
                    print(family, kind, "small windows" if small else "", *result, flush=True)
    print(table(results))
    sys.exit(any(result and result[0] == "FAULT" for result in results.values()))


if __name__ == "__main__":
    main()
