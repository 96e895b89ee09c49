"""`table`: which rows and columns an ablation has."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from itertools import product
from typing import Any

from perceive_graph.ablations.formats import Table
from perceive_graph.ablations.measures import Judge, density, fewest_layers
from perceive_graph.compiler.diff import meaning
from perceive_graph.compiler.ir.definition import Check, Definition
from perceive_graph.compiler.language.loader import read_claim
from perceive_graph.compiler.solver.threads import in_threads
from perceive_graph.compiler.spec import Spec
from perceive_graph.compiler.support.errors import BindError, SpecError, unknown
from perceive_graph.pictures.sample import as_words, samples
from perceive_graph.pictures.variants import Variants, by_name, distinct

_Column = tuple[str, Sequence[object]]
_NO_MEANING = "n/a"
_OWN_HEADINGS = "variant", "tokens", "density"


def table(
    variants: Variants,
    *inputs: str,
    layers: Sequence[tuple[str, str]] = (),
    sweep: Mapping[str, Iterable[int]] | None = None,
    columns: Mapping[str, Iterable[object] | Mapping[str, object]] | None = None,
    **lengths: int | str,
) -> Table:
    """A row for each variant, with its density and the verdict on every variant's checks.

    Args:
        variants: A spec, a list of specs, or a dict from the name to show to the spec.
        inputs: `lengths` as words, such as "prompt=900". Repeat a segment for its next span.
        layers: Pairs of selectors. Each adds the fewest layers from the first to the second.
        sweep: For a param, its values. A variant that has it gets a row for each.
        columns: For a heading, your own values: a list by row, or a dict by variant's name.
        lengths: The sequence on which density is counted, as in `draw`.

    >>> spec = pg.load("perceive_deliberate")
    >>> found = pg.table(spec, layers=[("look[last]", "look[0]")], sweep={"pairs": [2, 3]})
    >>> found.columns["bottleneck"], found.columns["layers from look[last] to look[0]"]
    (['proved', 'proved'], [2, 4])
    """
    named = by_name(variants)
    if not isinstance(sweep or {}, Mapping) or not isinstance(columns or {}, Mapping):
        raise BindError("sweep and columns each take a dict, as sweep={'pairs': [2, 3]}")
    swept = {
        param: _listed(values, f"the sweep of '{param}'") for param, values in (sweep or {}).items()
    }
    names, specs = zip(*_rows(named, swept), strict=True)
    own = [
        (str(heading), _by_row(f"the column '{heading}'", values, names))
        for heading, values in (columns or {}).items()
    ]
    words = as_words(inputs, lengths)
    for name, _, value in (word.partition("=") for word in words):
        if "," in value and any(name.strip() in spec.segments for spec in specs):
            raise BindError(f"density is counted on one sequence, so '{name}' takes one length")
    documents = samples([spec.instance for spec in specs], words)
    found: list[_Column] = [
        ("variant", list(names)),
        *_params(specs, swept),
        ("tokens", [document.length for document in documents]),
        ("density", [density(document) for document in documents]),
        *(_layers(specs, pair) for pair in layers),
        *_checks(named, specs),
        *own,
    ]
    headings, values = zip(*found, strict=True)
    return Table(dict(zip(distinct(headings), values, strict=True)))


def _rows(named: Mapping[str, Spec], sweep: Mapping[str, list[int]]) -> Iterator[tuple[str, Spec]]:
    declared = dict.fromkeys(param for spec in named.values() for param in spec.params)
    for param in sweep:
        if param not in declared:
            raise SpecError(unknown("param", param, declared))
    for name, spec in named.items():
        own = [param for param in sweep if param in spec.params]
        if fixed := spec.fixed.keys() & own:
            raise SpecError(f"'{name}' fixes '{min(fixed)}', so that cannot be swept")
        for values in product(*(sweep[param] for param in own)):
            yield name, spec.with_params(**dict(zip(own, values, strict=True)))


def _listed(values: Any, what: str) -> list[Any]:
    """Arrays and tensors become plain numbers."""
    plain = _plain(values)
    if isinstance(plain, str) or not isinstance(plain, Iterable) or not (listed := list(plain)):
        raise BindError(f"{what} takes a list of values, not {values!r}")
    return [_plain(value) for value in listed]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _by_row(what: str, values: object, names: Sequence[str]) -> list[object]:
    if isinstance(values, Mapping):
        for name in values:
            if name not in names:
                raise BindError(f"{what}: {unknown('variant', name, dict.fromkeys(names))}")
            if names.count(name) > 1:
                raise BindError(f"{what}: '{name}' has several rows, so give a list by row")
        return [_plain(values.get(name)) for name in names]
    if isinstance(values, Set):
        raise BindError(f"{what} takes a list, since a set has no order")
    listed = _listed(values, what)
    if len(listed) != len(names):
        raise BindError(f"{what} has {len(listed)} value(s), but there are {len(names)} row(s)")
    return listed


def _params(specs: Sequence[Spec], swept: Iterable[str]) -> Iterator[_Column]:
    """Those that are swept, or in which rows differ."""
    for param in dict.fromkeys([*swept, *(param for spec in specs for param in spec.params)]):
        values = [spec.params.get(param) for spec in specs]
        if param in swept or len(set(values) - {None}) > 1:
            yield f"{param} (param)" if param in _OWN_HEADINGS else param, values


def _layers(specs: Sequence[Spec], pair: tuple[str, str]) -> _Column:
    if isinstance(pair, str) or len(pair) != 2:
        raise BindError(f"layers takes pairs of selectors, as [('answer', 'image')], not {pair!r}")
    refusals = []

    def cell(spec: Spec) -> int | str:
        try:
            return fewest_layers(spec, *pair)
        except SpecError as error:
            refusals.append(error)
            return _NO_MEANING

    cells = in_threads(cell, specs)
    if len(refusals) == len(specs):
        raise refusals[0]
    return f"layers from {pair[0]} to {pair[1]}", cells


def _checks(named: Mapping[str, Spec], specs: Sequence[Spec]) -> Iterator[_Column]:
    """A column for each name and meaning. A name with several says whose meaning each has."""
    claims: dict[tuple[str, str], tuple[str, Check]] = {}
    for variant, spec in named.items():
        for check in spec.definition.checks:
            claims.setdefault((check.name, _claim(spec.definition, check)), (variant, check))
    meanings = Counter(name for name, _ in claims)
    judges = [Judge(spec) for spec in specs]
    for (name, claim), (variant, check) in claims.items():
        heading = name if meanings[name] == 1 else f"{name} (as in {variant})"
        yield heading, in_threads(partial(_cell, check, claim), judges)


def _claim(definition: Definition, check: Check) -> str:
    """The meaning of a check, in which `all` stays `all` whatever segments the layout has."""
    everything = dict.fromkeys(definition.segments, True)
    return repr(meaning(check, everything if re.search(r"\ball\b", check.text) else None))


def _cell(check: Check, claim: str, judge: Judge) -> str:
    definition = judge.spec.definition
    twins = {each.name: each for each in definition.checks if _claim(definition, each) == claim}
    if twins:
        own = twins.get(check.name) or next(iter(twins.values()))
        found = judge.verdict(own)
        if not own.broken_on_purpose:
            return found
        return "refuted on purpose" if found == "refuted" else f"{found} (listed under breaks)"
    try:
        foreign = read_claim(definition, check.text)
    except SpecError:
        return _NO_MEANING
    if _claim(definition, foreign) != claim:  # a group of that name is another one here
        return _NO_MEANING
    return f"{judge.verdict(foreign)} (not claimed)"
