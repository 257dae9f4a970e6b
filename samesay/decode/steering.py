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


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Steer:
    """Adds `vector` to `activations(...).residual[layer]`, which is the input of that block, at every position.

    Attributes:
        layer: From 0, for the embeddings, to the number of the last block.
        vector: As wide as the model's `hidden` size. It is kept as a read-only array of float32.
    """

    layer: int
    vector: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "layer", checks.integer("a steering vector's layer", self.layer, 0, MOST_LAYERS))
        if isinstance(self.vector, jax.core.Tracer):
            raise InputError("a steering vector cannot be traced; to train one, use patch= in samesay.model.score")
        values = _as_floats(self.vector)
        if values is None or values.ndim != 1 or not 0 < len(values) <= _MOST_WIDTH or not np.isfinite(values).all():
            raise InputError(f"a steering vector must be one row of finite numbers, but is {self.vector!r:.80}")
        object.__setattr__(self, "vector", np.frombuffer((values + 0).tobytes(), np.float32))  # with no negative zero

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Steer) and self.layer == other.layer and np.array_equal(self.vector, other.vector)

    def __hash__(self) -> int:
        return hash((self.layer, self.vector.tobytes()))

    def __repr__(self) -> str:
        norm = np.linalg.norm(self.vector.astype(np.float64))
        return f"Steer(layer={self.layer}, vector=<{len(self.vector)} values, of norm {norm:.4g}>)"


def _as_floats(given: Any) -> np.ndarray | None:
    # NumPy would make every item of a list as wide as its longest string, and read true as 1.
    if isinstance(given, list | tuple) and not {str, bool, list}.isdisjoint(map(type, given)):
        return None
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(given)
            return None if array.dtype.kind in "bcOSU" else array.astype(np.float32)
    except (TypeError, ValueError):
        return None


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
            table[steer.layer] += steer.vector
    return table


def steering_name(steers: Sequence[Steer]) -> str:
    """Tells apart the cached prefixes of requests that are steered differently."""
    values = (steer.layer.to_bytes(4) + steer.vector.tobytes() for steer in steers)
    return hashlib.sha256(b"".join(values)).hexdigest()
