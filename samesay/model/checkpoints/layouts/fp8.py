"""8-bit floats with a scale for each tensor, row or block: the methods "fp8" and "fbgemm_fp8". They are widened."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.checkpoints.layouts import grids, settings
from samesay.model.checkpoints.layouts.layout import Layout, Part
from samesay.model.files.fields import Fields
from samesay.model.files.tensors import FLOAT8_TYPES, FLOAT_TYPES, Tensors
from samesay.quant import Matrix, recipes

_SCALES = "weight_scale_inv", "weight_scale"  # whatever its name says, each multiplies
_EXPONENTS = "F8_E8M0", "U8"  # scales that are powers of two


@dataclasses.dataclass(frozen=True)
class Fp8(Layout):
    method: str
    block: grids.Cell
    rounds_cache: bool

    @classmethod
    def of(cls, fields: Fields, checkpoint: Checkpoint) -> Self:
        fields.require("expert_dtype", "fp8")
        block = (128, 128) if fields.get("weight_block_size") is None else settings.block(fields, "weight_block_size")
        return cls(fields.text("quant_method"), block, bool(fields.get("kv_cache_scheme")))

    @property
    def recipe(self) -> dict[str, Any]:
        return recipes.imported(self.method, "dense", 8, None)

    @property
    def unapplied(self) -> Sequence[str]:
        return ["activations", "KV cache"] if self.rounds_cache else ["activations"]

    def form(self, part: Part) -> str:
        return "dense"

    def holds(self, tensors: Tensors, part: Part) -> bool:
        entry = tensors.entries.get(part.name)
        return entry is not None and entry.dtype not in FLOAT_TYPES

    def require(self, tensors: Tensors, part: Part) -> list[str]:
        tensors.require(part.name, part.stored_shape, FLOAT8_TYPES)
        name, cell = self._scales(tensors, part)
        grids.require(tensors, name, grids.cells(part.stored_shape, cell), [*FLOAT_TYPES, *_EXPONENTS])
        return [part.name, name]

    def read(self, tensors: Tensors, part: Part) -> Matrix:
        name, cell = self._scales(tensors, part)
        scales = tensors.read(name).reshape(grids.cells(part.stored_shape, cell))
        scales = scales.view("float8_e8m0fnu") if scales.dtype == "uint8" else scales
        matrix = grids.widened(tensors.read(part.name), scales, None, cell, dtype=part.dtype)
        return grids.transposed(matrix) if part.transposed else matrix

    def _scales(self, tensors: Tensors, part: Part) -> tuple[str, grids.Cell]:
        """The name of a matrix's scales, and what each is for. Only their shape tells a tensor's from a row's."""
        names = [f"{part.module}.{name}" for name in _SCALES]
        if (name := next((name for name in names if name in tensors.entries), None)) is None:
            return names[self.method != "fp8"], self.block
        (rows, columns), stored = part.stored_shape, tensors.entries[name].shape
        if grids.fits(stored, ()):
            return name, (rows, columns)
        return name, (1, columns) if stored in ((rows,), (rows, 1)) else self.block
