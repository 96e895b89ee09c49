"""Labelling chats with SmolLM2's template. The peer only applies the template."""

from functools import cache

import torch

from benchmarks.variants import VARIANTS
from benchmarks.workloads import Task, Workload
from benchmarks.workloads.models import llama

ITEMS, TOKENS_PER_MESSAGE = 8, 38


@cache
def _tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def _model(variant, length):
    from perceive_graph.models import MaskedModel

    return MaskedModel(llama(), VARIANTS[variant].spec(length), processor=_tokenizer())


def _chats(length):
    roles = ["user", "assistant"] * (length // TOKENS_PER_MESSAGE // 2)
    sentences = [f"The cat sat on mat {item}." for item in range(ITEMS)]
    return [[{"role": role, "content": each * 4} for role in roles] for each in sentences]


def _templated(chats):
    return _tokenizer().apply_chat_template(chats, return_tensors="pt", return_dict=True)


def from_ids(variant, length, options):
    labelling = _model(variant, length).masking.labelling
    inputs = _templated(_chats(length))
    return Task(lambda _: labelling.label(inputs["input_ids"], inputs["attention_mask"], None))


def collate(variant, length, options):
    def agree(chats, ours, theirs):
        torch.testing.assert_close(ours["input_ids"], theirs["input_ids"])

    peers = {"apply_chat_template": _templated}
    return Task(_model(variant, length).collate, [_chats(length)], peers, agree)


WORKLOADS = [
    Workload("model adapter", feature, task, (100, 1000), f"{ITEMS} x {{:,}}", ["tutor"])
    for feature, task in (("label a chat's ids", from_ids), ("collate chats", collate))
]
