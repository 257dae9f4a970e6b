"""Runs any backend's attention over an int4 or int3 cache, and says what it should give."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from scipy.special import softmax

from samesay.cache import Span, make_batch
from samesay.cache.batch import BatchShape
from samesay.cache.spec import Spec
from samesay.kernels import packed, slots
from samesay.kernels.interface import Scores
from tests.kernels.helpers import normal

KV_HEADS, LONGEST, TOKENS = 2, 200, 320


def sequences(group=3, width=32):
    """Their keys have an offset, which `balance` takes off."""
    made = [normal(length, (group + 2) * KV_HEADS, width, seed=length) for length in (197, 1, 66)]
    for qkv in made:
        qkv[:, -2 * KV_HEADS : -KV_HEADS] += balance(width)[0]
    return made


def balance(width):
    factors = np.exp2(normal(KV_HEADS, width, seed=1) / 4)
    return np.stack([normal(KV_HEADS, width, seed=2), factors, 1 / factors])


@functools.partial(jax.jit, static_argnums=range(6))
def pools(kernels, count, page_size, width, bits, dtype):
    """Full of NaN."""
    values = jnp.full((count, page_size, 2, KV_HEADS, width), jnp.nan)
    stored = slots.join(jnp.ones(values.shape, jnp.int8), values[..., 0].astype(jnp.bfloat16))
    recent = kernels.to_pages(slots.store(values, jnp.dtype(slots.STORAGE[dtype])))
    return packed.Packed(kernels.to_history(stored, bits), recent, bits)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _attention(kernels, scores, qkv, pages, ragged, recent_table, balance, sinks):
    return kernels.packed_attention(qkv, pages, ragged, recent_table, balance, scores, sinks)


def run(kernels, given, cuts, bits=4, dtype="float32", page_size=16, window=None, cap=None, sinks=None):
    """Feeds the sequences side by side in steps that end at `cuts`. It gives their results, and the first's history.

    The pages that an engine would have given away are swapped for one that is still NaN.
    """
    width, places = given[0].shape[-1], -(-LONGEST // page_size)
    pages, scores = pools(kernels, 3 * places + 1, page_size, width, bits, dtype), Scores(width**-0.5, window, cap)
    tables, recent = (np.random.default_rng(seed).permutation(3 * places).reshape(3, places) for seed in (0, 1))
    first, outputs = tables[0].copy(), [[] for _ in given]
    for start, end in itertools.pairwise([0, *cuts, LONGEST]):
        tables[:, : Spec(window).oldest(start) // page_size] = 3 * places
        recent[:, 1 : start // packed.BLOCK * packed.BLOCK // page_size] = 3 * places
        parts = [sequence[start:end] for sequence in given]
        spans = [Span([0] * len(part), start, table, 0) for part, table in zip(parts, tables, strict=False)]
        ragged = make_batch(spans, BatchShape(TOKENS, 1, 4, places)).ragged
        qkv = np.concatenate(parts)
        qkv = np.pad(qkv, [(0, TOKENS - len(qkv)), (0, 0), (0, 0)], constant_values=np.nan)
        beside = np.pad(recent, [(0, 1), (0, 0)], constant_values=-1).astype(np.int32)
        attended, pages = _attention(kernels, scores, qkv, pages, ragged, beside, balance(width), sinks)
        for output, part in zip(outputs, np.split(np.asarray(attended), ragged.starts[1:]), strict=False):
            output.append(part)
    history = np.asarray(jax.jit(kernels.from_history, static_argnums=(1, 2))(pages.history, bits, width))
    return [np.concatenate(parts) for parts in outputs], np.concatenate(history[first])[: len(given[0])]


def expected(qkv, history, bits, window=None, cap=None, sinks=None):
    """Attention in float64, where all but the first token and the query's own block are what `history` holds."""
    length, _, width = qkv.shape
    order, (centre, factors, _) = width & -width, balance(width).astype(np.float64)
    back = np.kron(np.eye(width // order), scipy.linalg.hadamard(order))
    queries, keys, values = np.split(qkv.astype(np.float64), [-2 * KV_HEADS, -KV_HEADS], axis=1)
    levels = np.array([*packed.LEVELS[bits], *(-x for x in packed.LEVELS[bits])])
    held = (levels[history[..., :width]] * history[..., width:].copy().view(jnp.bfloat16).astype(np.float64)) @ back
    own, other = np.arange(length)[:, None], np.arange(length)[None]
    is_exact = (other == 0) | (other // 64 == own // 64)

    def by_head(x):
        return np.repeat(x, queries.shape[1] // KV_HEADS, axis=1)

    exact, rough = (np.einsum("qhd,khd->hqk", queries, by_head(x)) for x in (keys - centre, held[:, 0] / factors))
    scores = np.where(is_exact, exact, rough) / np.sqrt(width)
    scores = cap * np.tanh(scores / cap) if cap else scores
    scores = np.where((other <= own) & (own - other < (window or length)), scores, -np.inf)
    if sinks is not None:
        scores = np.concatenate([scores, np.tile(sinks[:, None, None], (1, length, 1))], axis=2)
    weights = softmax(scores, axis=-1)[..., :length]
    parts = (weights * is_exact, values), (weights * ~is_exact, held[:, 1])
    return sum(np.einsum("hqk,khd->qhd", shares, by_head(x)) for shares, x in parts)


def error(actual, wanted):
    return np.linalg.norm(actual - wanted) / np.linalg.norm(wanted)
