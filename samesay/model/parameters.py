"""A model's parameters by name, and a hash of them that is computed where they are."""

import json
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax import lax
from jaxtyping import Array, UInt32

from samesay.errors import InputError
from samesay.kernels import backend
from samesay.model.causal import CausalLM, check_model
from samesay.model.layers import Linear
from samesay.quant import Matrix


def is_matrix(node: Any) -> bool:
    return isinstance(node, Matrix)


def is_linear(node: Any) -> bool:
    return isinstance(node, Linear)


def linears(model: CausalLM) -> list[Linear]:
    return list(filter(is_linear, jax.tree.leaves(model, is_leaf=is_linear)))


def check_plain(model: CausalLM) -> None:
    check_model(model)
    if any(layer.lora is not None for layer in linears(model)):
        raise InputError("the model has an adapter attached; use the plain model, or merge the adapter into that")


def check_for_any_jit(model: CausalLM) -> None:
    """Refuses a model whose kernels could not keep the promise inside the user's own `jit`."""
    backend.check_for_any_jit(model.kernels, {layer.matrix.form for layer in linears(model)})


def parameters(model: CausalLM) -> Iterator[tuple[str, Any]]:
    """The parameters, by names such as "blocks.0.mlp.down.weight". Stored checkpoints depend on them."""
    for path, value in jax.tree.leaves_with_path(model, is_leaf=is_matrix):
        yield jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"), value


@jax.jit
def plain_rows(matrix: Matrix) -> list[Array]:
    return matrix.to_rows()


def content_hash(model: CausalLM) -> str:
    """A hash of the config and the values. It is the same in any float type that holds them, backend and mesh."""
    sums = jax.device_get({name: _sums(value) for name, value in parameters(model)})
    content = json.dumps([model.config.identity(), jax.tree.map(np.ndarray.tolist, sums)], sort_keys=True)
    return f"sum64:{xxhash.xxh3_128_hexdigest(content.encode())}"


@jax.jit
def _sums(value: Any) -> list[Array]:
    arrays = [*value.to_rows(), *jax.tree.leaves(value.order)] if is_matrix(value) else [value]
    return [_sum(array.reshape(-1, array.shape[-1])) for array in arrays]


def _sum(rows: Array) -> UInt32[Array, "2"]:
    """Two checksums, in integers so that order cannot matter. Each term is a bijection, so any one change shows."""
    words = rows.astype(jnp.float32).view(jnp.uint32) if jnp.issubdtype(rows.dtype, jnp.floating) else rows
    row, column = (lax.broadcasted_iota(jnp.uint32, rows.shape, axis) for axis in (0, 1))
    place = row * np.uint32(0x9E3779B1) + column * np.uint32(0x7FEB352D)
    first = _stirred(_stirred(words.astype(jnp.uint32) + place, 0x85EBCA6B), 0xC2B2AE35)
    both = first, _stirred(first ^ place, 0x846CA68B)
    by_row = lax.reduce(both, (np.uint32(0),) * 2, lambda a, b: (a[0] + b[0], a[1] + b[1]), [1])  # in one pass
    return jnp.stack([sums.sum(dtype=jnp.uint32) for sums in by_row])


def _stirred(x: Array, factor: int) -> Array:
    return (x ^ x >> 15) * np.uint32(factor)
