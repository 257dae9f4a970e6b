"""The programs that an engine compiles.

Each has the form `(model, cache, sent, resident) -> (fetched, resident), cache`. What is sent and what is fetched each
travel as one array. What is resident stays on the device, for another program.

A step is two of them, the halves of `decode.step`: one runs the model, and one samples. The model takes far longer to
compile, and so is compiled once for each size of batch, whatever the requests' settings.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from samesay.cache import Batch, KVCache
from samesay.decode import Draws, eviction, sampler, speculation
from samesay.decode.sampler import Weightless
from samesay.kernels.interface import Count
from samesay.kernels.padding import pad_axis
from samesay.kernels.tiling import UNTUNED
from samesay.model import CausalLM, forward
from samesay.model.parallel.sharding import on_mesh
from samesay.serving.device import transfer

CARRIED = 4  # words that a row leaves on the device for the next step: its token, its digest, and Mirostat's state
MOST_KEPT = 1024
Result = tuple[tuple[Any, Any], KVCache | None]


class Program:
    """It takes the weights as a flat list, because flattening a model takes milliseconds."""

    fetched: transfer.Form  # once it has been traced

    def __init__(self, function: Callable[..., Result], structure: Any, sent: transfer.Form) -> None:
        def own(model: CausalLM, cache: KVCache, words: Array, resident: Any) -> Result:
            (fetched, resident), after = function(model, cache, transfer.split(words, sent), resident)
            self.fetched = transfer.Form.of(fetched)
            return (fetched and transfer.join(fetched, jnp), resident), after

        def samesay_program(weights: list[Any], cache: KVCache, words: Array, resident: Any) -> Result:
            return on_mesh(own, structure.unflatten(weights), cache, words, resident)

        # Eviction has a product of XLA's own, whatever the kernels.
        tunable = function is evict or structure.unflatten([None] * structure.num_leaves).kernels.tunable
        options = UNTUNED if tunable else None
        self.run = jax.jit(samesay_program, donate_argnums=1, compiler_options=options)


@functools.lru_cache(MOST_KEPT)
def program_for(function: Callable[..., Result], structure: Any, sent: transfer.Form, variant: object) -> Program:
    """Engines share them. A `variant` tells apart those whose resident arrays change the form of what is fetched."""
    return Program(function, structure, sent)


def drawn_by_row(row: int) -> int:
    """Stands in a span for the token that this row of the previous step draws."""
    return -1 - row


class Logits(NamedTuple):
    values: Float[Array, "rows vocabulary"]
    lengths: Int[Array, " rows"]
    live: Count
    awaited: Bool[Array, " rows"]  # the row's token came from the step before
    carried: Int[Array, "rows words"]  # and so did these


def logits(model: CausalLM, cache: KVCache, batch: Batch, carried: Array) -> Result:
    """Undoes `drawn_by_row`."""
    awaited, source = batch.tokens < 0, carried[jnp.maximum(-1 - batch.tokens, 0)]
    values, cache = forward(
        model, cache, dataclasses.replace(batch, tokens=jnp.where(awaited, source[:, 0], batch.tokens))
    )
    result = Logits(values, batch.output_lengths, batch.live_outputs, awaited[batch.outputs], source[batch.outputs])
    return (None, result), cache


@dataclasses.dataclass(frozen=True)
class Sample:
    """What it leaves for the next step is padded to `rows`, so that a step of any bucket can take it."""

    rows: int

    def __call__(self, model: Weightless, _: None, sent: tuple[Draws, Array | None], logits: Logits) -> Result:
        draws, allowed = _caught_up(sent[0], logits), sent[1]
        drawn, _after = sampler.sample(model, logits.values, draws, logits.lengths, logits.live, allowed)
        carried = jnp.column_stack([drawn.tokens, drawn.digest.view(jnp.int32), drawn.allowance])
        return (drawn, pad_axis(carried, 0, self.rows)), None


def _caught_up(draws: Draws, logits: Logits) -> Draws:
    own, edits = logits.carried, draws.edits
    if edits is not None:
        at = jnp.arange(len(own)), logits.lengths - 1
        edits = dataclasses.replace(edits, history=edits.history.at[at].set(own[:, 0], mode="drop"))
    mirostat = dataclasses.replace(draws.mirostat, allowance=own[:, 3])
    later = dataclasses.replace(draws, digest=own[:, 1:3].view(jnp.uint32), mirostat=mirostat, edits=edits)
    return speculation.select(logits.awaited, later, draws)


def try_drafts(model: CausalLM, cache: KVCache, sent: tuple[Batch, Array], drafts: speculation.Drafts) -> Result:
    """Also sent is each row's place among the drafts, or -1."""
    batch, places = sent
    own = speculation.Drafts(drafts.tokens[places], jnp.where(places < 0, 0, drafts.counts[places]))
    tried, cache = speculation.try_drafts(model, cache, batch, own)
    return (None, tried), cache


def accept(model: Weightless, _: None, sent: tuple[Draws, Array | None], tried: speculation.Tried) -> Result:
    verified = speculation.accept(model, tried, *sent)
    return ((verified.drawn, verified.counts), None), None


@dataclasses.dataclass(frozen=True)
class Draft:
    """Its drafts are padded to `rows`, so that one program of the target's can take those of any bucket."""

    rows: int
    most: int
    vocabulary: int

    def __call__(self, model: CausalLM, cache: KVCache, sent: tuple[Batch, Draws, speculation.Goal], _: None) -> Result:
        drafts, cache = speculation.draft(model, cache, *sent, self.most, self.vocabulary)
        return (None, jax.tree.map(lambda x: pad_axis(x, 0, self.rows), drafts)), cache


def read_ahead(model: CausalLM, cache: KVCache, batch: Batch, _: None) -> Result:
    """Brings a drafter's cache up to date."""
    batch = speculation.within_vocabulary(model, batch)
    return (None, None), model.hidden(cache, batch.tokens, model.step_of(batch))[1]


def evict(model: CausalLM, cache: KVCache, sent: eviction.Eviction, _: None) -> Result:
    return (None, None), eviction.evict(model, cache, sent)


def copy_pages(model: CausalLM, cache: KVCache, pairs: Array, _: None) -> Result:
    """Every source is read before any target is written."""
    return (None, None), jax.tree.map(lambda x: x.at[pairs[:, 1]].set(x[pairs[:, 0]], mode="drop"), cache)
