"""Accuracy on the user's own questions, for each way of asking and of decoding."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from samesay import checks
from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.lab.probing import check_strategies, finished
from samesay.lab.questions import STYLES, Question, answer_in, as_prompt, canonical, is_numeric
from samesay.serving.engine import Engine, core_of
from samesay.serving.outputs.choosing import Extract, extractor, vote
from samesay.serving.outputs.replies import Reply

_Z = 1.959964  # standard deviations that hold 95%


@dataclasses.dataclass(frozen=True, kw_only=True)
class Accuracy:
    """The results for one style of prompt under one strategy.

    Attributes:
        weights: The format of the model's weights.
        interval: Wilson's 95% interval for the accuracy on more questions like these.
        answers: The answer that was found in the replies to each question.
        cut_short: How many replies reached `max_tokens`.
        prompt_tokens: The tokens in all the prompts.
        reply_tokens: The tokens in all the samples. A search counts its width times its best reply.
    """

    weights: str
    style: str
    strategy: str
    questions: int
    correct: int
    interval: tuple[float, float]
    answers: list[str | None]
    cut_short: int
    prompt_tokens: int
    reply_tokens: int

    @property
    def accuracy(self) -> float:
        return self.correct / self.questions


def evaluate_task(
    engine: Engine,
    questions: Sequence[Question],
    strategies: Mapping[str, Sampling],
    *,
    styles: Sequence[str] = STYLES,
    shots: int = 4,
    extract: Extract | None = None,
) -> Iterator[Accuracy]:
    """Yields the figures for each of the `styles` under each of the named strategies.

    A strategy with `n` samples takes a majority vote, and one with no seed gets 0. If "few-shot" is among the styles,
    the first `shots` questions are its examples, and no style is marked on them. `extract` finds the answer in a
    reply's text, as for `samesay.vote`.
    """
    core, examples = core_of(engine), examples_of(questions, styles, shots)
    asked, chat = questions[len(examples) :], engine.tokenizer.chat_fingerprint is not None
    found = None if extract is None else extractor(extract)
    origin = core.weights.origin.model
    weights = (origin["quant"] or origin["dtype"]) + (f", kv_quant={origin['kv_quant']}" if origin["kv_quant"] else "")

    def answer(replies: list[Reply], question: Question) -> str | None:
        def of(text: str) -> str | None:
            text = text if chat else text.partition("\nQ:")[0]  # where it goes on to a question of its own
            given = found(text) if found else answer_in(text, numeric=is_numeric(question.answer))
            return None if given is None else canonical(str(given))

        return None if (winner := vote(replies, of).answer) is None else str(winner)

    def run(style: str, name: str) -> Accuracy:
        sampling = dataclasses.replace(strategies[name], seed=strategies[name].seed or 0)
        replies = finished(engine.generate([as_prompt(x, style, examples, chat=chat) for x in asked], sampling))
        groups = [replies[at : at + sampling.n] for at in range(0, len(replies), sampling.n)]
        answers = list(map(answer, groups, asked))
        correct = sum(given == canonical(question.answer) for given, question in zip(answers, asked, strict=True))
        spent = [group[0] for group in groups] * sampling.beams if sampling.beams else replies
        return Accuracy(
            weights=weights,
            style=style,
            strategy=name,
            questions=len(asked),
            correct=correct,
            interval=wilson(correct, len(asked)),
            answers=answers,
            cut_short=sum(reply.finish_reason == "length" for reply in replies),
            prompt_tokens=sum(len(group[0].prompt_tokens) for group in groups),
            reply_tokens=sum(len(reply.tokens) for reply in spent),
        )

    return itertools.starmap(run, itertools.product(styles, check_strategies(strategies)))


def examples_of(questions: Sequence[Question], styles: Sequence[str], shots: int) -> Sequence[Question]:
    if not isinstance(questions, Sequence) or not all(isinstance(x, Question) for x in questions):
        raise InputError(f"questions must be a list of samesay.lab.Question, but is {questions!r:.80}")
    if isinstance(styles, str) or not styles or any(style not in STYLES for style in styles):
        raise InputError(f"styles must be a list of some of {', '.join(STYLES)}, but is {styles!r:.80}")
    count = checks.integer("shots", shots, 1) if "few-shot" in styles else 0
    if len(questions) <= count:
        raise InputError(f"of {len(questions)} questions, {count} are few-shot's examples, which leaves none to ask")
    return questions[:count]


def wilson(successes: int, trials: int) -> tuple[float, float]:
    centre = (successes + _Z**2 / 2) / (trials + _Z**2)
    half = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4) / (trials + _Z**2)
    return max(0.0, centre - half) if successes else 0.0, min(1.0, centre + half) if successes < trials else 1.0
