"""One draw taken apart: the engine's own logits, after each of the settings in turn."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samesay.decode import Draws, Row, Sampling, digest, keys, make_draws, sampler
from samesay.decode.editing import edit, restrict
from samesay.decode.lowering import SamplerSettings
from samesay.errors import EngineError
from samesay.kernels.noise import gumbel
from samesay.kernels.xla.sampling import filtered
from samesay.serving.core import Core
from samesay.serving.inputs.processor import Request
from samesay.serving.structured.matching import Stuck
from samesay.serving.structured.state import GrammarState

_EDITS = "logit_bias", "repetition_penalty", "frequency_penalty", "presence_penalty", "min_tokens", "processors"
_FILTERS = "temperature", "top_k", "top_p", "min_p", "mirostat_tau", "typical_p"
_filtered, _gumbel = jax.jit(filtered), jax.jit(gumbel, static_argnums=1)


class Moment:
    """A sample that has drawn these tokens, with these sampling logprobs, and is about to draw another.

    Attributes:
        stages: The model's logprobs, and then those after each setting that has a say, by its name.
        scores: The token with the highest is drawn. They are in nats, and have the seed's noise in them.
    """

    def __init__(
        self, core: Core, request: Request, sample: int, tokens: Sequence[int], sampling_logprobs: Sequence[float]
    ) -> None:
        sampling, known = request.sampling, [*request.tokens, *tokens]
        self._sampling, self._processors = sampling, request.sampler.edits.processors if request.sampler.edits else ()
        self._row = Row(request.sampler, sample, digest(known), tokens=known, prompt_length=len(request.tokens))
        if sampling.mirostat_tau:
            mirostat = self._draws(sampling).mirostat
            for logprob in sampling_logprobs:
                mirostat = sampler.adapted(mirostat, jnp.array([logprob], jnp.float32))
            self._row = self._row._replace(allowance=int(mirostat.allowance[0]))
        raw = logits = jnp.asarray(core.logits(known, sampling))[None]
        maths, length = core.weights.pretrained.model.kernels.maths, jnp.array([len(known)], jnp.int32)
        self.stages = {"model": normalised(raw[0])}
        for name, draws in self._in_turn(_EDITS):
            assert draws.edits is not None
            logits = edit(maths, raw, draws.edits, length, core.inputs.end_tokens, jnp.int32(1))
            self.stages[name] = normalised(logits[0])
        if (allowed := _allowed(request, tokens)) is not None:
            self.stages["constraint"] = normalised((logits := restrict(logits, jnp.asarray(allowed)[None]))[0])
        self.scores = normalised(logits[0])
        if sampling.temperature == 0:
            self.stages["greedy"] = np.where(np.arange(len(self.scores)) == self.scores.argmax(), 0, -np.inf)
            return
        for name, draws in self._in_turn(_FILTERS):
            [scaled], [weights] = _filtered(logits, sampler.filters_of(maths, draws))
            self.stages[name] = self.scores = normalised(jnp.where(weights > 0, scaled, -jnp.inf))
        draws = self._draws(sampling)
        noise = _gumbel(keys.token_keys(draws.seed, draws.sample, draws.digest)[0], len(self.scores))
        self.scores = self.scores + np.asarray(noise)

    def _in_turn(self, names: Sequence[str]) -> Iterator[tuple[str, Draws]]:
        """Each of the named settings that is set, with the draws that have it and the settings before it."""
        sampling = self._sampling
        for index, name in enumerate(names):
            if name in sampling.changed:
                later = [*names[index + 1 :], *["mirostat_eta"] * ("mirostat_tau" in names[index + 1 :])]
                yield name, self._draws(dataclasses.replace(sampling, **{x: getattr(Sampling, x) for x in later}))

    def _draws(self, sampling: Sampling) -> Draws:
        settings = SamplerSettings.of(sampling, self._processors if sampling.processors else ())
        return jax.tree.map(jnp.asarray, make_draws([self._row._replace(sampling=settings)]))


def _allowed(request: Request, tokens: Sequence[int]) -> np.ndarray | None:
    if request.rules is None:
        return None
    state = GrammarState(request.rules)
    for token in tokens:
        state.add(token)
    try:
        return state.allowed()
    except Stuck as error:
        raise EngineError(f"the constraint failed: {error}") from None


def normalised(logits: Any) -> np.ndarray:
    shifted = (wide := np.asarray(logits, np.float64)) - wide.max()
    return shifted - np.log(np.exp(shifted).sum())
