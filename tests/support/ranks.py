"""Training steps that run on one process or on each of two, for tests to compare.

`python -m tests.support.ranks FOLDER RANK` runs all of them as one rank, and saves the results.
"""

import traceback
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import perceive_graph as pg
from perceive_graph.distributed import Shard
from tests.support.processes import run_as_rank

WIDTH = 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, batch, layer):
        q, k, v = self.qkv(x).unflatten(2, (4, -1)).transpose(1, 2).split([2, 1, 1], dim=1)
        if isinstance(batch, Shard):
            mixed = batch.attend(q, k, v, layer=layer)
        elif isinstance(batch, pg.Batch):
            mixed = pg.attend(q, k, v, batch, layer=layer)
        else:
            mask, valid = batch(layer)
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
            mixed = mixed * valid[:, None, :, None]
        return x + self.out(mixed.transpose(1, 2).flatten(2)).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.double()

    def forward(self, x, batch):
        for number, block in enumerate(self.blocks):
            x = block(x, batch, number)
        return x


def look_think(items=slice(None)):
    prompt = pg.from_lengths([20, 9, 14, 3], padding="left")[items]
    answer = pg.from_lengths([2, 6, 1, 4])[items]
    return pg.load("perceive_deliberate", pairs=2).bind(prompt=prompt, question=3, answer=answer)


def packed():
    document = pg.documents(cu_seqlens=[0, 17, 20, 41])
    return pg.load("chunked", chunk=4).bind_tokens(document * 0, document=document)


def nested_heads():
    spec = pg.loads("""
    layout: [{repeat: any, of: [image, {repeat: 2, of: [look: 1, think: 2]}]}]
    heads: [near, far]
    rules:
      - image[t] sees image[t]
      - look[t, i] sees image[t], think[t, i-1]
      - think[t, i] sees look[t, i] if near
      - think sees look, think causally if far
    """)
    return spec.bind(image=[pg.from_lengths([5, 2]), pg.from_lengths([3, 4])])


BATCHES = {
    "nested, with heads": nested_heads,
    "ragged": look_think,
    "packed layers": packed,
    "bands": lambda: pg.load("neighbourhood", kernel=3, height=5, width=5).bind(),
    "a rank without rows": lambda: pg.load("causal").bind(text=1),
}


def states(batch):
    random = torch.Generator().manual_seed(1)
    return torch.randn(*batch.shape, WIDTH, generator=random, dtype=torch.float64)


def gradients(model):
    named = ((name.removeprefix("module."), p.grad) for name, p in model.named_parameters())
    return {name: getattr(grad, "full_tensor", lambda g=grad: g)() for name, grad in named}


def trained(model, loss):
    """Two steps, so that the second's gradients also show the update from the first."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    return gradients(model)


def alone(name):
    """One process, with SDPA on the dense mask."""
    batch = BATCHES[name]()
    x, masks = states(batch), lambda layer: (pg.dense(batch, layer=layer, heads=2), batch.valid)
    return Model()(x, masks).detach(), trained(Model(), lambda m: m(x, masks).square().mean())


def fsdp(model, blocks, **options):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2,))
    for module in [*blocks(model), model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def wrapped(wrapper, model, blocks=lambda model: model.blocks):
    return DistributedDataParallel(model) if wrapper == "ddp" else fsdp(model, blocks)


def own_items():
    return slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)


def data_parallel(wrapper):
    x, batch = states(look_think())[own_items()], look_think(own_items())
    return trained(wrapped(wrapper, Model()), lambda model: model(x, batch).square().mean())


def context_parallel(wrapper, name):
    batch = BATCHES[name]()
    shard, x = Shard(batch), states(batch)
    rows, real = shard.take(x), shard.columns >= 0

    def loss(model):
        return model(rows, shard)[:, real].square().sum() * shard.ranks / x.numel()

    return shard.gather(Model()(rows, shard)).detach(), trained(wrapped(wrapper, Model()), loss)


def own_mask():
    shard = Shard(look_think())
    return shard.columns, pg.dense(shard.batch), pg.block_mask(shard.batch, 8).seq_lengths


def different_batches():
    return Shard(look_think(own_items()))


def different_tokens():
    model, inputs = pretrained("llama", sharded=True)
    return model(**inputs | {"input_ids": inputs["input_ids"] + dist.get_rank()})


def wrong_length():
    return Shard(look_think()).gather(states(look_think()))


def pretrained(kind, sharded=False, items=slice(None)):
    from perceive_graph.models import MaskedModel
    from perceive_graph.models.sharded import ShardedModel
    from tests.models.tiny import IMAGE, ids, padded, pictures, tiny

    spec = pg.load("perceive_deliberate", pairs=2)
    model = (ShardedModel if sharded else MaskedModel)(tiny(kind), spec, ["look", "think"]).train()
    if "vl" in kind:
        prompt = pictures()
        given = {"prompt": prompt, "visual": prompt["input_ids"] == IMAGE}
        return model, model.collate(**given, question=ids(2, 2), answer=ids(3, 1))
    prompt = {name: rows[items] for name, rows in padded(*[[0, 1, 1, 1], [1] * 4] * 2).items()}
    question, answer = ids(2, 3, 3, 1)[items], ids(4, 1, 2, 3)[items]
    return model, model.collate(prompt=prompt, question=question, answer=answer)


def pretrained_steps(kind, wrapper=None, sharded=False):
    items = own_items() if wrapper and not sharded else slice(None)
    model, inputs = pretrained(kind, sharded, items)
    if wrapper == "fsdp":
        model.gradient_checkpointing_enable()
    if wrapper:
        model = wrapped(wrapper, model, lambda model: model.model.get_decoder().layers)
    losses = []

    def loss(model):
        losses.append(model(**inputs).loss)
        return losses[-1]

    found = trained(model, loss)
    return losses[0].detach(), found


def mixed_precision(kind):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model, inputs = pretrained(kind, items=own_items())
    model = fsdp(model, lambda model: model.model.get_decoder().layers, mp_policy=policy)
    model(**inputs).loss.backward()
    return gradients(model)


JOBS = {
    **{(wrapper,): partial(data_parallel, wrapper) for wrapper in ("ddp", "fsdp")},
    **{("ddp", name): partial(context_parallel, "ddp", name) for name in BATCHES},
    ("fsdp", "ragged"): partial(context_parallel, "fsdp", "ragged"),
    ("own mask",): own_mask,
    ("different batches",): different_batches,
    ("different tokens",): different_tokens,
    ("wrong length",): wrong_length,
    **{
        (kind, wrapper, sharded): partial(pretrained_steps, kind, wrapper, sharded)
        for kind, wrapper, sharded in [
            ("llama", "ddp", False),
            ("llama", "fsdp", False),
            ("gemma3_text", "fsdp", True),
            ("qwen2.5-vl", "ddp", True),
            ("qwen3-vl", "ddp", True),
        ]
    },
    ("mixed precision",): partial(mixed_precision, "llama"),
}


def main(_):
    results = {}
    for name, job in JOBS.items():
        try:
            results[name] = job()
        except Exception:
            results[name] = traceback.format_exc()
    return results


if __name__ == "__main__":
    run_as_rank(main)
