"""4-bit checkpoints as AutoGPTQ and GPTQModel write them."""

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


@dataclasses.dataclass(frozen=True)
class Gptq(Layout):
    group: int | None  # None: a whole row
    zeros_less_one: bool  # the first version of the format stores each zero point less one
    borrows: bool  # GPTQModel takes the one from whole words, so a zero point of 0 borrows; other packers lose bits
    stem: str  # what AutoGPTQ calls the file
    head: str | None  # its name, if it is quantised
    left_out: tuple[str, ...]  # as in `settings.left_out`

    @classmethod
    def of(cls, fields: Fields, checkpoint: Checkpoint) -> Self:
        fields.count("bits")
        for name, implemented in {"bits": 4, "is_marlin_format": False, "pack_dtype": "int32"}.items():
            fields.require(name, implemented)
        for name in ("checkpoint_format", "format"):
            fields.require(name, "gptq", "gptq_v2")
        if rotation := fields.get("rotation"):
            raise CheckpointError(f"{fields.source}: rotation is {rotation!r:.80}, which is not supported")
        group = settings.group_size(fields)
        return cls(
            group,
            zeros_less_one=fields.text("checkpoint_format", fields.text("format", "gptq")) == "gptq",
            borrows="gptqmodel" in str(fields.section("meta").get("quantizer")),
            stem=fields.text("model_file_base_name", f"gptq_model-4bit-{group or -1}g"),
            head=checkpoint.family.head_name if fields.get("lm_head") else None,
            left_out=settings.left_out(fields),
        )

    @property
    def recipe(self) -> dict[str, Any]:
        return recipes.imported(
            "gptq" if self.zeros_less_one else "gptq_v2", grids.int4_form(self.group), 4, self.group
        )

    @property
    def file_stem(self) -> str:
        return self.stem

    def form(self, part: Part) -> str:
        is_held = (part.is_projection or part.module == self.head) and not part.has_any(self.left_out)
        return grids.int4_form(self.group) if is_held else "dense"

    def holds(self, tensors: Tensors, part: Part) -> bool:
        return f"{part.module}.qweight" in tensors.entries

    def require(self, tensors: Tensors, part: Part) -> list[str]:
        (outputs, inputs), module = part.shape, part.module
        groups = -(-inputs // grids.int4_group(self.group, inputs))
        packed: dict[str, tuple[int, ...]] = {
            f"{module}.qweight": (-(-inputs // 8), outputs),
            f"{module}.qzeros": (groups, -(-outputs // 8)),
        }
        if f"{module}.g_idx" in tensors.entries:
            packed[f"{module}.g_idx"] = (inputs,)
        for name, shape in packed.items():
            tensors.require(name, shape, ["I32"])
        tensors.require(f"{module}.scales", (groups, outputs))
        return [*packed, f"{module}.scales"]

    def read(self, tensors: Tensors, part: Part) -> Matrix:
        (outputs, inputs), module = part.shape, part.module
        order = grids.order_in(tensors, f"{module}.g_idx", group := grids.int4_group(self.group, inputs))
        codes, scales, zeros = (tensors.read(f"{module}.{name}") for name in ("qweight", "scales", "qzeros"))
        if self.zeros_less_one and not self.borrows and (words.codes(zeros) == 15).any():
            raise CheckpointError(f"{tensors.source}: {module} has a zero point of 0, which its packer cannot store")
        zeros = words.codes(zeros.view(np.uint32) + np.uint32(0x11111111 * self.zeros_less_one))[:, :outputs]
        return grids.int4(
            words.repacked(words.transposed(codes), inputs, order), scales.T, zeros.T, inputs, group, order
        )
