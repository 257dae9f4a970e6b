"""Which device has which heads, and which part of each other axis.

Any number of devices works. Where a size does not divide, the last devices are filled up with weights of zero.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jax.sharding import Mesh

from samesay.kernels.padding import round_up
from samesay.model.config import Config, HeadSizes

AXIS = "model"  # of the mesh
_ALIGNMENT = 128  # so that a cut falls between groups of quantised weights


class Units(NamedTuple):
    """An axis of a `number` of units, such as heads, each so wide. A device gets whole ones."""

    number: int
    width: int = 1

    def cut(self, devices: int) -> "Cut":
        return Cut(self.number * self.width, -(-self.number // devices) * self.width)


@dataclasses.dataclass(frozen=True)
class Width:
    """The inner axis of an MLP: `size` channels, each of which takes `unit` neighbouring places."""

    size: int
    unit: int = 1

    def cut(self, devices: int) -> "Cut":
        return Cut(self.size * self.unit, round_up(-(-self.size // devices), _ALIGNMENT) * self.unit)


@dataclasses.dataclass(frozen=True)
class OfHeads:
    """The axis of a layer's queries, or of its keys or values, where its heads may not be the config's."""

    sizes: HeadSizes
    part: Literal["queries", "keys"]

    @property
    def size(self) -> int:
        return getattr(self.sizes, self.part) * self.sizes.width

    def cut(self, devices: int) -> "Cut":
        queries, keys, width = self.sizes.own(devices)
        if self.part == "queries":
            return Cut(self.size, queries * width)
        return Cut(self.size, keys * width, width, self.sizes.copies(devices))


_Named = Literal["queries", "gated_queries", "keys", "intermediate", "expert_width", "vocabulary"]
Axis = _Named | Units | Width | OfHeads


class Cut(NamedTuple):
    """An axis of `size`, dealt out `each` to a device. Every `unit` of it goes out `copies` times running."""

    size: int
    each: int
    unit: int = 1
    copies: int = 1

    def indices(self, devices: int) -> np.ndarray:
        """The indices along the axis that each device holds, as `[devices, each]`, with -1 for filling."""
        unit, within = np.divmod(np.arange(devices * self.each, dtype=np.int32), self.unit)
        index = unit // self.copies * self.unit + within
        return np.where(index < self.size, index, -1).reshape(devices, self.each)


def joined_indices(cuts: Sequence[Cut], devices: int) -> np.ndarray:
    """`Cut.indices`, for axes that lie end to end."""
    parts, start = [], 0
    for cut in cuts:
        own = cut.indices(devices)
        parts.append(np.where(own < 0, own, own + start))
        start += cut.size
    return np.concatenate(parts, axis=1)


@dataclasses.dataclass(frozen=True)
class Division:
    config: Config
    devices: int

    @classmethod
    def of(cls, config: Config, mesh: Mesh | None) -> "Division":
        return cls(config, 1 if mesh is None else mesh.shape[AXIS])

    @property
    def copies(self) -> int:
        """The most devices that hold any one key head. It is 1 unless devices outnumber some layer's heads."""
        return max(sizes.copies(self.devices) for sizes in self.config.head_sizes)

    @property
    def kv_heads(self) -> int:
        """The number of the config's key heads on each device."""
        return self.config.head_sizes[0].own(self.devices).keys

    @property
    def heads(self) -> int:
        return self.config.head_sizes[0].own(self.devices).queries

    def cut(self, axis: Axis) -> Cut:
        sizes = self.config.head_sizes[0]
        if not isinstance(axis, str):
            return axis.cut(self.devices)
        if axis == "queries" or axis == "keys":
            return OfHeads(sizes, axis).cut(self.devices)
        if axis == "gated_queries":
            return OfHeads(sizes._replace(width=2 * sizes.width), "queries").cut(self.devices)
        return Width(getattr(self.config, axis)).cut(self.devices)
