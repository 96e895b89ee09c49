"""How a report shows itself in a notebook. Specs and batches show their picture."""

from html import escape

from perceive_graph.compiler.checks.verdicts import Report, Result

_GREEN, _RED, _AMBER = "#1A7F37", "#D1242F", "#9A6700"
# Notebooks typeset whatever stands between dollar signs, unless a class tells them not to.
_TABLE = '<table class="tex2jax_ignore mathjax_ignore">{}</table>'
_CELL = '<td style="text-align:left;vertical-align:top">{}</td>'


def report_html(report: Report) -> str:
    rows = [
        (
            f'<b style="color:{_colour(result)}">{result.verdict}</b>',
            escape(result.name),
            f"<code>{escape(result.check.text)}</code>{_block(result.detail)}",
        )
        for result in report.results
    ]
    rows += [("<b>warning</b>", "", _block(str(warning))) for warning in report.warnings]
    if not rows:
        rows = [("no checks", "", "")]
    return _TABLE.format("".join(f"<tr>{''.join(map(_CELL.format, row))}</tr>" for row in rows))


def _colour(result: Result) -> str:
    if result.fails():
        return _RED
    return _GREEN if result.verdict == "proved" else _AMBER


def _block(text: str) -> str:
    return f"<pre>{escape(text)}</pre>" if text else ""
