"""Runs the paths on a range of seeds, and says how to repeat what fails."""

import random
import time
import zlib
from collections import Counter
from itertools import product

import pytest
import torch

import perceive_graph as pg
from perceive_graph.runtime.dispatch import choice
from tests.differential import thresholds
from tests.differential.cases import CASES_PER_SPEC, LONG, Case, rough_length
from tests.differential.paths import PATHS

FAILURES = Exception, pytest.fail.Exception
_CHEAP = 0.15  # as a share
_OVERFLOW = "may overflow 64 bits"

FORMS = {
    "nesting": lambda oracle: oracle.nesting > 1,
    "heads": lambda oracle: bool(oracle.heads),
    "facts": lambda oracle: any(oracle.facts.values()),
    "tree": lambda oracle: any("tree" in options for options in oracle.options.values()),
    "once": lambda oracle: oracle.once,
}


class Tally:
    def __init__(self):
        self.cases, self.seconds = Counter(), Counter()  # by path
        self.cases_by_form = Counter()  # by path and form
        self.features = Counter()


def run(seeds, tally, paths=PATHS, every_seed=False):
    """Each of the named paths takes its share of the seeds, or with `every_seed` all of them."""
    for seed in seeds:
        names = [name for name in paths if every_seed or _takes(name, seed)]
        case = Case(seed)
        settings = thresholds.drawn(random.Random(f"thresholds {seed}"))
        # The check before a path's first use would repeat for each new kind of call.
        settings.append((choice, "known_objection", lambda path, kind: None))
        name = "tile"  # which is the first to meet a fault in binding or lowering
        try:
            with thresholds.patched(settings):
                if not _lowers(case):
                    tally.features["refused for overflow"] += 1
                    continue
                tally.features.update(_features(case))
                for name in names:
                    _check(name, case, tally)
        except FAILURES as error:
            error.add_note(_account(name, case))
            raise


def _takes(name, seed):
    path = PATHS[name]
    if path.share >= _CHEAP and rough_length(seed) >= LONG:  # few, and the oracle's costliest
        return True
    number = seed // CASES_PER_SPEC if path.by_spec else seed
    return path.share == 1 or random.Random(f"share {name} {number}").random() < path.share


def _lowers(case):
    """Only a product with a huge attr may be refused, since it would not fit 64 bits."""
    try:
        for layer, head in product(case.oracle.layers or [None], case.oracle.heads or [None]):
            case.bound.layer(layer).head(head).visibility  # noqa: B018
    except pg.BindError as error:
        values = [abs(x) for item in case.items for token in item for x in token.fields.values()]
        if _OVERFLOW in str(error) and ".x * " in case.subject.text and max(values) > 2**58:
            return False
        raise
    return True


def _check(name, case, tally):
    began = time.process_time()
    seed = zlib.crc32(f"{name} {case.seed}".encode())
    torch.default_generator.manual_seed(seed)
    if PATHS[name].check(case, random.Random(seed)) is not False:
        tally.cases[name] += 1
        tally.cases_by_form.update((name, form) for form in _forms(case.oracle))
    tally.seconds[name] += time.process_time() - began


def _forms(oracle):
    return [form for form, has in FORMS.items() if has(oracle)]


def _features(case):
    lanes = case.cut.visibility.lanes
    tokens = [token for item in case.items for token in item]
    has = {
        "bind_tokens" if case.data.labelled else "bind": True,
        "8 items": case.size == 8,
        "over 256 tokens": case.length > 256,
        "no padding": case.valid.all(),
        "packing": any(token.document for token in tokens),
        "kinds of layer": case.kind is not None,
        "a single row": case.rows.shape[1] == 1,
        "fillers": (case.rows < 0).any() or (case.columns < 0).any(),
        "several words of key sets": len({id(lane.bits) for lane in lanes}) > 1,
        "values out of order": any(lane.bands for lane in lanes),
        "attrs past 32 bits": any(abs(x) >= 2**31 for t in tokens for x in t.fields.values()),
    }
    return {name: int(holds) for name, holds in has.items()}


def _account(name, case):
    return (
        f"\n'{name}' fails at seed {case.seed}, on {case.size} x {case.length} tokens with "
        f"{case.view} and the params {case.subject.params} of this spec:\n\n{case.subject.text}\n"
        f'To repeat it: python -m tests.differential {case.seed} --only "{name}"'
    )
