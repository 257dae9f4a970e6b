"""Checkpoints as bitsandbytes writes them: 4-bit levels with a scale for each block, and LLM.int8()."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from samesay.errors import CheckpointError
from samesay.kernels.nibbles import NF4_LEVELS
from samesay.kernels.quantised import GROUP
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.checkpoints.layouts import grids, settings, words
from samesay.model.checkpoints.layouts.layout import Layout, Part
from samesay.model.files.fields import Fields
from samesay.model.files.tensors import TYPES, Tensors
from samesay.quant import Matrix, recipes

_MOST_BLOCK = _MOST_STATE_BYTES = 4096


def of(fields: Fields, checkpoint: Checkpoint) -> Layout:
    if fields.flag("load_in_4bit", False) == fields.flag("load_in_8bit", False):
        raise CheckpointError(f"{fields.source}: just one of load_in_4bit and load_in_8bit must be true")
    if fields.get("load_in_8bit"):
        return EightBits()
    fields.require("bnb_4bit_quant_type", "nf4", "fp4")
    # A scale is the largest weight of its block, so it has that weight's type unless it was quantised in turn.
    is_narrow = checkpoint.stated_dtype == "bfloat16" and not fields.flag("bnb_4bit_use_double_quant", False)
    skipped = settings.modules(fields, "llm_int8_skip_modules", checkpoint)
    head = None if fields.get("llm_int8_skip_modules") is None else checkpoint.family.head_name
    return FourBits(fields.text("bnb_4bit_quant_type", "fp4"), "nf4" if is_narrow else "nf4_f32", skipped, head)


class _State(NamedTuple):
    """How a matrix was quantised. Blocks run on from one row into the next."""

    block: int
    nested_block: int | None  # scales that share a scale, if they are quantised too
    offset: float  # to add to those


@dataclasses.dataclass(frozen=True)
class FourBits(Layout):
    kind: str  # "nf4" or "fp4"
    nf4_form: str
    skipped: tuple[str, ...]
    head: str | None  # its name, if only `skipped` would spare it

    @property
    def recipe(self) -> dict[str, Any]:
        return recipes.imported(f"bitsandbytes {self.kind}", "nf4" if self.kind == "nf4" else "dense", 4, GROUP)

    def quantises(self, part: Part) -> bool:
        return (part.is_projection or part.module == self.head) and not part.is_among(self.skipped)

    def form(self, part: Part) -> str:
        return self.nf4_form if self.quantises(part) and self.kind == "nf4" and part.shape[1] % GROUP == 0 else "dense"

    def holds(self, tensors: Tensors, part: Part) -> bool:
        return f"{part.name}.absmax" in tensors.entries

    def require(self, tensors: Tensors, part: Part) -> list[str]:
        state, count = self._state(tensors, part), math.prod(part.shape)
        # The codes' bytes may pass for any type, so that FSDP can shard them.
        dtype = entry.dtype if (entry := tensors.entries.get(part.name)) and entry.dtype in TYPES else "U8"
        tensors.require(part.name, (-(-count // 2 // np.dtype(TYPES[dtype]).itemsize), 1), [dtype])
        blocks = -(-count // state.block)
        shapes = {"quant_map": (16, "F32"), "absmax": (blocks, "U8" if state.nested_block else "F32")}
        if state.nested_block:
            shapes |= {"nested_quant_map": (256, "F32"), "nested_absmax": (-(-blocks // state.nested_block), "F32")}
        for name, (size, dtype) in shapes.items():
            tensors.require(f"{part.name}.{name}", (size,), [dtype])
        return [part.name, self._state_name(part), *(f"{part.name}.{name}" for name in shapes)]

    def read(self, tensors: Tensors, part: Part) -> Matrix:
        state, (outputs, inputs) = self._state(tensors, part), part.shape
        levels, scales = (tensors.read(f"{part.name}.{name}") for name in ("quant_map", "absmax"))
        if state.nested_block:
            table, steps = (tensors.read(f"{part.name}.nested_{name}") for name in ("quant_map", "absmax"))
            scales = table[scales] * steps[np.arange(len(scales)) // state.nested_block] + np.float32(state.offset)
        pairs: np.ndarray = tensors.read(part.name).reshape(1, -1).view(np.uint8)
        pairs = pairs << 4 | pairs >> 4  # the first code is in the high half
        if np.array_equal(levels, NF4_LEVELS) and inputs % GROUP == 0 and state.block % GROUP == 0:
            scales = scales[np.arange(0, outputs * inputs, GROUP) // state.block].reshape(outputs, -1)
            codes, narrow = words.repacked(pairs.reshape(outputs, -1), inputs), grids.exactly(scales, "bfloat16")
            return grids.matrix(
                "nf4_f32" if narrow is None else "nf4", [codes, scales if narrow is None else narrow], inputs
            )
        codes = grids.padded(words.codes(pairs)[:, : outputs * inputs], state.block).reshape(len(scales), -1)
        blocks = grids.widened(codes, scales[:, None], None, (1, state.block), levels=levels).arrays[0]
        return grids.dense(np.asarray(blocks).reshape(-1)[: outputs * inputs].reshape(part.shape))

    def _state_name(self, part: Part) -> str:
        return f"{part.name}.quant_state.bitsandbytes__{self.kind}"

    def _state(self, tensors: Tensors, part: Part) -> _State:
        """A matrix's settings, which are JSON in a tensor of bytes."""
        entry = tensors.entries.get(name := self._state_name(part))
        tensors.require(name, (min(math.prod(entry.shape), _MOST_STATE_BYTES) if entry else 0,), ["U8"])
        try:
            fields = Fields({**json.loads(tensors.read(name).tobytes())}, f"{name} in {tensors.source}")
        except (ValueError, TypeError, RecursionError):
            raise CheckpointError(f"{tensors.source}: {name} does not hold a JSON object") from None
        if (shape := fields.get("shape")) != list(part.shape):
            raise CheckpointError(f"{fields.source}: shape is {shape!r:.80}, but the config implies {list(part.shape)}")
        block = fields.count("blocksize", most=_MOST_BLOCK)
        if fields.get("nested_blocksize") is None:
            return _State(block, None, 0)
        fields.require("nested_dtype", "float32")
        offset = 0 if fields.get("nested_offset") == 0 else fields.number("nested_offset")
        return _State(block, fields.count("nested_blocksize"), offset)


class EightBits(Layout):
    """LLM.int8(), whose values are 127ths of a row's scale. No 16-bit scale is exactly that, so they are widened."""

    @property
    def recipe(self) -> dict[str, Any]:
        return recipes.imported("bitsandbytes int8", "dense", 8, None)

    @property
    def unapplied(self) -> Sequence[str]:
        return ["activations"]

    def form(self, part: Part) -> str:
        return "dense"

    def holds(self, tensors: Tensors, part: Part) -> bool:
        return f"{part.module}.SCB" in tensors.entries

    def require(self, tensors: Tensors, part: Part) -> list[str]:
        tensors.require(part.name, part.shape, ["I8"])
        tensors.require(scales := f"{part.module}.SCB", part.shape[:1])
        if (tiling := f"{part.module}.weight_format") not in tensors.entries:
            return [part.name, scales]
        tensors.require(tiling, (), ["U8"])
        if tensors.read(tiling):
            raise CheckpointError(f"{tensors.source}: {tiling} names a GPU's tiling, but only plain rows are supported")
        return [part.name, scales, tiling]

    def read(self, tensors: Tensors, part: Part) -> Matrix:
        scales = tensors.read(f"{part.module}.SCB")[:, None]
        whole = grids.widened(tensors.read(part.name), scales, None, (1, part.shape[1])).arrays[0]
        return grids.dense(np.asarray(whole) * np.float32(1 / 127))
