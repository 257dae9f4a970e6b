"""The work that is timed, and how samesay does it."""

import dataclasses
import time

import numpy as np

import samesay

SAMPLING = samesay.Sampling(temperature=0.8, top_p=0.95, seed=0, ignore_eos=True)
# Our name, llama.cpp's name, and the arguments of `load`.
FORMATS = {
    "bf16": ("F16", {"dtype": "bfloat16"}),
    "int8": ("Q8_0", {"quant": "int8"}),
    "int4": ("Q4_0", {"quant": "int4"}),
}
_RNG = np.random.default_rng(0)


def random_tokens(*shape: int) -> np.ndarray:
    """New each time, so no prefix is reused."""
    return _RNG.integers(100, 30_000, shape)


def seconds(engine: samesay.Engine, prompts: np.ndarray, tokens: int, sampling: samesay.Sampling = SAMPLING) -> float:
    settings, start = dataclasses.replace(sampling, max_tokens=tokens), time.perf_counter()
    replies = engine.generate(prompts, settings)
    elapsed = time.perf_counter() - start
    assert all(len(reply.tokens) == tokens for reply in replies)
    return elapsed


@dataclasses.dataclass(frozen=True)
class Work:
    label: str
    streams: int
    prompt: int
    steps: int  # 0 times the prefill
    reused: bool = False  # the prompt is read only once, so all but its last token should fill whole pages

    @property
    def is_bound_by_memory(self) -> bool:
        return self.streams == 1 and self.steps > 0

    def prompts(self) -> np.ndarray:
        return random_tokens(self.streams, self.prompt)

    def rate(self, elapsed: float) -> float:
        return self.streams * (self.steps or self.prompt) / elapsed

    def ours(self, engine: samesay.Engine, sampling: samesay.Sampling = SAMPLING) -> float:
        """Tokens a second. Decoding is a whole call less one that stops at the first token."""
        first = seconds(engine, self.prompts(), 1, sampling)
        return self.rate(seconds(engine, self.prompts(), self.steps + 1, sampling) - first if self.steps else first)


DECODE = Work("decode, one stream", 1, 4, 48)
