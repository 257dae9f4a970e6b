"""4-bit codes in words that hold eight neighbours, the first in the lowest bits, as most libraries pack them."""

import functools

import numpy as np

_SHIFTS = 0, 8, 16, 24, 4, 12, 20, 28  # of each code in a word, as `nibbles` packs them


def codes(words: np.ndarray) -> np.ndarray:
    pairs = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(words), -1)


def of(codes: np.ndarray) -> np.ndarray:
    """The words of rows of codes in uint8."""
    codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % 8)])
    return np.ascontiguousarray(codes[:, 0::2] | codes[:, 1::2] << 4).view(np.int32)


def transposed(words: np.ndarray) -> np.ndarray:
    """A copy of the transpose, made in strips that stay in a CPU's cache."""
    result = np.empty(words.shape[::-1], words.dtype)
    for start in range(0, len(words), 32):
        result[:, start : start + 32] = words[start : start + 32].T
    return result


def repacked(words: np.ndarray, inputs: int, order: np.ndarray | None = None) -> np.ndarray:
    """The words as `nibbles` packs them, with their inputs in this order."""
    words = np.ascontiguousarray(words).view(np.uint32)
    if order is None and inputs % 8 == 0:
        for shift, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):  # swaps the middle bytes, then each half's middle codes
            moved = (words ^ words >> shift) & mask
            words = words ^ moved ^ moved << shift
        return words
    sources, result = np.arange(inputs) if order is None else order, np.zeros_like(words)
    for place, shift in enumerate(_SHIFTS):
        word, within = np.divmod(sources[place::8], 8)
        result[:, : len(word)] |= (words.take(word, 1) >> (4 * within).astype(np.uint32) & 15) << shift
    return result


def repacked_down(words: np.ndarray) -> np.ndarray:
    """`repacked` for the transpose: a row for each of the codes that `words` has side by side."""
    eights = np.pad(words.view(np.uint32), [(0, -len(words) % 8), (0, 0)]).reshape(-1, 8, words.shape[1])
    result = np.zeros((words.shape[1], 8, len(eights)), np.uint32)
    for place in range(8):
        moved = ((eights[:, row] >> 4 * place & 15) << shift for row, shift in enumerate(_SHIFTS))
        result[:, place] = functools.reduce(np.bitwise_or, moved).T
    return result.reshape(-1, len(eights))
