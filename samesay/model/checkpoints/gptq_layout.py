"""Reads 4-bit checkpoints in the layout that AutoGPTQ and GPTQModel write. docs/quantisation.md describes it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samesay.errors import CheckpointError
from samesay.kernels import nibbles
from samesay.kernels.padding import pad_axis
from samesay.kernels.quantised import BLOCK
from samesay.model.checkpoints.checkpoint import Checkpoint
from samesay.model.files.fields import Fields
from samesay.model.files.tensors import Tensors
from samesay.model.layers.slots import Slot
from samesay.quant import Matrix

_SHIFTS = np.arange(0, 32, 4, dtype=np.uint32)


@dataclasses.dataclass(frozen=True)
class GptqLayout:
    group: int | None  # None: a whole row
    zeros_less_one: bool  # the first version of the format stores each zero point less one
    borrows: bool  # GPTQModel takes the one from whole words, so a zero point of 0 borrows; other packers lose bits
    file_stem: str  # what AutoGPTQ calls the file, if it is not model.safetensors

    @classmethod
    def find(cls, checkpoint: Checkpoint) -> "GptqLayout | None":
        """A checkpoint's layout, or None if it is not quantised. Any other quantised layout is refused."""
        inner, outer = checkpoint.fields.section("quantization_config"), checkpoint.files.fields("quantize_config.json")
        if not inner.values and not outer.values:
            return None
        for name in ("quant_method", "bits", "group_size", "checkpoint_format"):
            if None not in (inner.get(name), outer.get(name)) and inner.get(name) != outer.get(name):
                raise CheckpointError(f"{inner.source} and {outer.source} disagree on {name}")
        merged = {
            name: value for fields in (inner, outer) for name, value in fields.values.items() if value is not None
        }
        settings = Fields(merged, (outer if outer.values else inner).source)
        method = settings.text("quant_method", "gptq" if outer.values or "desc_act" in merged else "an unnamed method")
        if method != "gptq":
            raise CheckpointError(
                f"{settings.source}: checkpoints quantised with {method!r} are not supported, only 4-bit 'gptq' ones; "
                "load the unquantised model and set quant"
            )
        settings.count("bits")
        for name, implemented in {"bits": 4, "is_marlin_format": False, "pack_dtype": "int32", "dynamic": {}}.items():
            settings.require(name, implemented)
        for name in ("checkpoint_format", "format"):
            settings.require(name, "gptq", "gptq_v2")
        group = None if settings.get("group_size") == -1 else settings.count("group_size")
        if group and group % BLOCK:
            raise CheckpointError(f"{settings.source}: group_size is {group}, but must be a multiple of {BLOCK}")
        if merged.get("rotation"):
            raise CheckpointError(f"{settings.source}: rotation is {merged['rotation']!r}, which is not supported")
        return cls(
            group,
            zeros_less_one=settings.text("checkpoint_format", settings.text("format", "gptq")) == "gptq",
            borrows="gptqmodel" in str(settings.section("meta").get("quantizer")),
            file_stem=settings.text("model_file_base_name", f"gptq_model-4bit-{group or -1}g"),
        )

    @property
    def recipe(self) -> dict[str, Any]:
        layout = "gptq" if self.zeros_less_one else "gptq_v2"
        return {"format": "int4", "bits": 4, "group": self.group, "method": "imported", "layout": layout}

    def holds(self, tensors: Tensors, slot: Slot) -> bool:
        """Whether the slot is stored in 4 bits. Embeddings, norms and usually the head are not."""
        return len(slot.shape) == 2 and any(f"{module}.qweight" in tensors.entries for module in _modules(slot))

    def require(self, tensors: Tensors, slot: Slot) -> list[str]:
        """Checks the slot's tensors, and names them."""
        names = []
        for module, (outputs, inputs) in zip(_modules(slot), slot.tensors.values(), strict=True):
            groups = -(-inputs // self._group(inputs))
            packed: dict[str, tuple[int, ...]] = {
                "qweight": (-(-inputs // 8), outputs),
                "qzeros": (groups, -(-outputs // 8)),
            }
            if f"{module}.g_idx" in tensors.entries:
                packed["g_idx"] = (inputs,)
            for part, shape in packed.items():
                tensors.require(f"{module}.{part}", shape, ["I32"])
            tensors.require(f"{module}.scales", (groups, outputs))
            names += [f"{module}.{part}" for part in (*packed, "scales")]
        return names

    def read(self, tensors: Tensors, slot: Slot) -> Matrix:
        inputs, modules = slot.shape[1], _modules(slot)
        order, *others = (self._order(tensors, module, inputs) for module in modules)
        if any(not np.array_equal(order, other) for other in others):
            raise CheckpointError(f"{tensors.source}: {' and '.join(modules)} share an input, but differ in g_idx")
        parts = [[tensors.read(f"{module}.{part}") for part in ("qweight", "scales", "qzeros")] for module in modules]
        if (
            self.zeros_less_one
            and not self.borrows
            and any((zeros[..., None] >> _SHIFTS & 15 == 15).any() for *_, zeros in parts)
        ):
            raise CheckpointError(
                f"{tensors.source}: {modules[0]} has a zero point of 0, which its packer cannot store"
            )
        shuffled = None if (order == np.arange(inputs)).all() else order
        return jax.block_until_ready(_repack(parts, shuffled, inputs, self._group(inputs), self.zeros_less_one))

    def _group(self, inputs: int) -> int:
        return self.group or inputs + -inputs % BLOCK

    def _order(self, tensors: Tensors, module: str, inputs: int) -> np.ndarray:
        """The inputs, sorted so that each group's are together. Activation order scatters them."""
        regular = np.arange(inputs) // self._group(inputs)
        groups = tensors.read(f"{module}.g_idx") if f"{module}.g_idx" in tensors.entries else regular
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], regular):
            raise CheckpointError(
                f"{tensors.source}: {module}.g_idx does not give each group {self._group(inputs)} inputs"
            )
        return order


def _modules(slot: Slot) -> list[str]:
    return [name.removesuffix(".weight") for name in slot.tensors]


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _repack(parts: list[list[jax.Array]], order: jax.Array | None, inputs: int, group: int, less_one: bool) -> Matrix:
    def split(words: jax.Array) -> jax.Array:
        return (words[..., None] >> _SHIFTS[None, None] & 15).astype(jnp.uint8).reshape(len(words), -1)

    def rows(qweight: jax.Array, scales: jax.Array, qzeros: jax.Array) -> list[jax.Array]:
        codes = split(qweight.view(jnp.uint32).T)[:, :inputs]
        codes = pad_axis(codes if order is None else codes[:, order], 1, group)
        zeros = split(qzeros.view(jnp.uint32) + jnp.uint32(0x11111111 * less_one))[:, : len(codes)]
        return [nibbles.pack(codes), scales.T.astype(jnp.float16), zeros.T]

    joined = [jnp.concatenate(arrays) for arrays in zip(*(rows(*part) for part in parts), strict=True)]
    return Matrix.from_rows("int4", joined, inputs, order)
