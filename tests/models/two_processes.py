"""A step of training on chats, as each of two processes takes it.

`python -m tests.models.two_processes FOLDER RANK` saves each job's loss and parameters.
"""

import os

import torch
import torch.distributed as dist
import transformers as hf
import trl
from datasets import Dataset

from tests.models.tool_use import CHATS, RATE, masked, one_step, tokenizer
from tests.support.processes import run_as_rank
from tests.support.ranks import fsdp


def parameters(model):
    named = model.base.named_parameters()
    return {name: getattr(each, "full_tensor", each.detach)() for name, each in named}


def streamed(settings):
    """The first process collates for both, and accelerate joins, sends and splits the batches."""
    # As for any model, the batches that are joined must be equally wide.
    chats = [CHATS[0], CHATS[1], CHATS[2], CHATS[0]]
    model, rows = masked(), Dataset.from_dict({"messages": chats}).to_iterable_dataset()

    arguments = hf.TrainingArguments(**settings, remove_unused_columns=False)
    return hf.Trainer(model, arguments, model.collate, rows).train().training_loss, parameters(
        model
    )


def sft(settings):
    model, rows = masked(), Dataset.from_dict({"messages": CHATS})
    config = trl.SFTConfig(**settings)
    trainer = trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer())
    return trainer.train().training_loss, parameters(model)


def sharded(_):
    """FSDP2, with a batch from `collate` in one process and plain ids in the other."""
    model = fsdp(masked(), lambda model: model.get_decoder().layers)
    inputs = model.collate([CHATS[dist.get_rank()]])
    if dist.get_rank():
        del inputs["batch"]
    loss = model(**inputs).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    return loss.item(), parameters(model)


def main(folder):
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(dist.get_rank()))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2")
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    settings = one_step(folder) | {"per_device_train_batch_size": 2, "ddp_backend": "gloo"}
    return {job.__name__: job(settings) for job in (streamed, sft, sharded)}


if __name__ == "__main__":
    run_as_rank(main)
