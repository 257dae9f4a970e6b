"""4-bit checkpoints as AutoAWQ writes them in its version "gemm". They have zero points, whatever they say."""

import dataclasses
from typing import Any, Self

import numpy as np

from samesay.errors import CheckpointError
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.checkpoints.layouts import grids, settings, words
from samesay.model.checkpoints.layouts.layout import Layout, Part
from samesay.model.files.fields import Fields
from samesay.model.files.tensors import Tensors
from samesay.quant import Matrix, recipes

_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of each of eight neighbouring outputs


@dataclasses.dataclass(frozen=True)
class Awq(Layout):
    group: int | None  # None: a whole row
    skipped: tuple[str, ...]
    left_out: tuple[str, ...]  # as in `settings.left_out`

    @classmethod
    def of(cls, fields: Fields, checkpoint: Checkpoint) -> Self:
        fields.require("bits", 4)
        for name in ("version", "format", "checkpoint_format"):
            fields.require(name, "gemm", "GEMM")
        if fields.get("backend") == "llm-awq":
            raise CheckpointError(f"{fields.source}: backend is 'llm-awq', but only AutoAWQ's packing is supported")
        skipped = settings.modules(fields, "modules_to_not_convert", checkpoint)
        return cls(settings.group_size(fields, 128), skipped, settings.left_out(fields))

    @property
    def recipe(self) -> dict[str, Any]:
        return recipes.imported("awq", grids.int4_form(self.group), 4, self.group)

    def form(self, part: Part) -> str:
        is_held = part.is_projection and not part.is_among(self.skipped) and not part.has_any(self.left_out)
        return grids.int4_form(self.group) if is_held else "dense"

    def holds(self, tensors: Tensors, part: Part) -> bool:
        return f"{part.module}.qweight" in tensors.entries

    def require(self, tensors: Tensors, part: Part) -> list[str]:
        (outputs, inputs), module = part.shape, part.module
        if (divisors := f"{module.rpartition('.')[0]}.act.scales") in tensors.entries:
            raise CheckpointError(f"{tensors.source}: {divisors} scales an activation, which is not supported")
        groups, width = -(-inputs // grids.int4_group(self.group, inputs)), -(-outputs // 8)
        tensors.require(f"{module}.qweight", (inputs, width), ["I32"])
        tensors.require(f"{module}.qzeros", (groups, width), ["I32"])
        tensors.require(f"{module}.scales", (groups, outputs))
        return [f"{module}.{name}" for name in ("qweight", "scales", "qzeros")]

    def read(self, tensors: Tensors, part: Part) -> Matrix:
        outputs, inputs = part.shape
        codes, scales, zeros = (tensors.read(f"{part.module}.{name}") for name in ("qweight", "scales", "qzeros"))
        places = (np.arange(0, outputs, 8)[:, None] + _PLACES).reshape(-1)[:outputs]
        codes, zeros = words.repacked_down(codes)[places], words.codes(zeros).T[places]
        return grids.int4(codes, scales.T, zeros, inputs, grids.int4_group(self.group, inputs))
