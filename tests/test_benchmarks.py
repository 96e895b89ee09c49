"""The benchmarks' peers do the same work as we do, and their page can be read back."""

import pytest

from benchmarks import page
from benchmarks.__main__ import SUITES
from benchmarks.harness import Options
from benchmarks.plot import draw
from benchmarks.suites.interfaces import WORKLOADS

SMALL = {f"{each.interface}, {each.feature}": each for each in WORKLOADS if each.sizes[0]}


@pytest.mark.parametrize("name", [name for name in SMALL if not name.startswith("drop-in")])
def test_each_workload_runs_and_agrees_with_its_first_peer(name, tmp_path_factory):
    workload, options = SMALL[name], Options(scratch=tmp_path_factory.getbasetemp())
    task = workload.task(workload.variants[-1], workload.sizes[0], options)
    ours = task.ours(task.data[0])
    assert ours is not None
    for peer in list(task.peers.values())[:1]:
        task.agree(task.data[0], ours, peer(task.data[0]))


def test_the_page_has_every_suite_and_every_workload(tmp_path):
    assert all(page.recorded(suite) for suite in SUITES)
    rows = page.recorded("interfaces")
    assert [(row["interface"], row["feature"]) for row in rows] == [
        (each.interface, each.feature) for each in WORKLOADS
    ]
    draw(rows, tmp_path / "plot.svg")
    assert "drop-in: positions" in (tmp_path / "plot.svg").read_text()
