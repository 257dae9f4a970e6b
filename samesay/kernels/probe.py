"""Tries a kernel against the reference on random input, and on one row against many."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from samesay.kernels import slots
from samesay.kernels.interface import Filters, Kernels, Ragged, Scores, Weights
from samesay.kernels.quantised import BLOCK, GROUP
from samesay.kernels.reference import Reference
from samesay.kernels.segments import Segments

# Of the error's norm, relative to the result's. Rounding both sides of a product to bfloat16 gives about 3e-3.
TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}


class Verdict(NamedTuple):
    error: float
    tolerance: float
    invariant: bool

    @property
    def fault(self) -> str | None:
        if not self.error <= self.tolerance:  # NaN too
            return f"its error against the reference is {self.error:.2g}, and may be {self.tolerance:.2g}"
        return None if self.invariant else "a row's bits depend on the rows beside it"


def matmul(kernels: Kernels, form: str, dtype: str, outputs: int = 192, inputs: int = 1024) -> Verdict:
    rng = np.random.default_rng(0)
    rows = random_rows(form, dtype, outputs, inputs, rng)

    def product(kernels: Kernels, live: Array, x: Array, residual: Array, rows: list[Array]) -> Array:
        arrays = tuple(kernels.layout.pack(form, rows))
        return kernels.matmul(x, Weights(form, arrays, outputs, tuple(row.shape[1] for row in rows)), live, residual)

    arrays = _normal(rng, 130, inputs), _normal(rng, 130, outputs) / 8
    return _by_rows(
        kernels, product, arrays, [rows], dtype if form == "dense" else "bfloat16", heights=(1, 17, 33, 100)
    )


def grouped_matmul(kernels: Kernels, form: str, dtype: str, outputs: int = 192, inputs: int = 1024) -> Verdict:
    """Five matrices, of which one has no rows, and one has more than a tile."""
    rng = np.random.default_rng(0)
    rows = [array.reshape(5, outputs, -1) for array in random_rows(form, dtype, 5 * outputs, inputs, rng)]

    def product(kernels: Kernels, live: Array, x: Array, chosen: Array, rows: list[Array]) -> Array:
        arrays = tuple(jax.vmap(lambda rows: kernels.layout.pack(form, rows))(rows))
        starts = jnp.searchsorted(chosen, jnp.arange(6, dtype=jnp.int32)).astype(jnp.int32)
        stack = Weights(form, arrays, outputs, tuple(row.shape[2] for row in rows))
        return kernels.grouped_matmul(x, stack, Segments(starts, jnp.arange(5, dtype=jnp.int32)))

    arrays = _normal(rng, 90, inputs), np.repeat(np.arange(5, dtype=np.int32), [3, 70, 0, 16, 1])
    return _by_rows(kernels, product, arrays, [rows], dtype if form == "dense" else "bfloat16", heights=(1, 20))


def random_rows(form: str, dtype: str, outputs: int, inputs: int, rng: np.random.Generator) -> list[Any]:
    """A matrix as it is stored, whose products are of about the size of their input."""
    if form == "dense":
        return [(_normal(rng, outputs, inputs) * inputs**-0.5).astype(jnp.dtype(dtype))]
    sizes = rng.uniform(0.5, 1.5, (outputs, inputs // (BLOCK if form == "int4" else GROUP))) * inputs**-0.5
    if form == "int8":
        return [rng.integers(-127, 128, (outputs, inputs), np.int8), (sizes / 73).astype(jnp.bfloat16)]
    codes = rng.integers(0, 2**32, (outputs, inputs // 8), np.uint32)
    if form == "nf4":
        return [codes, (2 * sizes).astype(jnp.bfloat16)]
    return [codes, (sizes / 6).astype(np.float16), rng.integers(0, 16, sizes.shape, np.uint8)]


def small_operations(kernels: Kernels, dtype: str, head_dim: int, heads: int = 6) -> Verdict:
    def each(kernels: Kernels, live: Array, x: Array, cos: Array, sin: Array, weight: Array) -> list[Array]:
        turned = kernels.rotate(x.reshape(len(x), heads, head_dim), cos, sin, heads - 1, live)
        norms = [kernels.rms_norm(x + float(centred), weight, 1e-5, live, centred) for centred in (False, True)]
        activated = [kernels.activate(x, kind, live) for kind in ("swiglu", "geglu", "gelu")]
        return [*norms, turned, *activated, kernels.soft_cap(x, 1.5, live), kernels.exp(-jnp.abs(x), live)]

    rng = np.random.default_rng(0)
    x, angles, weight = (
        _normal(rng, 33, heads * head_dim),
        _normal(rng, 33, head_dim // 2),
        _normal(rng, heads * head_dim),
    )
    return _by_rows(kernels, each, [x, np.cos(angles), np.sin(angles)], [weight], dtype)


def sampling(kernels: Kernels, vocabulary: int = 20_000) -> Verdict:
    def each(kernels: Kernels, live: Array, logits: Array, keys: Array, filters: Filters) -> list[Array]:
        tokens, drawn = kernels.draw(logits, keys, filters, live)
        own = jnp.take_along_axis(logits, tokens[:, None], axis=1)
        return [own, drawn, *kernels.logprobs(logits, tokens, jnp.full_like(tokens, 4), 4, live)]

    rng = np.random.default_rng(0)
    settings: list[tuple[float, ...]] = [
        (0, 0, 1, 0, 0, 1),
        (1, 0, 1, 0, 0, 1),
        (0.7, 40, 1, 0, 0, 1),
        (0.7, 0, 0.9, 0, 0, 1),
    ]
    settings += [(1.5, 0, 1, 0.05, 0, 1), (1, 0, 1, 0, 0.01, 1), (1.5, 0, 1, 0, 0, 0.7), (1, 200, 0.8, 0.01, 0, 0.9)]
    types = np.float32, np.int32, *[np.float32] * 4
    filters = Filters(*map(jnp.array, zip(*settings, strict=True), types))
    keys = rng.integers(0, 2**32, (len(settings), 2), np.uint32)
    return _by_rows(kernels, each, [4 * _normal(rng, len(settings), vocabulary), keys, filters], [], "float32")


def attention(
    kernels: Kernels, cache: str, dtype: str, heads: int, kv_heads: int, head_dim: int, length: int = 600
) -> Verdict:
    """A chunk of prefill over shuffled pages, and then its last token by itself, as in decoding."""
    rng, page_size, chunk, width = np.random.default_rng(0), 16, 70, -(-length // 16)
    history, qkv = (
        _normal(rng, width, page_size, 2, kv_heads, head_dim),
        _normal(rng, chunk, heads + 2 * kv_heads, head_dim),
    )
    table = rng.permutation(width).astype(np.int32)[None]

    @functools.partial(jax.jit, static_argnums=0)
    def attend(kernels: Kernels, qkv: Array, history: Array, table: Array) -> list[Array]:
        pages, results = kernels.to_pages(slots.store(history, jnp.dtype(slots.STORAGE[cache]))), []
        for new in (qkv, qkv[-1:]):
            ragged = Ragged(jnp.array([0, len(new)], jnp.int32), jnp.array([length], jnp.int32), table)
            attended, pages = kernels.attention(new, pages, ragged, Scores(head_dim**-0.5))
            results.append(attended)
        return results

    (actual, last), (expected, _) = jax.device_get([attend(k, qkv, history, table) for k in (kernels, Reference())])
    tolerance = TOLERANCES["bfloat16" if cache == "int8" else dtype]
    return Verdict(_error(actual, expected), tolerance, actual[-1:].tobytes() == last.tobytes())


def _by_rows(
    kernels: Kernels,
    function: Callable[..., Any],
    arrays: Sequence[Any],
    others: Sequence[Any],
    dtype: str,
    heights: Sequence[int] = (1,),
) -> Verdict:
    jitted, all_rows = jax.jit(function, static_argnums=0), len(arrays[0])

    def last_rows(kernels: Kernels, rows: int) -> list[np.ndarray]:
        result = jitted(kernels, np.int32(rows), *jax.tree.map(lambda x: x[-rows:], arrays), *others)
        return jax.device_get(jax.tree.leaves(result))

    actual = last_rows(kernels, all_rows)
    errors = list(map(_error, actual, last_rows(Reference(), all_rows)))
    pairs = [pair for rows in heights for pair in zip(last_rows(kernels, rows), actual, strict=True)]
    invariant = all(part.tobytes() == whole[-len(part) :].tobytes() for part, whole in pairs)
    return Verdict(float(np.max(errors)), TOLERANCES[dtype], invariant)


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _normal(rng: np.random.Generator, *shape: int) -> Any:
    return rng.standard_normal(shape, np.float32)
