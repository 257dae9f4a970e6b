"""Causal self-attention over the paged cache."""

from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from samesay import decimals
from samesay.cache.spec import Spec
from samesay.kernels.interface import Pages, Scores
from samesay.kernels.padding import pad_axis
from samesay.model.config import Config
from samesay.model.layers.linear import Linear
from samesay.model.layers.norm import Norm
from samesay.model.layers.slots import Slot, Split
from samesay.model.layers.step import Step
from samesay.model.parallel.division import Units

Heads = Float[Array, "tokens heads+2*kv_heads head_dim"]


class Attention(nnx.Module):
    """Self-attention. The config says how a `layer` scores its keys, how far back it sees and how it rotates them.

    `qkv` gives the queries, keys and values side by side. `norms` are for each head of the first two. `sinks`
    names a tensor with a logit for each head, which joins the denominator of its softmax.
    """

    QKV, OUT = Split("outputs", ("queries", "keys", "keys")), Split("inputs", ("queries",))

    def __init__(
        self,
        config: Config,
        layer: int,
        qkv: Linear,
        out: Linear,
        norms: tuple[Norm, Norm] | None = None,
        *,
        sinks: str | None = None,
    ) -> None:
        window = config.windows[layer] if config.windows else None
        self.head_dim = config.head_dim
        self.scores = Scores(config.query_scale or decimals.power(config.head_dim, -0.5), window, config.attention_cap)
        rotates = config.rope is not None and layer not in config.unrotated_layers
        self.rope = int(window is not None and config.local_rope is not None) if rotates else None
        self.still = config.ropes[self.rope].still if self.rope is not None else 0
        self.qkv, self.out = qkv, out
        self.query_norm = norms[0] if norms else None
        self.key_norm = norms[1] if norms else None
        self.sinks = nnx.Param(Slot({sinks: (config.heads,)})) if sinks else None

    @classmethod
    def named(
        cls,
        config: Config,
        layer: int,
        name: str,
        *,
        qkv_bias: bool = False,
        head_norm: Callable[[str, int], Norm] | None = None,
        sinks: bool = False,
    ) -> Self:
        """Attention from q_proj, k_proj, v_proj and o_proj; with a `head_norm`, q_norm and k_norm; and any sinks."""
        queries, keys, bias = config.heads * config.head_dim, config.kv_heads * config.head_dim, config.attention_bias
        widths = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        qkv = Linear(config.hidden, widths, cls.QKV, bias=bias or qkv_bias)
        out = Linear(queries, {f"{name}.o_proj": config.hidden}, cls.OUT, bias=bias)
        norms = None
        if head_norm is not None:
            norms = head_norm(f"{name}.q_norm", config.head_dim), head_norm(f"{name}.k_norm", config.head_dim)
        return cls(config, layer, qkv, out, norms, sinks=f"{name}.sinks" if sinks else None)

    @property
    def spec(self) -> Spec:
        return Spec(self.scores.window)

    def __call__(self, x: Array, pages: Pages, step: Step, residual: Array | None = None) -> tuple[Array, Pages]:
        attended, pages = self.attend(self.rotate(self.project(x, step), step), pages, step)
        return self.out(attended.reshape(len(x), -1), step, residual), pages

    def attend(self, qkv: Heads, pages: Pages, step: Step) -> tuple[Array, Pages]:
        """`step.attend`, with this device's share of any sinks."""
        if self.sinks is None:
            return step.attend(qkv, pages, self.scores)
        shares = Units(step.devices, qkv.shape[1] - 2 * step.kv_heads)
        sinks = step.own(pad_axis(self.sinks[...], 0, shares.number * shares.width), shares)
        return step.attend(qkv, pages, self.scores, sinks)

    def project(self, x: Float[Array, "tokens hidden"], step: Step) -> Heads:
        """This device's queries, keys and values, before they are rotated."""
        qkv = self.qkv(x, step).reshape(len(x), -1, self.head_dim)
        return self.normed(qkv, qkv.shape[1] - 2 * step.kv_heads, step.kv_heads, step)

    def normed(self, qkv: Array, queries: int, keys: int, step: Step) -> Array:
        """`qkv` with any norms applied to so many queries and keys along its second axis."""
        if self.query_norm is None or self.key_norm is None:
            return qkv
        q, k, v = jnp.split(qkv, [queries, queries + keys], axis=1)
        parts = self.query_norm(q, step), self.key_norm(k, step), v
        return jnp.concatenate([part.astype(jnp.float32) for part in parts], axis=1)

    def rotate(self, qkv: Heads, step: Step) -> Heads:
        if self.rope is None:
            return qkv
        rotated = qkv.shape[1] - step.kv_heads
        if self.still:  # the kernel pairs a head's halves. Scores are the same in any order that both sides share.
            half = self.head_dim // 2 - self.still
            low, high, *still = jnp.split(qkv[:, :rotated], [half, 2 * half, 2 * half + self.still], axis=2)
            qkv = jnp.concatenate([jnp.concatenate([low, still[0], high, still[1]], axis=2), qkv[:, rotated:]], axis=1)
        return step.kernels.rotate(qkv, *step.angles[self.rope], rotated, step.live)
