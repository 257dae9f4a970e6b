"""What a configuration costs in quality, and buys in bytes and speed, on the user's own text."""

import dataclasses
import functools
import logging
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from samesay import checks
from samesay.cache import Span, make_batch
from samesay.cache.batch import BatchShape
from samesay.cache.budget import Budget
from samesay.cache.spec import check_evictable
from samesay.decode import rows
from samesay.decode.eviction import evict
from samesay.decode.sampling import Sampling, check_kv_budget
from samesay.errors import InputError
from samesay.kernels.tiling import UNTUNED
from samesay.lab.windows import cut_windows
from samesay.model import CausalLM, Pretrained
from samesay.model.causal import check_kv_quant
from samesay.model.checkpoints import loading
from samesay.model.files.folder import Files
from samesay.model.parallel.sharding import on_mesh
from samesay.quant.rounding import check_format
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine

logger = logging.getLogger(__name__)

_CHUNK, _PAGE, _BINS, _TIMED_TOKENS = 128, rows.SMALL_PAGE, 15, 32

# What a budget keeps. An engine always goes by attention; the others are here to compare it with.
POLICIES = {
    "attention": lambda budget: budget,
    "recent": lambda budget: budget._replace(first=0, recent=budget.kept),
    "first+recent": lambda budget: budget._replace(first=4, recent=budget.kept - 4),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant:
    """A configuration to compare with the unquantised model. `model` names another checkpoint of it."""

    model: str | None = None
    dtype: str | None = None
    quant: str | None = None
    kv_quant: str | None = None
    kv_budget: int | None = None
    keep: str | None = None  # one of POLICIES

    def __post_init__(self) -> None:
        loading.dtype_name(self.dtype)
        check_kv_quant(self.kv_quant)
        check_kv_budget(self.kv_budget)
        if self.quant is not None:
            check_format(self.quant)
        if self.keep is not None and (self.keep not in POLICIES or self.kv_budget is None):
            raise InputError(f"keep is {self.keep!r}, but needs a kv_budget and must be one of {', '.join(POLICIES)}")

    @property
    def label(self) -> str:
        named = [f"{name}={value}" for name, value in dataclasses.asdict(self).items() if value is not None]
        return ", ".join(setting.removeprefix("quant=").removeprefix("model=") for setting in named) or "unquantised"

    @property
    def budget(self) -> Budget | None:
        return None if self.kv_budget is None else POLICIES[self.keep or "attention"](Budget.of(self.kv_budget))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluation:
    """One variant's figures. The quality ones are means over every token of a window after its first.

    Attributes:
        kl: The divergence of its next-token distribution from the unquantised model's, in nats.
        top1: How often the two agree on the most likely token.
        ece: Expected calibration error: the mean gap between its confidence in that token and how often it is right.
        reliability: For each of 15 equal bins of confidence that is not empty: mean confidence, accuracy, tokens.
        cache_bytes: The most that the cache holds for one window.
        tokens_per_second: The speed of greedy decoding, for one stream from a short prompt, so without eviction.
    """

    variant: Variant
    tokens: int
    perplexity: float
    kl: float
    top1: float
    ece: float
    reliability: list[tuple[float, float, int]]
    weight_bytes: int
    cache_bytes: int
    tokens_per_second: float


def evaluate(
    model: str | os.PathLike[str],
    text: str,
    variants: Sequence[Variant],
    *,
    revision: str | None = None,
    dtype: str | None = None,
    window: int = 512,
    windows: int = 8,
) -> Iterator[Evaluation]:
    """Yields the unquantised model's figures, and then each variant's, on the text's first `windows` windows."""
    window, windows = checks.integer("window", window, 2), checks.integer("windows", windows, 1)
    if not isinstance(variants, Sequence):
        raise InputError(f"variants must be a list of samesay.lab.Variant, but is {variants!r:.80}")
    for variant in variants:
        if not isinstance(variant, Variant):
            raise InputError(f"each variant must be a samesay.lab.Variant, but one is {variant!r:.80}")
        if variant.kv_budget and variant.kv_budget >= window - 1:
            warnings.warn(f"a window of {window} tokens never reaches kv_budget={variant.kv_budget}", stacklevel=2)
        if variant.model is not None:
            Files(variant.model, None)  # so that a mistyped name fails now
    subject: Pretrained | None = loading.open_model(
        model, revision=revision, dtype=dtype, max_context=window, capped=True
    )
    assert subject is not None
    if subject.recipe:
        raise InputError(f"{model} is quantised; give the unquantised model, and this one as a variant of it")
    tokens = cut_windows(subject.tokenizer, subject.model.config, text, window, windows, spread=False)
    vocabulary = _vocabulary(subject)
    loaded: tuple[str | None, ...] = None, None, None
    # The unquantised logprobs wait on disk, so that only one model is ever in memory.
    with tempfile.TemporaryFile() as spill:
        exact = _Spill(spill, len(vocabulary))
        for variant in (Variant(), *variants):
            logger.info("Evaluating %s", variant.label)
            if (wanted := (variant.model, variant.dtype, variant.quant)) != loaded:
                subject, loaded = None, wanted
                name, at = (model, revision) if variant.model is None else (variant.model, None)
                subject = loading.open_model(
                    name,
                    revision=at,
                    dtype=variant.dtype or dtype,
                    quant=variant.quant,
                    max_context=window,
                    capped=True,
                )
                if _vocabulary(subject) != vocabulary:
                    raise InputError(f"{name} has another tokenizer than {model}, so the two cannot be compared")
            yield _measure(subject, variant, tokens, exact)


def _vocabulary(subject: Pretrained) -> list[str]:
    """What each id means. Tokenizer files that were saved again differ in their bytes, but not in this."""
    return [subject.tokenizer.decode([token]) for token in range(subject.model.config.vocabulary)]


def window_logits(
    model: CausalLM, tokens: list[int], kv_quant: str | None, budget: Budget | None
) -> Iterator[tuple[Array, int]]:
    """The logits after each token, as an engine computes them, in padded chunks with their true lengths."""
    if budget:
        check_evictable(model.specs)
    pages = range(-(-len(tokens) // _PAGE))
    cache, start, evicted = _empty(model, 1, len(tokens), _PAGE, kv_quant), 0, 0
    table = rows.page_table(cache, 1, len(tokens))
    while start < len(tokens):
        if budget and start - evicted == budget.slots:
            cache = _evict(model, cache, rows.eviction(cache, table, tokens[:start], budget))
            evicted += budget.slots - budget.kept
        end = min(len(tokens), start + _CHUNK, evicted + budget.slots if budget else len(tokens))
        span = Span(tokens[start:end], start, pages, end - start, evicted)
        batch = make_batch([span], BatchShape(_CHUNK, _CHUNK, 1, len(pages)))
        batch = dataclasses.replace(batch, ragged=dataclasses.replace(batch.ragged, page_table=jnp.asarray(table)))
        logits, cache = _forward(model, cache, batch)
        yield logits, end - start
        start = end


_forward, _evict = (
    jax.jit(x, donate_argnums=1, compiler_options=UNTUNED)
    for x in (functools.partial(on_mesh, functools.partial(rows.forward, width=_CHUNK)), evict)
)
_empty = jax.jit(rows.empty, static_argnums=(1, 2, 3, 4), compiler_options=UNTUNED)


@dataclasses.dataclass
class _Spill:
    """Rows of logits in a file. The first ones offered for a place are the ones that stay."""

    file: Any
    width: int
    rows: int = 0

    def first_seen(self, logits: Array, at: int, count: int) -> np.ndarray:
        try:
            self.file.seek(at * self.width * 4)
            if at >= self.rows:
                self.file.write(np.asarray(logits)[:count].data)
                self.rows = at + count
                return np.asarray(logits)
            stored = np.zeros(logits.shape, np.float32)
            self.file.readinto(stored[:count].data)
        except OSError as error:
            raise InputError(
                f"the logits do not fit in the temporary folder ({error.strerror}); lower windows"
            ) from error
        return stored


def _measure(subject: Pretrained, variant: Variant, windows: np.ndarray, exact: _Spill) -> Evaluation:
    model, parts, row = subject.model, [], 0
    for tokens in windows.tolist():
        following = tokens[1:]
        for logits, count in window_logits(model, tokens[:-1], variant.kv_quant, variant.budget):
            targets, following = np.pad(following[:count], (0, _CHUNK - count)), following[count:]
            parts.append(np.asarray(_per_token(logits, exact.first_seen(logits, row, count), targets))[:, :count])
            row += count
    loss, kl, agrees, confidence, correct = np.concatenate(parts, axis=1, dtype=np.float64)
    ece, reliability = calibration(confidence, correct)
    held = min(windows.shape[1], variant.kv_budget or windows.shape[1])
    return Evaluation(
        variant=variant,
        tokens=row,
        perplexity=float(np.exp(loss.mean())),
        kl=float(kl.mean()),
        top1=float(agrees.mean()),
        ece=ece,
        reliability=reliability,
        weight_bytes=sum(leaf.nbytes for leaf in jax.tree.leaves(model)),
        cache_bytes=held * model.cache_bytes_per_token(variant.kv_quant),
        tokens_per_second=_speed(subject, variant.kv_quant, windows[0, 0].item()),
    )


@jax.jit
def _per_token(
    logits: Float[Array, "rows vocabulary"], exact: Float[Array, "rows vocabulary"], targets: Int[Array, " rows"]
) -> Float[Array, "5 rows"]:
    ours, theirs, best = jax.nn.log_softmax(logits), jax.nn.log_softmax(exact), logits.argmax(axis=1)
    figures = [
        -jnp.take_along_axis(ours, targets[:, None], axis=1)[:, 0],
        (jnp.exp(theirs) * (theirs - ours)).sum(axis=1),
        best == exact.argmax(axis=1),
        jnp.exp(ours.max(axis=1)),
        best == targets,
    ]
    return jnp.stack([figure.astype(jnp.float32) for figure in figures])


def calibration(confidence: np.ndarray, correct: np.ndarray) -> tuple[float, list[tuple[float, float, int]]]:
    """The expected calibration error, and the bins behind it."""
    index = np.digitize(confidence, np.linspace(0, 1, _BINS + 1)[1:-1])
    members = [index == i for i in np.unique(index)]
    bins = [(float(confidence[own].mean()), float(correct[own].mean()), int(own.sum())) for own in members]
    return sum(abs(claimed - right) * count for claimed, right, count in bins) / len(confidence), bins


def _speed(subject: Pretrained, kv_quant: str | None, token: int) -> float:
    sampling = Sampling(temperature=0, max_tokens=_TIMED_TOKENS, ignore_eos=True)
    with Engine(subject, EngineConfig(num_pages=-(-_TIMED_TOKENS // EngineConfig.page_size)), kv_quant) as engine:

        def rate() -> float:
            start = time.perf_counter()
            return len(engine.generate([[token]], sampling)[0].tokens) / (time.perf_counter() - start)

        return statistics.median([rate() for _ in range(4)][1:])  # the first one compiles
