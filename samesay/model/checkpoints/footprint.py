"""The memory that a model's weights will take, worked out before any of them is read."""

import dataclasses
import gc
import math
from collections.abc import Collection, Mapping

import jax
import numpy as np
from jax.sharding import Mesh

from samesay import memory
from samesay.model.causal import CausalLM
from samesay.model.layers.slots import Slot
from samesay.model.parallel.division import Division
from samesay.model.parameters import parameters
from samesay.model.placement import Rounding
from samesay.quant import recipes
from samesay.quant.rounding import GROUP_SIZES


@dataclasses.dataclass(frozen=True)
class Footprint:
    blank: CausalLM  # with a `Slot` for each parameter
    dtype: str
    stored: Mapping[str, str]  # the form of each matrix that comes quantised, by its parameter's name
    recipe: Mapping[str, object] | None
    widened: Collection[str]  # the parameters that come quantised, and that no form holds

    @property
    def parameters(self) -> int:
        return sum(math.prod(slot.shape) for slot in jax.tree.leaves(self.blank))

    def size(self, quant: str | None, devices: int = 1) -> int:
        """The bytes on each of so many devices that share the model, without the kernels' padding."""
        division, total = Division(self.blank.config, devices), 0.0
        for name, slot in parameters(self.blank):
            count = math.prod(slot.own_shape(division)) * (slot.stack or 1) if slot.split else math.prod(slot.shape)
            total += count * self._bits(name, slot, quant) / 8
        return round(total)

    def check(self, name: str, quant: str | None, mesh: Mesh | None) -> None:
        """Refuses weights that cannot fit in the memory that is free now, and says how they would."""
        devices = jax.local_devices()[:1] if mesh is None else mesh.local_devices
        count = Division.of(self.blank.config, mesh).devices
        if (needed := self.size(quant, count)) <= memory.room_for_weights(devices):
            return
        gc.collect()  # a model that has been let go of may still hold its memory
        if needed <= (room := memory.room_for_weights(devices)):
            return
        others = {f"quant={form!r}": self.size(form, count) for form in GROUP_SIZES}
        if self.dtype == "float32":
            others = {"dtype='bfloat16'": dataclasses.replace(self, dtype="bfloat16").size(quant, count), **others}
        fitting = [f"{setting} ({memory.spelled(size)})" for setting, size in others.items() if size <= room]
        cure = (
            f"it would fit with {' or '.join(fitting)}"
            if fitting
            else f"no format fits, as the smallest takes {memory.spelled(min(others.values()))}; spread it over a mesh "
            "of more chips or hosts"
        )
        taken = memory.spelled(needed) + " on each device" * (len(devices) > 1)
        raise memory.TooLarge(f"the weights of {name} take {taken}, and only {memory.spelled(room)} is free; {cure}")

    def _bits(self, name: str, slot: Slot, quant: str | None) -> float:
        if slot.split is None:
            return 32
        stored = self.stored.get(name)
        rounding = Rounding(quant).of(slot.split) if quant and stored != recipes.KEPT else None
        is_spared = self.recipe is not None and self.recipe["format"] == quant and name not in self.widened
        if rounding and not is_spared and recipes.format_of(stored or "dense") != rounding.form:
            return recipes.BITS[rounding.form]
        if stored == "int4" and self.recipe and self.recipe.get("method") == "imported":
            return 4 + 24 / int(str(self.recipe["group"] or slot.shape[1]))
        return recipes.BITS[stored] if stored else 8 * np.dtype(self.dtype).itemsize
