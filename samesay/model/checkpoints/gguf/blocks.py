"""Turns rows of GGUF's blocks into samesay's forms, or into floats."""

import functools
from collections.abc import Iterable

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Kind

from samesay.model.checkpoints.layouts import grids
from samesay.model.checkpoints.layouts.mxfp4 import GREATEST_SCALE
from samesay.quant import Matrix

FLOATS = {Kind.F32: np.float32, Kind.F16: np.float16, Kind.BF16: ml_dtypes.bfloat16}
# The forms that hold a type's values exactly, smallest first. Each of these types has a scale for every 32 weights.
_FORMS = {
    Kind.Q4_0: ("int4", "q4_1", "q8_0"),
    Kind.Q4_1: ("q4_1",),
    Kind.Q5_0: ("q8_0",),
    Kind.Q8_0: ("q8_0",),
    Kind.IQ4_NL: ("q8_0",),
    Kind.MXFP4: ("mxfp4",),
}
_LOW, _HIGH = np.uint32(0x0F0F0F0F), np.uint32(0xF0F0F0F0)


@functools.cache
def is_readable(kind: Kind) -> bool:
    """Whether the gguf package can widen a type. It has no list of them."""
    try:
        floats(kind, np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8))
    except NotImplementedError:
        return False
    return True


def shared_form(kinds: Iterable[Kind]) -> str:
    """The smallest form that holds all of these types, or "dense"."""
    first, *others = (_FORMS.get(kind, ()) for kind in kinds)
    return next((form for form in first if all(form in other for other in others)), "dense")


def floats(kind: Kind, rows: np.ndarray) -> np.ndarray:
    """The values of rows of bytes: in their own float type, or else in float32."""
    return rows.view(FLOATS[kind]) if kind in FLOATS else gguf.dequantize(rows, kind)


def fits_float32(kind: Kind, rows: np.ndarray) -> bool:
    """Whether no scale is an exponent too large. Only MXFP4 has such scales, in each block's first byte."""
    return kind != Kind.MXFP4 or rows[:, :: gguf.GGML_QUANT_SIZES[kind][1]].max() <= GREATEST_SCALE


def matrix(kind: Kind, rows: np.ndarray, form: str) -> Matrix:
    """Rows of bytes in a form that `shared_form` gave for their type."""
    if form == "dense":
        return grids.dense(floats(kind, rows))
    blocks = rows.reshape(len(rows), -1, gguf.GGML_QUANT_SIZES[kind][1])
    inputs = 32 * blocks.shape[1]
    if form == "mxfp4":
        return grids.matrix(form, [_words(blocks), blocks[..., 0]], inputs)
    scales = _halves(blocks, 0)
    if form == "q8_0":
        return grids.matrix(form, [_integers(kind, blocks), scales], inputs)
    if form == "int4":
        return grids.matrix(form, [_words(blocks), scales, np.full(scales.shape, 8, np.uint8)], inputs)
    minimums = _halves(blocks, 1) if kind == Kind.Q4_1 else grids.exactly(-8 * scales.astype(np.float32), "float16")
    if minimums is None:
        return grids.dense(floats(kind, rows))
    return grids.matrix(form, [_words(blocks), scales, minimums], inputs)


def _halves(blocks: np.ndarray, place: int) -> np.ndarray:
    return blocks.view(np.float16)[..., place]


def _integers(kind: Kind, blocks: np.ndarray) -> np.ndarray:
    """What each block's scale multiplies."""
    if kind == Kind.Q8_0:
        return blocks[..., 2:].view(np.int8).reshape(len(blocks), -1)
    _halves(unscaled := blocks.copy(), 0)[...] = 1
    return floats(kind, unscaled.reshape(len(blocks), -1)).astype(np.int8)


def _words(blocks: np.ndarray) -> np.ndarray:
    """4-bit codes as `nibbles` packs them. In a block's last 16 bytes, byte `j` has the codes `j` and `16 + j`."""
    fours = np.ascontiguousarray(blocks[..., -16:]).view(np.uint32)
    first, second = fours[..., 0::2], fours[..., 1::2]
    halves = first & _LOW | (second & _LOW) << 4, first >> 4 & _LOW | second & _HIGH
    return np.concatenate(halves, axis=-1).reshape(len(blocks), -1)
