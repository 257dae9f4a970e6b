"""lm-evaluation-harness on samesay, beside its own transformers backend."""

import argparse
import itertools
import time
from typing import Any

import numpy as np
from quiz import SHOTS, quiz
from tables import row, spread, table

_QUESTIONS = 8
_THEIR_BATCH = 8


def _answer(backend: Any, requests: list[Any]) -> tuple[float, np.ndarray]:
    """Questions a second, tokenising included, and each one's logprobs of its choices."""
    start = time.perf_counter()
    results = backend.loglikelihood(requests, disable_tqdm=True)
    seconds, totals = time.perf_counter() - start, np.reshape([total for total, _ in results], (-1, 4))
    return len(totals) / seconds, totals


def _requests(questions: int, seed: int, *, letters: bool, same_shots: bool) -> list[Any]:
    (task := quiz(questions, seed, letters=letters, same_shots=same_shots)).build_all_requests()
    return task.instances


def harness(options: argparse.Namespace) -> None:
    """Every round has new questions and new shots, so it finds nothing of an earlier one in the prefix cache."""
    from lm_eval.models.huggingface import HFLM

    from samesay.integrations.lm_eval import SamesayLM

    ours = SamesayLM(options.small, dtype="float32")
    theirs = HFLM(options.small, dtype="float32", device="cpu", batch_size=_THEIR_BATCH)
    seeds = itertools.count()
    with ours.engine as engine:
        for length in (1, 4, 16, 64, 256, 512):  # each size of step, with few rows of logits and with many
            tokens = [[next(seeds) + 100] * (length + 1) for _ in range(2)]
            engine.score(tokens[:1])
            engine.loglikelihood([(tokens[1][:-1], [0])])
        _answer(theirs, _requests(1, next(seeds), letters=False, same_shots=False))
        table("choices", f"the {SHOTS} shots", "questions/s", "transformers", "ratio", "same answer", "largest gap")
        for letters, same_shots in itertools.product((False, True), repeat=2):
            rounds = []
            for _ in range(options.rounds):
                requests = _requests(_QUESTIONS, next(seeds), letters=letters, same_shots=same_shots)
                rounds.append((*_answer(ours, requests), *_answer(theirs, requests)))
            rates, totals, their_rates, their_totals = map(np.array, zip(*rounds, strict=True))
            agreed = totals.argmax(-1) == their_totals.argmax(-1)
            row(
                "letters" if letters else "phrases",
                "the same for all" if same_shots else "drawn for each",
                *(f"{np.median(x):.2f}" for x in (rates, their_rates)),
                spread(list(rates / their_rates), 2),
                f"{agreed.sum()} of {agreed.size}",
                f"{np.abs(totals - their_totals).max():.1e}",
            )
