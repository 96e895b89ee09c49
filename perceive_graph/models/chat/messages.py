"""Tokenises rows of messages, and makes certain that no content has changed their labels."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from perceive_graph.compiler.support.errors import BindError
from perceive_graph.models.chat.format import ChatFormat
from perceive_graph.models.chat.reading import Message, find_markers, read_ids, read_text
from perceive_graph.models.chat.symbols import CONTROL, shared_length
from perceive_graph.models.chat.template import SLOT, SYSTEM, slot, tokenizer_of

_FIXED_OPTIONS: tuple[str, ...] = "tokenize", "return_dict", "return_tensors", "chat_template"
_FIXED_OPTIONS += "padding", "padding_side"
_MEDIA = "image", "images", "url", "path", "base64", "image_url", "video", "audio"


class Chat(NamedTuple):
    messages: list[Mapping[str, Any]]
    options: dict[str, Any]  # of the template


def is_chat(row: Any) -> bool:
    if isinstance(row, Mapping):
        return "messages" in row
    is_listed = isinstance(row, list | tuple) and bool(row)
    return is_listed and isinstance(row[0], Mapping) and "role" in row[0]


def chat_of(row: Any, options: Mapping[str, Any]) -> Chat:
    """A row is its messages, or has them beside `images`, `tools` and `chat_template_kwargs`."""
    row = row if isinstance(row, Mapping) else {"messages": row}
    messages = row.get("messages")
    is_listed = isinstance(messages, list | tuple) and bool(messages)
    if not is_listed or not all(isinstance(m, Mapping) and "role" in m for m in messages or ()):
        raise BindError("'messages' must be a list of dicts, each with a role and a content")
    options = {**options, **(row.get("chat_template_kwargs") or {})}
    if row.get("tools"):
        options["tools"] = row["tools"]
    for name in options.keys() & _FIXED_OPTIONS:
        raise BindError(f"collate takes no '{name}' for the chat template")
    images = list(row.get("images") or ())
    messages = [_with_images(message, images) for message in messages or ()]
    if images:
        raise BindError(f"{len(images)} of its images have no {{'type': 'image'}} in a content")
    return Chat(messages, options)


def tokenised(processor: Any, chats: Sequence[Chat]) -> dict[str, Any]:
    """What the processor gives, with a list for each chat in the place of each padded tensor."""
    settings = {"tokenize": True, "return_dict": True}
    if tokenizer_of(processor) is processor:
        alone = [processor.apply_chat_template(m, **settings, **options) for m, options in chats]
        return {"input_ids": [each["input_ids"] for each in alone]}
    # Only the processor knows how to join its pictures, so it takes all chats at once.
    if any(chat.options != chats[0].options for chat in chats):
        raise BindError("with a processor, all rows need the same tools and template options")
    options = dict(chats[0].options)
    options["processor_kwargs"] = {**options.get("processor_kwargs", {}), "padding": True}
    conversations = [chat.messages for chat in chats]
    inputs = processor.apply_chat_template(
        conversations, return_tensors="pt", **settings, **options
    )
    valid = inputs.pop("attention_mask").bool()
    return {
        name: [row[kept].tolist() for row, kept in zip(value, valid, strict=True)]
        if name.endswith(("input_ids", "token_type_ids"))
        else value
        for name, value in inputs.items()
    }


def read_chat(form: ChatFormat, chat: Chat, ids: Sequence[int]) -> list[Message]:
    """The messages in the ids, each with the one role that the chat gave it.

    The chat is rendered again with a slot for each content. The ids must have the same markers.
    """
    outline = _outline(form, chat)
    expected, messages = read_text(form, outline), read_ids(form, ids)
    markers = (
        [marker for _, marker in find_markers(form, text, expected[0].roles)]
        for text in (outline, form.symbols.of_ids(ids))
    )
    wanted, found = markers
    if {**chat.options, **chat.options.get("processor_kwargs", {})}.get("truncation"):
        wanted, expected = wanted[: len(found)], expected[: len(messages)]
    if wanted != found or len(expected) != len(messages):
        raise BindError(
            "a content spells out what the chat template writes between messages, so the model "
            "would take it for another message; remove or escape that text"
        )
    known: list[Message] = []
    for message, own in zip(messages, expected, strict=True):
        numbers = dict.fromkeys(map(int, SLOT.findall(outline[own.start : own.stop])))
        if numbers:
            known += _parted(form, chat, ids, replace(message, is_default=False), list(numbers))
        else:
            known.append(replace(message, is_default=SYSTEM in message.roles and not known))
    return known


def _parted(
    form: ChatFormat, chat: Chat, ids: Sequence[int], message: Message, numbers: list[int]
) -> Iterator[Message]:
    """The template may write several messages as one, such as a system prompt and a question."""
    for number, following in zip(numbers, [*numbers[1:], None], strict=True):
        message = replace(message, roles=frozenset([chat.messages[number]["role"]]))
        if following is None:
            yield message
        else:
            cut = _content_start(form, chat, ids, following)
            if not message.content <= cut <= message.closer:
                raise BindError(
                    f"the chat template writes the messages {number} and {following} as one, and "
                    "nothing shows where they meet; join them"
                )
            yield replace(message, closer=cut, stop=cut)
            message = replace(message, start=cut, content=cut)


def _content_start(form: ChatFormat, chat: Chat, ids: Sequence[int], number: int) -> int:
    """The first token that depends on a message's content."""
    shared = []
    for text in "a", "0":  # whatever the content, one of these begins otherwise
        messages = list(chat.messages)
        is_text = isinstance(messages[number]["content"], str)
        content = text if is_text else [{"type": "text", "text": text}]
        messages[number] = {**messages[number], "content": content}
        other = tokenised(form.template.processor, [Chat(messages, chat.options)])["input_ids"][0]
        shared.append(shared_length(ids, other))
    return min(shared)


def _outline(form: ChatFormat, chat: Chat) -> str:
    """The chat with a slot for each content, and with no marker in any of its other text."""
    controls = set(CONTROL.findall("".join(form.markers))).union(*form.ends.values()) - {""}
    plain = {text.strip() for text in form.markers if not CONTROL.search(text)}
    spellings = [re.escape(form.symbols.readable(each)) for each in controls | plain]
    unsafe = re.compile("|".join([*spellings, SLOT.pattern]))

    def cleaned(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {cleaned(k): v if k in _MEDIA else cleaned(v) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [cleaned(each) for each in value]
        return unsafe.sub("_", value) if isinstance(value, str) else value

    def outlined(content: Any, number: int) -> Any:
        if isinstance(content, str):
            return slot(number) if content.strip() else content
        if isinstance(content, list):
            return [outlined(part, number) for part in content]
        if isinstance(content, dict) and "text" in content:
            return content | {"text": outlined(content["text"], number)}
        return content

    messages = [cleaned(message) for message in chat.messages]
    for number, message in enumerate(messages):
        if "content" in message:
            message["content"] = outlined(message["content"], number)
    options = {k: v for k, v in cleaned(chat.options).items() if k != "sanitize_control_tokens"}
    return form.template.spelled(messages, options)


def _with_images(message: Mapping[str, Any], images: list[Any]) -> Mapping[str, Any]:
    """Takes an image from the list for each part that has none. Data sets fill gaps with None."""
    if not isinstance(message.get("content"), list):
        return message
    parts = []
    for part in message["content"]:
        if isinstance(part, Mapping):
            part = {name: value for name, value in part.items() if value is not None}
            if part.get("type") == "image" and part.keys().isdisjoint(_MEDIA):
                if not images:
                    raise BindError("a content has {'type': 'image'}, but no image is left for it")
                part["image"] = images.pop(0)
        parts.append(part)
    return {**message, "content": parts}
