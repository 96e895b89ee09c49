"""YAML text as plain data in which every value remembers where it was written."""

import re
from bisect import bisect_right
from pathlib import Path
from typing import Any, Self

import yaml

from perceive_graph.compiler.support import limits
from perceive_graph.compiler.support.errors import Place, SpecError

_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,18})")
_NULLS = ("", "~", "null", "Null", "NULL")
_TOO_LARGE = f"a spec may be at most {limits.FILE_BYTES // 1024} KiB"
_TOO_DEEP = f"values may nest at most {limits.YAML_DEPTH} deep"
COMMA_HINT = "inside [...] or {...} YAML splits text at each comma, so put the text in quotes"


class Source:
    """The text of one spec."""

    def __init__(self, file: str, text: str) -> None:
        if len(text) > limits.FILE_BYTES:
            raise SpecError(_TOO_LARGE, Place(file))
        self.file = file
        self.text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
        self._lines = self.text.split("\n")
        self._starts = [0, *(match.end() for match in re.finditer("\n", self.text))]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as stream:
                data = stream.read(limits.FILE_BYTES + 1)
            if len(data) > limits.FILE_BYTES:
                raise SpecError(_TOO_LARGE, Place(str(path)))
            return cls(str(path), data.decode())
        except OSError as error:
            raise SpecError(f"cannot read the file: {error.strerror}", Place(str(path))) from None
        except UnicodeDecodeError as error:
            place = Place(str(path), error.object.count(b"\n", 0, error.start) + 1)
            raise SpecError("the file is not UTF-8; save it in that encoding", place) from None

    def place(self, start: int, end: int) -> Place:
        line = bisect_right(self._starts, start)
        column = start - self._starts[line - 1] + 1
        return Place(self.file, line, column, end - start, self._lines[line - 1])


class Text(str):
    """A string that can say where each of its characters was written."""

    source: Source
    start: int
    end: int

    @classmethod
    def written(cls, value: str, source: Source, start: int, end: int) -> Self:
        text = cls(value)
        text.source, text.start, text.end = source, start, end
        return text

    @classmethod
    def alone(cls, value: str, label: str) -> Self:
        """Text that came from an argument and not from a file."""
        if not isinstance(value, str):
            raise SpecError(f"{label} must be text, not {type(value).__name__}")
        source = Source(label, value)
        return cls.written(source.text, source, 0, len(source.text))

    @property
    def place(self) -> Place:
        return self.place_of(0, len(self))

    def place_of(self, start: int, end: int) -> Place:
        # Quoting and folding add and remove characters, but keep the visible ones in order.
        offset = self.start - 1
        for char in self[: start + 1]:
            if not char.isspace():
                offset = max(offset, self.source.text.find(char, offset + 1, self.end))
        offset = max(offset, self.start)
        if self and start >= len(self):  # the end of the text lies just past its last character
            offset += 1
        return self.source.place(offset, offset + end - start)


class Table(dict[Text, Any]):
    """A YAML mapping. `places` says where each value stands."""

    place: Place
    places: dict[Any, Place]


class Items(list[Any]):
    """A YAML sequence. `places` says where each item stands."""

    place: Place
    places: dict[Any, Place]
    inline: bool


def read_document(source: Source) -> Table:
    if odd := yaml.reader.Reader.NON_PRINTABLE.search(source.text):
        message = f"YAML does not allow the character U+{ord(odd[0]):04X}; is the file UTF-8?"
        raise SpecError(message, source.place(*odd.span()))
    if odd := re.search(r"^ *(?:-|\w+:)?(\xa0)", source.text, re.MULTILINE):
        message = "this is a no-break space, which YAML takes for a letter; type a plain space"
        raise SpecError(message, source.place(*odd.span(1)))
    try:
        return _Reader(source).document()
    except yaml.MarkedYAMLError as error:
        at = error.problem_mark.index if error.problem_mark else 0
        place = source.place(min(at, len(source.text.rstrip())), at + 1)
        raise SpecError(f"invalid YAML: {_explain(error, place)}", place) from None


def _explain(error: yaml.MarkedYAMLError, place: Place) -> str:
    cause = " ".join(filter(None, [error.problem, error.context]))
    if error.context_mark and error.context_mark.line + 1 != place.line:
        cause += f" from line {error.context_mark.line + 1}"
    if re.match(r" *\t", place.excerpt):
        return f"{cause}; indent with spaces, not tabs"
    if place.excerpt.startswith("```"):
        return "these backticks are Markdown's; remove the lines that hold them"
    if "nesting" in cause:
        return _TOO_DEEP
    if "mapping values" in cause:
        return f"{cause}; check the indentation, and put text that holds a colon in quotes"
    if "flow" in cause:
        return f"{cause}; inside [...] or {{...}}, put text with commas or brackets in quotes"
    return cause


def _has_content(event: Any) -> bool:
    return isinstance(event, yaml.CollectionStartEvent) or bool(getattr(event, "value", ""))


class _Reader:
    """Builds values from parser events, so that limits apply before anything grows."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.events = yaml.parse(source.text, Loader=yaml.CSafeLoader)
        self.anchors: dict[str, tuple[Any, int]] = {}
        self.count = 0

    def document(self) -> Table:
        next(self.events)
        event = next(self.events)
        if isinstance(event, yaml.DocumentStartEvent):
            event = next(self.events)
        if not _has_content(event):
            raise SpecError("the spec is empty", Place(self.source.file))
        top = self.value(event, 0)
        if not isinstance(top, Table):
            raise SpecError("a spec is a mapping with keys such as 'layout'", self.place(event))
        next(self.events)
        for event in self.events:
            if _has_content(event):
                raise SpecError("a file holds one spec; this starts another", self.place(event))
        return top

    def place(self, event: Any) -> Place:
        return self.source.place(event.start_mark.index, event.end_mark.index)

    def value(self, event: Any, depth: int) -> Any:
        if depth > limits.YAML_DEPTH:
            raise SpecError(_TOO_DEEP, self.place(event))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                message = f"the alias '*{event.anchor}' names no finished value"
                raise SpecError(message, self.place(event))
            value, size = self.anchors[event.anchor]
            self.grow(size, event)
            return value
        if event.tag is not None:
            raise SpecError("YAML tags are not allowed in a spec", self.place(event))
        before = self.count
        if isinstance(event, yaml.ScalarEvent):
            self.grow(1 + len(event.value) // 16, event)
            value = self.scalar(event)
        else:
            self.grow(1, event)
            read = self.table if isinstance(event, yaml.MappingStartEvent) else self.items
            value = read(event, depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = value, self.count - before
        return value

    def grow(self, size: int, event: Any) -> None:
        self.count += size
        if self.count > limits.YAML_VALUES:
            message = f"a spec may hold at most {limits.YAML_VALUES:,} values, aliases expanded"
            raise SpecError(message, self.place(event))

    def scalar(self, event: Any) -> Text | int | None:
        if not event.style:
            if event.value in ("true", "false"):
                return bool(event.value == "true")
            if _INTEGER.fullmatch(event.value):
                return int(event.value)
            if event.value in _NULLS:
                return None
        return Text.written(event.value, self.source, event.start_mark.index, event.end_mark.index)

    def table(self, start: Any, depth: int) -> Table:
        table = Table()
        table.place, table.places = self.place(start), {}
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            key = self.value(event, depth)
            if not isinstance(key, Text):
                raise SpecError("a key must be a name", self.place(event))
            if key in table:
                message = f"duplicate key '{key}'; it is also on line {table.places[key].line}"
                raise SpecError(message, key.place)
            event = next(self.events)
            table[key], table.places[key] = self.value(event, depth), self.place(event)
            if table[key] is None:
                hint = "give it one, with any options indented further, or remove the colon"
                if start.flow_style:
                    hint = "put a space after the colon" if ":" in key else COMMA_HINT
                raise SpecError(f"'{key}' has no value; {hint}", key.place)
        return table

    def items(self, start: Any, depth: int) -> Items:
        items = Items()
        items.place, items.places, items.inline = self.place(start), {}, bool(start.flow_style)
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            items.places[len(items)] = self.place(event)
            items.append(self.value(event, depth))
            if items[-1] is None:
                raise SpecError("this list item has no value", self.place(event))
        return items
