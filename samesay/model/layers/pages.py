"""The kinds of page that layers keep. A layer names its kind in its `spec`, and the engine needs to know no more."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax

from samesay.cache.spec import Spec
from samesay.errors import InputError
from samesay.kernels import packed, slots
from samesay.kernels.interface import Kernels, Pages
from samesay.kernels.padding import round_up
from samesay.kernels.recurrence import StatePages
from samesay.model.config import HeadSizes
from samesay.model.parallel.division import Division, Units

_LATENT = "latent attention, whose cache cannot be quantised"


class Room(NamedTuple):
    """What a cache is asked to have on each device."""

    pages: int
    page_size: int
    storage: str  # of keys and values, as in `slots.STORAGE`. With an int4 or int3 cache, of the unrounded ones.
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
class PackedHalf:
    """One of an attention layer's two pages in an int4 or int3 cache: its codes, or its `recent` tokens unrounded."""

    bits: int
    sizes: HeadSizes | None
    recent: bool
    evictable = True

    def shapes(self, room: Room) -> Pages:
        check_page_size(room.page_size, f"int{self.bits}")
        own = (self.sizes or room.division.config.head_sizes[0]).own(room.division.devices)
        both = packed_shapes(room.kernels, (room.pages, room.page_size, own.keys, own.width), room.storage, self.bits)
        return both.recent if self.recent else both.history


def check_page_size(page_size: int, kv_quant: str | None) -> None:
    if kv_quant in packed.BITS and page_size not in packed.PAGE_SIZES:
        sizes = ", ".join(map(str, packed.PAGE_SIZES))
        raise InputError(f"page_size is {page_size}, but with an {kv_quant} cache it must be one of {sizes}")


def packed_shapes(kernels: Kernels, sizes: tuple[int, int, int, int], storage: str, bits: int) -> packed.Packed:
    """Both kinds of page, for these numbers of pages, slots, key heads and channels."""
    front, width = (*sizes[:2], 2, sizes[2]), round_up(sizes[3], packed.WIDTH)
    codes = jax.ShapeDtypeStruct((*front, slots.width(width, "int8")), "int8")
    history = jax.eval_shape(lambda codes: kernels.to_history(codes, bits), codes)
    return packed.Packed(
        history, jax.eval_shape(kernels.to_pages, jax.ShapeDtypeStruct((*front, width), storage)), bits
    )


def packed_specs(spec: Spec, kv_quant: str | None) -> tuple[Spec, Spec | None]:
    """What a layer keeps with this `kv_quant`, and with int4 or int3, what it also keeps unrounded."""
    if kv_quant not in packed.BITS or spec.recurrent:
        return spec, None
    if not isinstance(page := spec.page or KeysAndValues(), KeysAndValues):
        kind = _LATENT if isinstance(page, Latents) else f"{type(page).__name__} pages, which cannot be packed"
        raise InputError(f"kv_quant is {kv_quant!r}, but this model has {kind}; leave it out")
    history, recent = (PackedHalf(packed.BITS[kv_quant], page.sizes, is_recent) for is_recent in (False, True))
    return Spec(spec.window, history), Spec(page=recent, block=packed.BLOCK)


@dataclasses.dataclass(frozen=True)
class Latents:
    """A latent layer's page: `width` values for each token, which are its key and begin with its value.

    On a mesh, every device holds all of them.
    """

    width: int
    evictable = True

    def shapes(self, room: Room) -> Pages:
        if room.storage == "int8":
            raise InputError(f"kv_quant is 'int8', but this model has {_LATENT}; leave it out")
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
