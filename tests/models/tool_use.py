"""A tiny chat model under `tool_chat`, and a plain one with a dense mask written out by hand."""

from functools import cache

import torch

import perceive_graph as pg
from perceive_graph.models import MaskedModel
from tests.models.chats import chat, tokenizer_for
from tests.models.tiny import tiny

RATE = 0.5
PROMPTS = [
    chat(
        ("system", "Be"),
        ("user", question),
        ("assistant", "c"),
        ("tool", result),
        ("assistant", "r"),
        ("user", "And?"),
    )
    for question, result in [("the cat", "  sat on a mat"), ("a", "xyz"), ("b?", "q"), ("c", "the")]
]
REPLIES = [chat(("assistant", text)) for text in ("the mat", "no", "a cat sat", "on")]
CHATS = [prompt + reply for prompt, reply in zip(PROMPTS, REPLIES, strict=True)]


@cache
def spec():
    return pg.load("tool_chat")


def tokenizer():
    return tokenizer_for("smollm2")


def plain():
    own = tokenizer()
    special = {"eos_token_id": own.eos_token_id, "pad_token_id": own.pad_token_id}
    model = tiny("llama", vocab_size=len(own), num_hidden_layers=2, **special)
    with torch.no_grad():
        model.lm_head.weight[own.all_special_ids] = 0  # so that no greedy reply ends early
    return model


def masked(model=None):
    return MaskedModel(model or plain(), spec(), processor=tokenizer())


def ids_of(messages, **options):
    return tokenizer().apply_chat_template(messages, **options)["input_ids"]


def dense_mask(ids):
    """Causal, but a later turn sees neither a tool's result nor its opener."""
    own = tokenizer()
    turn, in_tool, turns, hidden = 0, False, [], []
    for at, token in enumerate(ids):
        ahead = own.decode(ids[at : at + 6])
        turn += ahead.startswith("<|im_start|>user\n")
        in_tool = ahead.startswith("<|im_start|>tool\n") or (in_tool and token != own.eos_token_id)
        turns.append(turn)
        hidden.append(in_tool)
    turns, hidden = torch.tensor(turns), torch.tensor(hidden)
    return ~(hidden & (turns < turns[:, None])) & torch.ones(len(ids), len(ids)).tril().bool()


def logits_of(model, ids):
    return model(torch.tensor([ids]), attention_mask=dense_mask(ids)[None, None]).logits[0]


def log_probs(model, ids):
    """Of each token but the first, with the dense mask. A causal mask would give others."""
    logits = logits_of(model, ids)
    assert not logits.allclose(model(torch.tensor([ids])).logits[0], atol=0.05)
    return logits[:-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def greedy(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(logits_of(model, ids)[-1].argmax()))
    return ids[-count:]


def reply_log_probs(model, messages):
    """Of each assistant's content and its end token."""
    ids, picked = ids_of(messages), []
    for number, message in enumerate(messages):
        if message["role"] == "assistant":
            start = len(ids_of(messages[:number], add_generation_prompt=True))
            picked += range(start - 1, len(ids_of(messages[: number + 1])) - 2)
    return log_probs(model, ids)[picked]


def one_step(folder):
    """The arguments of a trainer."""
    return {
        "output_dir": str(folder),
        "max_steps": 1,
        "per_device_train_batch_size": 4,
        "optim": "sgd",
        "learning_rate": RATE,
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    }


def after_a_step(model, loss):
    """The parameters after one step of SGD."""
    loss.backward()
    return {name: (each - RATE * each.grad).detach() for name, each in model.named_parameters()}
