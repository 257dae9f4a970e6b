"""Matrices from other libraries' codes and scales: kept if one of samesay's forms has their values, or else widened."""

from collections.abc import Collection
from typing import Any

import numpy as np

from samesay.errors import CheckpointError
from samesay.kernels.quantised import BLOCK, GROUP
from samesay.model.checkpoints.exports.widening import unpack, widen
from samesay.model.files.tensors import FLOAT_TYPES, Tensors
from samesay.quant import Matrix

Cell = tuple[int, int]  # how many outputs and inputs share a scale; the last cells of a matrix may be cut short
_AT_ONCE = 1 << 17  # weights, which stay in a CPU's cache
_INT8_FORMS = {"bfloat16": ("int8", GROUP), "float16": ("q8_0", BLOCK)}  # by the type of their scales


def matrix(form: str, rows: Any, inputs: int, order: Any = None) -> Matrix:
    arrays: Any = [np.ascontiguousarray(array) for array in rows]
    return Matrix.from_rows(form, arrays, inputs, order)


def dense(values: np.ndarray) -> Matrix:
    return matrix("dense", [values], values.shape[1])


def as_floats(matrix: Matrix, dtype: str) -> np.ndarray:
    """The values of a matrix in plain rows, rounded once to `dtype`."""
    return np.asarray(matrix.arrays[0]).astype(dtype, copy=False) if matrix.form == "dense" else widen(matrix, dtype)


def transposed(matrix: Matrix) -> Matrix:
    """A matrix's transpose, widened, since no form has scales that run down the outputs."""
    return dense(as_floats(matrix, "float32").T)


def widened(
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | None,
    cell: Cell,
    order: np.ndarray | None = None,
    levels: np.ndarray | None = None,
    dtype: str = "float32",
) -> Matrix:
    """`(codes - zeros) * scales` in float32, rounded to `dtype`. Each cell has a scale. Codes may index `levels`."""
    if codes.dtype.name.startswith("float8"):  # a table is several times as fast as a cast
        codes, levels = codes.view(np.uint8), np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32)
    (outputs, inputs), result = codes.shape, np.empty(codes.shape, dtype)
    columns, step = None if order is None else np.argsort(order), max(1, _AT_ONCE // inputs)

    def spread(grid: np.ndarray, start: int) -> np.ndarray:
        own = grid[np.arange(start, min(start + step, outputs)) // cell[0]].astype(np.float32)
        return own if own.shape[1] == 1 else own.repeat(cell[1], axis=1)[:, :inputs]

    for start in range(0, outputs, step):
        own = codes[start : start + step]
        values = own.astype(np.float32) if levels is None else levels.take(own, mode="wrap")
        if zeros is not None:
            values -= spread(zeros, start)
        values *= spread(scales, start)
        result[start : start + step] = values if columns is None else values.take(columns, 1)
    return dense(result)


def int4(
    words: np.ndarray, scales: np.ndarray, zeros: np.ndarray, inputs: int, group: int, order: np.ndarray | None = None
) -> Matrix:
    """A matrix from codes as `nibbles` packs them, and a scale and a zero point for each row's groups."""
    if group % BLOCK or (halves := exactly(scales, "float16")) is None:
        return widened(unpack(words)[:, :inputs], scales, zeros, (1, group), order)
    return matrix("int4", [padded(words, group // 8), halves, zeros.astype(np.uint8)], inputs, order)


def int4_group(group: int | None, inputs: int) -> int:
    """How many inputs share a scale, where None is a whole row."""
    return group or inputs + -inputs % BLOCK


def int4_form(group: int | None) -> str:
    return "dense" if (group or 0) % BLOCK else "int4"


def int8(values: np.ndarray, scales: np.ndarray, cell: Cell, order: np.ndarray | None = None) -> Matrix:
    """A matrix from values with no zero point. A cell's scale is repeated for each of the form's own groups."""
    outputs, inputs = values.shape
    for dtype in sorted(_INT8_FORMS, key=lambda name: name != scales.dtype.name):  # so that a slot's parts agree
        form, group = _INT8_FORMS[dtype]
        if (cell[1] >= inputs or cell[1] % group == 0) and (narrow := exactly(scales, dtype)) is not None:
            own = narrow[np.arange(outputs) // cell[0]][:, np.arange(0, inputs, group) // cell[1]]
            return matrix(form, [padded(values, group), own], inputs, order)
    return widened(values, scales, None, cell, order)


def int8_form(group: int | None, dtype: str) -> str:
    """What `int8` is expected to give for scales of this type. Nearly every bfloat16 scale is a float16 too."""
    if dtype == "float32" or (group or 0) % BLOCK:
        return "dense"
    return "int8" if dtype == "bfloat16" and (group or 0) % GROUP == 0 else "q8_0"


def exactly(scales: np.ndarray, dtype: str) -> np.ndarray | None:
    """The scales in another type, or None if that would change one."""
    if scales.dtype.name == dtype:
        return scales
    with np.errstate(over="ignore"):
        narrow = (wide := scales.astype(np.float32)).astype(dtype)
    return narrow if np.array_equal(narrow.astype(np.float32), wide) else None


def padded(array: np.ndarray, multiple: int) -> np.ndarray:
    return np.pad(array, [(0, 0), (0, extra)]) if (extra := -array.shape[1] % multiple) else array


def cells(shape: tuple[int, ...], cell: Cell) -> tuple[int, int]:
    return -(-shape[0] // cell[0]), -(-shape[1] // cell[1])


def fits(stored: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether two shapes differ only in axes of 1, as one scale may be stored as (), (1,) or (1, 1)."""
    return [size for size in stored if size != 1] == [size for size in shape if size != 1]


def require(tensors: Tensors, name: str, shape: tuple[int, int], types: Collection[str] = FLOAT_TYPES) -> None:
    """Checks a tensor that has a value for each cell."""
    entry = tensors.entries.get(name)
    tensors.require(name, entry.shape if entry and len(entry.shape) != 2 and fits(entry.shape, shape) else shape, types)


def order_in(tensors: Tensors, name: str, group: int) -> np.ndarray | None:
    """The inputs, sorted so that each group's are together, from a tensor of their groups. None if they already are."""
    if name not in tensors.entries:
        return None
    groups = tensors.read(name)
    regular = np.arange(len(groups)) // group
    if np.array_equal(groups, regular) or (groups == -1).all():  # as compressed-tensors leaves one that it never set
        return None
    order = np.argsort(groups, kind="stable").astype(np.int32)
    if not np.array_equal(groups[order], regular):
        raise CheckpointError(f"{tensors.source}: {name} does not give each group {group} inputs")
    return order
