"""The weights and adapters that an engine runs. A change makes a new version, and a request keeps its own."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Self

import jax
import numpy as np

from samesay.errors import InputError
from samesay.model import Adapter, CausalLM, Pretrained, with_weights
from samesay.model.lora import adapting
from samesay.model.lora.adapting import Stack
from samesay.serving.outputs.records import Origin


@dataclasses.dataclass(frozen=True, eq=False)
class WeightsVersion:
    pretrained: Pretrained
    kv_quant: str | None
    adapters: Mapping[str, str] = dataclasses.field(default_factory=dict)  # their fingerprints, by name
    stack: Stack = dataclasses.field(default_factory=lambda: Stack({}, None))

    @functools.cached_property
    def origin(self) -> Origin:
        return Origin.of(self.pretrained, self.kv_quant)

    def with_weights(self, params: CausalLM) -> Self:
        return dataclasses.replace(self, pretrained=with_weights(self.pretrained, params))

    def with_adapters(self, changes: Mapping[str, Adapter | None]) -> Self:
        """A version with a copy of each of these adapters, and without those that are None."""
        model, names, known = self.pretrained.model, dict(self.adapters), dict(self.stack.adapters)
        for name, adapter in changes.items():
            if adapter is None:
                self.fingerprint_of(name)
                del names[name]
                continue
            adapting.check(model, adapter)
            own = jax.tree.map(lambda x: np.array(x, np.float32), adapter)
            if not all(np.isfinite(x).all() for x in jax.tree.leaves(own)):
                raise InputError(f"the adapter {name!r} has values that are not finite")
            names[name] = own.fingerprint()
            known[names[name]] = own
        return dataclasses.replace(self, adapters=names, stack=Stack.of(model, {x: known[x] for x in names.values()}))

    def fingerprint_of(self, adapter: str | None) -> str | None:
        if adapter is not None and adapter not in self.adapters:
            loaded = f"these are: {', '.join(self.adapters)}" if self.adapters else "none has been loaded"
            raise InputError(f"there is no adapter named {adapter!r:.200}; {loaded}")
        return adapter and self.adapters[adapter]

    def origin_with(self, adapter: str | None) -> Origin:
        if (fingerprint := self.fingerprint_of(adapter)) is None:
            return self.origin
        return dataclasses.replace(self.origin, model={**self.origin.model, "adapter": fingerprint})
