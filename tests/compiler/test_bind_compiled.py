"""Host code gives the same results when a compiled function calls it."""

import torch

import perceive_graph as pg
from perceive_graph import perceive


def test_binding_and_masks_inside_a_compiled_function():
    spec, layout = pg.load("sliding_window", window=2), perceive.PerceiveDeliberateLayout(4, 4, 1)

    def results(lengths):
        valid = pg.from_lengths(lengths, padding="left")
        batch = spec.bind(text=valid)
        ids = pg.positions(batch)
        document = pg.documents(position_ids=ids % 2)
        labels = pg.label_tokens(spec, ids, valid=valid, document=document)
        return [
            pg.lower(spec.bind_tokens(*labels), "dense"),
            batch.where("text where pos > 0"),
            batch.columns("text where pos > 1"),
            pg.decode_mask(batch),
            pg.decode_positions(batch),
            perceive.build_perceive_deliberate_mask(layout, valid, valid),
            perceive.build_perceive_deliberate_positions(layout, ids.expand(3, 2, 4), valid, valid),
            perceive.build_answer_decode_mask(layout, valid, valid),
        ]

    lengths = torch.tensor([4, 3])
    found = torch.compile(results, backend="eager")(lengths)
    torch.testing.assert_close(found, results(lengths))
