"""What the sampler is told about each row of logits, and what it gives back: arrays, so that no setting recompiles."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32
from numpy.typing import DTypeLike

from samesay.checks import MAX_DRAFT_TOKENS
from samesay.decode.lowering import EditSettings, SamplerSettings
from samesay.decode.processors import Frozen, Processor, widths
from samesay.decode.sampling import Sampling, check_pure
from samesay.errors import InputError
from samesay.kernels.interface import Filters

NAT = 1 << 16  # Mirostat's state is an integer, in these parts of a nat, so that no compiler can round it its own way
FOR_EVER = 2**31 - 1
TOKENS_A_BIAS = 8  # the room for biases grows with the room for history, so that there are few shapes to compile


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mirostat:
    target: Float[Array, " rows"]  # surprise, in nats
    gain: Float[Array, " rows"]  # 0 is off
    allowance: Int[Array, " rows"]  # the most surprise that the next token may have


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Edits:
    """The changes to the logits that come before temperature. Lengths count the prompt."""

    history: Int[Array, "rows width"]  # every token so far, and then -1
    prompt_length: Int[Array, " rows"]
    repetition: Float[Array, " rows"]
    frequency: Float[Array, " rows"]
    presence: Float[Array, " rows"]
    biased: Int[Array, "rows entries"]  # token ids
    bias: Float[Array, "rows entries"]
    biased_until: Int[Array, "rows entries"]  # a length
    endless_until: Int[Array, " rows"]  # the model's end tokens are ruled out below this length
    chain: Int[Array, " rows"]  # an index into `chains`, or -1
    chains: tuple[tuple[Processor, ...], ...] = dataclasses.field(metadata={"static": True})

    def resized(self, width: int) -> "Edits":
        """The same edits with histories of another width, which must hold them."""

        def fitted(x: Array, size: int, fill: int = 0) -> Array:
            return jnp.pad(x[:, :size], [(0, 0), (0, max(0, size - x.shape[1]))], constant_values=fill)

        biased, bias, until = (fitted(x, width // TOKENS_A_BIAS) for x in (self.biased, self.bias, self.biased_until))
        history = fitted(self.history, width, -1)
        return dataclasses.replace(self, history=history, biased=biased, bias=bias, biased_until=until)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draws:
    """What to do with each row of a batch's logits."""

    seed: UInt32[Array, "rows 2"]
    sample: UInt32[Array, " rows"]
    digest: UInt32[Array, "rows 2"]  # of all the tokens up to the row's own
    filters: Filters
    mirostat: Mirostat
    edits: Edits | None  # None if no row has any
    given: Int[Array, " rows"]  # a token to score, or -1 to draw one
    top_logprobs: Int[Array, " rows"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Drawn:
    tokens: Int[Array, " rows"]
    logprobs: Float[Array, " rows"]  # NaN where the logits were not finite
    sampling_logprobs: Float[Array, " rows"]  # NaN for a token that was given, or where the edits left none to draw
    top_tokens: Int[Array, "rows capacity"]
    top_logprobs: Float[Array, "rows capacity"]
    digest: UInt32[Array, "rows 2"]  # with the new token: what the sequence's next draw needs
    allowance: Int[Array, " rows"]  # and so does Mirostat's


class Row(NamedTuple):
    """One row of `Draws`, on the host."""

    sampling: Sampling | SamplerSettings
    sample: int
    digest: Sequence[int]
    given: int = -1
    tokens: Sequence[int] = ()  # all so far; only penalties, biases, min_tokens and processors need these two
    prompt_length: int = 0
    allowance: int | None = None  # from the last `Drawn`, after a reply's first token

    @property
    def settings(self) -> SamplerSettings:
        if isinstance(self.sampling, SamplerSettings):
            return self.sampling
        if self.sampling.seed is None:
            raise InputError("a pure function cannot draw a seed of its own; set one in Sampling")
        check_pure(self.sampling)
        if self.sampling.steer:
            raise InputError("a Row says how to draw, and cannot steer the model; give steer= to decode.prefill")
        return SamplerSettings.of(self.sampling)


PADDING = Row(SamplerSettings(), 0, (0, 0))


def make_draws(rows: Sequence[Row], size: int | None = None) -> Draws:
    """Lays the rows out in NumPy arrays, padded to `size`."""
    rows = [*(row._replace(sampling=row.settings) for row in rows), *[PADDING] * ((size or 0) - len(rows))]
    draws, edited = draws_without_edits(rows), [(row, edits) for row in rows if (edits := row.settings.edits)]
    if not edited:
        return draws
    if any(not 0 < row.prompt_length <= len(row.tokens) for row, _ in edited):
        raise InputError("penalties, logit_bias, min_tokens and processors need a Row's tokens and prompt_length")
    width = max(history_widths(len(row.tokens), len(edits.biases))[-1] for row, edits in edited)
    chain, chains = chains_of([row.settings.edits for row in rows])
    return dataclasses.replace(draws, edits=dataclasses.replace(make_edits(rows, width), chain=chain, chains=chains))


def draws_without_edits(rows: Sequence[Row]) -> Draws:
    settings = [row.settings for row in rows]
    filters = Filters(
        _column(np.float32, [x.temperature for x in settings]),
        _column(np.int32, [x.top_k for x in settings]),
        _column(np.float32, [x.top_p for x in settings]),
        _column(np.float32, [x.min_p for x in settings]),
        _column(np.float32, [0] * len(rows)),
        _column(np.float32, [x.typical_p for x in settings]),
    )
    allowances = [round(2 * x.settings.surprise * NAT) if x.allowance is None else x.allowance for x in rows]
    mirostat = Mirostat(
        _column(np.float32, [x.surprise for x in settings]),
        _column(np.float32, [x.gain * NAT for x in settings]),
        _column(np.int32, allowances),
    )
    return Draws(
        _column(np.uint32, [divmod(x.seed, 2**32) for x in settings]),
        _column(np.uint32, [row.sample for row in rows]),
        _column(np.uint32, [row.digest for row in rows]),
        filters,
        mirostat,
        None,
        _column(np.int32, [row.given for row in rows]),
        _column(np.int32, [x.top_logprobs for x in settings]),
    )


def make_edits(rows: Sequence[Row], width: int) -> Edits:
    """The rows' edits but for their processors, with histories of this width."""
    settings = [row.settings.edits or EditSettings() for row in rows]
    history: Any = np.full((len(rows), width), -1, np.int32)
    biases: Any = [np.zeros((len(rows), width // TOKENS_A_BIAS), x) for x in (np.int32, np.float32, np.int32)]
    for index, (row, own) in enumerate(zip(rows, settings, strict=True)):
        if row.settings.edits:
            history[index, : len(row.tokens)] = row.tokens
        entries = [(token, bias, FOR_EVER if n is None else row.prompt_length + n) for token, bias, n in own.biases]
        for array, values in zip(biases, zip(*entries, strict=True), strict=False):
            array[index, : len(values)] = values
    return Edits(
        history,
        _column(np.int32, [row.prompt_length for row in rows]),
        _column(np.float32, [x.repetition for x in settings]),
        _column(np.float32, [x.frequency for x in settings]),
        _column(np.float32, [x.presence for x in settings]),
        biases[0],
        biases[1],
        biases[2],
        _column(np.int32, [row.prompt_length + x.endless for row, x in zip(rows, settings, strict=True)]),
        _column(np.int32, [-1] * len(rows)),
        (),
    )


def chains_of(edits: Sequence[EditSettings | None]) -> tuple[Any, tuple[tuple[Processor, ...], ...]]:
    """The `chain` and `chains` of `Edits`. Those have an order of their own, so the rows' makes no other program."""
    own = [x.processors if x else () for x in edits]
    keys = [tuple(x.digest if isinstance(x, Frozen) else str(id(x)) for x in chain) for chain in own]
    order = sorted(set(keys) - {()})
    return _column(np.int32, [order.index(x) if x else -1 for x in keys]), tuple(own[keys.index(x)] for x in order)


def history_widths(tokens: int, biases: int) -> list[int]:
    """The widths of `Edits`, up to one for this many of each, with room for a pending token and for drafts."""
    return widths(max(tokens + MAX_DRAFT_TOKENS + 2, biases * TOKENS_A_BIAS))


def _column(dtype: DTypeLike, values: Sequence[Any]) -> Any:
    return np.array(values, dtype)
