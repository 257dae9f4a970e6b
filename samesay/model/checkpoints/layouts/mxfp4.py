"""Experts in MXFP4, as gpt-oss is published: each stack's `_blocks` of 32 E2M1 codes, and their `_scales`."""

import dataclasses
from fnmatch import fnmatchcase
from typing import Any, Self

from samesay.errors import CheckpointError
from samesay.kernels.quantised import BLOCK
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.checkpoints.layouts import grids, settings, words
from samesay.model.checkpoints.layouts.layout import Layout, Part
from samesay.model.files.fields import Fields
from samesay.model.files.tensors import Tensors
from samesay.quant import Matrix, recipes

GREATEST_SCALE = 252  # above it the largest codes are beyond a float32, and 255 is NaN


@dataclasses.dataclass(frozen=True)
class Mxfp4(Layout):
    skipped: tuple[str, ...]  # modules, in which a star stands for anything

    @classmethod
    def of(cls, fields: Fields, checkpoint: Checkpoint) -> Self:
        if not checkpoint.config.experts:
            raise CheckpointError(f"{fields.source}: mxfp4 is supported only for experts, and this model has none")
        return cls(settings.modules(fields, "modules_to_not_convert", checkpoint))

    @property
    def recipe(self) -> dict[str, Any]:
        return recipes.imported("mxfp4", "mxfp4", 4, BLOCK)

    def form(self, part: Part) -> str:
        is_skipped = any(fnmatchcase(f".{part.module}.", f"*.{module}.*") for module in self.skipped)
        return "mxfp4" if part.is_among(["experts"]) and not is_skipped else "dense"

    def holds(self, tensors: Tensors, part: Part) -> bool:
        return f"{part.module}.blocks" in tensors.entries

    def require(self, tensors: Tensors, part: Part) -> list[str]:
        """The codes have a row for each output, even where the floats would be transposed."""
        grid = grids.cells(part.shape, (1, BLOCK))
        tensors.require(blocks := f"{part.module}.blocks", (*grid, BLOCK // 2), ["U8"])
        tensors.require(scales := f"{part.module}.scales", grid, ["U8", "F8_E8M0"])
        return [blocks, scales]

    def read(self, tensors: Tensors, part: Part) -> Matrix:
        (outputs, inputs), name = part.shape, f"{part.module}.scales"
        pairs, scales = tensors.read(f"{part.module}.blocks").reshape(outputs, -1), tensors.read(name).view("uint8")
        if (greatest := scales.max()) > GREATEST_SCALE:
            raise CheckpointError(
                f"{tensors.source}: {tensors.entries[name].name} has the scale {greatest}, but only those up to "
                f"{GREATEST_SCALE} give weights that a float32 holds"
            )
        return grids.matrix("mxfp4", [words.repacked(pairs, 2 * pairs.shape[1]), scales], inputs)
