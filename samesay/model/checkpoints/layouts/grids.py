"""Matrices from other libraries' codes and scales: kept if one of samesay's forms has their values, or else widened."""

from typing import Any

import numpy as np

from samesay.errors import CheckpointError
from samesay.kernels.quantised import BLOCK
from samesay.model.checkpoints.exports.widening import unpack
from samesay.model.files.tensors import Tensors
from samesay.quant import Matrix

SHIFTS = 0, 8, 16, 24, 4, 12, 20, 28  # of each code in a word, as `nibbles` packs them


def matrix(form: str, rows: Any, inputs: int, order: Any = None) -> Matrix:
    return Matrix.from_rows(form, [np.ascontiguousarray(array) for array in rows], inputs, order)


def dense(values: np.ndarray) -> Matrix:
    return matrix("dense", [values], values.shape[1])


def exactly(scales: np.ndarray, dtype: str) -> np.ndarray | None:
    """The scales in another type, or None if that would change one."""
    if scales.dtype == dtype:
        return scales
    with np.errstate(over="ignore"):
        narrow = (wide := scales.astype(np.float32)).astype(dtype)
    return narrow if np.array_equal(narrow.astype(np.float32), wide) else None


def padded(array: np.ndarray, multiple: int) -> np.ndarray:
    return np.pad(array, [(0, 0), (0, extra)]) if (extra := -array.shape[1] % multiple) else array


def spread(values: np.ndarray, cell: tuple[int, int], shape: tuple[int, ...]) -> np.ndarray:
    """A value for each cell of a matrix, repeated over it. The last cells may be cut short, and one cell broadcasts."""
    for axis in (1, 0):
        if values.shape[axis] > 1 and cell[axis] > 1:
            values = values.take(np.arange(shape[axis]) // cell[axis], axis)
    return values


def widened(
    points: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | None,
    cell: tuple[int, int],
    order: np.ndarray | None = None,
) -> Matrix:
    """`(points - zeros) * scales` in float32, with a scale and a zero point for each cell. `points` is overwritten."""
    values = points.astype(np.float32, copy=False)
    if zeros is not None:
        values -= spread(zeros.astype(np.float32), cell, values.shape)
    values *= spread(scales.astype(np.float32), cell, values.shape)
    return dense(values if order is None else values.take(np.argsort(order), 1))


def int4_group(group: int | None, inputs: int) -> int:
    """How many inputs share a scale, where None is a whole row."""
    return group or inputs + -inputs % BLOCK


def int4(
    words: np.ndarray, scales: np.ndarray, zeros: np.ndarray, inputs: int, group: int, order: np.ndarray | None = None
) -> Matrix:
    """From codes as `nibbles` packs them, and a scale and a zero point for each row's groups."""
    if group % BLOCK or (halves := exactly(scales, "float16")) is None:
        return widened(unpack(words)[:, :inputs], scales, zeros, (1, group), order)
    return matrix("int4", [padded(words, group // 8), halves, zeros.astype(np.uint8)], inputs, order)


def codes(words: np.ndarray) -> np.ndarray:
    """The 4-bit codes in words that have eight neighbours of a row each, the first in the lowest bits."""
    pairs = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(words), -1)


def repacked(words: np.ndarray, inputs: int, order: np.ndarray | None = None) -> np.ndarray:
    """Words such as `codes` takes, as `nibbles` packs them, with their inputs in this order."""
    words = np.ascontiguousarray(words).view(np.uint32)
    if order is None and inputs % 8 == 0:
        for shift, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):  # swaps the middle bytes, then each half's middle codes
            moved = (words ^ words >> shift) & mask
            words = words ^ moved ^ moved << shift
        return words
    sources, result = np.arange(inputs) if order is None else order, np.zeros_like(words)
    for place, shift in enumerate(SHIFTS):
        word, within = np.divmod(sources[place::8], 8)
        result[:, : len(word)] |= (words.take(word, 1) >> (4 * within).astype(np.uint32) & 15) << shift
    return result


def order_in(tensors: Tensors, name: str, group: int) -> np.ndarray | None:
    """The inputs, sorted so that each group's are together, from a tensor of their groups. None if they already are."""
    if name not in tensors.entries:
        return None
    groups = tensors.read(name)
    if np.array_equal(groups, regular := np.arange(len(groups)) // group):
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], regular):
        raise CheckpointError(f"{tensors.source}: {name} does not give each group {group} inputs")
    return order
