"""Checks on what the pure functions take, which may be traced."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from samesay.errors import InputError


def check_tokens(prompts: Any, lengths: Any, vocabulary: int, most: int) -> tuple[Array, Array]:
    """Padded rows of at `most` this many tokens. A traced length that is out of range becomes 0."""
    try:
        prompts = jnp.asarray(prompts)
        lengths = jnp.full(prompts.shape[:1], prompts.shape[-1]) if lengths is None else jnp.asarray(lengths)
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"prompts must be an array of token ids, padded to one width: {error}") from error
    integers = all(jnp.issubdtype(x.dtype, jnp.integer) for x in (prompts, lengths))
    if not integers or prompts.ndim != 2 or not prompts.size or lengths.shape != prompts.shape[:1]:
        raise InputError(
            f"prompts must be integers of shape [prompts, width], and lengths of shape [prompts], but they are "
            f"{prompts.dtype}{list(prompts.shape)} and {lengths.dtype}{list(lengths.shape)}"
        )
    longest = min(prompts.shape[1], most)
    valid = (lengths >= 1) & (lengths <= longest)
    if not isinstance(valid, jax.core.Tracer) and not valid.all():
        raise InputError(f"each prompt must have from 1 to {longest} tokens, but their lengths are {lengths}")
    held = jnp.arange(prompts.shape[1], dtype=lengths.dtype)[None] < lengths[:, None]
    bad = held & ((prompts < 0) | (prompts >= vocabulary))
    if not isinstance(bad, jax.core.Tracer) and bad.any():
        last = vocabulary - 1
        raise InputError(f"token id {prompts[bad][0]} is out of range: the model's ids run from 0 to {last}")
    return prompts.astype(jnp.int32), jnp.where(valid, lengths, 0).astype(jnp.int32)


def key_words(key: Any, prompts: int) -> UInt32[Array, "prompts 2"]:
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    if getattr(key, "dtype", None) != np.uint32 or key.shape not in ((2,), (prompts, 2)):
        raise InputError(f"key must be one threefry key, or one for each of the {prompts} prompts, but is {key!r:.80}")
    return jnp.broadcast_to(key, (prompts, 2))
