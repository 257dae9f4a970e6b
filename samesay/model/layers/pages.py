"""The kinds of page that layers keep. A layer names its kind in its `spec`, and the engine needs to know no more."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax

from samesay.cache.spec import Spec
from samesay.errors import InputError
from samesay.kernels import slots
from samesay.kernels.interface import Kernels, Pages
from samesay.kernels.recurrence import StatePages
from samesay.model.config import HeadSizes
from samesay.model.parallel.division import Division, Units


class Room(NamedTuple):
    """What a cache is asked to have on each device."""

    pages: int
    page_size: int
    storage: str  # of keys and values, as in `slots.STORAGE`
    kernels: Kernels
    division: Division


class Page(Protocol):
    """A kind of page. It is hashable, and layers with equal ones share a pool.

    If only `step.attend` reads it, give it an attribute `evictable = True`. Without that, a `kv_budget` is refused.
    """

    def shapes(self, room: Room) -> Pages:
        """One device's arrays for a layer, as a pytree of `jax.ShapeDtypeStruct`, each with the pages in front."""


@dataclasses.dataclass(frozen=True)
class KeysAndValues:
    """The page of an attention layer, whose heads are the config's unless `sizes` gives others."""

    sizes: HeadSizes | None = None
    evictable = True

    def shapes(self, room: Room) -> Pages:
        own = (self.sizes or room.division.config.head_sizes[0]).own(room.division.devices)
        heads, width = own.keys, slots.width(own.width, room.storage)
        stored = jax.ShapeDtypeStruct((room.pages, room.page_size, 2, heads, width), room.storage)
        return jax.eval_shape(room.kernels.to_pages, stored)


@dataclasses.dataclass(frozen=True)
class Latents:
    """A latent layer's page: `width` values for each token, which are its key and begin with its value.

    On a mesh, every device holds all of them.
    """

    width: int
    evictable = True

    def shapes(self, room: Room) -> Pages:
        if room.storage == "int8":
            raise InputError(
                "kv_quant is 'int8', but this model has latent attention, whose cache cannot be quantised; leave it out"
            )
        stored = jax.ShapeDtypeStruct((room.pages, room.page_size, 1, 1, self.width), room.storage)
        return jax.eval_shape(room.kernels.to_pages, stored)


@dataclasses.dataclass(frozen=True)
class States:
    """A recurrent layer's page, in float32. Sizes that are `Units` are shared out on a mesh.

    Attributes:
        state: The shape of each of the arrays in the rule's state, which is a tuple of them.
        width: Of a token's inputs.
    """

    state: tuple[tuple[int | Units, ...], ...]
    width: int | Units

    @property
    def spec(self) -> Spec:
        return Spec(1, self, recurrent=True)

    def shapes(self, room: Room) -> Pages:
        def own(size: int | Units) -> int:
            return room.division.cut(size).each if isinstance(size, Units) else size

        state: Any = tuple(jax.ShapeDtypeStruct(tuple(map(own, shape)), "float32") for shape in self.state)
        return jax.eval_shape(lambda: StatePages.empty(state, own(self.width), room.pages, room.page_size))
