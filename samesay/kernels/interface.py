"""What every backend provides.

Every kernel is row-invariant: a row's bits depend on that row alone, never on how many rows there are or where it
stands among them. Activations are float32, but `rms_norm`, `activate` and `attention` feed a matmul, and may round
their result to the model's dtype for it. Rows from `live` on are padding, cost next to nothing, and come out as
unspecified values.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Int8, Shaped, UInt32

from samesay.kernels.formulas import Activation
from samesay.kernels.packed import Balance, Packed
from samesay.kernels.quantised import FORMATS
from samesay.kernels.recurrence import DeltaShape, Rule, StatePages, Trail
from samesay.kernels.segments import Segments, located

Count = Int[Array, ""]
Pages = Any  # one layer's cache: a pytree of the backend's own, with pages along the first axis of each array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ragged:
    """How a flat axis of tokens divides into sequences, and where each keeps its keys and values.

    Sequence `s` brings the tokens `starts[s]:starts[s + 1]`, which are the last of its `lengths[s]`. Its position `p`
    lives in page `page_table[s, p // page_size]`. A sequence that brings no tokens is ignored.
    """

    starts: Int[Array, " sequences+1"]
    lengths: Int[Array, " sequences"]
    page_table: Int[Array, "sequences width"]

    def places(self, tokens: int, num_pages: int, page_size: int) -> "Places":
        token = jnp.arange(tokens, dtype=jnp.int32)
        sequence, _ = located(self.starts, tokens)
        position = self.lengths[sequence] - (self.starts[sequence + 1] - token)
        page = self.page_table.at[sequence, position // page_size].get(mode="fill", fill_value=-1)
        housed = (token < self.starts[-1]) & (position >= 0) & (page >= 0) & (page < num_pages)
        return Places(sequence, position, jnp.where(housed, page, num_pages), position % page_size, housed)


class Places(NamedTuple):
    """Where each token of a batch stands, and where its key and value go."""

    sequence: Int[Array, " tokens"]
    position: Int[Array, " tokens"]
    page: Int[Array, " tokens"]  # one past the pool, if it is not housed
    slot: Int[Array, " tokens"]
    housed: Bool[Array, " tokens"]  # false for padding, and for a token that the table gives no page


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Filters:
    """Each row's settings, in the order in which they apply. Tokens that tie at a threshold all stay."""

    temperature: Float[Array, " rows"]  # 0 is greedy, and then the lowest id wins a tie
    top_k: Int[Array, " rows"]  # 0 is off
    top_p: Float[Array, " rows"]  # of the mass that top-k left
    min_p: Float[Array, " rows"]  # of the most likely token's probability
    floor: Float[Array, " rows"]  # a probability, among what top-k left. The most likely token stays all the same.
    typical_p: Float[
        Array, " rows"
    ]  # of the mass that is left, taken from the tokens whose surprise is nearest its mean


class Needs(NamedTuple):
    """What a model asks of the kernels on each device."""

    dtype: str
    heads: int
    kv_heads: int
    head_dim: int
    experts: bool = False
    matrices: tuple[tuple[int, int], ...] = ()  # each shape once, as (outputs, inputs)
    imported: bool = False  # some may be in the formats that are only imported
    sinks: bool = False
    latent: int = 0  # if attention has one, its width. `head_dim` is then that of the rotated key beside it.
    other_heads: tuple[tuple[int, int, int], ...] = ()  # the `heads`, `kv_heads` and `head_dim` of layers that differ
    delta_rules: tuple[DeltaShape, ...] = ()  # each shape once

    @property
    def by_heads(self) -> list["Needs"]:
        """The needs of each kind of attention layer, as if the model had no other."""
        sizes = (self.heads, self.kv_heads, self.head_dim), *self.other_heads
        return [self._replace(heads=a, kv_heads=b, head_dim=c, other_heads=()) for a, b, c in sizes]


class Scores(NamedTuple):
    """How attention scores a key. These are constants of the model."""

    scale: float
    window: int | None = None  # a token sees this many positions, its own included
    cap: float | None = None  # a scaled score `s` becomes `cap * tanh(s / cap)`
    latent: int | None = None  # all heads share one key, whose first so many features are also their value

    @property
    def sides(self) -> int:
        """How many things a slot holds for each key head: a key and a value, or with a `latent` only the key."""
        return 1 if self.latent else 2


class Routing(NamedTuple):
    """How a router's logits choose experts. These are constants of the model."""

    used: int  # experts for each token
    normalised: bool = False  # their shares are scaled to add up to 1
    sigmoid: bool = False  # an expert's score is the sigmoid of its logit, not its part of the softmax
    groups: int = 1  # of neighbouring experts, two or more in each. A group's merit is the sum of its best two.
    groups_used: int = 1  # a token chooses among the experts of this many of the best


class Routes(NamedTuple):
    chosen: Int[Array, "rows used"]  # by merit, then by number
    shares: Float[Array, "rows used"]  # their scores; NaN if any logit in the row is not finite


class Weights(NamedTuple):
    """A matrix in one of the formats that `quantised.py` defines, or "dense", as a `Layout` packed it.

    A stack of them has one more axis in front of each array.
    """

    form: str
    arrays: tuple[Array, ...]
    outputs: int
    widths: tuple[int, ...]  # of its rows, in each array of the format
    whole_outputs: int | None = None  # of the matrix that this is a device's share of, which decides where sums are cut

    @property
    def group(self) -> int:
        """How many quantised weights share a scale."""
        return self.widths[0] * (1 if FORMATS[self.form].bits == 8 else 8) // self.widths[1]


class Layout(Protocol):
    """The order in which a backend keeps a matrix in memory. The rows that it gives back may be padded."""

    def pack(self, form: str, rows: Sequence[Array]) -> Sequence[Array]:
        """`rows` are the arrays of the format, each with a row for every output."""

    def unpack(self, weights: Weights) -> Sequence[Array]: ...

    def take(self, weights: Weights, outputs: Int[Array, " count"]) -> Sequence[Array]:
        """Those rows of `unpack`, without reading the others."""


class Logprobs(NamedTuple):
    chosen: Float[Array, " rows"]  # NaN if any logit in the row is not finite
    top_tokens: Int[Array, "rows capacity"]  # most likely first, then by id
    top_logprobs: Float[Array, "rows capacity"]


class Maths(Protocol):
    """Float32 arithmetic that is too small for a kernel of its own, and that XLA may not do alike in every version."""

    def multiply(self, x: Float[Array, "rows width"], factors: Float[Array, " rows"]) -> Array:
        """A product that is rounded before any sum that follows."""

    def divide(self, x: Float[Array, "rows width"], divisors: Float[Array, " rows"]) -> Array: ...

    def apply(self, function: Literal["exp", "cos", "sin"], x: Float[Array, "rows width"]) -> Array:
        """The function of each value. "exp" takes none above zero."""

    def dot(self, a: Float[Array, "rows depth"], b: Float[Array, "columns depth"]) -> Float[Array, "rows columns"]:
        """`a @ b.T`. It need not be row-invariant."""


class Kernels(Protocol):
    """A backend. It is hashable, and models hold it as static data."""

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str:
        """Names the code that runs, for records."""

    @property
    def definition(self) -> str | None:
        """Names the written definition that they compute. None if their bits are up to a chip and its compiler."""

    @property
    def maths(self) -> Maths: ...

    @property
    def invariant(self) -> bool:
        """False if the user has given up row invariance for speed."""

    @property
    def tunable(self) -> bool:
        """True if XLA's autotuner, which may choose otherwise in each process, would change their bits."""

    @property
    def layout(self) -> Layout: ...

    def matmul(
        self,
        x: Float[Array, "rows depth"],
        weights: Weights,
        live: Count,
        residual: Float[Array, "rows columns"] | None = None,
    ) -> Float[Array, "rows columns"]:
        """`x @ weights + residual`, without ever building the dequantised matrix.

        A CPU may round `x`: to bfloat16 for such weights, to 16 bits with a scale for each row for 8-bit codes and NF4,
        and to 8 bits in blocks of 32 for int4, q4_1 and MXFP4. It may hold NF4's levels to 11 bits. An accelerator
        rounds `x` to a dense matrix's type, and both sides to bfloat16 for a quantised one.
        """

    def grouped_matmul(
        self, x: Float[Array, "rows depth"], stack: Weights, segments: Segments
    ) -> Float[Array, "rows columns"]:
        """Each row times its own matrix of the stack. The others are not read.

        Zeros at the end of a dense matrix's depth change no bit, up to a depth of 768.
        """

    def rms_norm(
        self, x: Float[Array, "rows width"], weight: Array, epsilon: float, live: Count, centred: bool = False
    ) -> Float[Array, "rows width"]:
        """A `centred` one takes off the mean first, as a layer norm does."""

    def rotate(
        self,
        x: Float[Array, "rows heads head_dim"],
        cos: Float[Array, "rows half"],
        sin: Float[Array, "rows half"],
        rotated: int,
        live: Count,
    ) -> Float[Array, "rows heads head_dim"]:
        """Rotates the two halves of each of the first `rotated` heads, and leaves the other heads alone."""

    def activate(self, x: Float[Array, "rows width"], kind: Activation, live: Count) -> Float[Array, "rows after"]:
        """With a gate, that is the function of the first half, times the second half."""

    def soft_cap(self, x: Float[Array, "rows width"], cap: float, live: Count) -> Float[Array, "rows width"]:
        """`cap * tanh(x / cap)`."""

    def route(
        self, logits: Float[Array, "rows experts"], bias: Float[Array, " experts"] | None, routing: Routing, live: Count
    ) -> Routes:
        """Each token's experts. An expert's merit is its score plus its `bias`, which has no part in its share."""

    def to_pages(self, slots: Shaped[Array, "pages page_size sides kv_heads width"]) -> Pages:
        """Keys and values, as `slots.store` gives them, in the backend's own order within each page."""

    def from_pages(self, pages: Pages, head_dim: int) -> Shaped[Array, "pages page_size sides kv_heads width"]: ...

    def attention(
        self,
        qkv: Float[Array, "tokens heads+sides*kv_heads head_dim"],
        pages: Pages,
        ragged: Ragged,
        scores: Scores,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads value_dim"], Pages]:
        """Writes all the new keys and values into `pages`, then attends causally over what the pages hold.

        A head's sink is the score, neither scaled nor capped, of one more key that every token sees, with a value of 0.
        Pages that hold a latent cannot be int8.

        A token that has no page gets an error, or NaN. An accelerator rounds both sides of each product to the cache's
        type, or to bfloat16 for int8.
        """

    def to_history(self, slots: Int8[Array, "pages page_size 2 kv_heads width+2"], bits: int) -> Pages:
        """Codes and scales, as `packed.store` gives them, in so many bits a code and in the backend's own order."""

    def from_history(self, history: Pages, bits: int, width: int) -> Int8[Array, "pages page_size 2 kv_heads _"]: ...

    def packed_attention(
        self,
        qkv: Float[Array, "tokens heads+2*kv_heads width"],
        pages: Packed,
        ragged: Ragged,
        recent_table: Int[Array, "sequences places"],
        balance: Balance,
        scores: Scores,
        sinks: Float[Array, " heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads width"], Packed]:
        """`attention` over an int4 or int3 cache, as `packed.py` defines it. `ragged` has the history's page table.

        It turns `qkv`, writes every new key and value to both kinds of page, attends, and turns the result back. Of
        `recent_table`, it reads only the first place and those in the blocks of the new tokens. Heads are a multiple of
        `packed.WIDTH` wide, and there is no latent.

        For the history, a CPU rounds each query and each span's weights to bytes, and an accelerator rounds both sides
        of each product to the model's dtype.
        """

    def recur(
        self, rule: Rule, x: Float[Array, "tokens width"], pages: StatePages, trail: Trail
    ) -> tuple[Float[Array, "tokens outputs"], StatePages]:
        """Takes each sequence's state through its new tokens, and writes their inputs and any snapshots to `pages`."""

    def draw(
        self, logits: Float[Array, "rows vocabulary"], keys: UInt32[Array, "rows 2"], filters: Filters, live: Count
    ) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
        """A token by Gumbel-max, and its logprob after the filters. `noise.gumbel` defines the noise."""

    def temper(self, logits: Float[Array, "rows vocabulary"], temperature: Float[Array, " rows"]) -> Array:
        """The logits less their greatest, over the temperature, rounded as `draw` rounds them.

        So their `logprobs` are those of a `draw` with no other filter.
        """

    def logprobs(
        self,
        logits: Float[Array, "rows vocabulary"],
        tokens: Int[Array, " rows"],
        wanted: Int[Array, " rows"],
        capacity: int,
        live: Count,
    ) -> Logprobs:
        """The logprob of each row's token, and of its `wanted` most likely ones."""
