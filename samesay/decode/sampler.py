"""The one sampler. The step, drafters, the check of their drafts and the pure loop all draw with it."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, UInt32

from samesay.decode import keys
from samesay.decode.draws import NAT, Drawn, Draws, Mirostat
from samesay.decode.editing import edit, restrict
from samesay.decode.sampling import MAX_TOP_LOGPROBS
from samesay.kernels.interface import Count, Filters, Kernels, Maths
from samesay.kernels.tiling import by_tiles
from samesay.model import CausalLM

_MOST_EDITED = 128  # rows at once, since editing takes several copies of their logits and histories
_MOST_ALLOWANCE = 1000 * NAT  # it runs away when the target cannot be reached


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Weightless:
    """All of a model that sampling needs. A program that takes this in its place is small, and many models share it."""

    kernels: Kernels
    end_tokens: tuple[int, ...]
    mesh: Mesh | None

    @classmethod
    def of(cls, model: CausalLM) -> "Weightless":
        return cls(model.kernels, model.end_tokens, model.mesh)


def sample(
    model: CausalLM | Weightless,
    logits: Float[Array, "rows vocabulary"],
    draws: Draws,
    lengths: Int[Array, " rows"],
    live: Count,
    allowed: UInt32[Array, "rows words"] | None = None,
) -> tuple[Drawn, Draws]:
    """Each row's next token after its `lengths`, and the draws for the token after that.

    `allowed` has a bit for each token id, and at least one of them set in each row.
    """
    if draws.edits is not None and len(logits) > _MOST_EDITED:

        def tile(
            rows: Array, logits: Array, draws: Draws, lengths: Array, allowed: Array | None
        ) -> tuple[Drawn, Draws]:
            return sample(model, logits, draws, lengths, jnp.clip(live - rows[0], 0, len(rows)), allowed)

        return by_tiles(
            tile, _MOST_EDITED, live, jnp.arange(len(logits), dtype=jnp.int32), logits, draws, lengths, allowed
        )
    draws = lax.optimization_barrier(draws)  # XLA would rewrite arithmetic on settings that it knew to be constant
    mirostat, edits, drawable, edited = draws.mirostat, draws.edits, draws.given < 0, logits
    if edits is not None:
        edited = edit(model.kernels.maths, logits, edits, lengths, model.end_tokens, live)
    if allowed is not None:
        edited = restrict(edited, allowed)
    if edits is not None:
        drawable &= (edited < jnp.inf).all(axis=1) & (edited > -jnp.inf).any(axis=1)
    row_keys = keys.token_keys(draws.seed, draws.sample, draws.digest)
    tokens, logprobs = model.kernels.draw(edited, row_keys, filters_of(model.kernels.maths, draws), live)
    tokens = jnp.where(draws.given < 0, tokens, draws.given)

    mirostat = adapted(mirostat, logprobs)
    if edits is not None:
        history = edits.history.at[jnp.arange(len(tokens)), lengths].set(tokens, mode="drop")
        edits = dataclasses.replace(edits, history=history)
    after = dataclasses.replace(
        draws, digest=keys.extend(draws.digest, tokens, lengths), mirostat=mirostat, edits=edits
    )
    own = model.kernels.logprobs(logits, tokens, draws.top_logprobs, MAX_TOP_LOGPROBS, live)
    logprobs = jnp.where(drawable, logprobs, jnp.nan)
    return Drawn(tokens, own.chosen, logprobs, *own[1:], after.digest, mirostat.allowance), after


def filters_of(maths: Maths, draws: Draws) -> Filters:
    """The filters, with Mirostat's cut-off among them."""
    [floor] = maths.apply("exp", jnp.maximum(draws.mirostat.allowance, 0).astype(jnp.float32)[None] * (-1 / NAT))
    return dataclasses.replace(draws.filters, floor=jnp.where(draws.mirostat.gain > 0, floor, 0))


def adapted(mirostat: Mirostat, logprobs: Float[Array, " rows"]) -> Mirostat:
    """Mirostat's state after a draw of these sampling logprobs."""
    change = jnp.round((mirostat.target + logprobs) * mirostat.gain).astype(jnp.int32)
    allowance = jnp.clip(mirostat.allowance + change, -_MOST_ALLOWANCE, _MOST_ALLOWANCE)
    return dataclasses.replace(mirostat, allowance=allowance)
