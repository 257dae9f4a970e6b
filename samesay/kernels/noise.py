"""The Gumbel noise that every backend draws with. Records depend on this definition."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def gumbel(key: UInt32[Array, "2"], vocabulary: int) -> Float[Array, " vocabulary"]:
    """Large noise comes from a uniform near zero, where floats are dense, so tokens as rare as 1e-10 are drawn."""
    bits = folded_in(key, jnp.arange(vocabulary, dtype=jnp.uint32))
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def folded_in(key: UInt32[Array, "2"], ids: UInt32[Array, " ids"]) -> UInt32[Array, " ids"]:
    """The first word of `jax.random.fold_in` for each id, which on a CPU would take a pass over memory for each round.

    That is Threefry-2x32 with 20 rounds, of the counter `(0, id)`.
    """
    keys = key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    first, second = keys[0], ids + keys[1]
    for block in range(1, 6):
        for bits in _ROTATIONS[(block - 1) % 2]:
            first = first + second
            second = (second << bits | second >> 32 - bits) ^ first
        first, second = first + keys[block % 3], second + keys[(block + 1) % 3] + block
    return first
