"""Linear attention by the gated delta rule, as Qwen3-Next and Qwen3.5 have it."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from samesay.cache.spec import Spec
from samesay.kernels.interface import Pages
from samesay.kernels.recurrence import DeltaRule, DeltaShape
from samesay.model.config import Config
from samesay.model.layers.linear import Linear
from samesay.model.layers.norm import Norm
from samesay.model.layers.pages import States
from samesay.model.layers.slots import Slot, Split
from samesay.model.layers.step import Step
from samesay.model.parallel.division import Units


class DeltaSizes(NamedTuple):
    """The sizes of a `GatedDelta`. A mesh shares out the key heads, each with the value heads that use it."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def heads(self) -> Units:
        return Units(self.key_heads, self.value_heads // self.key_heads)

    @property
    def channels(self) -> tuple[Units, Units, Units]:
        """The queries, the keys and the values."""
        keys = Units(self.key_heads, self.key_dim)
        return keys, keys, Units(self.key_heads, self.heads.width * self.value_dim)

    def own(self, devices: int) -> DeltaShape:
        """The sizes on each of so many devices."""
        heads = self.heads.cut(devices).each
        return DeltaShape(heads // self.heads.width, heads, self.key_dim, self.value_dim, self.taps)


class GatedDelta(nnx.Module):
    """A block's linear attention. With `by_head`, the projections give each key head's parts in turn."""

    def __init__(self, config: Config, sizes: DeltaSizes, name: str, *, by_head: bool = False) -> None:
        self.sizes, self.by_head = sizes, by_head
        hidden, heads, values = config.hidden, sizes.value_heads, sizes.channels[2]
        each, wide = sum(axis.width for axis in sizes.channels), heads * sizes.value_dim
        if by_head:
            both = Units(sizes.key_heads, each + values.width)
            self.mixed = Linear(hidden, {f"{name}.in_proj_qkvz": both.number * both.width}, Split("outputs", (both,)))
            self.logits = Linear(hidden, {f"{name}.in_proj_ba": 2 * heads}, Split("whole"))
        else:
            widths = {f"{name}.in_proj_qkv": sizes.key_heads * each, f"{name}.in_proj_z": wide}
            self.mixed = Linear(hidden, widths, Split("outputs", (*sizes.channels, values)))
            self.logits = Linear(hidden, {f"{name}.in_proj_b": heads, f"{name}.in_proj_a": heads}, Split("whole"))
        self.taps = nnx.Param(Slot({f"{name}.conv1d.weight": (sizes.key_heads * each, 1, sizes.taps)}))
        self.decay_log = nnx.Param(Slot({f"{name}.A_log": (heads,)}))
        self.decay_bias = nnx.Param(Slot({f"{name}.dt_bias": (heads,)}))
        self.norm = Norm(f"{name}.norm", sizes.value_dim, config.norm_epsilon)
        self.out = Linear(wide, {f"{name}.out_proj": hidden}, Split("inputs", (values,)))

    @property
    def spec(self) -> Spec:
        sizes = self.sizes
        channels = Units(sizes.key_heads, sum(axis.width for axis in sizes.channels))
        state = (sizes.heads, sizes.key_dim, sizes.value_dim), (sizes.taps - 1, channels)
        return States(state, channels._replace(width=channels.width + 2 * sizes.heads.width)).spec

    def __call__(self, x: Array, pages: Pages, step: Step, residual: Array | None = None) -> tuple[Array, Pages]:
        sizes, rows = self.sizes, len(x)
        (key_heads, own, *_), mixed, logits = sizes.own(step.devices), self.mixed(x, step), self.logits(x, step)
        if self.by_head:
            mixed = _by_part(mixed, key_heads, [axis.width for axis in (*sizes.channels, sizes.channels[2])])
            logits = _by_part(logits, sizes.key_heads, [sizes.heads.width] * 2)
        qkv, gate = jnp.split(mixed, [mixed.shape[1] - own * sizes.value_dim], axis=1)
        log, bias = (step.own(vector[...], sizes.heads) for vector in (self.decay_log, self.decay_bias))
        rule = DeltaRule(step.own(self.taps[...][:, 0].T, *sizes.channels), log, bias, key_heads, sizes.key_dim)
        inputs = jnp.concatenate([qkv, step.own(logits, sizes.heads, sizes.heads)], axis=1)
        y, pages = step.recur(rule, inputs, pages)
        normed = self.norm(y.reshape(rows, own, -1), step).reshape(rows, -1).astype(jnp.float32)
        gated = step.kernels.activate(jnp.concatenate([gate, normed], axis=1), "swiglu", step.live)
        return self.out(gated, step, residual), pages


def _by_part(x: Array, heads: int, widths: list[int]) -> Array:
    """Rows that have each head's parts in turn, as rows that have each part's heads in turn."""
    parts = jnp.split(x.reshape(len(x), heads, -1), [sum(widths[:i]) for i in range(1, len(widths))], axis=2)
    return jnp.concatenate([part.reshape(len(x), -1) for part in parts], axis=1)
