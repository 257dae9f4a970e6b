"""The multi-token head of DeepSeek-V3 (arXiv 2412.19437), which Qwen3-Next and Qwen3.5 have too."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from samesay.model.config import Config
from samesay.model.heads.head import Head
from samesay.model.layers import Linear, Norm, Split, Step
from samesay.model.parallel.division import Width


class MultiToken(Head):
    """One more of the target's blocks, between the target's embedding and its head. `join` names a projection."""

    def __init__(
        self, target: Config, token_norm: Norm, feature_norm: Norm, join: str, block: nnx.Module, norm: Norm
    ) -> None:
        super().__init__(dataclasses.replace(target, layers=1), [block], norm)
        self.taps, self.token_norm, self.feature_norm = (target.layers,), token_norm, feature_norm
        self.join = Linear(2 * target.hidden, {join: target.hidden}, Split("gathered", (Width(target.hidden),)))

    def embed(self, tokens: Array, step: Step) -> Array:
        both = self.token_norm(super().embed(tokens, step), step), self.feature_norm(step.layer_input, step)
        return self.join(jnp.concatenate(both, axis=1), step)
