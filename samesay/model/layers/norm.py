"""RMS and layer norms."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from samesay.model.layers.slots import Slot
from samesay.model.layers.step import Step


class Norm(nnx.Module):
    """An RMS norm over the last axis; or if `centred`, a layer norm with a bias.

    `offset` is added to the checkpoint's weights, for those that are stored as their difference from 1.
    """

    def __init__(self, name: str, width: int, epsilon: float, *, centred: bool = False, offset: float = 0) -> None:
        self.epsilon = epsilon
        self.weight = nnx.Param(Slot({f"{name}.weight": (width,)}, offset=offset))
        self.bias = nnx.Param(Slot({f"{name}.bias": (width,)})) if centred else None

    def __call__(self, x: Array, step: Step) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        live = step.live if x.ndim == 2 else step.live * (len(rows) // len(x))
        normed = step.kernels.rms_norm(rows, self.weight[...], self.epsilon, live, self.bias is not None)
        return (normed if self.bias is None else normed.astype(jnp.float32) + self.bias[...][None]).reshape(x.shape)
