"""What a probe returns."""

from dataclasses import dataclass
from typing import Literal

from perceive_graph.compiler.checks.verdicts import ByCheck

Outcome = Literal["holds", "leaks", "untested", "skipped"]


@dataclass(frozen=True)
class Finding:
    """`untested`: a leak could not have been seen. `skipped`: the claim is not in force."""

    name: str
    claim: str
    outcome: Outcome
    detail: str
    layer: str | None = None  # the module at which a leak first shows

    def __bool__(self) -> bool:
        return self.outcome in ("holds", "skipped")

    def __str__(self) -> str:
        return f"{self.outcome} {self.name}: {self.claim}\n    {self.detail}"


class Findings(ByCheck[Finding]):
    @property
    def leaks(self) -> list[Finding]:
        return [finding for finding in self.results if finding.outcome == "leaks"]

    @property
    def ok(self) -> bool:
        """Every claim in force was tested, and held."""
        return {finding.outcome for finding in self.results} - {"skipped"} == {"holds"}

    def with_leaks_of(self, other: "Findings") -> "Findings":
        """These findings, and the further leaks that another sample shows."""
        leaks = {finding.name: finding for finding in [*other.leaks, *self.leaks]}
        return Findings(tuple((dict(self) | leaks).values()))
