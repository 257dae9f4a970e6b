"""Whether a configuration forgets: facts are planted at each depth of a text, and asked for at its end."""

import dataclasses
import os
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from samesay import checks
from samesay.errors import InputError
from samesay.lab.variants import CHUNK, Subjects, Variant, window_logits
from samesay.lab.windows import cut_windows
from samesay.model import CausalLM, Tokenizer

DEPTHS = 10
_THINGS = (
    "attic barn cellar desk gate garage kiln locker mill oven pantry piano safe shed studio tower trunk van vault well"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recall:
    """One variant's figures. A fact is recalled if greedy decoding would give all of its answer.

    Attributes:
        recalled: The share of all the facts.
        by_depth: The same for the facts in each tenth of the context, from its start.
        logprob: The mean logprob of a whole answer. It moves sooner than the share does, and is steadier.
        cache_bytes: The most that the cache holds for one window.
    """

    variant: Variant
    window: int
    facts: int
    recalled: float
    by_depth: list[float]
    logprob: float
    cache_bytes: int


class Quiz(NamedTuple):
    """A window of text with facts in it, and then each fact again as a question with its answer."""

    tokens: list[int]
    answers: list[range]  # the positions of each, in the order in which their facts were planted


def evaluate_recall(
    model: str | os.PathLike[str],
    text: str,
    variants: Sequence[Variant],
    *,
    revision: str | None = None,
    dtype: str | None = None,
    window: int = 2048,
    windows: int = 5,
) -> Iterator[Recall]:
    """Yields the unquantised model's recall, and then each variant's, of 20 facts in each of the first windows."""
    window, windows = checks.integer("window", window, 2), checks.integer("windows", windows, 1)
    subjects = Subjects(model, variants, revision, dtype, window)
    tokenizer = subjects.current.tokenizer
    texts = cut_windows(tokenizer, subjects.current.model.config, text, window, windows, spread=False).tolist()
    quizzes = [make_quiz(tokenizer, tokens, seed) for seed, tokens in enumerate(texts)]
    for variant in subjects:
        answered = np.array([answer(subjects.current.model, variant, quiz) for quiz in quizzes])
        is_right = answered[..., 0].reshape(len(quizzes), DEPTHS, -1)
        yield Recall(
            variant=variant,
            window=window,
            facts=is_right.size,
            recalled=float(is_right.mean()),
            by_depth=is_right.mean(axis=(0, 2)).tolist(),
            logprob=float(answered[..., 1].mean()),
            cache_bytes=variant.cache_bytes(subjects.current.model, window),
        )


def make_quiz(tokenizer: Tokenizer, text: list[int], seed: int) -> Quiz:
    """A quiz as long as the text, whose end makes room for the facts and the questions."""
    rng, things = random.Random(seed), _THINGS.split()
    rng.shuffle(things)
    facts = [
        _fact(tokenizer, thing, code)
        for thing, code in zip(things, rng.sample(range(1000, 10000), len(things)), strict=True)
    ]
    needed = 2 * sum(len(tokens) for tokens, _ in facts)
    if (room := len(text) - needed) < needed // 2:
        raise InputError(f"window is {len(text)} tokens, but needs at least {needed + needed // 2} to hold the facts")
    tokens, cuts = list[int](), [room * (2 * place + 1) // (2 * len(facts)) for place in range(len(facts))]
    for (fact, _), start, end in zip(facts, [0, *cuts], cuts, strict=False):
        tokens += text[start:end] + fact
    tokens += text[cuts[-1] : room]
    answers = {}
    for place in rng.sample(range(len(facts)), len(facts)):
        fact, digits = facts[place]
        answers[place] = range(len(tokens) + digits.start, len(tokens) + digits.stop)
        tokens += fact
    return Quiz(tokens, [answers[place] for place in range(len(facts))])


def _fact(tokenizer: Tokenizer, thing: str, code: int) -> tuple[list[int], range]:
    """A fact's tokens, and the places among them of those that hold the code's digits."""
    tokens = tokenizer.encode_plainly(f"\nThe code of the {thing} is {code}.\n")
    places = [place for place, token in enumerate(tokens) if any(map(str.isdigit, tokenizer.decode([token])))]
    if not places:
        raise InputError("recall is tried with numbers, but this tokenizer has no digits")
    return tokens, range(places[0], places[-1] + 1)


def answer(model: CausalLM, variant: Variant, quiz: Quiz) -> list[tuple[bool, float]]:
    """For each fact, whether every token of its answer was the most likely one, and their logprob."""
    parts, start = [], 1
    for logits, count in window_logits(model, quiz.tokens[:-1], variant.kv_quant, variant.budget):
        targets = np.pad(np.array(quiz.tokens[start : start + count], np.int32), (0, CHUNK - count))
        parts.append(np.asarray(_per_token(logits, targets))[:, :count])
        start += count
    is_best, logprobs = np.pad(np.concatenate(parts, axis=1, dtype=np.float64), [(0, 0), (1, 0)])
    return [(bool(is_best[places].all()), float(logprobs[places].sum())) for places in quiz.answers]


@jax.jit
def _per_token(logits: Float[Array, "rows vocabulary"], targets: Int[Array, " rows"]) -> Float[Array, "2 rows"]:
    chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), targets[:, None], axis=1)[:, 0]
    return jnp.stack([(logits.argmax(axis=1) == targets).astype(jnp.float32), chosen])
