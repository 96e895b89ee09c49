"""Tags and ids in nested lists, and the numbers of layers and heads."""

import pytest
import torch

import perceive_graph as pg

SPEC = pg.loads("""
layout: [{repeat: any, of: [question, {repeat: any, of: [call: {tags: [t], positions: given}]}]}]
layers: [early, late]
heads: [far, near]
""")
LENGTHS = {"question": 1, "call": [[1], [1, 1]]}
NO, YES = torch.tensor([[0]]), torch.tensor([[1]])


@pytest.mark.parametrize("lists", [[NO, YES, NO], [[NO], [YES, NO]]])
def test_lists_may_be_flat_or_nest_as_the_spans_do(lists):
    batch = SPEC.bind(**LENGTHS, t=lists)
    assert batch.columns("call.t").tolist() == [[3]]
    assert pg.positions(batch, call=lists).tolist() == [[0, 0, 1, 1, 0]]


def test_an_entry_never_moves_to_another_round():
    lists = [[NO, YES], [NO]]
    with pytest.raises(pg.BindError, match=r"'t\[0\]\[1\]' would go to .* \[1, 0\]"):
        SPEC.bind(**LENGTHS, t=lists)
    with pytest.raises(pg.BindError, match=r"'call\[0\]\[1\]' would go to .* \[1, 0\]"):
        pg.positions(SPEC.bind(**LENGTHS), call=lists)


@pytest.mark.parametrize(("what", "kind"), [("layer", "late"), ("head", "near")])
def test_a_layer_or_head_goes_by_an_integer(what, kind):
    narrow = getattr(SPEC.bind(**LENGTHS), what)
    assert narrow(torch.tensor(3)) is narrow(kind)
    with pytest.raises(pg.BindError, match=f"give a {what} by its number or kind, not as 1.0"):
        narrow(1.0)
    with pytest.raises(pg.BindError, match=f"there is no {what} -1"):
        narrow(-1)
