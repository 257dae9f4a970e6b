"""The sampling settings that may be traced, so that a sweep over them compiles once."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from samesay.errors import InputError


class _Setting(NamedTuple):
    stand_in: float  # for the host's checks. A penalty's is not neutral, so that the sampler is given its edits.
    fits: Callable[[Array], Array]


_SETTINGS = {
    "temperature": _Setting(1.0, lambda x: (x >= 0) & (x < jnp.inf)),
    "top_k": _Setting(0, lambda x: x >= -1),
    "top_p": _Setting(1.0, lambda x: (x > 0) & (x <= 1)),
    "min_p": _Setting(0.0, lambda x: (x >= 0) & (x <= 1)),
    "typical_p": _Setting(1.0, lambda x: (x > 0) & (x <= 1)),
    "repetition_penalty": _Setting(2.0, lambda x: (x >= 1e-3) & (x <= 1000)),
    "frequency_penalty": _Setting(1.0, lambda x: jnp.abs(x) <= 1000),
    "presence_penalty": _Setting(1.0, lambda x: jnp.abs(x) <= 1000),
}


def of(sampling: Any) -> dict[str, Array]:
    """The traced settings of a `Sampling`."""
    found: dict[str, Any] = {name: x for name, x in vars(sampling).items() if isinstance(x, jax.core.Tracer)}
    found.pop("seed", None)  # which has a message of its own
    for name, value in found.items():
        if name not in _SETTINGS:
            raise InputError(f"{name} cannot be traced; only these can: {', '.join(_SETTINGS)}")
        if value.shape or not jnp.issubdtype(value.dtype, jnp.integer if name == "top_k" else jnp.number):
            kind = "integer" if name == "top_k" else "number"
            raise InputError(f"a traced {name} must be one {kind}, but is {value.dtype}{list(value.shape)}")
    return found


def stand_ins(names: Iterable[str]) -> dict[str, Any]:
    return {name: _SETTINGS[name].stand_in for name in names}


def lowered(settings: dict[str, Array]) -> tuple[dict[str, Array], Bool[Array, ""]]:
    """The settings as `SamplerSettings.of` would lower them, and whether all of them are in range."""
    values, usable = {}, jnp.ones((), bool)
    for name, given in settings.items():
        value = given.astype(jnp.int32 if name == "top_k" else jnp.float32)
        usable &= (fits := _SETTINGS[name].fits(value))
        value = jnp.where(fits, value, _SETTINGS[name].stand_in)
        if name == "temperature":
            value = jnp.where(value > 0, jnp.clip(value, 1e-30, 1e30), 0)
        values[name] = jnp.maximum(value, 0) if name == "top_k" else value
    return values, usable
