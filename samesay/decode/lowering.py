"""A request's `Sampling`, lowered once into the typed parts that the sampler and the output processor go by."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from samesay import decimals
from samesay.decode import traced
from samesay.decode.processors import Processor
from samesay.decode.sampling import RULED_OUT, Sampling, ending_tokens
from samesay.errors import InputError

_NATS_IN_A_BIT = decimals.log(2)


class Bias(NamedTuple):
    token: int
    amount: float
    lasts: int | None  # for this many tokens of the reply, or for all


class EditSettings(NamedTuple):
    """The changes to the logits that come before temperature. The defaults change nothing."""

    biases: tuple[Bias, ...] = ()
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0
    endless: int = 0  # the model's end tokens are ruled out for this many tokens of the reply
    processors: tuple[Processor, ...] = ()


class SamplerSettings(NamedTuple):
    """How to draw from a row of logits, in the units and ranges of the device. The defaults are greedy."""

    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    surprise: float = 0.0  # Mirostat's target, in nats
    gain: float = 0.0  # Mirostat's; 0 is off
    top_logprobs: int = 0
    edits: EditSettings | None = None

    @classmethod
    def of(cls, sampling: Sampling, processors: Sequence[Processor] | None = None) -> Self:
        """Lowers settings that have a seed. Any `processors` run in place of their own."""
        assert isinstance(sampling.seed, int)
        if unknown := traced.of(sampling):
            raise InputError(f"{min(unknown)} is traced, which only decode.draw and decode.generate can take")
        biases = [Bias(x, -math.inf if y == RULED_OUT else y, None) for x, y in dict(sampling.logit_bias).items()]
        biases += [Bias(x, -math.inf, sampling.min_tokens) for x in sampling.stop_tokens if sampling.min_tokens]
        edits = EditSettings(
            tuple(biases),
            sampling.repetition_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
            0 if sampling.ignore_eos else sampling.min_tokens,
            tuple(sampling.processors if processors is None else processors),
        )
        return cls(
            sampling.seed,
            # Held within float32, where a tiny temperature would turn into 0 and a huge one into infinity.
            sampling.temperature and min(max(sampling.temperature, 1e-30), 1e30),
            min(sampling.top_k, 2**31 - 1),
            sampling.top_p,
            sampling.min_p,
            sampling.typical_p,
            (sampling.mirostat_tau or 0) * _NATS_IN_A_BIT,
            sampling.mirostat_eta if sampling.mirostat_tau else 0,
            sampling.top_logprobs,
            edits if sampling.min_tokens or edits != EditSettings() else None,
        )


class StopRules(NamedTuple):
    """What ends a reply."""

    max_tokens: int = 1
    min_tokens: int = 0
    tokens: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()

    @classmethod
    def of(cls, sampling: Sampling, end_tokens: Iterable[int]) -> Self:
        """Lowers the settings, given the checkpoint's end tokens."""
        tokens = frozenset(ending_tokens(sampling, end_tokens))
        return cls(sampling.max_tokens, sampling.min_tokens, tokens, tuple(sampling.stop))
