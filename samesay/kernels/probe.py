"""Tries a kernel on random input: its values against the reference's, and its bits in one batch against another's.

Bits are compared in float32, since rounding to the model's dtype hides most changes in the order of a sum. The last
batches of each probe are computed as in a user's `jit`: with constant weights, beside operations that could be fused.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from samesay.kernels import packed, slots
from samesay.kernels.formulas import ClampedSwiglu, NamedActivation
from samesay.kernels.interface import Filters, Kernels, Pages, Ragged, Routing, Scores, Weights
from samesay.kernels.padding import round_up
from samesay.kernels.quantised import FORMATS, GROUP
from samesay.kernels.recurrence import DeltaRule, DeltaShape, StatePages, Trail
from samesay.kernels.reference import Reference
from samesay.kernels.segments import Segments
from samesay.kernels.tiling import UNTUNED
from samesay.kernels.xla import Xla

# Of the error's norm, relative to the result's. Rounding both sides of a product to bfloat16 gives about 3e-3,
# and to bytes, as the native kernels do to read an int4 or int3 cache, about 1.5e-2.
TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2, "bytes": 2e-2}
HEIGHTS = (17, 33, 100, 1)  # of batches: one for each height of tile that a matmul may pick
LENGTH = 600  # of the sequence that attention is tried on
_MOST_BATCHES = 16  # of each height
_MOST_CONSTANTS = 1 << 19  # XLA is slow to compile more
_jit = functools.partial(jax.jit, compiler_options=UNTUNED)


class Verdict(NamedTuple):
    error: float
    tolerance: float
    invariant: bool

    @property
    def accurate(self) -> bool:
        return self.error <= self.tolerance  # and not NaN

    @property
    def fault(self) -> str | None:
        if not self.accurate:
            return f"its error against the reference is {self.error:.2g}, and may be {self.tolerance:.2g}"
        return None if self.invariant else "a row's bits depend on the rows or the code beside it"


def matmul(
    kernels: Kernels,
    form: str,
    dtype: str,
    outputs: int = 192,
    inputs: int = 1024,
    heights: Sequence[int] = HEIGHTS,
) -> Verdict:
    rng = np.random.default_rng(0)
    arrays = [_normal(rng, 130, inputs), _normal(rng, 130, outputs) / 8]
    rows = random_rows(form, dtype, outputs, inputs, rng)
    return _by_rows(kernels, _Product(form), arrays, rows, dtype if form == "dense" else "bfloat16", heights)


@dataclasses.dataclass(frozen=True)
class _Product:
    form: str

    def __call__(self, kernels: Kernels, live: Array, x: Array, residual: Array | None, *rows: Array) -> Array:
        arrays, widths = tuple(kernels.layout.pack(self.form, rows)), tuple(row.shape[1] for row in rows)
        return kernels.matmul(x, Weights(self.form, arrays, len(rows[0]), widths), live, residual)


def places(kernels: Kernels, form: str, dtype: str, outputs: int, inputs: int, height: int) -> Verdict:
    """One row times a matrix of any size: alone, and in each place of a batch that fills more than a tile of `height`.

    A library may sum each place its own way, and a compiler may treat a loop over tiles otherwise than a single one.
    """
    rng, depth = np.random.default_rng(0), inputs if form == "dense" else round_up(inputs, GROUP)
    x, rows = _normal(rng, 1, inputs), random_rows(form, dtype, GROUP, depth, rng)

    @_jit
    def agree(batches: list[tuple[Array, Array]], rows: list[Array]) -> Array:
        repeated = [array[jnp.arange(outputs, dtype=jnp.int32) % GROUP] for array in rows]
        alone, batched = (_Product(form)(kernels, live, x, None, *repeated) for live, x in batches)
        return (batched == alone).all()

    return Verdict(0, 0, bool(agree([(np.int32(count), x.repeat(count, 0)) for count in (1, height + 1)], rows)))


def grouped_matmul(kernels: Kernels, form: str, dtype: str, outputs: int = 192, inputs: int = 1024) -> Verdict:
    """Five matrices, of which one has no rows, and one has more than a tile."""
    rng = np.random.default_rng(0)
    rows = [array.reshape(5, outputs, -1) for array in random_rows(form, dtype, 5 * outputs, inputs, rng)]
    arrays = _normal(rng, 90, inputs), np.repeat(np.arange(5, dtype=np.int32), [3, 70, 0, 16, 1])
    return _by_rows(kernels, _Products(form), arrays, rows, dtype if form == "dense" else "bfloat16", (1, 20))


@dataclasses.dataclass(frozen=True)
class _Products:
    form: str

    def __call__(self, kernels: Kernels, live: Array, x: Array, chosen: Array, *rows: Array) -> Array:
        arrays = tuple(jax.vmap(lambda rows: kernels.layout.pack(self.form, rows))(rows))
        starts = jnp.searchsorted(chosen, jnp.arange(6, dtype=jnp.int32)).astype(jnp.int32)
        stack = Weights(self.form, arrays, rows[0].shape[1], tuple(row.shape[2] for row in rows))
        return kernels.grouped_matmul(x, stack, Segments(starts, jnp.arange(5, dtype=jnp.int32)))


def random_rows(form: str, dtype: str, outputs: int, inputs: int, rng: np.random.Generator) -> list[Any]:
    """A matrix as it is stored, whose products are of about the size of their input."""
    if form == "dense":
        return [(_normal(rng, outputs, inputs) * inputs**-0.5).astype(jnp.dtype(dtype))]
    stored = FORMATS[form]
    sizes = rng.uniform(0.5, 1.5, (outputs, inputs // stored.group)) * inputs**-0.5
    scale = jnp.dtype(stored.grid["scales"])
    if stored.bits == 8:
        return [rng.integers(-127, 128, (outputs, inputs), np.int8), (sizes / 73).astype(scale)]
    codes = rng.integers(0, 2**32, (outputs, inputs // 8), np.uint32)
    if stored.nf4:
        return [codes, (2 * sizes).astype(scale)]
    if form == "mxfp4":
        return [codes, (np.rint(np.log2(sizes / 3)) + 127).astype(scale)]
    if form == "q4_1":
        return [codes, (sizes / 6).astype(scale), (sizes * rng.uniform(-1.6, -0.9, sizes.shape)).astype(scale)]
    return [codes, (sizes / 6).astype(scale), rng.integers(0, 16, sizes.shape, np.uint8)]


def small_operations(kernels: Kernels, dtype: str, head_dim: int, heads: int = 6) -> Verdict:
    rng, width = np.random.default_rng(0), heads * head_dim
    x, angles, weight = _normal(rng, 33, width) + 0.5, _normal(rng, 33, head_dim // 2), _normal(rng, width)
    arrays = x, np.cos(angles), np.sin(angles)
    return _by_rows(kernels, _small_operations, arrays, [weight], dtype, (1,), rounds=True)


def _small_operations(kernels: Kernels, live: Array, x: Array, cos: Array, sin: Array, weight: Array) -> list[Array]:
    by_head = x.reshape(len(x), -1, 2 * cos.shape[1])
    turned = kernels.rotate(by_head, cos, sin, by_head.shape[1] - 1, live)
    norms = [kernels.rms_norm(x, weight, 1e-5, live, centred) for centred in (False, True)]
    activated = [kernels.activate(x, kind, live) for kind in (*get_args(NamedActivation), ClampedSwiglu(1.702, 1))]
    return [*norms, turned, *activated, kernels.soft_cap(x, 1.5, live)]


def routing(kernels: Kernels, experts: int = 60) -> Verdict:
    rng = np.random.default_rng(0)
    return _by_rows(kernels, _routing, [_normal(rng, 33, experts)], [_normal(rng, experts) / 8], "float32", (1,))


def _routing(kernels: Kernels, live: Array, logits: Array, bias: Array) -> list[Array]:
    grouped = Routing(4, normalised=True, sigmoid=True, groups=4, groups_used=2)
    return [*kernels.route(logits, None, Routing(6), live), *kernels.route(logits, bias, grouped, live)]


def sampling(kernels: Kernels, vocabulary: int = 20_000) -> Verdict:
    rng = np.random.default_rng(0)
    settings: list[tuple[float, ...]] = [(0, 0, 1, 0, 0, 1), (1, 0, 1, 0, 0, 1), (0.7, 40, 1, 0, 0, 1)]
    settings += [(0.7, 0, 0.9, 0, 0, 1), (1.5, 0, 1, 0.05, 0, 1), (1, 0, 1, 0, 0.01, 1), (1.5, 0, 1, 0, 0, 0.7)]
    settings += [(1, 200, 0.8, 0.01, 0, 0.9)]
    types = np.float32, np.int32, *[np.float32] * 4
    filters = Filters(*map(jnp.array, zip(*settings * 2, strict=True), types))
    keys = rng.integers(0, 2**32, (2 * len(settings), 2), np.uint32)
    arrays = 4 * _normal(rng, len(keys), vocabulary), keys, filters
    return _by_rows(kernels, _sampling, arrays, [], "float32", (1,))


def _sampling(kernels: Kernels, live: Array, logits: Array, keys: Array, filters: Filters) -> list[Array]:
    tokens, drawn = kernels.draw(logits, keys, filters, live)
    return [tokens, drawn, *kernels.logprobs(logits, tokens, jnp.full_like(tokens, 4), 4, live)]


def attention(
    kernels: Kernels,
    cache: str,
    dtype: str,
    heads: int,
    kv_heads: int,
    head_dim: int,
    length: int = LENGTH,
    sinks: bool = False,
    latent: int = 0,
) -> Verdict:
    """A chunk of prefill over shuffled pages; the same with half of its tokens decoded beside it; and each alone.

    `cache` is a dtype or a `kv_quant`, and a `latent` is as for `Needs`.
    """
    head_dim = round_up(head_dim, packed.WIDTH) if cache in packed.BITS else head_dim
    scores, head_dim = Scores((latent + head_dim) ** -0.5, latent=latent or None), latent + head_dim
    rng, page_size, chunk, width = np.random.default_rng(0), 16, 70, -(-length // 16)
    history = _normal(rng, width, page_size, scores.sides, kv_heads, head_dim)
    qkv = _normal(rng, chunk, heads + scores.sides * kv_heads, head_dim)
    factor, logits = _near_one(qkv.shape), [6 + _normal(np.random.default_rng(2), heads)] if sinks else []
    table, first, exact = rng.permutation(width).astype(np.int32), length - chunk, _unrounded(kernels)

    def attend(kernels: Kernels, starts: Sequence[int]) -> tuple[np.ndarray, Pages]:
        """There are as many sequences for any cuts, so that they share a program."""
        bounds = np.pad(np.array(starts, np.int32), (0, chunk // 2 + 2 - len(starts)), mode="edge")
        ragged = Ragged(*jax.device_put((bounds, first + bounds[1:], np.tile(table, (len(bounds) - 1, 1)))))
        attended, pages = _first_attention(kernels, cache, dtype, scores, qkv * factor, ragged, history, *logits)
        return np.asarray(attended), pages

    (actual, _), (expected, _), (whole, pages) = (attend(k, [0, chunk]) for k in (kernels, Reference(), exact))
    pairs = [([attend(exact, [0, *range(chunk // 2, chunk + 1)])[0]], [whole])]
    run = _in_a_users_jit(lambda kernels, _, *given: attend_over(kernels, scores, *given)[0], exact, None, logits)
    for token in range(chunk - _MOST_BATCHES, chunk):
        own, lengths = slice(token, token + 1), np.array([first + token + 1], np.int32)
        alone = Ragged(*jax.device_put((np.arange(2, dtype=np.int32), lengths, table[None])))
        pairs.append((run(factor[own], qkv[own], alone, pages), [_consumed(whole[own])]))
    operand = "bfloat16" if cache == "int8" else "bytes" if cache in packed.BITS and kernels.definition else dtype
    return _verdict([actual], [expected], operand, pairs)


@functools.partial(_jit, static_argnums=(0, 1, 2, 3))
def _first_attention(
    kernels: Kernels, cache: str, dtype: str, scores: Scores, qkv: Array, ragged: Ragged, history: Array, *sinks: Array
) -> tuple[Array, Pages]:
    return attend_over(kernels, scores, qkv, ragged, filled(kernels, cache, dtype, history), *sinks)


def filled(kernels: Kernels, cache: str, dtype: str, values: Array) -> Pages:
    """Pages with these keys and values, as `slots.store` takes them. Recent pages have them in the opposite order."""
    if not (bits := packed.BITS.get(cache)):
        return kernels.to_pages(slots.store(values, jnp.dtype(slots.STORAGE[cache])))
    turned = values * packed.order(values.shape[-1]) ** -0.5  # as large as `packed.turned` would leave them
    recent = filled(kernels, dtype, dtype, turned[::-1])
    return packed.Packed(kernels.to_history(packed.store(turned, bits), bits), recent, bits)


def attend_over(
    kernels: Kernels, scores: Scores, qkv: Array, ragged: Ragged, pages: Pages, *sinks: Array
) -> tuple[Array, Pages]:
    """Attention over pages that were `filled`."""
    if not isinstance(pages, packed.Packed):
        return kernels.attention(qkv, pages, ragged, scores, *sinks)
    recent_table = len(jax.tree.leaves(pages.recent)[0]) - 1 - ragged.page_table
    kv_heads = jax.eval_shape(lambda x: kernels.from_pages(x, qkv.shape[2]), pages.recent).shape[3]
    centre, factors = _near_one((2, kv_heads, qkv.shape[2]))
    balance = jnp.asarray(np.stack([centre - 1, factors, 1 / factors]))
    return kernels.packed_attention(qkv, pages, ragged, recent_table, balance, scores, *sinks)


def delta_rule(kernels: Kernels, shape: DeltaShape) -> Verdict:
    """A prefill over three pages; its pieces side by side, each from the pages that it left; and tokens alone."""
    rng, length, page_size = np.random.default_rng(0), 40, 16
    rule, x = random_rule(shape, rng), _normal(rng, length, shape.channels + 2 * shape.heads)
    factor, empty = _near_one(x.shape), StatePages.empty(rule.start(), x.shape[1], 3, page_size)

    def trail(*bounds: int, sequences: int = 12, writes: bool = False) -> Trail:
        """There are as many sequences for any cuts, so that they share a program."""
        starts = np.pad(np.array(bounds, np.int32), (0, sequences + 1 - len(bounds)), mode="edge")
        (place, logged), pages = np.divmod(starts[:-1], page_size), np.arange(*starts[[0, -1]], dtype=np.int32)
        written = np.where(writes, pages // page_size, np.int32(-1))
        return Trail(*map(jnp.asarray, (starts - starts[0], place - 1, place, logged, written)))

    def recur(kernels: Kernels, trail: Trail, pages: StatePages) -> list[np.ndarray]:
        return _plainly(_Recurrence(shape), kernels, None, x * factor, trail, pages, *jax.tree.leaves(rule))

    actual, expected = (recur(k, trail(0, length, writes=True), empty) for k in (kernels, Reference()))
    whole, pages = actual[0], jax.device_put(jax.tree.unflatten(jax.tree.structure(empty), actual[1:]))
    pairs = [(recur(kernels, trail(0, 1, 2, 7, 15, 16, 17, 20, 33, 34, 39, length), pages)[:1], [whole])]
    run = _in_a_users_jit(lambda *arguments: _Recurrence(shape)(*arguments)[0], kernels, None, jax.tree.leaves(rule))
    for token in range(length - _MOST_BATCHES, length):
        own, alone = slice(token, token + 1), trail(token, token + 1, sequences=1)
        pairs.append((run(factor[own], x[own], alone, pages), [_consumed(whole[own])]))
    return _verdict(actual[:2], expected[:2], "float32", pairs)


@dataclasses.dataclass(frozen=True)
class _Recurrence:
    shape: DeltaShape

    def __call__(self, kernels: Kernels, _: None, x: Array, trail: Trail, pages: StatePages, *rule: Array) -> Any:
        taps, decay_log, decay_bias = rule
        own = DeltaRule(taps, decay_log, decay_bias, self.shape.key_heads, self.shape.key_dim)
        return kernels.recur(own, x, pages, trail)


def random_rule(shape: DeltaShape, rng: np.random.Generator) -> DeltaRule:
    """A delta rule whose heads remember from a few tokens to a few hundred."""
    decay_log, decay_bias = _normal(rng, shape.heads) - 3, _normal(rng, shape.heads)
    return DeltaRule(_normal(rng, shape.taps, shape.channels), decay_log, decay_bias, shape.key_heads, shape.key_dim)


def _by_rows(
    kernels: Kernels,
    function: Callable[..., Any],
    arrays: Sequence[Any],
    weights: Sequence[Any],
    dtype: str,
    heights: Sequence[int],
    rounds: bool = False,
) -> Verdict:
    """`rounds` if the function's results may be of the model's dtype."""
    exact, (x, *others), rows = _unrounded(kernels) if rounds else kernels, arrays, len(arrays[0])
    factor = _near_one(x.shape)
    arguments = np.int32(rows), x * factor, *others, *weights
    actual, expected, whole = (_plainly(function, k, *arguments) for k in (kernels, Reference(), exact))
    run, pairs = _in_a_users_jit(function, exact, np.int32(heights[-1]), weights), []
    for height in heights:
        for end in range(rows, height - 1, -height)[:_MOST_BATCHES]:
            own, scale, wanted, *rest = jax.tree.map(lambda x: x[end - height : end], (x, factor, whole, *others))  # noqa: B023
            if height == heights[-1]:
                pairs.append((run(scale, own, *rest), list(map(_consumed, wanted))))
            else:
                pairs.append((_plainly(function, exact, np.int32(height), own * scale, *rest, *weights), wanted))
    return _verdict(actual, expected, dtype, pairs)


@functools.partial(_jit, static_argnums=(0, 1))
def _jitted(function: Callable[..., Any], kernels: Kernels, *arguments: Any) -> list[Array]:
    return jax.tree.leaves(function(kernels, *arguments))


def _plainly(*arguments: Any) -> list[np.ndarray]:
    return jax.device_get(_jitted(*arguments))


def _in_a_users_jit(
    function: Callable[..., Any], kernels: Kernels, live: Any, weights: Sequence[Any]
) -> Callable[..., list[np.ndarray]]:
    """A product comes before the kernel, and a sum after it. Fused into the kernel, either would lose a rounding."""
    constants, passed = (weights, ()) if sum(x.size for x in weights) < _MOST_CONSTANTS else ((), weights)

    @_jit
    def run(factor: Array, x: Array, *others: Any) -> list[Array]:
        results = function(kernels, live, x * factor, *others, *map(jnp.asarray, constants))
        return list(map(_consumed, jax.tree.leaves(results)))

    return lambda *arguments: jax.device_get(run(*arguments, *passed))


def _consumed(x: Any) -> Any:
    return x + np.float32(2**-10) if x.dtype == np.float32 else x


def _unrounded(kernels: Any) -> Kernels:
    """A backend that rounds what it gives to a matmul has a `dtype` for that."""
    rounds = hasattr(kernels, "dtype") and not isinstance(kernels, Xla)
    return dataclasses.replace(kernels, dtype="float32") if rounds else kernels


def _verdict(actual: list[np.ndarray], expected: list[np.ndarray], dtype: str, pairs: list[Any]) -> Verdict:
    same = all(a.tobytes() == b.tobytes() for part, whole in pairs for a, b in zip(part, whole, strict=True))
    return Verdict(float(np.max(list(map(_error, actual, expected)))), TOLERANCES[dtype], same)


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def _near_one(shape: tuple[int, ...]) -> Any:
    return 1 + _normal(np.random.default_rng(1), *shape) / 8


def _normal(rng: np.random.Generator, *shape: int) -> Any:
    return rng.standard_normal(shape, np.float32)
