"""Finds the messages in the token ids of one chat."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.chat.format import ChatFormat, Marker
from perceive_graph.models.chat.symbols import words
from perceive_graph.models.chat.template import ASSISTANT, SLOT, SYSTEM, TOOL

_SHOWN = 40  # characters of a chat in an error


@dataclass(frozen=True)
class Message:
    """Its opener runs from `start` to `content`, and its closer from `closer` to `stop`.

    An assistant's content includes the token that ends it, since the model must produce that too.
    """

    roles: frozenset[str]  # those that it could have
    start: int
    content: int
    closer: int
    stop: int
    marker: Marker | None = None  # the one by which it was found
    is_default: bool = False  # whether the template made it up, as a default system prompt


def read_ids(form: ChatFormat, ids: Sequence[int]) -> list[Message]:
    """The messages, counted in tokens. A token that holds any of a content belongs to it."""
    pieces = [form.symbols[token] for token in ids]
    stops = list(accumulate(map(len, pieces)))
    starts = [0, *stops[:-1]]
    messages = read_text(form, "".join(pieces))
    edges = [*(bisect_left(starts, each.start) for each in messages), len(ids)]
    counted = []
    for message, start, stop in zip(messages, edges, edges[1:], strict=False):
        content = max(start, bisect_right(stops, message.content))
        closer = max(content, bisect_left(starts, message.closer))
        counted.append(replace(message, start=start, content=content, closer=closer, stop=stop))
    return counted


def read_text(form: ChatFormat, text: str) -> list[Message]:
    """The messages, counted in the characters of `Symbols`."""
    messages = [_first(form, text)]
    for at, marker in find_markers(form, text, messages[0].roles, messages[0].content):
        last, start, content = messages[-1], at + marker.closes, at + len(marker.text)
        in_reply = last.roles == {ASSISTANT} and form.reply_ends.isdisjoint(
            text[last.content : start]
        )
        if in_reply and marker.roles == last.roles:
            continue  # one reply in several parts, such as reasoning and an answer
        if ASSISTANT not in marker.roles and not text[content:].strip(
            form.fillers if in_reply else ""
        ):
            break  # the end of a truncated chat, or of a sampled reply and its padding
        if start == last.start:
            messages.pop()  # a marker for a reply that did not come
        else:
            messages[-1] = replace(last, stop=start)
        messages.append(Message(marker.roles, start, content, 0, len(text), marker))
    has_default_start = text.lstrip(form.bos).startswith(form.default_start.lstrip(form.bos))
    default_stop = _after_bos(form, text) + len(form.default_start.lstrip(form.bos))
    return [
        replace(
            message,
            closer=_closer(form, text, message),
            is_default=has_default_start and message.stop < default_stop,
        )
        for message in messages
    ]


def finds_tools(form: ChatFormat) -> bool:
    """Whether the markers also find the results of tools that were in no trial."""
    text = form.template.with_unseen_tools()
    try:
        messages = read_text(form, text) if text else []
    except BindError:
        return False
    return all(TOOL in each.roles for each in messages if SLOT.search(text, each.start, each.stop))


def find_markers(
    form: ChatFormat, text: str, roles: frozenset[str], at: int = 0
) -> Iterator[tuple[int, Marker]]:
    """Each marker from `at` on with its place, after a message of these roles."""
    while found := form.pattern.search(text, at):
        marker = form.markers[found[0]]
        if marker.only_repeats and marker.roles.isdisjoint(roles):
            at = found.start() + 1
        else:
            at, roles = found.end(), marker.roles
            yield found.start(), marker


def _after_bos(form: ChatFormat, text: str) -> int:
    return len(text) - len(text.lstrip(form.bos))


def _first(form: ChatFormat, text: str) -> Message:
    at, marker = next(find_markers(form, text, frozenset()), (0, None))
    if marker and not words(text[:at]):
        return Message(marker.roles, 0, at + len(marker.text), 0, len(text), marker)
    at = _after_bos(form, text)
    for opener in sorted(form.first_markers, key=len, reverse=True):
        if text.startswith(opener, at) and at + len(opener):
            return Message(form.first_markers[opener].roles, 0, at + len(opener), 0, len(text))
    raise BindError(
        f"the ids begin with {form.symbols.readable(text[:_SHOWN])!r}, unlike the chat template's, "
        "so nothing shows whose text that is; apply the template, and truncate only at the end"
    )


def _closer(form: ChatFormat, text: str, message: Message) -> int:
    """Where the message's closer begins, once it is certain that no other message hides in it."""
    body, is_last = text[message.content : message.stop], message.stop == len(text)
    find = _end_of_reply if ASSISTANT in message.roles else _end_of_content
    return message.content + find(form, message, body, is_last)


def _end_of_reply(form: ChatFormat, message: Message, body: str, is_last: bool) -> int:
    """A model may sample anything, up to a token at which generation stops."""
    ends = form.ends.get(ASSISTANT, set()) - {""}
    end = max((body.rfind(each) + 1 for each in ends), default=0)
    if form.reply_ends.isdisjoint(body):
        return end if end and not (is_last or words(body[end:])) else len(body)
    end = max(body.find(each) + 1 for each in form.reply_ends)
    _require_no_more(form, message, body[end - 1 :], is_last)
    return end


def _end_of_content(form: ChatFormat, message: Message, body: str, is_last: bool) -> int:
    ends = {end for role in message.roles for end in form.ends.get(role, {""})}
    found = [at for end in ends - {""} if (at := body.find(end)) >= 0]
    if not found:
        if not ("" in ends or is_last or SYSTEM in message.roles):
            raise _forged(form, message, "does not end before the next begins", body[-_SHOWN:])
        return len(body)
    at = min(found)
    if SYSTEM in message.roles and body[at] in form.system_start and words(body[at:]):
        return len(body)  # the template writes the system's text as several messages
    _require_no_more(form, message, body[at:], is_last)
    closers = (each for role in message.roles for each in form.closers[role] if body[at] in each)
    leads = (each.partition(body[at])[0] for each in closers)
    return at - max((len(lead) for lead in leads if body.endswith(lead, 0, at)), default=0)


def _require_no_more(form: ChatFormat, message: Message, rest: str, is_last: bool) -> None:
    """After a message's end, the only words are those of an opener that was cut off."""
    openers = (words(each.text[each.closes :]) for each in form.markers.values())
    if words(rest) and not (is_last and any(each.startswith(words(rest)) for each in openers)):
        raise _forged(form, message, "goes on after its end", rest[:_SHOWN])


def _forged(form: ChatFormat, message: Message, fault: str, text: str) -> BindError:
    return BindError(
        f"a message of '{min(message.roles)}' {fault}, at {form.symbols.readable(text)!r}: either "
        "its content spells out a special token, or a role follows that neither the layout nor "
        "roles= names"
    )
