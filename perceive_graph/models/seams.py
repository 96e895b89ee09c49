"""Joins spans that were tokenised one by one into the ids of their joined text.

A tokenizer takes each text for a whole one, so it may add a BOS, an EOS or a leading space.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from perceive_graph.compiler.support.arrays import Array
from perceive_graph.compiler.support.errors import BindError

_SPACES = "▁", "Ġ"  # as sentencepiece and byte-level vocabularies write it
_REMEDY = "or give the model processor= and collate rows of text"


class Piece(NamedTuple):
    """One item's tokens in one span."""

    segment: str
    ids: Array
    encoding: Any = None  # the tokenizer's record of them, which a data set does not keep
    is_bare: bool = True  # False for the output of a tokenizer or processor


def piece_of(segment: str, ids: Array, value: Any, number: int = 0) -> Piece:
    """`value` is what the user gave for the span, and holds these ids as its item `number`."""
    encodings = getattr(value, "encodings", None) or ()
    is_output = isinstance(value, Mapping) and "attention_mask" in value
    encoding = encodings[number] if number < len(encodings) else None
    return Piece(segment, ids, encoding, is_bare=not is_output)


class Seams:
    def __init__(self, tokenizer: Any = None, bos: int | None = None) -> None:
        self._tokenizer, self._bos = tokenizer, bos

    def kept(self, pieces: Sequence[Piece]) -> list[slice]:
        """Of each piece of an item, the tokens that the joined text has too."""
        recorded = [_added(piece.encoding) for piece in pieces if piece.encoding is not None]
        before, after = max(filter(None, recorded), key=_count, default=([], []))
        self._require_no_unrecorded(pieces, before, after)
        filled = [number for number, piece in enumerate(pieces) if len(piece.ids)]
        slices, follows_text = [], False
        for number, (segment, ids, encoding, _) in enumerate(pieces):
            start, stop = 0, len(ids)
            if encoding is not None:
                if follows_text and _begins_with_added_space(encoding):
                    raise BindError(
                        f"the tokenizer put a space before '{segment}' that its text does not "
                        f"have; cut the ids out of those of the joined text, {_REMEDY}"
                    )
                if _has_added(encoding):
                    if number in filled[1:] and ids[: len(before)].tolist() == before:
                        start = len(before)
                    if number in filled[:-1] and ids[stop - len(after) :].tolist() == after:
                        stop -= len(after)
            follows_text |= len(ids) > 0 and (encoding is None or _added(encoding) is not None)
            slices.append(slice(start, stop))
        return slices

    def tokenise(self, texts: Sequence[tuple[str, str]]) -> list[list[int]]:
        """The ids of an item's joined text, cut where its `(segment, text)` spans meet."""
        if self._tokenizer is None:
            raise BindError(
                f"'{texts[0][0]}' takes token ids, not text, unless the model has processor="
            )
        joined = "".join(text for _, text in texts)
        encoded = self._tokenizer(joined, return_offsets_mapping=True)
        ends = list(accumulate(len(text) for _, text in texts))
        spans: list[list[int]] = [[] for _ in texts]
        number = 0
        for token, (start, stop) in zip(
            encoded["input_ids"], encoded["offset_mapping"], strict=True
        ):
            text = joined[start:stop]
            if text.strip():  # whitespace goes with the word that it was merged into
                start, stop = stop - len(text.lstrip()), start + len(text.rstrip())
            if start < stop:
                number = bisect_right(ends, start)
                if stop > ends[number] and text.strip():
                    raise BindError(
                        f"the token {text!r} runs on past the end of '{texts[number][0]}'; put "
                        "whitespace between the texts"
                    )
            spans[number].append(token)
        return spans

    def _require_no_unrecorded(
        self, pieces: Sequence[Piece], before: list[int], after: list[int]
    ) -> None:
        """With no record, a BOS that the tokenizer added looks like one that was meant."""
        if self._tokenizer is not None:
            before, after = self._added_by_tokenizer
        elif all(piece.encoding is None and not piece.is_bare for piece in pieces):
            before = [] if self._bos is None else [self._bos]
        filled = [piece for piece in pieces if len(piece.ids)]
        all_begin = before and all(p.ids[: len(before)].tolist() == before for p in filled)
        all_end = after and all(p.ids[-len(after) :].tolist() == after for p in filled)
        suspects = [*(filled[1:] if all_begin else ()), *(filled[:-1] if all_end else ())]
        for piece in suspects:
            if piece.encoding is None:
                raise BindError(
                    f"'{piece.segment}' has the special tokens that a tokenizer puts around a "
                    "whole text, as has each other span; tokenize it with "
                    f"add_special_tokens=False, {_REMEDY}"
                )

    @cached_property
    def _added_by_tokenizer(self) -> tuple[list[int], list[int]]:
        encodings = getattr(self._tokenizer("a"), "encodings", None)
        return (encodings and _added(encodings[0])) or ([], [])


def _added(encoding: Any) -> tuple[list[int], list[int]] | None:
    """The ids that the tokenizer put before and after a text. An empty text does not show which."""
    valid = np.array(encoding.attention_mask, bool)
    ids = np.array(encoding.ids, np.int64)[valid].tolist()
    (own,) = (np.array(encoding.special_tokens_mask)[valid] == 0).nonzero()
    return (ids[: own[0]], ids[own[-1] + 1 :]) if len(own) else None


def _count(added: tuple[list[int], list[int]]) -> int:
    return sum(map(len, added))


def _has_added(encoding: Any) -> bool:
    return any(map(min, encoding.special_tokens_mask, encoding.attention_mask))


def _begins_with_added_space(encoding: Any) -> bool:
    """Such a space takes up no character of the text."""
    own = [at for at, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
    if not own or not (token := encoding.tokens[own[0]]).startswith(_SPACES):
        return False
    offsets: list[tuple[int, int]] = [encoding.offsets[at] for at in own[:2]]
    (start, stop), *others = offsets
    if len(token) == 1:
        return start == 0 < stop and any(later == 0 < end for later, end in others)
    letters = [each for each in token if token[0] != "Ġ" or not _continues(each)]
    return start == 0 and stop < len(letters)


def _continues(letter: str) -> bool:
    """Whether a byte-level vocabulary writes this for a byte that continues a character."""
    return "\xa1" <= letter <= "\xbf" or "\u0122" <= letter <= "\u0143"
