"""The GPU's int4 and int3 caches: their layout, the kernel that writes to them, and how their codes are widened."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jaxtyping import Array, Float, Int32

from samesay.kernels import packed, slots, softmax
from samesay.kernels.gpu.launch import across, down, interleaved, launch, pairs
from samesay.kernels.interface import Places
from samesay.kernels.padding import power_of_two
from samesay.kernels.pallas import words


class History(NamedTuple):
    """A head's key and value lie together, in planes that are each one load."""

    words: Int32[Array, "pages page_size kv_heads bits width/16"]
    scales: Int32[Array, "pages page_size kv_heads"]  # the key's and the value's, in one word


def to_history(stored: Array, bits: int) -> History:
    codes, scales = slots.split(stored)
    assert scales is not None
    return History(packed.heads_to_words(codes, bits), words.of_scales(scales))


def from_history(history: History, bits: int, width: int) -> Array:
    return slots.join(packed.heads_from_words(history.words).astype(jnp.int8), words.scales_in(history.scales))


def write(
    qkv: Array, balance: Array, history: History, places: Places, recent: Array, others: Places, interpret: bool
) -> tuple[Float[Array, "tokens heads width"], History, Array]:
    """Turns `qkv`, and writes each key and value to both pools in place. It gives the turned queries and the pools.

    XLA would take a launch for each stage of the Hadamard product, and several to round.
    """
    (tokens, all_heads, width), kv_heads = qkv.shape, balance.shape[1]
    queries = jax.ShapeDtypeStruct((tokens, all_heads - 2 * kv_heads, width), jnp.float32)
    pools = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (history, recent))
    call = launch(
        _write,
        (*pools, queries),
        (tokens, kv_heads),
        name="write_packed",
        interpret=interpret,
        warps=1 if width <= 128 else 4,
        aliases={0: 0, 1: 1, 2: 2},
    )
    history, recent, turned = call(history, recent, qkv, balance, (places.page, others.page, places.slot))
    return turned, history, recent


def _write(
    _history: Any, _recent: Any, qkv: Any, balance: Any, where: Any, history: Any, recent: Any, queries: Any
) -> None:
    """A program takes one token's heads that share a key head. It is `packed.turned`, and then `packed.rounded`."""
    token, head, (kv_heads, width) = pl.program_id(0), pl.program_id(1), balance.shape[1:]
    (page, recent_page, slot), heads, bits = (ref[token] for ref in where), queries.shape[1], history.words.shape[3]
    channel, group, side = across(power_of_two(width)), heads // kv_heads, down(2)

    def load(array: Any, first: Array | int, second: Array, used: Array | bool = True) -> Array:
        mask = jnp.broadcast_to(used & (channel < width), (second.size, channel.size))
        return plt.load(array.at[first, second, channel], mask=mask, other=0)

    @pl.when((page < history.words.shape[0]) & (recent_page < recent.shape[0]))
    def _() -> None:
        centre, factors, inverses = (load(balance, row, head) for row in range(3))
        member = down(power_of_two(group))
        own = packed.unfused(load(qkv, token, head * group + member, member < group) * inverses)
        target, mask = queries.at[token, head * group + member, channel], (member < group) & (channel < width)
        plt.store(target, packed.hadamard(own, width), mask=mask)

        new = load(qkv, token, heads + side * kv_heads + head)
        new = packed.hadamard(jnp.where(side == 0, packed.unfused((new - centre) * factors), new), width)
        new *= 1 / packed.order(width)
        key, value = jnp.split(new, 2)
        for index, x in enumerate(softmax.finite_values(key, value, recent.dtype)):
            plt.store(recent.at[recent_page, slot, index, head, channel], x.astype(recent.dtype), mask=channel < width)

        codes, scales = packed.rounded(new, bits, width)
        of_key, of_value = jnp.split(scales[None].astype(jnp.float32), 2, axis=1)
        pair = softmax.finite_scales(of_key, of_value, bits, recent.dtype)
        low, high = (lax.bitcast_convert_type(x, jnp.int32) for x in pair)
        history.scales[page, slot, head + across(1)] = low >> 16 & 0xFFFF | high
        run = across(channel.size // 16)
        for index, plane in enumerate(packed.fewer_words(_four_words(codes), bits)):
            plt.store(history.words.at[page, slot, head, index, run], plane, mask=run < width // 16)


def _four_words(codes: Array) -> list[Array]:
    """The words of a key and a value, `[2, width]`, as `packed.four_words` gives them."""
    eights = codes.astype(jnp.int32).reshape(2, -1, 2, 8)
    both = (eights << packed.shift_of(lax.broadcasted_iota(jnp.int32, eights.shape, 3))).sum(axis=3)
    return [x.reshape(1, -1) for side in jnp.split(both, 2) for x in jnp.split(side, 2, axis=2)]


def widened(planes: list[Array], scales: Array, operand: jnp.dtype) -> list[Array]:
    """Inside a kernel: the keys and the values of a column of slots, from the planes of their words.

    No integer is converted, which is slow on a GPU: a level becomes the low bits of a bfloat16.
    """
    four, exact = packed.four_words(planes), operand if operand == jnp.bfloat16 else jnp.float32

    def one(side: int) -> Array:
        even, odd = packed.levels_in(interleaved(four[2 * side], four[2 * side + 1]), len(planes))
        twos = interleaved(interleaved(even, even >> 8), interleaved(odd, odd >> 8))
        levels = pairs(twos & 255 * words.BOTH | words.PLUS_128 * words.BOTH) - (128 + packed.BIAS)
        return (levels.astype(exact) * words.half(scales, side).astype(exact)).astype(operand)

    return [one(0), one(1)]
