"""Finding spec files, and merging one with those that it extends."""

import os
import re
from pathlib import Path
from typing import Any

from perceive_graph import specs
from perceive_graph.compiler.language.schema import validate
from perceive_graph.compiler.language.yaml_text import (
    COMMA_HINT,
    Items,
    Source,
    Text,
    read_document,
)
from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import SpecError, did_you_mean, unknown
from perceive_graph.compiler.support.files import SPEC_SUFFIXES

_CHECK_LISTS = ("unproved", "breaks")


def bundled() -> dict[str, Path]:
    """The files of the bundled library, by name."""
    folder = Path(specs.__file__).resolve().parent
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find(name_or_path: str | os.PathLike[str]) -> Path:
    """The file behind a bundled name or a path."""
    if not isinstance(name_or_path, str | os.PathLike):
        raise SpecError(f"give a bundled name or a path, not {type(name_or_path).__name__}")
    library = bundled()
    path = Path(name_or_path)
    if isinstance(name_or_path, str) and name_or_path in library:
        if os.path.isfile(path):
            raise SpecError(
                f"'{path}' is both a file here and a bundled spec; write ./{path} for the file, "
                f"or {library[name_or_path]} for the bundled one"
            )
        return library[name_or_path]
    if name_or_path == "":
        raise SpecError("the name of the spec is empty")
    if not os.path.lexists(path):
        if "\n" in str(path):
            raise SpecError("this looks like a spec's text and not a path; pg.loads takes text")
        nearby = [f"{path}{end}" for end in SPEC_SUFFIXES if os.path.isfile(f"{path}{end}")]
        hint = f"; did you mean '{nearby[0]}'?" if nearby else did_you_mean(path.stem, library)
        if re.fullmatch(r"\w+=\S+", str(path)):
            hint = f"; to fix a param, write --set {path}"
        raise SpecError(f"no such file or bundled spec: '{name_or_path}'{hint}")
    return path


def read_merged(source: Source, path: Path | None, chain: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The keys of a spec, with `extends` and `drop` applied, and the `files` that hold them."""
    document = read_document(source)
    validate(document)
    own: dict[str, Any] = {str(key): value for key, value in document.items()}
    _refuse_split_rules(own.get("rules"))
    merged: dict[str, Any] = {"params": {}, "groups": {}, "checks": {}, "files": ()}
    merged |= {"rules": [], "unproved": [], "breaks": []}
    if (name := own.pop("extends", None)) is not None:
        chain = (*chain, path.resolve()) if path else chain
        parent = _find_parent(name, path, chain)
        merged = read_merged(Source.read(parent), parent, chain)
    if path:
        merged["files"] += (path.absolute(),)
    for entry in own.pop("drop", []):
        _drop(merged, entry)
    for name in own.get("checks", {}):
        if name in merged["checks"]:
            message = f"the check '{name}' is inherited; list it under 'drop' to redefine it"
            raise SpecError(message, name.place)
    for key, value in own.items():
        if key in ("params", "groups", "checks"):
            # A dict would keep the parent's key, and with it the parent's place.
            keys = {name: name for name in value}
            merged[key] = {keys.get(name, name): v for name, v in (merged[key] | value).items()}
        elif key in ("rules", *_CHECK_LISTS):
            merged[key] = merged[key] + value
        else:
            merged[key] = value
    for name in (name for key in _CHECK_LISTS for name in own.get(key, [])):
        if name not in merged["checks"]:
            raise SpecError(unknown("check", name, merged["checks"]), name.place)
    return merged


def _find_parent(name: Text, child: Path | None, chain: tuple[Path, ...]) -> Path:
    folder = child.parent if child else Path()
    if child:
        nearby = [folder / f"{name}{ending}" for ending in (*SPEC_SUFFIXES, "")]
    else:  # text with no file of its own has no siblings, so a bare name is a bundled one
        nearby = [Path(name)] if name.endswith(SPEC_SUFFIXES) else []
    library = bundled()
    # A broken link is found too, or a bundled spec of its name would silently stand in for it.
    present = [path for path in nearby if os.path.lexists(path) and not os.path.isdir(path)]
    if len(present) > 1:
        choices = " or ".join(path.name for path in present)
        raise SpecError(f"'{name}' could mean {choices}; write the suffix", name.place)
    parent = present[0] if present else library.get(name)
    if parent is None:
        siblings = [path.stem for ending in SPEC_SUFFIXES for path in folder.glob(f"*{ending}")]
        hint = did_you_mean(name, [*siblings, *library])
        raise SpecError(f"no such file or bundled spec: '{name}'{hint}", name.place)
    if not os.path.isfile(parent):
        raise SpecError(f"{parent} is a broken link, or no regular file", name.place)
    if parent.resolve() in chain:
        cycle = [*chain[chain.index(parent.resolve()) :], parent]
        raise SpecError(f"a cycle of extends: {' -> '.join(p.name for p in cycle)}", name.place)
    if len(chain) > limits.EXTENDS_DEPTH:
        raise SpecError(f"extends may go at most {limits.EXTENDS_DEPTH} deep", name.place)
    return parent


def _drop(merged: dict[str, Any], entry: Text) -> None:
    kept = [rule for rule in merged["rules"] if _words(rule) != _words(entry)]
    if len(kept) == len(merged["rules"]) and entry not in merged["checks"]:
        hint = did_you_mean(entry, [*merged["rules"], *merged["checks"]])
        raise SpecError(f"'{entry}' matches no inherited rule or check{hint}", entry.place)
    merged["rules"] = kept
    merged["checks"].pop(entry, None)
    # A check that is defined anew under this name is another risk.
    for key in _CHECK_LISTS:
        merged[key] = [name for name in merged[key] if name != entry]


def _words(text: str) -> list[str]:
    return re.findall(r"\w+|\S", text)


def _refuse_split_rules(rules: Items | None) -> None:
    if rules and rules.inline and len(rules) > 1:
        for rule in rules:
            if "sees" not in _words(rule):
                raise SpecError(f"'{rule}' is not a whole rule; {COMMA_HINT}", rule.place)
