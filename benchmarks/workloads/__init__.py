"""What users do through each interface, at three sizes, beside what they would do instead."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.harness import Options
from benchmarks.variants import FLAT


class Task(NamedTuple):
    """One variant at one size. Making it loads nothing of ours, so a first call pays for that.

    The exceptions need a wrapped model to begin with: labelling, saving, loading and drafts.
    """

    ours: Callable[[Any], Any]
    data: Sequence[Any] = (None,)  # calls take turns with these
    peers: Mapping[str, Callable[[Any], Any]] = {}  # a first call is timed on the first of them
    agree: Callable[[Any, Any, Any], None] | None = None  # of the data, our result and a peer's
    job: Callable[[], float] | None = None  # how much there is to do; by default the size


@dataclass(frozen=True)
class Workload:
    interface: str
    feature: str
    task: Callable[[str, int, Options], Task]  # a module-level function, or a partial of one
    sizes: tuple[int | None, int] = (100, 1000)  # small and usual; large is ten times the usual
    unit: str = "2 x {:,}"
    variants: Sequence[str] = FLAT
    memory_power: int = 1  # the result's size, as a power of the input's
    is_process: bool = False  # every call is a first call, and returns its peak memory
