"""What every draft head has in common."""

import dataclasses

from jaxtyping import Array, Float

from samesay.cache import Batch
from samesay.model.causal import CausalLM
from samesay.model.layers import Step


class Head(CausalLM):
    """A model whose position `p` reads the target's features at `p`, and the token at `p + 1`.

    A batch brings them as its `features`. Past the tokens that the target has seen, they are the head's own.
    """

    taps: tuple[int, ...]  # the target's hidden states that it reads, numbered as in transformers

    def features(self, tapped: Float[Array, "tokens taps*width"], step: Step) -> Float[Array, "tokens hidden"]:
        """A token's features, from those hidden states side by side."""
        return tapped

    def carried(self, x: Float[Array, "rows hidden"], step: Step) -> Float[Array, "rows hidden"]:
        """What stands in for the next features, from its block's output."""
        return self.norm(x, step)

    def step_of(self, batch: Batch) -> Step:
        return dataclasses.replace(super().step_of(batch), layer_input=batch.features)
