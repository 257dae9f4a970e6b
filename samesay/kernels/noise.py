"""The Gumbel noise that every backend draws with."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32


def gumbel(key: UInt32[Array, "2"], vocabulary: int) -> Float[Array, " vocabulary"]:
    """Each token id's noise. Records depend on this definition.

    It is built on `fold_in`, whose bits no JAX flag changes. Large noise comes from a uniform near zero, where floats
    are dense, so tokens as rare as 1e-10 are still drawn.
    """
    ids = jnp.arange(vocabulary, dtype=jnp.uint32)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.wrap_key_data(key, impl="threefry2x32"), ids)
    uniform = jnp.minimum((jax.random.key_data(keys)[:, 0].astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))
