"""Reading a model's activations."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from samesay.model.causal import CausalLM, check_model
from samesay.model.whole.layout import Layout
from samesay.model.whole.passes import Pass, Passed, Patches, Site

Stream = Float[Array, "rows width hidden"]


class Activations(NamedTuple):
    """A model's activations by layer, in float32, with 0 for padding.

    Attributes:
        residual: As transformers' `hidden_states`: the input of each block, and then the output of the final norm.
        attention: What each block's attention adds to the stream. None for a block that has not the usual two branches.
        mlp: What its MLP or its experts add.
    """

    residual: tuple[Stream, ...]
    attention: tuple[Stream | None, ...]
    mlp: tuple[Stream | None, ...]


def activations(
    model: CausalLM,
    tokens: Int[Array, "rows width"],
    *,
    lengths: Int[Array, " rows"] | None = None,
    mask: Bool[Array, "rows width"] | None = None,
    patch: Patches | None = None,
    kv_quant: str | None = None,
) -> Activations:
    """The activations of every layer. Under `jit`, only those that are used cost anything.

    `patch` maps a field of the result and a layer to a pure function of that array, whose result takes its place, as in
    `{("mlp", 3): lambda x: x.at[:, -1].set(0)}`. The other arguments are as for `score`.
    """
    check_model(model)
    layout, layers = Layout.of(model.config, tokens, lengths, mask, None, None), range(model.config.layers)

    def head(passed: Passed, layout: Layout) -> Activations:
        seen = {place: layout.shown(x.astype(jnp.float32)) for place, x in passed.seen.items()}

        def of_blocks(site: Site) -> tuple[Array | None, ...]:
            return tuple(seen.get((site, layer)) for layer in layers)

        residual = tuple(seen["residual", layer] for layer in (*layers, len(layers)))
        return Activations(residual, of_blocks("attention"), of_blocks("mlp"))

    return Pass.of(model, layout, kv_quant, None, None, patch).run(model, head, watched=True)


def logit_lens(
    model: CausalLM, tokens: Int[Array, " width"], length: Array, patch: Patches, kv_quant: str | None
) -> Float[Array, "layers+1 vocabulary"]:
    """The logits after a sequence if the model stopped at the input of each block, and then its real ones."""
    layout = Layout.of(model.config, tokens[None], None, None, None, None)

    def head(passed: Passed, _: Layout) -> Array:
        streams = [*(passed.seen["residual", layer] for layer in range(model.config.layers)), passed.x]
        last = jnp.stack([x[length - 1] for x in streams])
        return passed.model.logits(last, dataclasses.replace(passed.step, live=jnp.int32(len(last))))

    return Pass.of(model, layout, kv_quant, None, None, patch).run(model, head)
