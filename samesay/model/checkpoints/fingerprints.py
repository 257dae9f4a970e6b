"""The name of a model's weights: a hash of their values, computed on the devices that hold them."""

import itertools
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax import lax
from jaxtyping import Array, Int, UInt32

from samesay.model.causal import CausalLM
from samesay.model.parallel.division import AXIS
from samesay.model.parallel.sharding import Sharded
from samesay.model.parameters import is_matrix, parameters
from samesay.quant import Matrix

_PREFIX = "values:"


class Fingerprints(NamedTuple):
    current: str  # a hash of the config and the vectors, a hyphen, and a hash of the matrices
    former: str  # the name that samesay 0.1.0 gave these values if they were swapped in


def fingerprints(model: CausalLM) -> Fingerprints:
    """Hashes the config and the values. The result is the same in any float type that holds them, backend and mesh."""
    named, config = dict(parameters(model)), model.config.identity()
    found: dict[str, list[Array]] = {}
    # One program serves every block, and is large enough for the compilation cache to keep.
    for _, group in itertools.groupby(sorted(named, key=_block), _block):
        names = list(group)
        found |= zip(names, _all_sums([named[name] for name in names]), strict=True)
    sums = jax.tree.map(np.ndarray.tolist, jax.device_get(found))
    matrices = {name: sums[name] for name, value in named.items() if is_matrix(value)}
    vectors = {name: sums[name] for name in named if name not in matrices}
    current = f"{_PREFIX}{_digest([config, vectors])[:16]}-{_digest(matrices)}"
    return Fingerprints(current, f"sum64:{_digest([config, sums])}")


def unrounded_part(fingerprint: object) -> str | None:
    """The part of a fingerprint that no cast or quantisation changes. None for a name that samesay 0.1.0 gave."""
    return fingerprint.partition("-")[0] if isinstance(fingerprint, str) and fingerprint.startswith(_PREFIX) else None


def _digest(content: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def _block(name: str) -> list[str]:
    return name.split(".")[:2] if name.startswith("blocks.") else []


@jax.jit
def _all_sums(values: list[Any]) -> list[list[Array]]:
    return list(map(_sums, values))


def _sums(value: Any) -> list[UInt32[Array, "2"]]:
    """Two checksums of each of a parameter's arrays, in integers so that the order of adding cannot matter."""
    if not is_matrix(value):
        by_row = [_row_sums(value.reshape(-1, value.shape[-1]))]
    else:
        by_row = _matrix_sums(value) + [_row_sums(jnp.atleast_2d(order)) for order in jax.tree.leaves(value.order)]
    return [sums.sum(axis=0, dtype=jnp.uint32) for sums in by_row]


def _matrix_sums(matrix: Matrix) -> list[UInt32[Array, "rows 2"]]:
    """Sums each row where it is, so that a mesh exchanges only the sums. Rows that a mesh has cut are gathered."""
    if not isinstance(matrix, Sharded) or matrix.share.kind == "inputs":
        return [_row_sums(rows) for rows in matrix.to_rows()]
    indices = matrix.share.indices

    def summed(own: Matrix) -> Matrix:
        numbers = jnp.asarray(indices)[lax.axis_index(AXIS)]
        return Matrix.from_rows("dense", [_row_sums(rows, numbers) for rows in own.to_rows()], 2)

    return matrix.mapped(summed).to_rows()


def _row_sums(rows: Array, numbers: Int[Array, " rows"] | None = None) -> UInt32[Array, "rows 2"]:
    """Two checksums of each row, whose `numbers` in the whole matrix count. A term is a bijection of its value."""
    words = rows.astype(jnp.float32).view(jnp.uint32) if jnp.issubdtype(rows.dtype, jnp.floating) else rows
    row, column = (lax.broadcasted_iota(jnp.uint32, rows.shape, axis) for axis in (0, 1))
    row = row if numbers is None else numbers.astype(jnp.uint32)[:, None]
    place = row * np.uint32(0x9E3779B1) + column * np.uint32(0x7FEB352D)
    first = _stirred(_stirred(words.astype(jnp.uint32) + place, 0x85EBCA6B), 0xC2B2AE35)
    both = first, _stirred(first ^ place, 0x846CA68B)
    by_row = lax.reduce(both, (np.uint32(0),) * 2, lambda a, b: (a[0] + b[0], a[1] + b[1]), [1])  # in one pass
    return jnp.stack(by_row, axis=1)


def _stirred(x: Array, factor: int) -> Array:
    return (x ^ x >> 15) * np.uint32(factor)
