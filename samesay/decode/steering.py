"""Steering vectors, which are added to a model's residual stream."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from samesay import checks
from samesay.errors import InputError
from samesay.model.config import MOST_LAYERS, Config

_MOST_WIDTH = 1 << 16


@dataclasses.dataclass(frozen=True, repr=False)
class Steer:
    """Adds `vector` to `activations(...).residual[layer]`, which is the input of that block, at every position.

    Attributes:
        layer: From 0, for the embeddings, to the number of the last block.
        vector: As wide as the model's `hidden` size. It is kept as a tuple of float32 values.
    """

    layer: int
    vector: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "layer", checks.integer("a steering vector's layer", self.layer, 0, MOST_LAYERS))
        if isinstance(self.vector, jax.core.Tracer):
            raise InputError("a steering vector cannot be traced; to train one, use patch= in samesay.model.score")
        try:
            with np.errstate(over="ignore"):
                given = np.asarray(self.vector)
                values = None if given.dtype.kind in "bcOSU" else given.astype(np.float32)
        except (TypeError, ValueError):
            values = None
        if values is None or values.ndim != 1 or not 0 < len(values) <= _MOST_WIDTH or not np.isfinite(values).all():
            raise InputError(f"a steering vector must be one row of finite numbers, but is {self.vector!r:.80}")
        object.__setattr__(self, "vector", tuple((values + 0).tolist()))  # with no negative zero

    def __repr__(self) -> str:
        return (
            f"Steer(layer={self.layer}, vector=<{len(self.vector)} values, of norm {np.linalg.norm(self.vector):.4g}>)"
        )


def check_steers(given: Any) -> tuple[Steer, ...]:
    """A list of `Steer`, or of objects with the same two fields, as JSON has them."""
    listed = [given] if isinstance(given, Steer) else () if given is None else given
    if not isinstance(listed, list | tuple) or len(listed) > MOST_LAYERS:
        raise InputError(f"steer must be a list of up to {MOST_LAYERS} samesay.Steer, but is {given!r:.80}")
    for one in listed:
        if not isinstance(one, Steer) and not (isinstance(one, Mapping) and one.keys() == {"layer", "vector"}):
            raise InputError(
                f'each of steer is a samesay.Steer, or has a "layer" and a "vector", but one is {one!r:.80}'
            )
    return tuple(one if isinstance(one, Steer) else Steer(**one) for one in listed)


def check_fit(steers: Sequence[Steer], layers: int, hidden: int) -> None:
    for steer in steers:
        if steer.layer >= layers:
            raise InputError(f"layer {steer.layer} cannot be steered: the model's run from 0 to {layers - 1}")
        if len(steer.vector) != hidden:
            raise InputError(f"a steering vector has {len(steer.vector)} values, but the model's width is {hidden}")


def steering_table(steers: Sequence[Steer], config: Config) -> np.ndarray:
    """What to add at each layer, as `[layers, hidden]`. Vectors for one layer are summed in their order."""
    check_fit(steers, config.layers, config.hidden)
    table = np.zeros((config.layers, config.hidden), np.float32)
    for steer in steers:
        with np.errstate(over="ignore"):  # which gives logits that are not finite, and fails that request alone
            table[steer.layer] += np.array(steer.vector, np.float32)
    return table


def steering_name(steers: Sequence[Steer]) -> str:
    """Tells apart the cached prefixes of requests that are steered differently."""
    values = (np.array([steer.layer, *steer.vector], np.float32).tobytes() for steer in steers)
    return hashlib.sha256(b"".join(values)).hexdigest()
