import math
import re

import pytest

from samesay import EngineError, InputError, Reply, best_of, vote


def reply(text, *logprobs, finished=True, prompt=(5,)):
    return Reply(
        text=text,
        reasoning="",
        reasoning_tokens=0,
        tool_calls=[],
        tokens=[0] * len(logprobs),
        logprobs=list(logprobs),
        sampling_logprobs=[],
        top_logprobs=[],
        prompt_tokens=list(prompt),
        sample=0,
        finish_reason="stop" if finished else "error",
        error=None if finished else "it broke",
        record={"outcome": "x" if finished else None},
    )


REPLIES = [
    reply("2 + 2 = 5", -2.0),
    reply("so 4", -1.0, -1.0, -1.0),
    reply("4", -3.0),
    reply("5", -0.1, finished=False),
    reply("no idea", -1.5),
]


def test_the_best_has_the_highest_score_and_then_the_highest_mean_logprob():
    assert best_of(REPLIES) is REPLIES[1]
    assert best_of(REPLIES, lambda reply: -len(reply.text)) is REPLIES[2]
    assert best_of(REPLIES, lambda reply: "4" not in reply.text) is REPLIES[4]


def test_a_vote_goes_by_the_last_match_and_a_tie_by_likelihood():
    result = vote(REPLIES, r"\d+")
    assert (result.answer, result.reply, result.counts, result.abstained) == ("4", REPLIES[1], {"4": 2, "5": 1}, 2)
    assert vote([REPLIES[2], REPLIES[0]], re.compile(r"(\d)$")).answer == "5"
    assert vote(REPLIES, lambda text: len(text) > 3).counts == {True: 3, False: 1}
    assert (vote(REPLIES, "z").answer, vote(REPLIES, "z").reply) == (None, None)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: best_of([]), InputError, "one Reply or more"),
        (lambda: best_of(REPLIES[0]), InputError, "one Reply or more"),
        (lambda: vote([REPLIES[0], reply("x", -1, prompt=[6])]), InputError, "different prompts"),
        (lambda: best_of(REPLIES, lambda _: math.nan), InputError, "must be a number"),
        (lambda: best_of(REPLIES, lambda _: None), InputError, "must be a number"),
        (lambda: best_of(REPLIES[3:4]), EngineError, "it broke"),
        (lambda: vote(REPLIES, None), InputError, "extract must be"),
        (lambda: best_of(REPLIES, [1, 2]), InputError, "score must be a function"),
        (lambda: vote(REPLIES, "("), InputError, "not a regular expression"),
        (lambda: vote(REPLIES, str.split), InputError, "must be hashable"),
    ],
)
def test_what_cannot_be_chosen_from_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
