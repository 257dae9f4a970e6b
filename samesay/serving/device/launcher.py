"""Compiles programs for a model's devices, keeps them, and starts them."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from samesay.cache import KVCache
from samesay.decode.progress import Chains
from samesay.decode.sampler import Weightless
from samesay.kernels.tiling import UNTUNED
from samesay.model import CausalLM
from samesay.model.parallel.sharding import first_device, on_mesh, replicate
from samesay.serving.device import programs, transfer

logger = logging.getLogger(__name__)

_MOST_KEPT = 1024
# Of programs with users' processors, of which there is no end. On a CPU each holds about 200 mappings of memory, and
# XLA crashes when a process has Linux's most, 65,530.
_MOST_PASSING = 64
# A CPU's kernels skip padded rows, so its buckets can be far apart and few programs need compiling. An accelerator's
# tiles follow the bucket, and so do the exchanges on a mesh.
_CPU_BUCKET_RATIO, _BUCKET_RATIO = 4, 2


class Flat(NamedTuple):
    """A model as programs take it, because flattening one takes milliseconds."""

    weights: list[Array]
    structure: Any
    shape: object  # stands for the structure, which is slow to hash

    @classmethod
    def of(cls, model: CausalLM | Weightless, before: Self | None = None) -> Self:
        """A model of the same shape as the one `before` keeps its programs."""
        # JAX compiles again for an array that is tied to its device where the last was not. This copies nothing.
        weights, structure = jax.tree.flatten(model if model.mesh else jax.device_put(model, first_device(None)))
        return cls(weights, structure, before.shape if before and structure == before.structure else object())


class Program:
    """One of `programs`, for a model of this structure and for what is sent in this form."""

    fetched: transfer.Form  # once it has been traced

    def __init__(self, function: Callable[..., programs.Result], structure: Any, sent: transfer.Form) -> None:
        def own(model: CausalLM, owned: Any, words: Array, resident: Any) -> programs.Result:
            (fetched, resident), after = function(model, owned, transfer.split(words, sent), resident)
            self.fetched = transfer.Form.of(fetched)
            return (transfer.join(fetched, jnp), resident), after

        def samesay_program(weights: list[Any], owned: Any, words: Array, resident: Any) -> programs.Result:
            model = structure.unflatten(weights)
            if isinstance(owned, KVCache):  # which a mesh shares out, where every device has all of a table
                return on_mesh(own, model, owned, words, resident)
            return on_mesh(lambda model, _, *rest: (own(model, *rest), None), model, None, owned, words, resident)[0]

        # Eviction has a product of XLA's own, whatever the kernels.
        tunable = function is programs.evict or structure.unflatten([None] * structure.num_leaves).kernels.tunable
        self.run = jax.jit(samesay_program, donate_argnums=1, compiler_options=UNTUNED if tunable else None)


@functools.lru_cache(_MOST_KEPT)
def _shared(function: Callable[..., programs.Result], structure: Any, sent: transfer.Form, variant: object) -> Program:
    return Program(function, structure, sent)


class Started(NamedTuple):
    owned: Any
    resident: Any
    fetch: Callable[[], Any]  # waits for what is fetched


class Replica(NamedTuple):
    """Where a copy of a model runs."""

    mesh: Mesh | None
    read: Callable[[Array], np.ndarray]  # brings one of its arrays to this process, which may have none of its devices


class Launcher:
    def __init__(self, model: CausalLM, replica: Replica) -> None:
        self.compilations, self.read = 0, replica.read
        self.on_cpu = first_device(model.mesh).platform == "cpu"
        self._mesh = replica.mesh
        self._weightless = Flat.of(dataclasses.replace(Weightless.of(model), mesh=replica.mesh))
        self._programs: dict[tuple[Any, ...], Program] = {}  # the most recently used last
        self._passing: dict[tuple[Any, ...], Program] = {}

    def start(
        self,
        function: Callable[..., programs.Result],
        owned: Any,
        sent: Any,
        resident: Any = None,
        *,
        model: Flat | None = None,
        variant: object = None,
        label: str | None = None,
    ) -> Started:
        """Starts a program. A `variant` tells apart those that differ only in the shapes of what is on the device."""
        model, form = model or self._weightless, transfer.Form.of(sent)
        passing = any(isinstance(x, Chains) for x in (sent if isinstance(sent, tuple) else [sent]))
        kept, most = (self._passing, _MOST_PASSING) if passing else (self._programs, _MOST_KEPT)
        if (program := kept.pop(key := (function, form, variant, model.shape), None)) is None:
            if label:
                logger.info("Compiling %s", label)
            program = (
                Program(function, model.structure, form)
                if passing
                else _shared(function, model.structure, form, variant)
            )
            self.compilations += 1
            if len(kept) == most:
                del kept[next(iter(kept))]
        kept[key] = program
        (words, resident), owned = program.run(model.weights, owned, transfer.join(sent), resident)
        if words is not None:
            words.copy_to_host_async()
        return Started(owned, resident, lambda: transfer.split(self.read(words), program.fetched))

    def place(self, arrays: Any) -> Any:
        """Puts a copy of these on each device."""
        if self._mesh is None:
            return jax.device_put(arrays, first_device(None), may_alias=False)
        return jax.tree.map(functools.partial(replicate, mesh=self._mesh), arrays)

    def bucket(self, count: int, most: int) -> int:
        """The size that `count` of something is padded to."""
        size = 1
        while size < count:
            size *= _CPU_BUCKET_RATIO if self.on_cpu else _BUCKET_RATIO
        return min(size, most)

    def buckets(self, most: int) -> list[int]:
        return sorted({self.bucket(1 << power, most) for power in range(most.bit_length() + 1)})


def padded(values: Any, size: int, fill: Any) -> Any:
    """The values in an int32 array, filled up to this size along its first axis."""
    array = np.empty((size, *np.shape(fill)), np.int32)
    array[len(values) :] = fill
    if len(values):
        array[: len(values)] = values
    return array
