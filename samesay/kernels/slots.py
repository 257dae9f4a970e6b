"""How one head's key or value is stored in the cache."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from samesay.kernels import int8

# bfloat16 is held as its bits: to update a bfloat16 array on a CPU, XLA converts all of it to float32 and back.
STORAGE = {"float32": "float32", "float16": "float16", "bfloat16": "uint16", "int8": "int8"}
_SCALE_BYTES = 2


def width(head_dim: int, storage: jnp.dtype | str) -> int:
    return head_dim + (_SCALE_BYTES if storage == "int8" else 0)


def store(x: Float[Array, "*heads head_dim"], storage: jnp.dtype) -> Array:
    """Heads as the cache stores them. In int8, the bytes of a head's scale follow its values."""
    return join(*rounded(x, jnp.dtype(jnp.bfloat16) if storage == "uint16" else storage))


def split(stored: Array) -> tuple[Array, Array | None]:
    """The values in their own type, and any scales."""
    if stored.dtype == "int8":
        return stored[..., :-_SCALE_BYTES], lax.bitcast_convert_type(stored[..., -_SCALE_BYTES:], jnp.bfloat16)
    return (stored.view(jnp.bfloat16) if stored.dtype == "uint16" else stored), None


def join(values: Array, scales: Array | None) -> Array:
    """Undoes `split`."""
    if scales is not None:
        return jnp.concatenate([values, lax.bitcast_convert_type(scales, jnp.int8)], axis=-1)
    return values.view(STORAGE[values.dtype.name])


def rounded(x: Float[Array, "*heads head_dim"], dtype: jnp.dtype) -> tuple[Array, Array | None]:
    """The rounded values and any scales, as `split` gives them. In int8, each head has a scale of its own."""
    return int8.round_rows(x) if dtype == "int8" else (x.astype(dtype), None)


def read(stored: Array) -> Float[Array, "*heads head_dim"]:
    values, scales = split(stored)
    return values.astype(jnp.float32) * (1 if scales is None else scales.astype(jnp.float32)[..., None])
