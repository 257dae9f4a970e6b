"""How much one prompt's replies vary, over seeds and strategies."""

import dataclasses
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from samesay import checks
from samesay.decode.sampling import MAX_SAMPLES, Sampling
from samesay.errors import EngineError, InputError
from samesay.serving.engine import Engine, core_of
from samesay.serving.inputs.prompts import Prompt
from samesay.serving.outputs.replies import Reply

_GRAM = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Probe:
    """One strategy's replies. Greedy decoding and beam search have one, since no seed could change it.

    Attributes:
        counts: How many replies had each text, the most common first.
        agreement: The share that had that one.
        repetition: The share of a reply's runs of three tokens that it has had before, on average.
        entropy: The mean surprise of the tokens drawn, in nats, which estimates their distributions' entropy.
        logprob: The model's own logprob for a token, on average.
        lengths: How many replies had each number of tokens.
    """

    strategy: str
    replies: list[Reply]
    counts: dict[str, int]
    agreement: float
    repetition: float
    entropy: float
    logprob: float
    lengths: dict[int, int]

    @property
    def distinct(self) -> int:
        return len(self.counts)


def probe(engine: Engine, prompt: Prompt, strategies: Mapping[str, Sampling], *, seeds: int = 16) -> Iterator[Probe]:
    """Runs each of the named strategies under so many seeds, counting up from its own or from 0."""
    inputs, seeds = core_of(engine).inputs, checks.integer("seeds", seeds, 1, MAX_SAMPLES)
    for name, sampling in check_strategies(strategies).items():
        if sampling.n != 1:
            raise InputError(f"the strategy {name} has n={sampling.n}, but a probe draws one reply for each seed")
        inputs.request(prompt, sampling)

    def run(name: str, sampling: Sampling) -> Probe:
        count = 1 if sampling.beams or sampling.temperature == 0 else seeds
        settings = [dataclasses.replace(sampling, seed=(int(sampling.seed or 0) + i) % 2**64) for i in range(count)]
        return _summary(name, finished(engine.generate([prompt] * count, settings)))

    return (run(*each) for each in strategies.items())


def check_strategies(strategies: Mapping[str, Sampling]) -> Mapping[str, Sampling]:
    if not (
        isinstance(strategies, Mapping) and strategies and all(isinstance(x, Sampling) for x in strategies.values())
    ):
        raise InputError(f"strategies must map one name or more to a samesay.Sampling, but is {strategies!r:.80}")
    return strategies


def finished(replies: list[Reply]) -> list[Reply]:
    """The replies, or an EngineError if any did not finish, since figures would be wrong without it."""
    for reply in replies:
        if reply.finish_reason in ("error", "cancelled", "refused"):
            raise EngineError(f"a reply ended in {reply.finish_reason!r}: {reply.error or 'the engine was closed'}")
    return replies


def _summary(name: str, replies: list[Reply]) -> Probe:
    counts = dict(Counter(map(_said, replies)).most_common())
    tokens = max(1, sum(len(reply.tokens) for reply in replies))
    return Probe(
        strategy=name,
        replies=replies,
        counts=counts,
        agreement=max(counts.values()) / len(replies),
        repetition=statistics.fmean(_repetition(reply.tokens) for reply in replies),
        entropy=abs(sum(sum(reply.sampling_logprobs) for reply in replies)) / tokens,
        logprob=sum(sum(reply.logprobs) for reply in replies) / tokens,
        lengths=dict(sorted(Counter(len(reply.tokens) for reply in replies).items())),
    )


def _said(reply: Reply) -> str:
    return reply.text + "".join(f"{call.name}({call.arguments})" for call in reply.tool_calls)


def _repetition(tokens: Sequence[int]) -> float:
    grams = [tuple(tokens[at : at + _GRAM]) for at in range(len(tokens) - _GRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0
