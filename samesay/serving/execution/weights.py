"""The weights and adapters that an engine runs. A change makes a new weights, and a request keeps its own."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import numpy as np

from samesay.errors import InputError
from samesay.model import Adapter, CausalLM, Pretrained, with_weights
from samesay.model.layers.linear import Lora
from samesay.model.lora import adapting
from samesay.model.parallel.sharding import replicate
from samesay.serving.outputs.records import Origin


class Choice(NamedTuple):
    """What a request's adapter comes to."""

    origin: Origin
    number: int | None  # in the stack
    family: bytes  # of the sequences that could share its pages


@dataclasses.dataclass(frozen=True, eq=False)
class WeightsVersion:
    pretrained: Pretrained
    kv_quant: str | None
    adapters: Mapping[str, Adapter] = dataclasses.field(default_factory=dict)
    fingerprints: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of those, in the same order
    loras: list[Lora | None] | None = None

    @functools.cached_property
    def origin(self) -> Origin:
        return Origin.of(self.pretrained, self.kv_quant)

    def with_weights(self, params: CausalLM) -> Self:
        return dataclasses.replace(self, pretrained=with_weights(self.pretrained, params))

    def with_adapters(self, changes: Mapping[str, Adapter | None]) -> Self:
        """None takes one out. The others are copied."""
        model, adapters, fingerprints = self.pretrained.model, dict(self.adapters), dict(self.fingerprints)
        for name, adapter in changes.items():
            if adapter is None:
                self.choose(name)
                del adapters[name], fingerprints[name]
            else:
                adapting.check(model, adapter)
                adapters[name] = jax.tree.map(lambda x: np.array(x, np.float32), adapter)
                if not all(np.isfinite(x).all() for x in jax.tree.leaves(adapters[name])):
                    raise InputError(f"the adapter {name!r} has values that are not finite")
                fingerprints[name] = adapters[name].fingerprint()
        loras = adapting.stack(model, list(adapters.values())) if adapters else None
        if model.mesh is not None:
            loras = jax.tree.map(functools.partial(replicate, mesh=model.mesh), loras)
        return dataclasses.replace(self, adapters=adapters, fingerprints=fingerprints, loras=loras)

    def choose(self, name: str | None) -> Choice:
        if name is None:
            return Choice(self.origin, None, bytes(20))
        if name not in self.fingerprints:
            loaded = f"these are: {', '.join(self.fingerprints)}" if self.fingerprints else "none has been loaded"
            raise InputError(f"there is no adapter named {name!r:.200}; {loaded}")
        fingerprint = self.fingerprints[name]
        origin = dataclasses.replace(self.origin, model={**self.origin.model, "adapter": fingerprint})
        family = hashlib.blake2b(fingerprint.encode(), digest_size=20).digest()
        return Choice(origin, list(self.fingerprints).index(name), family)
