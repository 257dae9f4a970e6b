"""The decoding kit: pure functions of one state, for loops of your own under `jit`, `vmap`, `scan` and `pmap`.

Each row of a state has pages of its own, so no branch can write over another's. What is wrong is an InputError where
it can be seen. Where it is traced, that row has `failed` from then on, and its logits are NaN.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from samesay import checks
from samesay.cache import KVCache
from samesay.cache.batch import Steering, pack_batch
from samesay.decode import rows as own_rows
from samesay.decode.sampler import Weightless
from samesay.decode.steering import Steer, check_steers, steering_table
from samesay.errors import InputError
from samesay.model import CausalLM, Config
from samesay.model.causal import check_kv_quant, check_model, without_derivatives
from samesay.model.parallel.sharding import on_mesh
from samesay.model.token_arrays import as_integers, check_ids, check_mask, check_tokens, refuse

_PAGE = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class State:
    """Some sequences, with their keys and values. Donate it to `jit`, or carry it in a loop, and nothing is copied.

    Attributes:
        tokens: Each row's prompt without its padding, the tokens that it has been advanced by, and then -1.
        lengths: How many tokens each row has.
        failed: The rows that were given something wrong that was traced, such as a token for which they had no room.
    """

    tokens: Int[Array, "rows capacity"]
    lengths: Int[Array, " rows"]
    failed: Bool[Array, " rows"]
    prompt_lengths: Int[Array, " rows"]
    limits: Int[Array, " rows"]  # of the lengths
    peaks: Int[Array, " rows"]  # the most tokens that each row has had
    cache: KVCache
    steering: Float[Array, "layers hidden"] | None
    sampler: Weightless
    config: Config = dataclasses.field(metadata={"static": True})

    @property
    def room(self) -> Int[Array, " rows"]:
        """How many more tokens each row may get."""
        return self.limits - self.lengths

    @property
    def vocabulary(self) -> int:
        return self.config.vocabulary

    @property
    def page_table(self) -> Int[Array, "*groups rows pages"]:
        return jnp.asarray(own_rows.page_table(self.cache, *self.tokens.shape))

    def holding(self, tokens: Int[Array, "rows count"], mask: Bool[Array, "rows count"]) -> Self:
        """The state with these tokens appended, but for their keys and values."""
        unknown = (mask & ((tokens < 0) | (tokens >= self.vocabulary))).any(axis=1)
        failed = self.failed | unknown | (mask.sum(axis=1, dtype=jnp.int32) > self.room)
        mask &= ~failed[:, None]
        places = jnp.where(mask, self.lengths[:, None] + _ranks(mask), self.tokens.shape[1])
        held = self.tokens.at[np.arange(len(tokens))[:, None], places].set(tokens, mode="drop")
        lengths = self.lengths + mask.sum(axis=1, dtype=jnp.int32)
        return dataclasses.replace(
            self, tokens=held, lengths=lengths, failed=failed, peaks=jnp.maximum(self.peaks, lengths)
        )

    def __repr__(self) -> str:
        return f"State(lengths={self.lengths}, failed={self.failed})"


def prefill(
    model: CausalLM,
    prompts: Int[Array, "rows width"],
    *,
    room: int = 256,
    mask: Bool[Array, "rows width"] | None = None,
    lengths: Int[Array, " rows"] | None = None,
    kv_quant: str | None = None,
    steer: Sequence[Steer] = (),
) -> tuple[Float[Array, "rows vocabulary"], State]:
    """The logits after each prompt, and a state from which to go on.

    Args:
        model: The model.
        prompts: Token ids. Padding may be anything.
        room: How many more tokens a row may get, within the model's context. It is static, and sizes the cache.
        mask: False for padding, which may be on either side.
        lengths: The prompts' lengths, instead, if they are padded on the right.
        kv_quant: As for `samesay.load`.
        steer: As in `Sampling`. It holds for all that the state is advanced by.
    """
    check_model(model)
    room, context = min(checks.integer("room", room, 0), model.config.context), model.config.context
    padded = check_tokens(prompts, lengths, mask, model.config.vocabulary, context)
    limits, capacity = jnp.minimum(padded.lengths + room, context), min(padded.tokens.shape[1] + room, context)
    state = begin(model, jnp.asarray(padded.lengths), limits, capacity, kv_quant, check_steers(steer))
    return read(model, state, padded.tokens, padded.held, "last")


def advance(
    model: CausalLM, state: State, tokens: Int[Array, "rows ..."], *, mask: Bool[Array, "rows ..."] | None = None
) -> tuple[Float[Array, "rows ... vocabulary"], State]:
    """The logits after each of `tokens`, and the state with them appended. Each row gets one token, or several.

    A token whose `mask` is false is left out, takes no room, and has logits of 0.
    """
    check_model(model)
    rows = check_state(state)
    if (model.config, Weightless.of(model)) != (state.config, state.sampler):
        raise InputError("the state was made by another model; each model needs its own prefill")
    tokens = as_integers("tokens", tokens, f"[{rows}] or [{rows}, count]", (rows,), (rows, None))
    given: Any = (np.ones(tokens.shape, bool) if mask is None else check_mask(mask, tokens.shape)).reshape(rows, -1)
    check_ids(tokens.reshape(rows, -1), given, state.vocabulary)
    refuse(
        (state.room < given.sum(axis=1, dtype=np.int32)) & ~state.failed,
        "row {row} has run out of room: it is at the end of the model's context, or prefill needs a larger room=",
    )
    logits, state = read(model, state, tokens.reshape(rows, -1), given, "all")
    return logits.reshape(*tokens.shape, -1), state


def take(state: State, rows: Int[Array, " taken"]) -> State:
    """A state of these rows, in this order. A row that is named twice is forked. It copies their keys and values."""
    count, rows = check_state(state), as_integers("rows", rows, "[taken]", (None,))
    refuse((rows < -count) | (rows >= count), f"entry {{row}} of rows is out of range: the state has {count}")
    return _take(state, rows)


def rewind(state: State, count: int | Int[Array, " rows"]) -> State:
    """The state without the last `count` tokens of each row, which gives their room back. It moves no keys.

    A model with recurrent layers can go back 32 tokens from the most that a row has had, and an int4 or int3 cache 64.
    At times they can go back a few more.
    """
    rows = check_state(state)
    count = as_integers("count", count, f"[] or [{rows}]", (), (rows,))
    wrong = (state.lengths < count) | (count < 0)
    refuse(wrong & ~state.failed, "row {row} cannot be rewound by that count: it must be from 0 to the row's length")
    for earliest, reason in own_rows.rewinding(state.cache, state.peaks):
        lost = (state.lengths - count < earliest) & (state.lengths > count)
        refuse(
            lost & ~state.failed, f"row {{row}} cannot be rewound so far, as {reason}; keep an earlier state instead"
        )
        wrong |= lost
    lengths = jnp.where(wrong, state.lengths, state.lengths - count)
    kept = jnp.arange(state.tokens.shape[1], dtype=jnp.int32)[None] < lengths[:, None]
    return dataclasses.replace(
        state,
        tokens=jnp.where(kept, state.tokens, -1),
        lengths=lengths,
        failed=state.failed | wrong,
        peaks=jnp.where(lengths > 0, state.peaks, 0),
    )


def check_state(state: Any) -> int:
    """Checks a state, and gives its number of rows."""
    if not isinstance(state, State):
        raise InputError(f"state must be the second result of prefill or advance, but is {state!r:.80}")
    if state.lengths.ndim != 1:
        raise InputError("this state came out of vmap, pmap or scan with one more axis; use it under the same again")
    return len(state.lengths)


def begin(
    model: CausalLM, prompt_lengths: Array, limits: Array, capacity: int, kv_quant: str | None, steer: Sequence[Steer]
) -> State:
    """A state with no tokens yet."""
    rows, steering = len(limits), jnp.asarray(steering_table(steer, model.config)) if steer else None
    cache = own_rows.empty(model, rows, capacity, _PAGE, check_kv_quant(kv_quant))
    tokens, none = jnp.full((rows, capacity), -1, jnp.int32), jnp.zeros(rows, jnp.int32)
    failed, sampler = prompt_lengths == 0, Weightless.of(model)
    return State(
        tokens, none, failed, prompt_lengths, limits, jnp.zeros_like(none), cache, steering, sampler, model.config
    )


@functools.partial(jax.jit, static_argnums=4)
def read(
    model: CausalLM, state: State, tokens: Array, mask: Array, wanted: Literal["last", "all"] | None
) -> tuple[Array, State]:
    """Appends tokens and runs the model on them, for the logits after the `wanted` ones of each row."""
    without_derivatives(jax.tree.leaves(model))
    after, (rows, width) = state.holding(tokens, mask), tokens.shape
    places = state.lengths[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
    packed = jnp.take_along_axis(after.tokens, places, axis=1, mode="clip")
    batch = pack_batch(packed, after.lengths - state.lengths, state.lengths, state.page_table, tokens.size)
    if state.steering is not None:
        batch = dataclasses.replace(batch, steering=Steering(state.steering[None], jnp.zeros(rows, jnp.int32)))
    if wanted == "all":
        batch = dataclasses.replace(batch, outputs=jnp.arange(tokens.size), live_outputs=batch.live_tokens)
    elif wanted is None:
        batch = dataclasses.replace(batch, live_outputs=jnp.int32(0))
    logits, cache = on_mesh(functools.partial(own_rows.forward, width=width), model, state.cache, batch)
    if wanted == "all":
        logits = jnp.where(mask[..., None], logits[batch.ragged.starts[:-1, None] + _ranks(mask)], 0)
    failed = after.failed.reshape(rows, *[1] * (logits.ndim - 1))
    return jnp.where(failed, jnp.nan, logits), dataclasses.replace(after, cache=cache)


@jax.jit
def _take(state: State, rows: Array) -> State:
    def copied(_: Weightless, cache: KVCache, rows: Array) -> tuple[None, KVCache]:
        return None, own_rows.taken(cache, count, rows)

    count, own = len(state.lengths), dataclasses.replace(state, cache=KVCache(()), steering=None)
    own = jax.tree.map(lambda x: x[rows], own)
    cache = on_mesh(copied, state.sampler, state.cache, rows)[1]
    failed = own.failed | (rows < -count) | (rows >= count)
    return dataclasses.replace(own, cache=cache, steering=state.steering, failed=failed)


def _ranks(mask: Bool[Array, "rows count"]) -> Int[Array, "rows count"]:
    """Each token's place among those of its row that are not left out."""
    return jnp.maximum(jnp.cumsum(mask, axis=1, dtype=jnp.int32) - 1, 0)
