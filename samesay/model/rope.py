"""Rotary position embeddings, and the ways in which checkpoints stretch them."""

import dataclasses
import json
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from samesay import decimals
from samesay.errors import CheckpointError
from samesay.kernels.interface import Maths
from samesay.model.files.fields import Fields

_SHARE = "partial_rotary_factor"
_MOST_POSITIONS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians a position, for each pair of a head's features
    magnitude: float
    settings: str  # what they were computed from
    context: int  # the positions that they were made for
    still: int = 0  # further pairs, which do not turn
    longer: "Rope | None" = None  # what longrope has for a longer context

    @classmethod
    def read(cls, config: Fields, head_dim: int, context: int, *, partial: bool = False) -> "Rope":
        """Reads a config's RoPE. `partial` says whether its family can leave part of a head unturned."""
        rope = parameters_of(config)
        kind = rope.text("rope_type", rope.text("type", "default"))
        is_proportional = kind == "proportional"  # its share is of the pairs of the whole head, which keep their places
        for fields in () if partial or is_proportional else (config, rope):
            fields.require(_SHARE, 1.0)
        share = rope.number(_SHARE, config.number(_SHARE, 1))
        turned = head_dim if is_proportional and share < 1 else int(head_dim * share)
        if turned % 2 or not 0 < turned <= head_dim:
            raise CheckpointError(f"{config.source}: {_SHARE} is {share}, which turns {turned} of {head_dim} features")
        config.require("rope_interleaved", False)
        for name in ("full_attention", "sliding_attention", "mrope_section"):
            rope.require(name, None)
        if kind not in _SCALINGS:
            raise CheckpointError(
                f"{config.source}: RoPE scaling {kind!r} is not supported; these are: {', '.join(_SCALINGS)}"
            )
        theta = rope.number("rope_theta", config.number("rope_theta", 10_000))
        if theta <= 1:
            raise CheckpointError(f"{config.source}: rope_theta must be above 1, but is {theta}")
        # Rounded to float32 at the same points as in training: a late position multiplies any difference.
        exponents = np.arange(0, turned, 2, dtype=np.float32) / np.float32(turned)
        base = 1 / np.array([decimals.power(theta, float(exponent)) for exponent in exponents], np.float32)
        if is_proportional:
            base[int(share * head_dim // 2) :] = 0
        original = "original_max_position_embeddings"
        trained = config.count(original, rope.count(original, context))
        given = {name: value for name, value in rope.values.items() if isinstance(value, int | float)}
        numbers = {name: rope.number(name) if abs(value) > 1 else float(value) for name, value in given.items()}
        numbers |= {"rope_theta": theta, original: trained} | ({_SHARE: share} if share != 1 else {})

        def made_for(positions: int, *factors: list[float]) -> Rope:
            frequencies, magnitude = _SCALINGS[kind](_Unscaled(base, theta, trained, context), rope)
            if factors:
                frequencies = frequencies / np.array(factors[0], np.float32)
            frequencies = frequencies.astype(np.float32)
            settings = json.dumps([kind, numbers, *factors], sort_keys=True)
            return cls(tuple(frequencies.tolist()), magnitude, settings, positions, (head_dim - turned) // 2)

        if kind == "longrope":
            short, long = (rope.numbers(f"{name}_factor", len(base)) for name in ("short", "long"))
            longer = made_for(context, long) if context > trained else None
            return dataclasses.replace(made_for(min(trained, context), short), longer=longer)
        stretched = int(trained * rope.number("factor", context / trained)) if kind == "yarn" else 0
        return made_for(max(context, min(stretched, _MOST_POSITIONS)))

    def angles(
        self, maths: Maths, positions: Int[Array, " tokens"]
    ) -> tuple[Float[Array, "tokens half"], Float[Array, "tokens half"]]:
        """The cosines and the sines of each position's angles."""
        angles = positions.astype(jnp.float32)[:, None] * jnp.array([self.frequencies], jnp.float32)
        cos, sin = maths.apply("cos", angles) * self.magnitude, maths.apply("sin", angles) * self.magnitude
        widths = (0, 0), (0, self.still)
        return (jnp.pad(cos, widths, constant_values=1), jnp.pad(sin, widths)) if self.still else (cos, sin)


def parameters_of(config: Fields) -> Fields:
    """The section on RoPE, under either of its names."""
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def with_parameters(config: Fields, **changes: object) -> Fields:
    """A config with changes to its section on RoPE. None takes a field out."""
    values = {name: value for name, value in {**parameters_of(config).values, **changes}.items() if value is not None}
    return config.replaced(rope_scaling=None, rope_parameters=values)


def for_text(config: Fields) -> Fields:
    """A config without the three positions of an image's tokens. For text they are equal, which is plain RoPE."""
    if (rope := parameters_of(config)).get("mrope_section") is None:
        return config
    plain = {name: "default" for name in ("type", "rope_type") if rope.get(name) == "mrope"}
    return with_parameters(config, mrope_section=None, mrope_interleaved=None, **plain)


def by_layer_type(config: Fields, local_theta: object) -> tuple[Fields, Fields]:
    """A config as its full layers have it, and as those with a window do. Scaling is for the first, unless it says."""
    ropes, scaling = config.section("rope_parameters"), config.section("rope_scaling").values
    far = config.replaced(rope_scaling={**ropes.section("full_attention").values, **scaling}, rope_parameters=None)
    return far, far.replaced(rope_scaling=ropes.section("sliding_attention").values, rope_theta=local_theta)


@dataclasses.dataclass(frozen=True)
class _Unscaled:
    frequencies: np.ndarray
    theta: float
    trained_context: int
    context: int

    def slowed(self, factor: float, share: np.ndarray) -> np.ndarray:
        """Each frequency moved by its share (0 to 1) of the way to `frequency / factor`."""
        share = np.clip(share, 0, 1)
        return share * (self.frequencies / factor) + (1 - share) * self.frequencies


def _llama3(base: _Unscaled, rope: Fields) -> tuple[np.ndarray, float]:
    turns = base.trained_context * base.frequencies.astype(np.float64) / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return base.slowed(rope.number("factor"), (high - turns) / max(high - low, 1e-9)), 1.0


def _yarn(base: _Unscaled, rope: Fields) -> tuple[np.ndarray, float]:
    factor, pairs = rope.number("factor", base.context / base.trained_context), len(base.frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * (decimals.log(base.trained_context / (2 * math.pi * times)) / decimals.log(base.theta))

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * decimals.log(max(factor, 1))

    first, last = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    magnitude = gain(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    share = (np.arange(pairs) - first) / (last - first or 1e-3)
    return base.slowed(factor, share), rope.number("attention_factor", magnitude)


def _longrope(base: _Unscaled, rope: Fields) -> tuple[np.ndarray, float]:
    """Its frequencies before they are divided by the short or the long factors."""
    for name in ("short_mscale", "long_mscale"):
        rope.require(name, None)
    factor = max(rope.number("factor", base.context / base.trained_context), 1)
    magnitude = math.sqrt(1 + decimals.log(factor) / decimals.log(max(base.trained_context, 2)))
    return base.frequencies, rope.number("attention_factor", magnitude)


# "dynamic" is left out on purpose: it turns a key by an angle that depends on how long the sequence has grown, so a
# reply would depend on how it was chunked.
_SCALINGS: dict[str, Callable[[_Unscaled, Fields], tuple[np.ndarray, float]]] = {
    "default": lambda base, _: (base.frequencies, 1.0),
    "linear": lambda base, rope: (base.frequencies / rope.number("factor"), 1.0),
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": lambda base, rope: (base.frequencies / rope.number("factor", 1), 1.0),
    "yarn": _yarn,
}
