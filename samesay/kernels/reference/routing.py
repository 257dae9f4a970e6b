"""Choosing each token's experts."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from samesay.kernels.interface import Count, Routes, Routing
from samesay.kernels.tiling import by_row, tree_sum


def route(logits: Array, bias: Array | None, routing: Routing, live: Count) -> Routes:
    def route_row(logits: Array) -> Routes:
        weights = jnp.exp(logits - logits.max())
        scores = jax.nn.sigmoid(logits) if routing.sigmoid else weights / tree_sum(weights)
        merits = scores if bias is None else scores + bias
        ranks = logits if bias is None else merits
        if routing.groups > 1:
            ratings = lax.top_k(merits.reshape(routing.groups, -1), 2)[0].sum(axis=1)
            best = jnp.argsort(-ratings, stable=True)[: routing.groups_used]
            is_open = jnp.zeros(routing.groups, bool).at[best].set(True)
            ranks = jnp.where(jnp.repeat(is_open, len(logits) // routing.groups), ranks, -jnp.inf)
        chosen = jnp.argsort(-ranks, stable=True)[: routing.used].astype(jnp.int32)
        shares = scores[chosen] / (tree_sum(scores[chosen]) if routing.normalised else 1)
        return Routes(chosen, jnp.where(jnp.isfinite(logits).all(), shares, jnp.nan))

    return by_row(route_row, live, logits)
