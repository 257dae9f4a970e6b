"""The usual transformer block."""

from typing import Any

from flax import nnx
from jaxtyping import Array

from samesay.kernels.interface import Pages
from samesay.model.layers.norm import Norm
from samesay.model.layers.step import Step


class Block(nnx.Module):
    """Attention and then an MLP, each after a norm, and each added to its input.

    Any modules that are called as `Attention` and `MLP` are can take their places.
    """

    def __init__(self, attention_norm: Norm, attention: Any, mlp_norm: Norm, mlp: Any) -> None:
        self.attention_norm, self.attention, self.mlp_norm, self.mlp = attention_norm, attention, mlp_norm, mlp

    def __call__(self, x: Array, pages: Pages, step: Step) -> tuple[Array, Pages]:
        x, pages = self.attention(self.attention_norm(x, step), pages, step, residual=x)
        return self.mlp(self.mlp_norm(x, step), step, residual=x), pages
