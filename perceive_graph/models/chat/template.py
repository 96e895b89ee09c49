"""Renders chats with numbered slots for contents, to see what the template puts around them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.chat.symbols import Symbols

SYSTEM, USER, ASSISTANT, TOOL = ROLES = "system", "user", "assistant", "tool"
SLOT = re.compile(r"PGSLOT(\d+)X")

# A letter for each message. `c` calls a tool, `r` reasons, `d` is a tool's result as a dict, and a
# capital has another tool. `*` is a role of the user's own, and `>` the generation prompt.
_TRIALS = (
    *("u", "ua", "uau", "uaua", "s", "su", "sua", "suaua", "uasu", "uu", "uaa", "ur", "urua"),
    *("uc", "uct", "ucta", "uctau", "uctt", "uctct", "uctu", "uCTT", "uCTCTa", "ucd", "ucdda"),
    *("uata", "uatt", "uaTTa", "u>", "su>", "uau>", "uct>", "uat>", "ua>"),
)
_OWN_TRIALS = "*", "*a", "u*", "u*a", "ua*", "u**", "u*u", "u*>"
_THINKING = "enable_thinking", "thinking"


class Gap(NamedTuple):
    """What the template wrote between two contents. None stands for an edge of the chat."""

    before: str | None
    text: str
    after: str | None


def slot(number: int) -> str:
    return f"PGSLOT{number}X"


def tokenizer_of(processor: Any) -> Any:
    return getattr(processor, "tokenizer", processor)


class Template:
    def __init__(self, processor: Any) -> None:
        if not getattr(processor, "chat_template", None):
            raise BindError("the processor has no chat template; set one, or give markers=")
        self.processor, self.symbols = processor, Symbols(tokenizer_of(processor))
        self._spelled: dict[str, str] = {}
        self._takes_parts = False
        self._takes_parts = not self._gaps("u", USER, {})
        if not self._gaps("u", USER, {}):
            raise BindError("the chat template does not render a chat of one message from a user")

    def render(self, messages: Sequence[Any], options: Mapping[str, Any]) -> str:
        text: str = self.processor.apply_chat_template(messages, tokenize=False, **options)
        return text

    def spelled(self, messages: Sequence[Any], options: Mapping[str, Any]) -> str:
        """The chat in the spelling of `Symbols`, with its slots as they are."""
        pieces = SLOT.split(self.render(messages, options))
        pieces[::2] = map(self.symbols.of_text, pieces[::2])
        pieces[1::2] = (slot(int(number)) for number in pieces[1::2])
        return "".join(pieces)

    def with_unseen_tools(self) -> str:
        """A chat unlike any trial, whose slots are results of tools. Empty if it is refused."""
        calls, results = [], []
        for number, name in enumerate(["add_up", "weigh"]):
            call_id, function = f"unseen00{number}", {"name": name, "arguments": {"n": number}}
            calls.append({"id": call_id, "type": "function", "function": function})
            results.append(
                self._message("t", USER, number) | {"name": name, "tool_call_id": call_id}
            )
        question, reply = (
            {"role": role, "content": self._content("a")} for role in (USER, ASSISTANT)
        )
        for count in 2, 1:
            call = self._message("c", USER, 0) | {"tool_calls": calls[:count]}
            with suppress(Exception):
                return self.spelled([question, call, *results[:count], reply], {})
        return ""

    def gaps(self, own_role: str | None = None) -> Iterator[Gap]:
        """Those of each trial that the template takes: of the usual roles, or with one more."""
        # A processor warns of each option that its template does not read.
        read = re.findall(r"(?<![\w.'\"])\w+", str(self.processor.chat_template))
        thinking = [{name: flag} for name in _THINKING if name in read for flag in (True, False)]
        for trial in _OWN_TRIALS if own_role else _TRIALS:
            for options in [{}, *thinking] if trial.endswith(">") else [{}]:
                yield from self._gaps(trial, own_role or USER, options)

    def _gaps(self, trial: str, own_role: str, options: Mapping[str, Any]) -> list[Gap]:
        messages = [self._message(kind, own_role, n) for n, kind in enumerate(trial.rstrip(">"))]
        roles = [message["role"] for message in messages]
        try:
            text = self.render(messages, options)
            if trial.endswith(">"):
                prompt = self.render(messages, {**options, "add_generation_prompt": True})
                if prompt == text:
                    return []
                text, roles = prompt + slot(len(roles)), [*roles, ASSISTANT]
        except Exception:  # a template refuses a chat by raising whatever it likes
            return []
        pieces = SLOT.split(text)
        numbers: list[int | None] = [None, *map(int, pieces[1::2]), None]
        if set(numbers) != {None, *range(len(roles))}:
            return []
        role_of: dict[int | None, str] = dict(enumerate(roles))
        return [
            Gap(role_of.get(before), self._spell(text), role_of.get(after))
            for before, text, after in zip(numbers, pieces[::2], numbers[1:], strict=False)
            if before != after
        ]

    def _spell(self, text: str) -> str:
        if text not in self._spelled:
            self._spelled[text] = self.symbols.of_text(text)
        return self._spelled[text]

    def _content(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self._takes_parts else text

    def _message(self, kind: str, own_role: str, number: int) -> dict[str, Any]:
        text = slot(number)
        name, call_id = ("other", "987654321") if kind.isupper() else ("find", "abcdefghi")
        role = {"s": SYSTEM, "u": USER, "t": TOOL, "d": TOOL, "*": own_role}.get(
            kind.lower(), ASSISTANT
        )
        message: dict[str, Any] = {"role": role, "content": self._content(text)}
        if role == TOOL:
            message |= {"name": name, "tool_call_id": call_id}
        if kind == "d":
            message["content"] = {"value": text}
        if kind == "r":
            message |= {"reasoning_content": text, "thinking": text}
        if kind in "cC":
            function = {"name": name, "arguments": {"value": text}}
            message["content"] = self._content("")
            message["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
        return message
