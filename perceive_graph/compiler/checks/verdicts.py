"""What checking returns. These are plain data, which `str` tells as a story."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeVar

from perceive_graph.compiler.ir.definition import Check, Rule
from perceive_graph.compiler.proof.places import Span, TokenAt
from perceive_graph.compiler.registry import DISPLAYS, load_entry
from perceive_graph.compiler.support.errors import BindError, Problem, unknown

Verdict = Literal["proved", "refuted", "bounded"]
_SHOWN = 24  # spans or hops; a longer list loses its middle


class FailedCheck(BindError):
    """A check is refuted, or has no proof and was not shown to hold on the batch."""


@dataclass(frozen=True)
class Hop:
    query: TokenAt
    key: TokenAt
    kind: Literal["attention", "sampling"]
    rule: Rule | None  # None for sampling, and for an audited edge that no rule gives
    layer: int | None = None  # where the depth is limited: the highest layer that can make it

    def __str__(self) -> str:
        if self.kind == "sampling":
            return f"{self.query} is sampled from {self.key}"
        if self.rule is None:
            return f"{self.query} depends on {self.key}, which no rule allows"
        place = self.rule.place
        where = "" if self.layer is None else f" in layer {self.layer}"
        cause = f"'{self.rule.text}' at {place.file}:{place.line}"
        return f"{self.query} sees {self.key}{where} by {cause}"


@dataclass(frozen=True)
class Witness:
    """A sequence on which a check fails: a chain from `source` to `target`, or the lack of one."""

    params: Mapping[str, int]
    sequence: tuple[Span, ...]
    fields: Mapping[str, Mapping[int, int]]  # the tags and attrs that are not 0, by position
    source: TokenAt
    target: TokenAt
    hops: tuple[Hop, ...]
    indices: Mapping[str, int] = field(default_factory=dict)  # the check's index names
    is_shortest: bool = False  # whether it is proved that no sequence has a shorter chain
    replayed: bool = True  # on a real mask; otherwise each hop was only held against its rule
    unlisted_spans: int = 0  # where there are too many, `sequence` has only those on the chain
    reaches_others: bool = False  # against `reaches every`: whether it has some other target

    @property
    def chain(self) -> tuple[TokenAt, ...]:
        return (self.source, *(hop.key for hop in self.hops))

    @property
    def _lack_of_chain(self) -> str:
        if self.reaches_others:
            return f"{self.source} does not reach {self.target} as claimed"
        return f"{self.source} reaches no target as claimed, though {self.target} is one"

    @property
    def i(self) -> int | None:
        return self.indices.get("i")

    def __str__(self) -> str:
        settings = {**self.params, **self.indices}
        spans = describe_spans(self.sequence)
        if self.unlisted_spans:
            spans.append(f"among {self.unlisted_spans:,} other spans")
        lines = [f"with {describe_params(settings)}"] if settings else []
        lines.append(f"in the sequence {', '.join(abridged(spans))}")
        lines += abridged([f"{number}. {hop}" for number, hop in enumerate(self.hops, 1)])
        if not self.hops:
            lines.append(self._lack_of_chain)
        if not self.replayed:
            lines.append("this is too large for a mask, so each hop was checked against its rule")
        return "\n".join(lines)


@dataclass(frozen=True)
class Result:
    check: Check
    verdict: Verdict
    witness: Witness | None = None
    holds_up_to: int | None = None  # for `bounded`: it holds in all sequences of so many tokens

    @property
    def name(self) -> str:
        return self.check.name

    def fails(self, strict: bool = False) -> bool:
        """Whether it is refuted, or a `never` check whose lack of a proof the spec does not accept.

        With `strict`, everything but a proof fails. A check under `breaks` must be refuted.
        """
        if self.check.broken_on_purpose:
            return self.verdict != "refuted"
        if self.verdict != "bounded":
            return self.verdict == "refuted"
        return strict or not (self.check.claim == "reaches" or self.check.may_stay_unproved)

    def __bool__(self) -> bool:
        # So that `assert report[name]` means what it seems to.
        return not self.fails()

    @property
    def detail(self) -> str:
        lines = []
        if self.witness:
            lines.append(str(self.witness))
        elif self.holds_up_to == 1:
            lines.append("neither a proof nor a counterexample was found")
        elif self.verdict == "bounded":
            lines.append(
                f"no proof, but it holds in all sequences of up to {self.holds_up_to} tokens"
            )
        if self.check.broken_on_purpose:
            if self.fails():
                lines.append("the spec lists it under 'breaks', so it must be refuted")
            else:
                lines.append("the spec breaks it on purpose")
        elif self.verdict == "bounded" and self.check.may_stay_unproved:
            lines.append("the spec accepts this risk under 'unproved'")
        elif self.verdict == "bounded" and self.fails():
            lines.append("that is no pass: fix params, or accept the risk under 'unproved'")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Result({self.name!r}, {self.verdict!r})"

    def __str__(self) -> str:
        return "\n".join([f"{self.verdict} {self.name}: {self.check.text}", *indented(self.detail)])


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_Entry = TypeVar("_Entry", bound=_Named)


@dataclass(frozen=True)
class ByCheck(Mapping[str, _Entry]):
    """What was found of each check, by the check's name."""

    results: tuple[_Entry, ...]

    @property
    @abstractmethod
    def ok(self) -> bool: ...

    def __bool__(self) -> bool:
        # So that `assert spec.check()` means what it seems to.
        return self.ok

    def __getitem__(self, name: str) -> _Entry:
        for result in self.results:
            if result.name == name:
                return result
        raise KeyError(unknown("check", str(name), self))

    def __iter__(self) -> Iterator[str]:
        return (result.name for result in self.results)

    def __len__(self) -> int:
        return len(self.results)

    def __str__(self) -> str:
        return "\n".join(map(str, self.results))


@dataclass(frozen=True)
class Report(ByCheck[Result]):
    """What `Spec.check` returns: a mapping from each check's name to its result.

    A result has a `verdict`, a `witness` if it is refuted, and `holds_up_to` if it is bounded.
    A report is true if it is `ok`. Its `warnings` never change that.

    >>> report = pg.load("causal").check("text never sees later text", "text never sees text")
    >>> [result.verdict for result in report.values()], report.ok
    (['proved', 'refuted'], False)
    """

    warnings: tuple[Problem, ...] = ()

    @property
    def ok(self) -> bool:
        """Only the checks under `breaks` are refuted, and each `never` is proved or `unproved`."""
        return not any(result.fails() for result in self.results)

    def _repr_html_(self) -> str:
        return str(load_entry(DISPLAYS, "report")(self))

    def __str__(self) -> str:
        return "\n".join([*map(str, self.results), *(f"warning: {w}" for w in self.warnings)])


def describe_params(params: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={str(value).lower()}" for name, value in params.items())


def describe_spans(spans: Iterable[Span]) -> list[str]:
    return [f"{span.name} x{span.length}" for span in spans if span.length]


def indented(text: object) -> list[str]:
    return [f"    {line}" for line in str(text).splitlines()]


def abridged(parts: list[str]) -> list[str]:
    if len(parts) <= _SHOWN:
        return parts
    half = _SHOWN // 2
    return [*parts[:half], f"... {len(parts) - _SHOWN:,} more ...", *parts[-half:]]
