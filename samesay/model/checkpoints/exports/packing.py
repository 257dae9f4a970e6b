"""Writes int4 projections for `layouts.gptq` to read: as `gptq_v2`, since plain `gptq` has no zero point of 0."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from samesay.errors import InputError
from samesay.model.checkpoints.checkpoint import Pretrained
from samesay.model.checkpoints.exports.widening import unpack
from samesay.model.checkpoints.layouts import words
from samesay.model.checkpoints.layouts.layout import is_projection
from samesay.model.files.writing import Header
from samesay.model.layers import Router
from samesay.model.layers.slots import Slot
from samesay.model.parameters import linears, parameters
from samesay.quant import Matrix

_MULTIPLE = 32  # of a projection's sizes, which the layout's readers count on


def is_packed(slot: Slot, value: Any) -> bool:
    """Whether the layout holds a parameter in 4 bits. It has floats for embeddings, heads, routers and int8."""
    return is_projection(slot) and value.form != "int8"


def settings(loaded: Pretrained) -> dict[str, Any]:
    """The `quantization_config` of a quantised model. One that the layout cannot hold is refused."""
    slots, packed, widened = dict(parameters(loaded.model.blank())), [], list[str]()
    for name, value in parameters(loaded.model):
        if not is_projection(slot := slots[name]):
            continue
        if slot.fused:
            raise InputError(f"the gptq layout has no place for {slot.stack_name}, which is fused; export it widened")
        if loaded.quant == "int4" and not is_packed(slot, value):
            widened += slot.tensors
            continue
        packed.append(value)
        for tensor, shape in slot.tensors.items():
            if value.form != "int4":
                raise InputError(f"the gptq layout holds int4, but {tensor} is {value.form}; export it widened")
            if any(size % _MULTIPLE for size in shape):
                raise InputError(
                    f"the gptq layout needs sizes that are multiples of {_MULTIPLE}, but {tensor} is {shape}; "
                    "export it widened"
                )
    groups = sorted({matrix.group for matrix in packed})
    if len(groups) > 1 and any(matrix.group != matrix.shape[1] for matrix in packed):
        raise InputError(f"the gptq layout has one group size, but the model has {groups}; export it widened")
    return {
        **({"dynamic": left_out} if (left_out := _left_out(loaded, widened)) else {}),
        "quant_method": "gptq",
        "checkpoint_format": "gptq_v2",
        "format": "gptq_v2",
        "bits": 4,
        "group_size": groups[0] if len(groups) == 1 else -1,
        "sym": False,
        "desc_act": any(matrix.order is not None for matrix in packed),
        "act_group_aware": False,
        "lm_head": False,
        "pack_dtype": "int32",
    }


def _left_out(loaded: Pretrained, widened: list[str]) -> dict[str, Any]:
    """GPTQModel's patterns for the blocks' small projections and the `widened` tensors, which are not packed."""
    blank = loaded.model.blank()
    slots: list[Any] = [x.matrix for block in blank.blocks for x in linears(block) if not isinstance(x, Router)]
    ends = {name.split(".")[-2] for slot in slots if not is_projection(slot) for name in slot.tensors}
    ends |= {re.sub(r"^\D*\.(?=\d)|\.weight$", "", name) for name in widened}  # from the block's number on
    return {rf"-:.*\.{re.escape(end)}$": {} for end in sorted(ends)}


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
    orders = np.atleast_2d(np.arange(inputs) if matrix.order is None else matrix.order)
    for outputs, _ in slot.tensors.values():
        columns = np.argsort(orders[start * len(orders) // matrix.shape[0]])  # where each input is stored
        codes, scales, zeros = (np.asarray(array)[start : start + outputs] for array in matrix.arrays)
        start += outputs
        yield words.of(unpack(codes)[:, slice(inputs) if matrix.order is None else columns]).T
        yield words.of(zeros.T)
        yield (columns // matrix.group).astype(np.int32)
        yield scales.T
