"""The layout of the matrix that makes each head's keys and values from a latent."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from samesay.kernels.interface import Layout, Weights
from samesay.quant.matrix import Matrix


@dataclasses.dataclass(frozen=True)
class ByHead:
    """Implements `interface.Layout`, for a dense matrix whose rows are each head's `keys` and then its `values`.

    It is kept as two stacks in the kernels' own layout, with a matrix for each head. The first is transposed, so that
    it takes a query to the latent. No quantised format has scales that run that way.
    """

    inner: Layout
    keys: int
    values: int

    def pack(self, form: str, rows: Sequence[Array]) -> list[Array]:
        [matrix] = rows
        keys, values = jnp.split(matrix.reshape(-1, self.keys + self.values, matrix.shape[1]), [self.keys], axis=1)
        return [stack_of(half, self.inner).arrays[0] for half in (keys.swapaxes(1, 2), values)]

    def unpack(self, weights: Weights) -> list[Array]:
        [inputs] = weights.widths
        [keys], [values] = (stack.to_rows() for stack in self.stacks(weights.arrays, inputs))
        halves = keys.reshape(-1, inputs, self.keys).swapaxes(1, 2), values.reshape(-1, self.values, inputs)
        return [jnp.concatenate(halves, axis=1).reshape(-1, inputs)]

    def take(self, weights: Weights, outputs: Array) -> list[Array]:
        return [rows[outputs] for rows in self.unpack(weights)]

    def stacks(self, arrays: Sequence[Array], inputs: int) -> list[Matrix]:
        """The two stacks, from what `pack` made of a matrix with so many inputs."""
        return [
            Matrix((array,), None, "dense", (len(array) * outputs, depth), (depth,), self.inner, len(array))
            for array, (outputs, depth) in zip(arrays, [(inputs, self.keys), (self.values, inputs)], strict=True)
        ]


def stack_of(matrices: Array, layout: Layout) -> Matrix:
    """A dense stack, laid out, from `[stack, outputs, inputs]`."""
    count, _, inputs = matrices.shape
    plain = Matrix.from_rows("dense", [matrices.reshape(-1, inputs)], inputs)
    return dataclasses.replace(plain, stack=count).laid_out(layout)
