"""Runs z3 in worker threads, so that the caller's thread is free to hear Ctrl-C and stop it."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TypeVar

import z3

# Otherwise z3 takes SIGINT for itself, and answers "unknown" as if the question had been hard.
z3.set_param("ctrl_c", False)

_MOST_THREADS = 4
_Task = TypeVar("_Task")
_Answer = TypeVar("_Answer")


class _Stopped(BaseException):
    """Ends a worker whose caller no longer waits for it."""


@dataclass
class _Job:
    """All the work behind one call from outside, however deeply its threads nest."""

    is_stopped: bool = False
    solving: set[z3.Context] = field(default_factory=set)

    def stop(self) -> None:
        self.is_stopped = True
        # z3 forgets an interrupt that comes just before a question, so it is repeated.
        while contexts := list(self.solving):
            for context in contexts:
                with suppress(z3.Z3Exception):
                    context.interrupt()
            time.sleep(0.005)


class _ThreadState(threading.local):
    job: _Job | None = None  # None in every thread but the workers


_this_thread = _ThreadState()


def in_threads(solve: Callable[[_Task], _Answer], tasks: Sequence[_Task]) -> list[_Answer]:
    """The answer to each task. z3 releases the interpreter's lock, so they run in parallel."""
    if _this_thread.job is not None:
        return _in_workers(_this_thread.job, solve, tasks)
    job = _Job()
    try:
        return _in_workers(job, solve, tasks)
    finally:
        job.stop()


def in_worker(solve: Callable[[], _Answer]) -> _Answer:
    """Work that asks many questions is quicker in one worker than with a worker for each."""
    if _this_thread.job is not None:
        return solve()
    return in_threads(lambda _: solve(), [None])[0]


def run_script(context: z3.Context, script: str) -> str:
    """z3's answer to SMT-LIB commands. Only a worker may call this."""
    job = _this_thread.job
    assert job is not None
    job.solving.add(context)
    try:
        end_if_stopped()
        answer = str(z3.Z3_eval_smtlib2_string(context.ref(), script))
    finally:
        job.solving.discard(context)
    end_if_stopped()  # an interrupted question gives "unknown", which must reach no verdict
    return answer


def end_if_stopped() -> None:
    if _this_thread.job is not None and _this_thread.job.is_stopped:
        raise _Stopped


def _in_workers(
    job: _Job, solve: Callable[[_Task], _Answer], tasks: Sequence[_Task]
) -> list[_Answer]:
    # An executor would finish its running tasks after Ctrl-C, and Ctrl-C can leave its locks held.
    waiting = deque(enumerate(tasks))
    answers: dict[int, _Answer] = {}
    endings: SimpleQueue[BaseException | None] = SimpleQueue()

    def work() -> None:
        _this_thread.job = job
        try:
            while not job.is_stopped:
                try:
                    number, task = waiting.popleft()
                except IndexError:
                    break
                answers[number] = solve(task)
        except BaseException as error:
            endings.put(error)
        else:
            endings.put(None)

    count = min(len(tasks), os.cpu_count() or 1, _MOST_THREADS)
    workers = [threading.Thread(target=work, daemon=True) for _ in range(count)]
    for worker in workers:
        worker.start()
    for _ in workers:
        if error := endings.get():
            raise error
    for worker in workers:
        worker.join()
    end_if_stopped()
    return [answers[number] for number in range(len(tasks))]
