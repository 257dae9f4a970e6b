"""Tokenises a long text a part at a time, into exactly the tokens that the whole text has.

A tokenizer needs some 200 bytes of memory for each character that it is given. With BPE, the tokens after a token
boundary do not depend on the text before it. So parts overlap, and are joined where they have the same tokens.
"""

import collections
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from samesay.errors import InputError

PART = 1 << 17  # characters. A text no longer than this is tokenised in one call.
LONGEST_PART = 1 << 20  # of a prompt, where there is no place to join two
_VISIBLE = re.compile(r"\S")


class Excerpt(NamedTuple):
    tokens: list[int]
    total: int  # tokens in the whole text: an estimate, if some of it was never tokenised

    @property
    def amount(self) -> str:
        """The total in words."""
        return f"about {self.total}" if self.total > len(self.tokens) else str(self.total)


class Encoding:
    """The tokens of one text. `reach` is the length of the longest token, or 0 if the text must not be cut."""

    def __init__(self, text: str, encode: Callable[[str], list[int]], reach: int) -> None:
        self._text, self._encode, self._reach, self._overlap = text, encode, reach, max(8 * reach, 256)

    def whole(self) -> list[int]:
        return [token for tokens, _ in self._parts(0, len(self._text)) for token in tokens]

    def first(self, count: int) -> Excerpt:
        """All the tokens if there are at most `count`, and otherwise more than `count` from the start."""
        tokens: list[int] = []
        for part, end in self._parts(0, LONGEST_PART):
            tokens += part
            if len(tokens) > count and end < len(self._text):
                return Excerpt(tokens, len(tokens) * len(self._text) // end + 1)
        return Excerpt(tokens, len(tokens))

    def last(self, count: int) -> Excerpt:
        """The last `count` tokens, and before them the first, which may be a start token."""
        size = max(PART, 8 * count)
        while self._reach and (start := len(self._text) - size) > size:
            if (unsure := self._unsure(start)) and (end := self._last_from(start, count)).total >= unsure + count:
                first = self._encode(self._text[: self._overlap])[:1]
                return Excerpt(first + end.tokens[1:], end.total * len(self._text) // size)
            size *= 4
        return self._last_from(0, count)

    def _last_from(self, start: int, count: int) -> Excerpt:
        first, total, kept = list[int](), 0, collections.deque[int](maxlen=count)
        for tokens, _ in self._parts(start, LONGEST_PART):
            first, total = first or tokens[:1], total + len(tokens)
            kept += tokens
        return Excerpt([*first, *kept] if total > count else list(kept), total)

    def _parts(self, start: int, longest: int) -> Iterator[tuple[list[int], int]]:
        """The tokens from `start` on, in lists, each with about the index in the text at which it ends."""
        given, size = 0, PART if self._reach else len(self._text)
        while True:
            if (end := self._end(start + size)) - start > longest:
                raise InputError(
                    f"the text has over {longest} characters in a row that this model's tokenizer can only take "
                    "in one piece, which is the limit; shorten it, or send token ids"
                )
            tokens = self._encode(self._text[start:end])
            if end == len(self._text):
                yield tokens[given:], end
                return
            if joint := self._joint(tokens, end):
                start, shared, unsure = joint
                yield tokens[given:-unsure], end - self._overlap // 4
                given, size = shared, PART
            else:
                size *= 2

    def _joint(self, tokens: list[int], end: int) -> tuple[int, int, int] | None:
        """Where the next part starts, how many of its tokens these cover, and how many of these it replaces."""
        # In a run such as "aaaa", a start is right only if it is a whole number of tokens from the run's own.
        for start in range(end - self._overlap, end - self._overlap + self._reach):
            if _end_alike(shared := self._encode(self._text[start:end]), tokens):
                sure = len(shared) - len(shared) // 4
                if self._encode(self._text[start : end + self._overlap])[:sure] == shared[:sure]:
                    return start, sure, len(shared) - sure
        return None

    def _unsure(self, start: int) -> int | None:
        """How many tokens from `start` may depend on the text before it. None if there is no telling."""
        if (end := self._end(start + self._overlap)) > start + 2 * self._overlap:
            return None
        # One of the whole text's tokens begins at one of these starts. If they all lead to the same, so does that.
        tokens = self._encode(self._text[start:end])
        others = (self._encode(self._text[start + shift : end]) for shift in range(1, self._reach + 1))
        return len(tokens) if all(_end_alike(tokens, other) for other in others) else None

    def _end(self, index: int) -> int:
        """The next place to end a part. That is never in white space, whose tokens can depend on what follows it."""
        return found.end() if (found := _VISIBLE.search(self._text, index - 1)) else len(self._text)


def _end_alike(tokens: list[int], other: list[int]) -> bool:
    """Whether `other` ends with the second half of `tokens`."""
    return (half := len(tokens) // 2) >= 2 and tokens[-half:] == other[-half:]
