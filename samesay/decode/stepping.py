"""The one step function. Prefill, decode and scoring differ only in the arrays that they give it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from samesay.cache import Batch, KVCache
from samesay.decode.draws import Drawn, Draws
from samesay.decode.sampler import Weightless, sample
from samesay.model import CausalLM, forward
from samesay.model.parallel.sharding import on_mesh


def step(model: CausalLM, cache: KVCache, batch: Batch, draws: Draws) -> tuple[Drawn, KVCache]:
    """Runs the model over the batch, and draws or scores the token that follows each of `batch.outputs`."""
    logits, cache = forward(model, cache, batch)
    return on_mesh(_draw, Weightless.of(model), None, logits, *jax.tree.map(jnp.asarray, (batch, draws)))[0], cache


def _draw(model: Weightless, _: None, logits: Array, batch: Batch, draws: Draws) -> tuple[Drawn, None]:
    return sample(model, logits, draws, batch.output_lengths, batch.live_outputs)[0], None
