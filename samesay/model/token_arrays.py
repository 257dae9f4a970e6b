"""Checks on what the pure functions take, which may be traced."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from samesay.errors import InputError


class Padded(NamedTuple):
    """Rows of tokens, with padding on either side. A traced row that would have been refused has a length of 0."""

    tokens: Int[Array, "rows width"]
    first: Int[Array, " rows"]
    lengths: Int[Array, " rows"]

    @property
    def held(self) -> Bool[Array, "rows width"]:
        return _between(self.tokens.shape[1], self.first, self.first + self.lengths)


def refuse(wrong: Any, message: str) -> None:
    """Raises if any of these flags is set. If they are traced, the caller must make the result show it."""
    if not isinstance(wrong, jax.core.Tracer) and np.any(wrong):
        raise InputError(message.replace("{row}", str(np.argwhere(np.atleast_1d(wrong))[0, 0])))


def as_integers(name: str, values: Any, wanted: str, *shapes: tuple[int | None, ...]) -> Array:
    """An array of one of these shapes, in which None is any size above 0."""
    array = _as_array(name, values)

    def fits(shape: tuple[int | None, ...]) -> bool:
        return len(shape) == array.ndim and all(x in (None, y) for x, y in zip(shape, array.shape, strict=True))

    if not jnp.issubdtype(array.dtype, jnp.integer) or not array.size or not any(map(fits, shapes)):
        raise InputError(f"{name} must be integers of shape {wanted}, but is {array.dtype}{list(array.shape)}")
    if isinstance(array, np.ndarray) and (wide := array.astype(np.int32) != array).any():
        raise InputError(f"{name} has {array[wide][0]}, which is out of range")
    return array.astype(np.int32)


def check_mask(mask: Any, shape: tuple[int, ...]) -> Bool[Array, "..."]:
    """Booleans, or 0 and 1 as in transformers' attention_mask."""
    mask = _as_array("mask", mask)
    if mask.shape != shape or not (mask.dtype == bool or jnp.issubdtype(mask.dtype, jnp.integer)):
        raise InputError(f"mask must be booleans of shape {list(shape)}, but is {mask.dtype}{list(mask.shape)}")
    return mask.astype(bool)


def check_ids(tokens: Array, held: Array, vocabulary: int) -> None:
    bad = held & ((tokens < 0) | (tokens >= vocabulary))
    if not isinstance(bad, jax.core.Tracer) and bad.any():
        raise InputError(f"token id {tokens[bad][0]} is out of range: the model's ids run from 0 to {vocabulary - 1}")


def check_tokens(tokens: Any, lengths: Any, mask: Any, vocabulary: int, most: int) -> Padded:
    """Padded rows of at `most` this many tokens."""
    tokens = as_integers("the array of tokens", tokens, "[prompts, width]", (None, None))
    (rows, width), longest = tokens.shape, min(tokens.shape[1], most)
    first, valid = np.zeros(rows, np.int32), np.ones(rows, bool)  # type: Any, Any
    if mask is not None and lengths is not None:
        raise InputError("give lengths or mask, not both")
    if mask is not None:
        mask = check_mask(mask, tokens.shape)
        first, lengths = mask.argmax(axis=1).astype(np.int32), mask.sum(axis=1, dtype=np.int32)
        valid = (mask == _between(width, first, first + lengths)).all(axis=1)
        refuse(~valid, "row {row} of the mask has a gap; padding may be on either side, but not in between")
    elif lengths is not None:
        lengths = as_integers("lengths", lengths, f"[{rows}]", (rows,))
        valid = ~_padded_on_the_left(tokens, lengths)
        refuse(~valid, "row {row} is padded on the left, but lengths= is for padding on the right; give mask= instead")
    else:
        lengths = first + width
    fits = (lengths >= 1) & (lengths <= longest)
    refuse(~fits, f"each prompt must have from 1 to {longest} tokens, but that in row {{row}} does not")
    padded = Padded(tokens, first, lengths * (valid & fits).astype(np.int32))
    check_ids(tokens, padded.held, vocabulary)
    return padded


def _as_array(name: str, values: Any) -> Any:
    """A NumPy array unless it is traced, so that checks compile nothing, and see constants inside a `jit` too."""
    try:
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(values))
        return jnp.asarray(values) if is_traced else np.asarray(values)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be an array, with its rows padded to one width: {error}") from error


def _padded_on_the_left(tokens: Array, lengths: Array) -> Bool[Array, " rows"]:
    """The short rows, if each opens with one token for as long as its padding, and plainly does not end in padding."""
    width, none = tokens.shape[1], 0 * lengths
    padding, same = width - lengths, tokens == tokens[:, :1]
    opens_so = (same | ~_between(width, none, padding)).all(axis=1)
    exactly = ~(same & _between(width, padding, padding + 1)).any(axis=1)
    ends_in_text = ((tokens != tokens[:, -1:]) & _between(width, lengths, none + width)).any(axis=1)
    return (padding > 0) & opens_so.all() & (exactly & ends_in_text).any()


def _between(width: int, start: Array, end: Array) -> Bool[Array, "rows width"]:
    column = np.arange(width, dtype=np.int32)[None]
    return (start[:, None] <= column) & (end[:, None] > column)


def key_words(key: Any, prompts: int) -> UInt32[Array, "prompts 2"]:
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    if getattr(key, "dtype", None) != np.uint32 or key.shape not in ((2,), (prompts, 2)):
        raise InputError(f"key must be one threefry key, or one for each of the {prompts} prompts, but is {key!r:.80}")
    return jnp.broadcast_to(key, (prompts, 2))
