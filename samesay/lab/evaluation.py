"""What a configuration costs in quality, and buys in bytes and speed, on the user's own text."""

import dataclasses
import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from samesay import checks
from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.lab.variants import CHUNK, Subjects, Variant, window_logits
from samesay.lab.windows import cut_windows
from samesay.model import Pretrained
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine

_BINS, _TIMED_TOKENS = 15, 32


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
    subjects = Subjects(model, variants, revision, dtype, window)
    config = subjects.current.model.config
    tokens = cut_windows(subjects.current.tokenizer, config, text, window, windows, spread=False)
    # The unquantised logprobs wait on disk, so that only one model is ever in memory.
    with tempfile.TemporaryFile() as spill:
        exact = _Spill(spill, config.vocabulary)
        for variant in subjects:
            yield _measure(subjects.current, variant, tokens, exact)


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
            targets, following = np.pad(following[:count], (0, CHUNK - count)), following[count:]
            parts.append(np.asarray(_per_token(logits, exact.first_seen(logits, row, count), targets))[:, :count])
            row += count
    loss, kl, agrees, confidence, correct = np.concatenate(parts, axis=1, dtype=np.float64)
    ece, reliability = calibration(confidence, correct)
    return Evaluation(
        variant=variant,
        tokens=row,
        perplexity=float(np.exp(loss.mean())),
        kl=float(kl.mean()),
        top1=float(agrees.mean()),
        ece=ece,
        reliability=reliability,
        weight_bytes=sum(leaf.nbytes for leaf in jax.tree.leaves(model)),
        cache_bytes=variant.cache_bytes(model, windows.shape[1]),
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
