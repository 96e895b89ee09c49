"""Operators have names for the whole process, so each generated module takes a namespace."""

from itertools import count

import torch


def _claim_namespace() -> str:
    names = (f"perceive_graph_generated_{number}" for number in count())
    name = next(each for each in names if each not in vars(torch.ops))
    getattr(torch.ops, name)  # which creates it
    return name


OPERATORS = _claim_namespace()
