"""What the sampler is told about each row of logits, and what it gives back: arrays, so that no setting recompiles."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, UInt32
from numpy.typing import DTypeLike

from samesay.checks import MAX_DRAFT_TOKENS
from samesay.decode.processors import Frozen, Processor, widths
from samesay.decode.sampling import RULED_OUT, Sampling, check_pure
from samesay.errors import InputError
from samesay.kernels.interface import Filters

NAT = 1 << 16  # Mirostat's state is an integer, in these parts of a nat, so that no compiler can round it its own way
FOR_EVER = 2**31 - 1
_TOKENS_A_BIAS = 8  # the room for biases grows with the room for history, so that there are few shapes to compile
_EDITING = {"logit_bias", "min_tokens", "processors", "repetition_penalty", "frequency_penalty", "presence_penalty"}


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

    sampling: Sampling
    sample: int
    digest: Sequence[int]
    given: int = -1
    tokens: Sequence[int] = ()  # all so far; only penalties, biases, min_tokens and processors need these two
    prompt_length: int = 0
    allowance: int | None = None  # from the last `Drawn`, after a reply's first token


_PADDING = Row(Sampling(temperature=0, seed=0), 0, (0, 0))


def score_row(token: int) -> Row:
    return _PADDING._replace(given=token)


def make_draws(rows: Sequence[Row], size: int | None = None) -> Draws:
    """Lays the rows out in NumPy arrays, padded to `size`."""
    rows = [*rows, *[_PADDING] * ((size or 0) - len(rows))]
    if any(row.sampling.seed is None for row in rows):
        raise InputError("a pure function cannot draw a seed of its own; set one in Sampling")
    for row in rows:
        check_pure(row.sampling)

    def column(dtype: DTypeLike, value: Callable[[Any], object]) -> Any:
        return np.array([value(row) for row in rows], dtype)

    filters = Filters(
        # Held within float32, where a tiny temperature would turn into 0 and a huge one into infinity.
        column(np.float32, lambda row: row.sampling.temperature and min(max(row.sampling.temperature, 1e-30), 1e30)),
        column(np.int32, lambda row: min(row.sampling.top_k, 2**31 - 1)),
        column(np.float32, lambda row: row.sampling.top_p),
        column(np.float32, lambda row: row.sampling.min_p),
        column(np.float32, lambda row: 0),
        column(np.float32, lambda row: row.sampling.typical_p),
    )
    mirostat = Mirostat(
        column(np.float32, _target),
        column(np.float32, lambda row: row.sampling.mirostat_eta * NAT if row.sampling.mirostat_tau else 0),
        column(np.int32, lambda row: round(2 * _target(row) * NAT) if row.allowance is None else row.allowance),
    )
    return Draws(
        column(np.uint32, lambda row: divmod(row.sampling.seed, 2**32)),
        column(np.uint32, lambda row: row.sample),
        column(np.uint32, lambda row: row.digest),
        filters,
        mirostat,
        _edits(rows, column) if any(row.sampling.changed & _EDITING for row in rows) else None,
        column(np.int32, lambda row: row.given),
        column(np.int32, lambda row: row.sampling.top_logprobs),
    )


def history_widths(tokens: int, biases: int) -> list[int]:
    """Of `Edits`, up to one for this many of each, with room for a token that is still being drawn and for drafts."""
    return widths(max(tokens + MAX_DRAFT_TOKENS + 2, biases * _TOKENS_A_BIAS))


def _target(row: Row) -> float:
    return (row.sampling.mirostat_tau or 0) * math.log(2)


def _edits(rows: Sequence[Row], column: Callable[..., Any]) -> Edits:
    edited = {index: row for index, row in enumerate(rows) if row.sampling.changed & _EDITING}
    if any(not 0 < row.prompt_length <= len(row.tokens) for row in edited.values()):
        raise InputError("penalties, logit_bias, min_tokens and processors need a Row's tokens and prompt_length")
    entries = {index: _biases(row) for index, row in edited.items()}
    longest = max(len(row.tokens) for row in edited.values())
    width = history_widths(longest, max(map(len, entries.values())))[-1]
    history: Any = np.full((len(rows), width), -1, np.int32)
    shape = len(rows), width // _TOKENS_A_BIAS
    biases: list[Any] = [np.zeros(shape, dtype) for dtype in (np.int32, np.float32, np.int32)]
    for index, row in edited.items():
        history[index, : len(row.tokens)] = row.tokens
        for array, values in zip(biases, zip(*entries[index], strict=True), strict=False):
            array[index, : len(values)] = values
    # In an order of their own, so that the order of the rows does not make another program.
    distinct = {_key(row): tuple(row.sampling.processors) for row in rows if row.sampling.processors}
    order = sorted(distinct)
    return Edits(
        history,
        column(np.int32, lambda row: row.prompt_length),
        column(np.float32, lambda row: row.sampling.repetition_penalty),
        column(np.float32, lambda row: row.sampling.frequency_penalty),
        column(np.float32, lambda row: row.sampling.presence_penalty),
        biases[0],
        biases[1],
        biases[2],
        column(np.int32, lambda row: 0 if row.sampling.ignore_eos else row.prompt_length + row.sampling.min_tokens),
        column(np.int32, lambda row: order.index(_key(row)) if row.sampling.processors else -1),
        tuple(map(distinct.__getitem__, order)),
    )


def _biases(row: Row) -> list[tuple[int, float, int]]:
    sampling = row.sampling
    stops = sampling.stop_tokens if sampling.min_tokens else ()
    return [
        *(
            (token, -math.inf if bias == RULED_OUT else bias, FOR_EVER)
            for token, bias in dict(sampling.logit_bias).items()
        ),
        *((token, -math.inf, row.prompt_length + sampling.min_tokens) for token in stops),
    ]


def _key(row: Row) -> tuple[str, ...]:
    return tuple(x.digest if isinstance(x, Frozen) else str(id(x)) for x in row.sampling.processors)
