"""The one step function. Prefill, decode and scoring differ only in the arrays that they give it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32
from numpy.typing import DTypeLike

from samesay.cache import Batch, KVCache
from samesay.decode import keys
from samesay.decode.sampling import MAX_TOP_LOGPROBS, Sampling
from samesay.errors import InputError
from samesay.kernels.interface import Filters
from samesay.model import CausalLM, forward
from samesay.model.sharding import on_mesh


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draws:
    """What to do with each row of a batch's logits."""

    seed: UInt32[Array, "rows 2"]
    sample: UInt32[Array, " rows"]
    digest: UInt32[Array, "rows 2"]  # of all the tokens up to the row's own
    filters: Filters
    given: Int[Array, " rows"]  # a token to score, or -1 to draw one
    top_logprobs: Int[Array, " rows"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Drawn:
    tokens: Int[Array, " rows"]
    logprobs: Float[Array, " rows"]  # NaN where the logits were not finite
    sampling_logprobs: Float[Array, " rows"]  # NaN for a token that was given
    top_tokens: Int[Array, "rows capacity"]
    top_logprobs: Float[Array, "rows capacity"]
    digest: UInt32[Array, "rows 2"]  # with the new token: what the sequence's next draw needs


class Row(NamedTuple):
    """One row of `Draws`, on the host."""

    sampling: Sampling
    sample: int
    digest: Sequence[int]
    given: int = -1


_PADDING = Row(Sampling(temperature=0, seed=0), 0, (0, 0))


def score_row(token: int) -> Row:
    return _PADDING._replace(given=token)


def make_draws(rows: Sequence[Row], size: int | None = None) -> Draws:
    """Lays the rows out in NumPy arrays, padded to `size`."""
    rows = [*rows, *[_PADDING] * ((size or 0) - len(rows))]
    if any(row.sampling.seed is None for row in rows):
        raise InputError("a pure function cannot draw a seed of its own; set one in Sampling")
    if any(row.sampling.stop or row.sampling.kv_budget for row in rows):
        raise InputError("stop strings and kv_budget need the host, which a pure function cannot call; use an engine")

    def column(dtype: DTypeLike, value: Callable[[Any], object]) -> Any:
        return np.array([value(row) for row in rows], dtype)

    filters = Filters(
        # Held within float32, where a tiny temperature would turn into 0 and a huge one into infinity.
        column(np.float32, lambda row: row.sampling.temperature and min(max(row.sampling.temperature, 1e-30), 1e30)),
        column(np.int32, lambda row: min(row.sampling.top_k, 2**31 - 1)),
        column(np.float32, lambda row: row.sampling.top_p),
        column(np.float32, lambda row: row.sampling.min_p),
    )
    return Draws(
        column(np.uint32, lambda row: divmod(row.sampling.seed, 2**32)),
        column(np.uint32, lambda row: row.sample),
        column(np.uint32, lambda row: row.digest),
        filters,
        column(np.int32, lambda row: row.given),
        column(np.int32, lambda row: row.sampling.top_logprobs),
    )


def step(model: CausalLM, cache: KVCache, batch: Batch, draws: Draws) -> tuple[Drawn, KVCache]:
    """Runs the model over the batch, and draws or scores the token that follows each of `batch.outputs`."""
    return on_mesh(_step, model, cache, *jax.tree.map(jnp.asarray, (batch, draws)))


def _step(model: CausalLM, cache: KVCache, batch: Batch, draws: Draws) -> tuple[Drawn, KVCache]:
    logits, cache = forward(model, cache, batch)
    kernels, live = model.kernels, batch.live_outputs
    row_keys = keys.token_keys(draws.seed, draws.sample, draws.digest)
    tokens, sampling_logprobs = kernels.draw(logits, row_keys, draws.filters, live)
    tokens = jnp.where(draws.given < 0, tokens, draws.given)
    sampling_logprobs = jnp.where(draws.given < 0, sampling_logprobs, jnp.nan)
    chosen, top_tokens, top_logprobs = kernels.logprobs(logits, tokens, draws.top_logprobs, MAX_TOP_LOGPROBS, live)
    digest = keys.extend(draws.digest, tokens, batch.positions[batch.outputs] + 1)
    return Drawn(tokens, chosen, sampling_logprobs, top_tokens, top_logprobs, digest), cache
