"""Where randomness comes from: a token's key is split off the seed's by the sample number and the tokens before it.

Records depend on every constant here. None of it may change, or follow JAX's global PRNG flags.
"""

import hashlib
import secrets
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from samesay import checks
from samesay.errors import InputError
from samesay.model.token_arrays import key_words

_LANE_OFFSETS = np.array([0x9E3779B9, 0x7F4A7C15], np.uint32)


def new_seed() -> int:
    return secrets.randbits(53)  # as many as every JSON reader holds exactly


def seed_number(seed: Any) -> int:
    """A seed as a 64-bit integer. `jax.random.key(7)` and 7 are the same seed under JAX's default generator."""
    if isinstance(seed, jax.core.Tracer):
        raise InputError(
            "Sampling cannot hold a traced seed; give it as key= to draw or generate, or put it in Draws.seed"
        )
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        if seed.shape:
            raise InputError(f"seed must be a single key, but is an array of them with shape {seed.shape}")
        seed = jax.random.key_data(seed)
    if isinstance(seed, jax.Array | np.ndarray) and seed.dtype == np.uint32 and seed.shape in ((2,), (4,)):
        words = np.asarray(seed).astype(">u4").tobytes()
        return int.from_bytes(words if len(words) == 8 else hashlib.sha256(words).digest()[:8])
    return checks.integer("seed, unless it is a JAX key,", seed, 0, 2**64 - 1)


def seed_words(seed: Any, key: Any, prompts: int) -> UInt32[Array, "prompts 2"]:
    """Each prompt's seed as two words, from a checked seed or from keys that may be traced."""
    if (seed is None) == (key is None):
        raise InputError("a pure function needs exactly one seed: give either a key, or a seed in Sampling")
    return key_words(np.array(divmod(seed, 2**32), np.uint32) if key is None else key, prompts)


def digest(tokens: Sequence[int]) -> tuple[int, int]:
    """64 bits that stand for a whole sequence. It is a sum over the tokens, so `extend` can carry it forward."""
    high, low = _terms(np.array(tokens, np.uint32), np.arange(len(tokens), dtype=np.uint32)).sum(0, dtype=np.uint32)
    return int(high), int(low)


def digests(tokens: Int[Array, "rows width"], held: Bool[Array, "rows width"]) -> UInt32[Array, "rows 2"]:
    """`digest` on the device, of the tokens that are `held`."""
    positions = jnp.arange(tokens.shape[1], dtype=jnp.uint32)
    terms = jax.vmap(_terms, (0, None))(tokens.astype(jnp.uint32), positions)
    return jnp.where(held[..., None], terms, 0).sum(axis=1, dtype=jnp.uint32)


def extend(
    digests: UInt32[Array, "rows 2"], tokens: Int[Array, " rows"], positions: Int[Array, " rows"]
) -> UInt32[Array, "rows 2"]:
    return digests + _terms(tokens.astype(np.uint32), positions.astype(np.uint32))


@jax.vmap
def token_keys(seed: UInt32[Array, "2"], sample: UInt32[Array, ""], digest: UInt32[Array, "2"]) -> UInt32[Array, "2"]:
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    for word in (sample, digest[0], digest[1]):
        key = jax.random.fold_in(key, word)
    return jax.random.key_data(key)


def _terms(tokens: Any, positions: Any) -> Any:
    """Each token's term of a digest. It works alike on NumPy and JAX arrays."""
    return _scramble(_scramble(positions[:, None] + _LANE_OFFSETS[None]) ^ tokens[:, None])


def _scramble(x: Any) -> Any:
    """MurmurHash3's finaliser: a bijection in which every input bit moves about half of the output bits."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16
