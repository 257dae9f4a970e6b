"""Writes int4 projections for `layouts.gptq` to read: as `gptq_v2`, since plain `gptq` has no zero point of 0."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from samesay.errors import InputError
from samesay.model.checkpoints.checkpoint import Pretrained
from samesay.model.checkpoints.exports.widening import unpack
from samesay.model.files.writing import Header
from samesay.model.layers.slots import Slot
from samesay.model.parameters import parameters
from samesay.quant import Matrix

_MULTIPLE = 32  # of a projection's sizes, which the layout's readers count on


def is_packed(slot: Slot) -> bool:
    """Whether the layout holds a parameter in 4 bits. It has floats for embeddings, heads and routers."""
    return slot.split is not None and slot.split.kind in ("inputs", "outputs")


def settings(loaded: Pretrained) -> dict[str, Any]:
    """The `quantization_config` of a quantised model. One that the layout cannot hold is refused."""
    assert loaded.recipe
    slots, shuffled = dict(parameters(loaded.model.blank())), False
    for name, value in parameters(loaded.model):
        if not is_packed(slot := slots[name]):
            continue
        shuffled |= value.order is not None
        for tensor, shape in slot.tensors.items():
            if value.form != "int4":
                raise InputError(f"the gptq layout holds int4, but {tensor} is {value.form}; export it widened")
            if any(size % _MULTIPLE for size in shape):
                raise InputError(
                    f"the gptq layout needs sizes that are multiples of {_MULTIPLE}, but {tensor} is {shape}; "
                    "export it widened"
                )
    return {
        "quant_method": "gptq",
        "checkpoint_format": "gptq_v2",
        "format": "gptq_v2",
        "bits": 4,
        "group_size": loaded.recipe["group"] or -1,
        "sym": False,
        "desc_act": shuffled,
        "act_group_aware": False,
        "lm_head": False,
        "pack_dtype": "int32",
    }


def headers(slot: Slot, matrix: Matrix) -> Iterator[Header]:
    for name, (outputs, inputs) in slot.tensors.items():
        module, groups = name.removesuffix(".weight"), -(-inputs // matrix.group)
        yield Header(f"{module}.qweight", "int32", (inputs // 8, outputs))
        yield Header(f"{module}.qzeros", "int32", (groups, outputs // 8))
        yield Header(f"{module}.g_idx", "int32", (inputs,))
        yield Header(f"{module}.scales", "float16", (groups, outputs))


def arrays(slot: Slot, matrix: Matrix) -> Iterator[np.ndarray]:
    """The tensors that `headers` lists, from a matrix in plain rows."""
    inputs, start = matrix.shape[1], 0
    columns = np.arange(inputs) if matrix.order is None else np.argsort(matrix.order)  # where each input is stored
    for outputs, _ in slot.tensors.values():
        words, scales, zeros = (np.asarray(array)[start : start + outputs] for array in matrix.arrays)
        start += outputs
        yield _words(unpack(words)[:, slice(inputs) if matrix.order is None else columns]).T
        yield _words(zeros.T)
        yield (columns // matrix.group).astype(np.int32)
        yield scales.T


def _words(codes: np.ndarray) -> np.ndarray:
    """Eight neighbours of a row to a word, the first in the lowest bits."""
    return np.ascontiguousarray(codes[:, 0::2] | codes[:, 1::2] << 4).view(np.int32)
