"""The outcomes of `check` in each format."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any
from xml.etree import ElementTree

import typer

from perceive_graph.cli.common import say, say_result
from perceive_graph.compiler.check_files import Outcome, exit_code
from perceive_graph.compiler.checks.verdicts import Hop, Result, Witness
from perceive_graph.compiler.proof.places import TokenAt
from perceive_graph.compiler.support.errors import Place, Problem, printable


def print_text(outcomes: Sequence[Outcome], strict: bool) -> None:
    for outcome in outcomes:
        say(outcome.label)
        for error in outcome.errors:
            say(f"error: {error}", "red", indent=2)
        for result in outcome.report.values():
            say_result(result, indent=2, strict=strict)
        for warning in outcome.report.warnings:
            say(f"warning: {warning}", "yellow", indent=2)
    say(_summary(outcomes))


def print_json(outcomes: Sequence[Outcome], strict: bool) -> None:
    specs = [
        {
            "spec": outcome.label,
            "errors": [_problem(error) for error in outcome.errors],
            "warnings": [_problem(warning) for warning in outcome.report.warnings],
            "checks": [_result(result, strict) for result in outcome.report.values()],
        }
        for outcome in outcomes
    ]
    typer.echo(json.dumps({"ok": exit_code(outcomes, strict) == 0, "specs": specs}, indent=2))


def print_junit(outcomes: Sequence[Outcome], strict: bool) -> None:
    def add(parent: ElementTree.Element, tag: str, text: object = "", **facts: object) -> Any:
        element = ElementTree.SubElement(parent, tag, {k: printable(v) for k, v in facts.items()})
        element.text = printable(text)
        return element

    root = ElementTree.Element("testsuites", name="perceive-graph")
    for outcome in outcomes:
        suite = add(root, "testsuite", name=outcome.label)
        for error in outcome.errors:
            case = add(suite, "testcase", classname=outcome.label, name="load", **_at(error.place))
            add(case, "error", error, message=error.message)
        for name, result in outcome.report.items():
            place = _at(result.check.place)
            case = add(suite, "testcase", classname=outcome.label, name=name, **place)
            message = f"{result.verdict}: {result.check.text}"
            if result.fails(strict):
                add(case, "failure", result.detail, message=message)
            elif result.verdict == "bounded":
                add(case, "skipped", result.detail, message=message)
            elif result.verdict == "refuted":  # on purpose
                add(case, "system-out", result.detail)
        if outcome.report.warnings:
            add(suite, "system-out", "\n".join(map(str, outcome.report.warnings)))
    counted = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for element in (root, *root):
        for name, tag in counted.items():
            element.set(name, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    typer.echo(ElementTree.tostring(root, encoding="us-ascii", xml_declaration=True).decode())


def print_github(outcomes: Sequence[Outcome], strict: bool) -> None:
    def escaped(text: object, special: str) -> str:
        return "".join(f"%{ord(c):02X}" if c in special else c for c in printable(text))

    def annotate(level: str, title: str, message: str, place: Place | None) -> None:
        facts = {"col" if k == "column" else k: v for k, v in _at(place).items()} | {"title": title}
        listed = ",".join(name + "=" + escaped(value, "%\n:,") for name, value in facts.items())
        typer.echo(f"::{level} {listed}::" + escaped(message, "%\n"))

    for outcome in outcomes:
        for error in outcome.errors:
            annotate("error", outcome.label, error.message, error.place)
        for name, result in outcome.report.items():
            if result.fails(strict) or result.verdict != "proved":
                level = "notice" if result.verdict == "refuted" else "warning"
                level = "error" if result.fails(strict) else level
                title = f"{outcome.label}: {name} is {result.verdict}"
                annotate(level, title, f"{result.check.text}\n{result.detail}", result.check.place)
            hops = result.witness.hops if result.witness else ()
            for rule in dict.fromkeys(hop.rule for hop in hops if hop.rule):
                annotate("notice", outcome.label, f"on the chain that breaks {name}", rule.place)
        for warning in outcome.report.warnings:
            annotate("warning", outcome.label, warning.message, warning.place)
    say(_summary(outcomes))


PRINTERS: dict[str, Callable[[Sequence[Outcome], bool], None]] = {
    "text": print_text,
    "json": print_json,
    "junit": print_junit,
    "github": print_github,
}


def _summary(outcomes: Sequence[Outcome]) -> str:
    counts: Counter[str] = Counter(_tally(r) for each in outcomes for r in each.report.values())
    counts["error(s)"] = sum(len(each.errors) for each in outcomes)
    counts["warning(s)"] = sum(len(each.report.warnings) for each in outcomes)
    return ", ".join(f"{count} {kind}" for kind, count in counts.items() if count) or "no checks"


def _tally(result: Result) -> str:
    if not result.check.broken_on_purpose:
        return result.verdict
    return "broken on purpose" if result.verdict == "refuted" else "not broken as listed"


def _at(place: Place | None) -> dict[str, Any]:
    return {"file": place.file, "line": place.line, "column": place.column} if place else {}


def _problem(problem: Problem) -> dict[str, Any]:
    return {"message": problem.message, **_at(problem.place)}


def _result(result: Result, strict: bool) -> dict[str, Any]:
    return {
        "name": result.name,
        "claim": result.check.text,
        **_at(result.check.place),
        "verdict": result.verdict,
        "passes": not result.fails(strict),
        "unproved": result.check.may_stay_unproved,
        "breaks": result.check.broken_on_purpose,
        "holds_up_to": result.holds_up_to,
        "witness": _witness(result.witness) if result.witness else None,
    }


def _witness(witness: Witness) -> dict[str, Any]:
    return {
        "params": witness.params,
        "i": witness.i,
        "indices": witness.indices,
        "replayed": witness.replayed,
        "unlisted_spans": witness.unlisted_spans,
        "sequence": [
            {
                "segment": span.segment,
                "index": span.number,
                "indices": span.indices,
                "length": span.length,
            }
            for span in witness.sequence
        ],
        "fields": witness.fields,
        "source": _token(witness.source),
        "target": _token(witness.target),
        "hops": [_hop(hop) for hop in witness.hops],
    }


def _token(token: TokenAt) -> dict[str, Any]:
    names = "span", "segment", "index", "indices", "offset", "pos", "fields"
    return {name: getattr(token, name) for name in names}


def _hop(hop: Hop) -> dict[str, Any]:
    rule = {"text": hop.rule.text, **_at(hop.rule.place)} if hop.rule else None
    return {
        "query": _token(hop.query),
        "key": _token(hop.key),
        "kind": hop.kind,
        "layer": hop.layer,
        "rule": rule,
    }
