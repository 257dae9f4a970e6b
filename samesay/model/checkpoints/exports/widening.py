"""A quantised matrix as floats, and its codes again from those floats.

This is NumPy, so that a machine that loads an export finds the very codes that the machine that wrote it found.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from samesay.kernels.nibbles import FP4_LEVELS, NF4_LEVELS
from samesay.kernels.quantised import FORMATS
from samesay.quant import Matrix

_AT_ONCE = 1 << 17  # weights, which stay in a CPU's cache
_NF4_STEPS = 32  # to a unit: its levels are over two such steps apart
_NF4_CODES = np.abs(np.linspace(-1, 1, 2 * _NF4_STEPS + 1)[:, None] - NF4_LEVELS).argmin(axis=1).astype(np.uint8)
_FP4_CODES = np.abs(np.arange(13)[:, None] / 2 - FP4_LEVELS[:8]).argmin(axis=1).astype(np.uint8)  # by a size in halves


def widen(matrix: Matrix, dtype: str) -> np.ndarray:
    """The values that a quantised matrix in plain rows stands for, rounded once to `dtype`."""
    arrays, wide = list(map(np.asarray, matrix.arrays)), np.empty(matrix.shape, dtype)
    inverse = None if matrix.order is None else np.argsort(matrix.order)
    stored = FORMATS[matrix.form]
    levels = NF4_LEVELS if stored.nf4 else FP4_LEVELS if matrix.form == "mxfp4" else None
    for rows, columns in _blocks(matrix.shape, inverse):
        codes = arrays[0][rows] if stored.bits == 8 else unpack(arrays[0][rows])
        scales, *offsets = _in_floats(matrix.form, arrays[1:], rows)
        groups = (codes.astype(np.float32) if levels is None else levels[codes]).reshape(*scales.shape[:2], -1)
        if matrix.form == "int4":
            groups -= offsets[0]
        groups *= scales
        if matrix.form == "q4_1":
            groups += offsets[0]
        wide[rows] = groups.reshape(len(codes), -1)[:, columns]
    return wide


def narrow(wide: np.ndarray, form: str, group: int, grid: Sequence[np.ndarray], order: np.ndarray | None) -> np.ndarray:
    """The first of a matrix's arrays, from its values and the others. A scale of 0 or an underflow can hide a code."""
    depth, stored = grid[0].shape[1] * group, FORMATS[form]
    found = np.empty((len(wide), depth), np.int8) if stored.bits == 8 else np.empty((len(wide), depth // 8), np.uint32)
    for rows, columns in _blocks(wide.shape, order):
        scales, *offsets = _in_floats(form, grid, rows)
        padded = np.zeros((len(scales), depth), np.float32)
        padded[:, : wide.shape[1]] = wide[rows][:, columns]
        groups = padded.reshape(len(scales), -1, group)
        with np.errstate(all="ignore"):
            points = (groups - offsets[0] if form == "q4_1" else groups) / scales
        points[~np.isfinite(points)] = 0
        if stored.bits == 8:  # int8 stops at -127, since stored exports' corrections are counted from that
            codes = np.rint(points).clip(-127 if form == "int8" else -128, 127).astype(np.int8)
        elif stored.nf4:
            codes = _NF4_CODES[np.rint((points.clip(-1, 1) + 1) * _NF4_STEPS).astype(np.uint8)]
        elif form == "mxfp4":
            signs = np.signbit(points) * np.uint8(8)
            codes = _FP4_CODES[np.rint(2 * np.abs(points).clip(max=6)).astype(np.uint8)] | signs
        else:
            codes = (np.rint(points) + (offsets[0] if form == "int4" else 0)).clip(0, 15).astype(np.uint8)
        found[rows] = codes.reshape(-1, depth) if stored.bits == 8 else _pack(codes.reshape(-1, depth))
    return found


def unpack(words: np.ndarray) -> np.ndarray:
    """The codes in 32-bit words, as `nibbles` packs them."""
    halves = np.stack([words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F], axis=-1)
    return np.ascontiguousarray(halves).reshape(len(words), -1).view(np.uint8)


def _in_floats(form: str, grid: Sequence[np.ndarray], rows: slice) -> list[np.ndarray]:
    """Some rows of a grid's arrays in float32, with an axis for the weights of a group."""
    if form == "mxfp4":
        return [np.ldexp(np.float32(1), grid[0][rows].astype(np.int32) - 127)[..., None]]
    return [array[rows].astype(np.float32)[..., None] for array in grid]


def _pack(codes: np.ndarray) -> np.ndarray:
    halves = codes.view(np.uint32)
    return halves[:, 0::2] | halves[:, 1::2] << 4


def _blocks(shape: tuple[int, ...], order: np.ndarray | None) -> Iterator[tuple[slice, slice | np.ndarray]]:
    """A few rows at a time, with their order: a stack may have one for each of its matrices."""
    orders: list[slice | np.ndarray] = [slice(shape[1])] if order is None else list(np.atleast_2d(order))
    each, count = shape[0] // len(orders), max(1, _AT_ONCE // shape[1])
    for first, columns in zip(range(0, shape[0], each), orders, strict=True):
        for start in range(first, first + each, count):
            yield slice(start, min(start + count, first + each)), columns
