"""Picks one of a prompt's samples: the best, or the one that most agree with."""

import dataclasses
import math
import re
from collections.abc import Callable, Hashable, Iterable

from samesay.errors import EngineError, InputError
from samesay.serving.outputs.replies import Reply

Extract = str | re.Pattern[str] | Callable[[str], Hashable | None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Vote:
    """The outcome of `vote`.

    Attributes:
        answer: The most common one. None if no reply had any.
        reply: The likeliest of the replies that gave it.
        counts: How many gave each answer, the winner first.
        abstained: How many gave none, or did not finish.
    """

    answer: Hashable | None
    reply: Reply | None
    counts: dict[Hashable, int]
    abstained: int


def best_of(replies: Iterable[Reply], score: Callable[[Reply], float | bool] | None = None) -> Reply:
    """The reply with the highest `score`, which may be a verifier's True or False.

    By default that is a guard's score. Without one, and among equals, it is the likeliest: the one with the highest
    mean logprob, and then the first. Replies that failed, were cancelled or were stopped by a guard are left out.
    """
    listed = _listed(replies)
    if score is not None and not callable(score):
        raise InputError(f"score must be a function of a reply, but is {score!r:.80}")
    if not (finished := [reply for reply in listed if _is_finished(reply)]):
        raise EngineError(f"none of the {len(listed)} replies finished: {listed[0].error or 'they were cancelled'}")

    def merit(reply: Reply) -> tuple[float, float]:
        given = score(reply) if score else -math.inf if reply.score is None else reply.score
        try:
            number = math.nan if isinstance(given, str) else float(given)
        except (TypeError, ValueError):
            number = math.nan
        if math.isnan(number):
            raise InputError(f"a score must be a number or a bool, but sample {reply.sample}'s is {given!r:.80}")
        return number, _likelihood(reply)

    return max(finished, key=merit)


def vote(replies: Iterable[Reply], extract: Extract = str.strip) -> Vote:
    """The answer that most replies give. A tie goes to the answer with the likeliest reply.

    `extract` takes a reply's text, and returns its answer or None. It may be a regular expression instead: the
    answer is then its last match, or that match's first group if it has groups.
    """
    listed, answer_in = _listed(replies), extractor(extract)
    groups: dict[Hashable, list[Reply]] = {}
    for reply in sorted(filter(_is_finished, listed), key=_likelihood, reverse=True):
        answer = answer_in(reply.text)
        if not isinstance(answer, Hashable):
            raise InputError(f"an answer must be hashable, but sample {reply.sample}'s is {answer!r:.80}")
        if answer is not None:
            groups.setdefault(answer, []).append(reply)
    counts = {answer: len(groups[answer]) for answer in sorted(groups, key=lambda answer: -len(groups[answer]))}
    winner, abstained = next(iter(counts), None), len(listed) - sum(counts.values())
    return Vote(answer=winner, reply=groups[winner][0] if counts else None, counts=counts, abstained=abstained)


def extractor(extract: Extract) -> Callable[[str], Hashable | None]:
    found = last_match(extract) if isinstance(extract, str | re.Pattern) else extract
    if not callable(found):
        raise InputError(f"extract must be a regular expression or a function of the text, but is {extract!r:.80}")
    return found


def last_match(pattern: str | re.Pattern[str]) -> Callable[[str], str | None]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"{pattern!r:.80} is not a regular expression: {error}") from error
    return lambda text: matches[-1][min(1, compiled.groups)] if (matches := list(compiled.finditer(text))) else None


def _listed(replies: Iterable[Reply]) -> list[Reply]:
    listed = list(replies) if isinstance(replies, Iterable) else []
    if not listed or not all(isinstance(reply, Reply) for reply in listed):
        raise InputError(f"replies must be a list of one Reply or more, as generate returns, but is {replies!r:.80}")
    if any(reply.prompt_tokens != listed[0].prompt_tokens for reply in listed):
        raise InputError("these replies are to different prompts; choose among one prompt's samples at a time")
    return listed


def _is_finished(reply: Reply) -> bool:
    return reply.finish_reason in ("stop", "length")


def _likelihood(reply: Reply) -> float:
    return math.fsum(reply.logprobs) / len(reply.logprobs)
