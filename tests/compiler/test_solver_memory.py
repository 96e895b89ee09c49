"""Each solver holds megabytes in z3, of which Python's search for cycles knows nothing."""

import gc

import perceive_graph as pg
from perceive_graph.compiler.solver.solver import Solver


def solvers():
    return sum(type(each) is Solver for each in gc.get_objects())


def test_a_check_frees_its_solvers_at_once():
    gc.collect()
    gc.disable()
    try:
        before = solvers()
        assert pg.load("perceive_dialogue").check().ok
        assert solvers() == before
    finally:
        gc.enable()
