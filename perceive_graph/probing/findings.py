"""What a probe returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from perceive_graph.errors import unknown

Outcome = Literal["holds", "leaks", "untested", "skipped"]


@dataclass(frozen=True)
class Finding:
    """`untested` means that a leak could not have been seen; `skipped`, that an `if` is false."""

    name: str
    claim: str
    outcome: Outcome
    detail: str
    layer: str | None = None  # the module at which a leak first shows

    def __str__(self) -> str:
        return f"{self.outcome} {self.name}: {self.claim}\n    {self.detail}"


@dataclass(frozen=True)
class Findings(Mapping[str, Finding]):
    """The finding on each claim, by name."""

    findings: tuple[Finding, ...]

    @property
    def leaks(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.outcome == "leaks"]

    @property
    def ok(self) -> bool:
        """Every claim in force was tested, and held."""
        return {finding.outcome for finding in self.findings} - {"skipped"} == {"holds"}

    def with_leaks_of(self, other: "Findings") -> "Findings":
        """These findings, and the further leaks that another sample shows."""
        leaks = {finding.name: finding for finding in [*other.leaks, *self.leaks]}
        return Findings(tuple((dict(self) | leaks).values()))

    def __bool__(self) -> bool:
        return self.ok

    def __getitem__(self, name: str) -> Finding:
        for finding in self.findings:
            if finding.name == name:
                return finding
        raise KeyError(unknown("claim", str(name), self))

    def __iter__(self) -> Iterator[str]:
        return (finding.name for finding in self.findings)

    def __len__(self) -> int:
        return len(self.findings)

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))
