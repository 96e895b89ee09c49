"""Tiny random models, inputs for them, and a reference that uses the oracle's dense mask."""

import torch
import transformers as hf

from tests.support.oracle import Oracle, Token

IMAGE, VISION_START, VOCABULARY = 60, 61, 64
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_VISION = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_VISION |= {"out_hidden_size": 32, "patch_size": 2, "temporal_patch_size": 1}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
_SPECIAL = {"image_token_id": IMAGE, "vision_start_token_id": VISION_START, "video_token_id": 62}
GEMMA_WINDOW = 5


def tiny(kind, **changes):
    torch.manual_seed(0)
    text = TEXT | changes
    if kind == "qwen2.5-vl":
        config = hf.Qwen2_5_VLConfig(
            text_config=text | {"rope_parameters": dict(_MROPE)},
            vision_config=_VISION | {"window_size": 8, "fullatt_block_indexes": [1]},
            **_SPECIAL,
        )
        return hf.Qwen2_5_VLForConditionalGeneration(config).eval()
    if kind == "qwen3-vl":
        config = hf.Qwen3VLConfig(
            text_config=text | {"rope_parameters": dict(_MROPE), "head_dim": 16},
            vision_config=_VISION
            | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
            **_SPECIAL,
        )
        return hf.Qwen3VLForConditionalGeneration(config).eval()
    if kind == "gemma3_text":
        layers = ["sliding_attention", "full_attention", "sliding_attention"]
        text = {"head_dim": 16, "sliding_window": GEMMA_WINDOW, "layer_types": layers} | text
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **text)).eval()


def ids(*lengths):
    return [torch.randint(1, 59, (length,)).tolist() for length in lengths]


def padded(*rows):
    """Rows of 0 and 1 as a tokenizer's output with that padding."""
    mask = torch.tensor(rows)
    return {"input_ids": torch.randint(1, 59, mask.shape) * mask, "attention_mask": mask}


def pictures():
    """A left-padded prompt for the Qwen models: a picture of 2 x 3 tokens, and one of 2 x 1."""
    prompt = padded([1] * 10, [0] * 4 + [1] * 6)
    prompt["input_ids"][0, 2:8] = prompt["input_ids"][1, 6:8] = IMAGE
    prompt["input_ids"][0, 1] = prompt["input_ids"][1, 5] = VISION_START
    return prompt | {
        "mm_token_type_ids": (prompt["input_ids"] == IMAGE).int(),
        "image_grid_thw": torch.tensor([[1, 4, 6], [1, 4, 2]]),
        "pixel_values": torch.randn(32, 12),
    }


def oracle_mask(spec, batch, layer=None, window=None, **params):
    """The additive mask that the oracle gives for the labels of a batch."""
    oracle, tokens = Oracle(spec, **params), batch.tokens
    names = list(oracle.options)
    masks = []
    for item, valid in enumerate(tokens.valid):
        segment, index, document = (
            each[item % len(each)] for each in (tokens.segment, tokens.index, tokens.document)
        )
        row = [
            Token(
                names[min(segment[at], len(names) - 1)],
                int(index[at]),
                bool(valid[at]),
                int(document[at]),
                {name: int(values[item, at]) for name, values in tokens.fields.items()},
            )
            for at in range(len(valid))
        ]
        mask = torch.tensor(oracle.mask(row, layer))
        if window:
            pos = torch.tensor(valid.cumsum() - valid)
            mask &= pos > pos[:, None] - window
        masks.append(mask)
    return torch.where(torch.stack(masks)[:, None], 0.0, torch.finfo(torch.float32).min)
