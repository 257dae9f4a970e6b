"""The programs that an engine compiles.

Each has the form `(model, owned, sent, resident) -> (fetched, resident), owned`. What is owned is updated in place: the
cache, or a table of state. What is sent and what is fetched each travel as one array. What is resident stays on the
device, for another program.

A step is two of them, the halves of `decode.step`: one runs the model, and one samples. The model takes far longer to
compile, and so is compiled once for each size of batch, whatever the requests' settings.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from samesay.cache import Batch, KVCache
from samesay.decode import eviction, sampler, speculation
from samesay.decode.draws import Edits
from samesay.decode.features import Features, Tap, Tapped
from samesay.decode.progress import Chains, Guesses, Latest, Progress, Rows, Spans
from samesay.decode.sampler import Weightless
from samesay.decode.speculation import Drafts, Goal, Tried
from samesay.model.causal import CausalLM, Visit, own_forward
from samesay.model.heads import Head
from samesay.model.whole.balancing import balances

Result = tuple[tuple[Any, Any], Any]
StepState = tuple[Array, Latest, Any, Drafts | None]  # the page tables, and each slot's steering and drafts too


def logits(model: CausalLM, cache: KVCache, spans: Spans, state: StepState, visit: Visit | None = None) -> Result:
    """The first half of a step, which runs the model and leaves its logits on the device."""
    (batch, rows), drafts = spans.unpacked(*state[:3]), state[3]
    if drafts is None:
        values, cache = own_forward(model, cache, batch, visit)
        return (None, (values, rows)), cache
    tried, cache = speculation.try_drafts(model, cache, batch, jax.tree.map(lambda x: x[rows.slots], drafts), visit)
    return (None, (tried, rows)), cache


@dataclasses.dataclass(frozen=True)
class TappedLogits:
    """`logits`, which also leaves the hidden states that a draft head reads."""

    taps: tuple[int, ...]
    keeper: int

    def __call__(self, model: CausalLM, cache: KVCache, spans: Spans, state: StepState) -> Result:
        tap = Tap(model, self.taps, self.keeper)
        (_, left), cache = logits(model, cache, spans, state, tap.visit)
        return (None, (left, tap.result())), cache


def keep(head: Head, pages: Array, _sent: None, tapped: Tapped) -> Result:
    return (None, None), tapped.kept(head, pages)


def sample(model: Weightless, progress: Progress, chains: Chains | None, given: tuple[Any, Rows, Any]) -> Result:
    """The second half of a step, which draws tokens. It is given what `logits` has left, and any masks."""
    values, rows, allowed = given
    draws = progress.draws_for(rows, chains)
    if isinstance(values, Tried):
        drawn, counts, after = speculation.accept(model, values, draws, allowed)
        return ((drawn, counts, values.drafts.counts), None), progress.advanced(rows, drawn.tokens, counts, after)
    drawn, after = sampler.sample(model, values, draws, rows.lengths, rows.live, allowed)
    return (drawn, None), progress.advanced(rows, drawn.tokens[:, None], jnp.ones_like(drawn.tokens), after)


@dataclasses.dataclass(frozen=True)
class Draft:
    """Draws drafts with a draft model, and leaves them in a row for each slot."""

    most: int
    vocabulary: int  # the target's

    def __call__(
        self,
        model: CausalLM,
        cache: KVCache,
        sent: tuple[Spans, Chains | None, Goal],
        state: tuple[Array, Progress, Features | None],
    ) -> Result:
        (spans, chains, goal), (page_tables, progress, features) = sent, state
        batch, rows = _for_drafter(spans, page_tables, progress.latest, features)
        draws, slots = progress.draws_for(rows, chains), len(progress.latest.length)
        drafts, cache = speculation.draft(model, cache, batch, draws, goal, self.most, self.vocabulary)
        at = jnp.where(goal.counts > 0, rows.slots, slots)
        by_slot = jax.tree.map(lambda x: jnp.zeros((slots, *x.shape[1:]), x.dtype).at[at].set(x, mode="drop"), drafts)
        return (None, by_slot), cache


def read_ahead(model: CausalLM, cache: KVCache, spans: Spans, state: tuple[Array, Latest, Features | None]) -> Result:
    """Brings a draft model's cache up to date."""
    batch = speculation.within_vocabulary(model, _for_drafter(spans, *state)[0])
    return (None, None), model.hidden(cache, batch, model.step_of(batch))[1]


def _for_drafter(spans: Spans, page_tables: Array, latest: Latest, features: Features | None) -> tuple[Batch, Rows]:
    if features is None:
        return spans.unpacked(page_tables, latest)
    batch, rows = spans.unpacked(page_tables, latest._replace(length=latest.length - 1))  # a head skips a token
    return features.added(batch, spans.columns[:, 0]), rows


def balance(model: CausalLM, cache: KVCache, _sent: None, _: None) -> Result:
    """Gives an int4 or int3 cache the balances of these weights. It need not be given the pages."""
    return (None, None), dataclasses.replace(cache, balances=balances(model))


def align(model: Weightless, _: None, guesses: Guesses, latest: Latest) -> Result:
    return (None, guesses.aligned(latest)), None


def evict(model: CausalLM, cache: KVCache, sent: eviction.Eviction, _: None) -> Result:
    window = speculation.within_vocabulary(model, sent.window)
    return (None, None), eviction.evict(model, cache, dataclasses.replace(sent, window=window))


@dataclasses.dataclass(frozen=True)
class Copy:
    """Copies to the first page of each pair from the second. Every source is read before any target is written."""

    pool: int

    def __call__(self, model: Weightless, cache: KVCache, pairs: Array, _: None) -> Result:
        assert cache.groups
        layers = tuple(
            jax.tree.map(lambda x: x.at[pairs[:, 0]].set(x[pairs[:, 1]], mode="drop"), own)
            if pool == self.pool
            else own
            for pool, own in zip(cache.groups.pools, cache.layers, strict=True)
        )
        return (None, None), dataclasses.replace(cache, layers=layers)


def put(model: Weightless, tables: Any, sent: tuple[tuple[Array, ...], Any], _: None) -> Result:
    """Writes values at these indices of each table. Indices that are out of range are padding."""
    return (None, None), jax.tree.map(lambda table, x: table.at[sent[0]].set(x, mode="drop"), tables, sent[1])


@dataclasses.dataclass(frozen=True)
class Resize:
    width: int

    def __call__(self, model: Weightless, _owned: None, _sent: None, edits: Edits) -> Result:
        return (None, edits.resized(self.width)), None
