"""The logit lens: the model's head, applied to the residual stream before it has been through every block."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from samesay.decode.sampling import Sampling
from samesay.decode.steering import steering_table
from samesay.kernels.padding import power_of_two
from samesay.kernels.tiling import UNTUNED
from samesay.lab.stages import normalised
from samesay.model import CausalLM, adapt
from samesay.model.whole.passes import Patches
from samesay.model.whole.tapping import logit_lens
from samesay.serving.core import Core

_LEAST_WIDTH = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer:
    """The next token's distribution, had the model stopped early. The last layer's is the model's own.

    Attributes:
        blocks: How many blocks it has been through.
        top: The most likely tokens, with their probabilities.
        probability: That of the token that was drawn.
        rank: That token's place among all, from 1.
    """

    blocks: int
    top: dict[int, float]
    probability: float
    rank: int


def look(core: Core, sampling: Sampling, tokens: Sequence[int], drawn: int, top: int) -> list[Layer]:
    """Each layer after these tokens, under the adapter and the steering of `sampling`."""
    weights, model = core.weights, core.weights.pretrained.model
    if fingerprint := weights.fingerprint_of(sampling.adapter):
        model = adapt(model, weights.stack.adapters[fingerprint])
    padded = np.zeros(min(max(power_of_two(len(tokens)), _LEAST_WIDTH), model.config.context), np.int32)
    padded[: len(tokens)] = tokens
    vectors, layers = steering_table(sampling.steer, model.config), []
    for blocks, logits in enumerate(np.asarray(_lens(model, padded, len(tokens), vectors, weights.kv_quant))):
        chances = np.exp(normalised(logits))
        best = {int(token): float(chances[token]) for token in np.argsort(-logits, kind="stable")[:top]}
        rank = 1 + int((logits > logits[drawn]).sum())
        layers.append(Layer(blocks=blocks, top=best, probability=float(chances[drawn]), rank=rank))
    return layers


def _steered_lens(model: CausalLM, tokens: Array, length: Array, vectors: Array, kv_quant: str | None) -> Array:
    patch: Patches = {("residual", i): functools.partial(jnp.add, x[None, None]) for i, x in enumerate(vectors)}
    return logit_lens(model, tokens, length, patch, kv_quant)


_lens = jax.jit(_steered_lens, static_argnums=4, compiler_options=UNTUNED)
