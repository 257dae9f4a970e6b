"""How fast are the engine and its kernels, beside the device's ceilings and XLA's own operations?"""

import functools
import importlib.metadata
import os
import platform
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samesay import memory
from samesay.compilation import keep_compilations
from samesay.decode import Sampling
from samesay.kernels import probe
from samesay.kernels.interface import Kernels, Ragged, Scores
from samesay.kernels.products import dot
from samesay.kernels.tiling import UNTUNED
from samesay.lab.chip.cases import (
    CACHES,
    COPY,
    DECODE,
    DTYPE,
    FREE,
    NOT_INVARIANT,
    SHARE,
    Cases,
    Figures,
    Setting,
    Skipped,
    heads,
    matrices,
    seconds,
)
from samesay.lab.chip.models import checkpoint, own_kernels, random_matrix, random_model
from samesay.model.checkpoints.checkpoint import Target
from samesay.model.placement import Rounding, finish
from samesay.quant import Matrix
from samesay.quant.rounding import GROUP_SIZES
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine
from samesay.version import __version__

_PAGE = 16
_MOST_CALLS, _ENOUGH_SECONDS = 20, 0.2  # in one timing
_VARIABLES = "SAMESAY_KERNELS", "SAMESAY_THREADS", "XLA_FLAGS", "XLA_PYTHON_CLIENT_ALLOCATOR"


def _call_seconds(function: Any, *arguments: Any) -> float:
    """The seconds that one call takes. Short calls are queued, so that the host's share of each is hidden."""

    def queue(calls: int) -> None:
        for _ in range(calls):
            result = function(*arguments)
        jax.block_until_ready(result)

    calls = min(_MOST_CALLS, 1 + int(_ENOUGH_SECONDS / seconds(lambda: queue(1), repeats=1)))
    return seconds(lambda: queue(calls)) / calls


def _as_the_engine_compiles(ours: Kernels, donated: tuple[int, ...] = ()) -> Any:
    return functools.partial(jax.jit, donate_argnums=donated, compiler_options=UNTUNED if ours.tunable else None)


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def device(setting: Setting) -> Cases:
    yield "setup", _setup
    yield "ceilings", functools.partial(_ceilings, setting)


def _setup() -> Figures:
    here = jax.local_devices()[0]
    packages = {"samesay": __version__} | {x: importlib.metadata.version(x) for x in ("jax", "jaxlib", "flax")}
    free = memory.free_bytes([here])
    return {
        "chip": here.device_kind,
        "platform": here.platform,
        "devices": jax.local_device_count(),
        FREE: None if free is None else free / 2**30,
        "host": f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs, Python {platform.python_version()}",
        "versions": ", ".join(f"{name} {version}" for name, version in packages.items()),
        "runtime": here.client.platform_version,
    } | {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)}


def _ceilings(setting: Setting) -> Figures:
    """The chip's highest speeds, for a matmul and for a copy.

    The copy is of integers, which every chip handles as they are, and of far more than a cache holds.
    """
    on_cpu = jax.local_devices()[0].platform == "cpu"
    side, words = (256, 1 << 18) if setting.toy else (2048 if on_cpu else 8192, 1 << 28)
    square, large = random_matrix(0, (side, side)), jnp.arange(words, dtype=jnp.int32)
    negate = jax.jit(jnp.negative, donate_argnums=0)  # or a CPU's time would go on mapping new pages

    def copy() -> jax.Array:
        nonlocal large
        return (large := negate(large))

    return {
        COPY: 2 * large.nbytes / _call_seconds(copy) / 1e9,
        "bfloat16 TFLOP/s": 2 * side**3 / _call_seconds(jax.jit(jnp.matmul), square, square) / 1e12,
    }


def engine(setting: Setting) -> Cases:
    """The cases that time an engine: every variant of the largest model, and the first variant of the others."""
    variants = {DTYPE: (None, True), "int8": ("int8", True), "int4": ("int4", True), NOT_INVARIANT: (None, False)}
    for index, (model, config) in enumerate(setting.models.items()):
        for name, (quant, invariant) in list(variants.items())[: 1 if index else None]:
            yield f"{model} {name}", functools.partial(_engine, setting, config, quant, Target(None, invariant))


def _engine(setting: Setting, config: dict[str, Any], quant: str | None, target: Target) -> Figures:
    """Times `generate`, with top-p sampling. Prompts are of one token, so that decoding needs only one program."""
    if not target.invariant and checkpoint(config, target).empty(DTYPE, tied=False).kernels.definition:
        raise Skipped("these kernels keep the promise on one device whatever is asked")
    pretrained, rng = random_model(config, quant, target), np.random.default_rng(0)
    model, streams, prompt = pretrained.model, *((4, 4) if setting.toy else (32, 512))
    read = _bytes(model) - (0 if model.config.tied else _bytes(model.embedding))
    with Engine(pretrained, EngineConfig(num_pages=512, max_context=1024, prefix_cache=False)) as running:

        def generate(count: int, length: int, tokens: int) -> None:
            sampling = Sampling(temperature=0.8, top_p=0.95, seed=0, max_tokens=tokens, ignore_eos=True)
            for reply in running.generate(rng.integers(0, model.config.vocabulary, (count, length)).tolist(), sampling):
                if len(reply.tokens) != tokens:
                    raise RuntimeError(reply.error)

        one, many = (setting.decoding(functools.partial(generate, count, 1)) for count in (1, streams))
        return {
            "kernels": model.kernels.name,
            DECODE: 1 / one,
            SHARE: setting.share_of_bandwidth(read, one),
            f"{streams} streams tokens/s": streams / many,
            "prefill tokens/s": prompt / seconds(lambda: generate(1, prompt, 1)),
        }


def kernels(setting: Setting) -> Cases:
    keep_compilations()
    model, config = next(iter(setting.models.items()))
    ours = own_kernels(config)
    for streams, context in [(2, 64)] if setting.toy else [(32, 4096), (1, 32768)]:
        for cache in CACHES:
            case = functools.partial(_attention, setting, ours, config, cache, streams, context)
            yield f"{model} decode attention, {streams} x {context}, {cache} cache", case
    for rows in (1,) if setting.toy else (1, 512):
        for form in ("dense", *GROUP_SIZES):
            yield (
                f"{model} a block's matmuls, {form}, rows: {rows}",
                functools.partial(_matmuls, setting, ours, config, form, rows),
            )


def _matmuls(setting: Setting, ours: Kernels, config: dict[str, Any], form: str, rows: int) -> Figures:
    """Times the matmuls of four blocks in one program, so that no cache can hold their weights."""
    shapes = list(matrices(config).values()) * (1 if setting.toy else 4)
    dense = [random_matrix(seed, shape) for seed, shape in enumerate(shapes)]
    rounding = None if form == "dense" else Rounding(form)
    packed = [finish(Matrix.from_rows("dense", [x], x.shape[1]), DTYPE, rounding, ours.layout) for x in dense]
    inputs = [random_matrix(0, (rows, x.shape[1])) for x in dense]
    if setting.on_cpu:
        inputs = [x.astype(jnp.float32) for x in inputs]

    @_as_the_engine_compiles(ours)
    def own(packed: list[Matrix], inputs: list[jax.Array]) -> list[jax.Array]:
        return [matrix.multiply(ours, x, jnp.int32(rows)) for matrix, x in zip(packed, inputs, strict=True)]

    xla = jax.jit(lambda *both: [dot(x.astype(DTYPE), w, transposed=True) for w, x in zip(*both, strict=True)])
    taken = _call_seconds(own, packed, inputs)
    return {
        SHARE: setting.share_of_bandwidth(_bytes(packed), taken),
        "TFLOP/s": 2 * rows * sum(x.size for x in dense) / taken / 1e12,
        "speed over XLA's bfloat16": _call_seconds(xla, dense, inputs) / taken,
    }


def _attention(
    setting: Setting, ours: Kernels, config: dict[str, Any], cache: str, streams: int, context: int
) -> Figures:
    """Times eight layers of attention in one program, on shuffled pages. XLA's is given the same keys side by side."""
    count, kv_heads, head_dim = heads(config)
    layers, num_pages, scores = 1 if setting.toy else 8, streams * context // _PAGE, Scores(head_dim**-0.5)
    table = np.random.default_rng(0).permutation(num_pages).astype(np.int32).reshape(streams, -1)
    ragged = Ragged(jnp.arange(streams + 1), jnp.full(streams, context), jnp.asarray(table))
    qkv = random_matrix(0, (streams, count + 2 * kv_heads, head_dim)).astype(jnp.float32)
    plain = [random_matrix(seed, (2, streams, context, kv_heads, head_dim)) for seed in range(layers)]

    @jax.jit
    def paged(pair: jax.Array) -> Any:
        stored = jnp.moveaxis(pair.reshape(2, num_pages, _PAGE, kv_heads, head_dim), 0, 2).astype(jnp.float32)
        return probe.filled(ours, cache, DTYPE, stored)

    @_as_the_engine_compiles(ours, donated=(0,))
    def own(pools: list[Any], qkv: jax.Array, ragged: Ragged) -> list[Any]:
        return [probe.attend_over(ours, scores, qkv, ragged, pages) for pages in pools]

    pools = [paged(pair) for pair in plain]

    def step() -> Any:
        attended, pools[:] = zip(*own(pools, qkv, ragged), strict=True)
        return attended

    @jax.jit
    def xla(queries: jax.Array, pairs: list[Any]) -> list[jax.Array]:
        with jax.numpy_dtype_promotion("standard"):  # which JAX's attention relies on
            return [jax.nn.dot_product_attention(queries, *pair) for pair in pairs]

    taken, theirs = (
        _call_seconds(step),
        _call_seconds(xla, qkv[:, None, :count].astype(DTYPE), [tuple(x) for x in plain]),
    )
    read = _bytes([getattr(pages, "history", pages) for pages in pools])  # few recent pages are read
    return {SHARE: setting.share_of_bandwidth(read, taken), "speed over XLA's": theirs / taken}
