"""A small tokenizer for any chat template, and labels that are worked out from the contents."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import perceive_graph as pg

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
_CONTROL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>"
    r"|<(?:start|end)_of_\w+>|</?(?:think|tool_response)>"
)
_CORPUS = "system user assistant tool model User: Assistant: \n\n\n    the cat sat\n  on a mat.\n\n"
FREE = pg.loads("""
layout: [mix: [system, user, tool, assistant: {generated: true}]]
rules: [all sees all causally]
""")
WITH_HEADERS = pg.loads("""
layout: [mix: [system, user, tool, header, assistant: {generated: true}]]
rules: [all sees all causally]
""")


@cache
def _trained():
    """Byte-level, with merges of whitespace, so that a content can run into its header."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator([_CORPUS], trainer)
    return bpe.to_str()


def tokenizer_for(name, *more_controls, eos=None):
    template = (TEMPLATES / f"{name}.jinja").read_text()
    controls = {*_CONTROL.findall(template), *more_controls}
    usual = "<|return|>", "<|eot_id|>", "<|im_end|>"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained()),
        bos_token="<bos>",
        eos_token=eos or next((each for each in usual if each in controls), "<eos>"),
        pad_token="<pad>",
        chat_template=template,
    )
    tokenizer.add_tokens(sorted(controls), special_tokens=True)
    return tokenizer


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def call(name="look_up", **arguments):
    function = {"name": name, "arguments": arguments}
    calls = [{"id": "123456789", "type": "function", "function": function}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def contents(tokenizer, messages, **options):
    """The ids, and the role and tokens of each content that stands in the rendered text."""
    text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    found = []
    for message in messages:
        content = message["content"]
        content = content if isinstance(content, str) else content[0]["text"]
        if trims(tokenizer, messages, message, text, options):
            content = content.strip()
        if content and text.count(content) == 1:
            start, stop = text.index(content), text.index(content) + len(content)
            offsets = enumerate(encoded["offset_mapping"])
            found.append((message["role"], [n for n, (a, b) in offsets if a < stop and b > start]))
    return encoded["input_ids"], found


def trims(tokenizer, messages, message, text, options):
    content = message["content"]
    if not isinstance(content, str):
        return content[0]["text"] not in text
    other = [each | {"content": content.strip()} if each is message else each for each in messages]
    return (
        content not in text
        or tokenizer.apply_chat_template(other, tokenize=False, **options) == text
    )


def spans_of(batch, item=0):
    """The segment and indices of each of an item's valid tokens."""
    tokens, names = batch.tokens, list(batch.instance.segments)
    row = item % len(tokens.segment)
    return [
        (names[tokens.segment[row, at]], *tokens.indices[:, row, at].tolist())
        for at in tokens.valid[item].nonzero()[0]
    ]


def labelled(labelling, ids):
    ids = torch.tensor([ids])
    return spans_of(labelling.label(ids, torch.ones_like(ids, dtype=torch.bool), None).batch)
