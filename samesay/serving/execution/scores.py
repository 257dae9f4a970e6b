"""The jobs of one call to score prompts. What several prompts begin with is scored once, for the first of them."""

from collections.abc import Sequence
from typing import NamedTuple

from samesay.errors import EngineError
from samesay.serving.answer import Answer
from samesay.serving.execution.jobs import Caching, Job, Scoring
from samesay.serving.outputs.replies import TopLogprobs


class Scored(NamedTuple):
    """A prompt's tokens, and what the model makes of each after the first."""

    tokens: Sequence[int]
    logprobs: list[float]
    top_logprobs: list[TopLogprobs]


def scored_prompts(
    prompts: Sequence[Sequence[int]], answers: Sequence[Answer[list[float]]], jobs: Sequence[Job]
) -> list[Scored]:
    """The results of a call to score these prompts, once its answers are ready."""
    tops = (job.top_logprobs for job in jobs if isinstance(job, Scoring))  # one token alone has no job
    return [
        Scored(tokens, answer.wait(), next(tops) if len(tokens) > 1 else [])
        for tokens, answer in zip(prompts, answers, strict=True)
    ]


class _Prompt(NamedTuple):
    job: Scoring
    answer: Answer[list[float]]
    lender: Scoring | None  # the job of an earlier prompt
    borrowed: int  # how many of its first logprobs are the lender's


class Scores:
    """Answers all the prompts when the last job ends. Each job's logprobs are then those of its whole prompt."""

    def __init__(self, page_size: int, top: int) -> None:
        self._size, self._top = page_size, top
        self._prompts: list[_Prompt] = []
        self._running = 0
        # A tree of the prompts' pages. Each has the token after it too, since its last logprob is of that token.
        self._firsts: dict[tuple[Scoring | None, int, tuple[int, ...]], Scoring] = {}

    def job(self, tokens: Sequence[int], caching: Caching, answer: Answer[list[float]]) -> Scoring:
        """The job for one more prompt, of two tokens or more. It scores its last token itself, whatever it shares."""
        size, lender, borrowed = self._size, None, 0

        def page(at: int) -> tuple[int, ...]:
            return tuple(tokens[at : at + size + 1])

        while borrowed + size + 1 < len(tokens) and (first := self._firsts.get((lender, borrowed, page(borrowed)))):
            lender, borrowed = first, borrowed + size
        job = Scoring(tokens, borrowed + 1, caching, self._note, self._top)
        for at in range(borrowed, len(tokens) - size, size):
            self._firsts.setdefault((lender if at == borrowed else job, at, page(at)), job)
        self._prompts.append(_Prompt(job, answer, lender, borrowed))
        self._running += 1
        return job

    def _note(self, result: Scoring | EngineError) -> None:
        self._running -= 1
        if self._running and not isinstance(result, EngineError):
            return
        prompts, self._prompts, self._firsts = self._prompts, [], {}
        for job, answer, lender, borrowed in prompts:
            if isinstance(result, EngineError):
                answer.set(result)
                continue
            if lender:
                job.logprobs[:0], job.top_logprobs[:0] = lender.logprobs[:borrowed], lender.top_logprobs[:borrowed]
            answer.set(job.logprobs)
