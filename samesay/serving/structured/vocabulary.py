"""A model's tokens as bytes, and sets of them as masks: a bit for each id, in 32-bit words."""

import functools
from collections.abc import Collection, Iterable

import numpy as np

from samesay.errors import InputError
from samesay.model import Tokenizer

Mask = np.ndarray


def mask_words(vocabulary: int) -> int:
    """The length of a mask, which has a bit to spare for the end token that llguidance is told of."""
    return vocabulary // 32 + 1


def allows(mask: Mask, token: int) -> bool:
    return 0 <= token < 32 * len(mask) and bool(mask[token >> 5] >> (token & 31) & 1)


class Vocabulary:
    """A model's tokens, by their bytes. It takes a few tenths of a second to make."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.bytes = tokenizer.token_bytes(size)
        self.special = {token for token in (*tokenizer.special_tokens, *end_tokens) if token < size}
        self._ids = {data: token for token, data in enumerate(self.bytes) if data and token not in self.special}
        self._longest = max(map(len, self._ids))
        self.everything = np.packbits(np.arange(32 * mask_words(size)) < size, bitorder="little").view(np.uint32)
        self.spaced = self.mask(token for data, token in self._ids.items() if data.startswith(b" "))
        self.overshooting = functools.lru_cache(64)(self._overshooting)

    def mask(self, tokens: Iterable[int]) -> Mask:
        mask = np.zeros(mask_words(len(self.bytes)), np.uint32)
        for token in tokens:
            if token < len(self.bytes):
                mask[token >> 5] |= np.uint32(1 << (token & 31))
        return mask

    def spell(self, data: bytes, *, special: bool) -> list[int]:
        """Tokens whose bytes are exactly these: the tokenizer's own choice if that is exact, else the longest."""
        for context in (b"", b"\n"):  # a tokenizer may add a space at the start of a text
            tokens, length = self._tokenizer.encode_plainly((context + data).decode(errors="replace")), 0
            start = len(tokens)
            while start and length < len(data) and tokens[start - 1] < len(self.bytes):
                start -= 1
                length += len(self.bytes[tokens[start]])
            own = tokens[start:]
            if b"".join(self.bytes[token] for token in own) == data and (special or self.special.isdisjoint(own)):
                return own
        return self._greedily(data)

    def _greedily(self, data: bytes) -> list[int]:
        tokens, at = [], 0
        while at < len(data):
            ends = range(min(len(data), at + self._longest), at, -1)
            if (end := next((end for end in ends if data[at:end] in self._ids), None)) is None:
                raise InputError(f"the model's tokens cannot spell {data.decode(errors='replace')!r:.80}")
            tokens.append(self._ids[data[at:end]])
            at = end
        return tokens

    def _overshooting(self, marker: bytes) -> dict[bytes, Mask]:
        """The tokens that would finish a marker and go on, for each start of the marker that has any."""
        suspects = {token: data[:-1] for token, data in enumerate(self.bytes) if marker[-1] in data[:-1]}
        starts = (marker[:length] for length in range(len(marker)))
        found = {start: [token for token, data in suspects.items() if marker in start + data] for start in starts}
        return {start: self.mask(tokens) for start, tokens in found.items() if tokens}
