"""Spells token ids as a string in which no ordinary text can pass for a control token.

A control token, which is one that was added to the vocabulary, is a single character of the last
private-use plane. Any other token is its entry in the vocabulary. So a search finds a role's header
however the whitespace after it was merged into tokens.
"""

import re
from collections.abc import Sequence
from typing import Any

_FIRST_CONTROL = 0x100000
CONTROL = re.compile("[\U00100000-\U0010ffff]")
_NO_WORDS = re.compile(rf"{CONTROL.pattern}|\s")
_WHITESPACE = str.maketrans({"Ġ": " ", "▁": " ", "Ċ": "\n"})  # as vocabularies write it


class Symbols(dict[int, str]):
    """The spelling of each token id, worked out when it is first asked for."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.names: dict[str, str] = {}  # the text of each control token
        special = {tokenizer.bos_token_id, tokenizer.eos_token_id}
        for token, added in tokenizer.added_tokens_decoder.items():
            is_unknown = token == tokenizer.unk_token_id and token not in special
            if added.content.translate(_WHITESPACE).strip() and not is_unknown:
                self[token] = chr(_FIRST_CONTROL + len(self.names))
                self.names[self[token]] = added.content

    def __missing__(self, token: int) -> str:
        # A model's embeddings may outnumber its tokenizer's tokens.
        entry = self.tokenizer.convert_ids_to_tokens(token) if token >= 0 else None
        text = "\n" if entry == "<0x0A>" else (entry or "?").translate(_WHITESPACE)
        self[token] = CONTROL.sub("?", text)
        return self[token]

    def of_ids(self, ids: Sequence[int]) -> str:
        return "".join(map(self.__getitem__, ids))

    def of_text(self, text: str) -> str:
        spelled = self.of_ids(self.tokenizer.encode(text, add_special_tokens=False))
        # Some tokenizers put a space before whatever they are given.
        return spelled if text.startswith(" ") else spelled.removeprefix(" ")

    def of_token(self, token: int | None) -> str:
        return "" if token is None else self[token]

    def readable(self, spelled: str) -> str:
        return CONTROL.sub(lambda found: self.names[found[0]], spelled)


def shared_length(first: Sequence[Any], *others: Sequence[Any]) -> int:
    """The length of the beginning that all have in common."""
    columns = enumerate(zip(first, *others, strict=False))
    shortest = min(map(len, (first, *others)))
    return next((at for at, column in columns if len(set(column)) > 1), shortest)


def words(spelled: str) -> str:
    """What is left without control tokens and whitespace."""
    return _NO_WORDS.sub("", spelled)


def last_control(spelled: str) -> str:
    """The last control token, or an empty string."""
    return "".join(CONTROL.findall(spelled)[-1:])
