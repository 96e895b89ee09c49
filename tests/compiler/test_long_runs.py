"""Ctrl-C stops the solver, and a long verb shows that it is at work."""

import os
import pty
import subprocess
import sys

import pytest

# With no limit on its steps z3 never settles this, so only an interrupt ends the child.
ENDLESS = """
import os, signal, threading, time
import perceive_graph as pg
from perceive_graph.compiler.solver import solver

signal.signal(signal.SIGINT, signal.default_int_handler)
solver._PRELUDE = solver._PRELUDE.replace(str(solver._STEPS_PER_QUESTION), "0")
spec = pg.loads('''
layout: [a]
rules: [a sees a where key.pos * key.pos == 2 * query.pos * query.pos]
checks: {one: a never sees a, two: a never sees later a}''')
for call in spec.check, spec.graph, lambda: spec.explain("a", "a"), spec.check:
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        print(call())
    except KeyboardInterrupt:
        while threading.active_count() > 1:
            time.sleep(0.01)
        print("stopped")
"""
SLOW_VERB = """
import time
from perceive_graph.cli import common, progress

progress.QUIET_SECONDS = 0
common.refusing(lambda: time.sleep(0.8) or common.say("[b]done"))()
"""


def test_ctrl_c_stops_every_worker_and_leaves_no_verdict():
    child = subprocess.run([sys.executable, "-c", ENDLESS], capture_output=True, timeout=60)
    assert (child.stdout.split(), child.stderr) == ([b"stopped"] * 4, b"")


@pytest.mark.parametrize("on_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(on_terminal):
    reader, writer = pty.openpty() if on_terminal else os.pipe()
    child = subprocess.run(
        [sys.executable, "-c", SLOW_VERB],
        stdout=subprocess.PIPE,
        stderr=writer,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(writer)
    shown = os.read(reader, 65536)
    os.close(reader)
    assert child.stdout == b"[b]done\n"
    assert b"working: " in shown if on_terminal else shown == b""
