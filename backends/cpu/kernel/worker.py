"""What each thread runs: it takes tasks until none are left."""

from perceive_graph.backends.cpu.kernel.backward import (
    backward,
    clear_key_gradients,
    write_key_gradients,
)
from perceive_graph.backends.cpu.kernel.call import Counter, Job, KernelCall, Longs, Task, Team
from perceive_graph.backends.cpu.kernel.forward import forward
from perceive_graph.backends.cpu.kernel.tiles import scratch_of, tile_of
from perceive_graph.backends.cpu.kernel.vectors import increment, reader
from perceive_graph.backends.cpu.kernel.visible import cost_of

_read_team, _read_call, _read_task = reader(Team), reader(KernelCall), reader(Task)
_TEAM_FIELDS, _TASK_FIELDS = len(Team._fields), len(Task._fields)


def work(arguments: Longs) -> None:
    """The arguments are a `Team`, followed by a `KernelCall`."""
    team, call = _read_team(arguments), _read_call(arguments + _TEAM_FIELDS)
    thread = increment(team.counters + Counter.THREADS.value)
    if thread >= team.task_count:
        return
    scratch = scratch_of(team, call, thread)
    while True:
        taken = increment(team.counters + Counter.TASKS.value)
        if taken >= team.task_count:
            return
        task = _read_task(team.tasks + taken * _TASK_FIELDS)
        if task.writes_keys:
            clear_key_gradients(call, task, scratch)
        for number in range(task.first_tile, task.stop_tile):
            tile = tile_of(call.mask, task, number)
            finite = True
            if call.job == Job.FORWARD.value:
                finite = forward(call, task, tile, scratch)
            elif call.job == Job.BACKWARD.value:
                finite = backward(call, task, tile, scratch)
            else:
                cost = cost_of(call.mask, task, tile, scratch)
                call.costs[task.item * call.mask.tiles + number] = cost
            if not finite:
                increment(team.counters + Counter.NOT_FINITE.value)
        if task.writes_keys:
            write_key_gradients(call, task, scratch)
