"""A weight matrix. Model code does not know its format."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from samesay.errors import InputError
from samesay.kernels import quantised
from samesay.kernels.interface import Count, Kernels, Layout, Weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """Its `form` and `arrays` are one of these, each array with a row for every output:

    - "dense": float32, bfloat16 or float16 values.
    - "int8": values, and a bfloat16 scale for every 64.
    - "int4": codes, then a float16 scale and a uint8 zero point for every group (32, or a multiple of it).
    - "nf4": codes, and a bfloat16 scale for every 64.

    That is how it is made and stored. To multiply, it is `laid_out` in the order that the kernels read.
    """

    arrays: tuple[Array, ...]
    order: Int[Array, " inputs"] | None  # the input that each stored column stands for, if they are not in order
    form: str = dataclasses.field(metadata={"static": True})
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})  # (outputs, inputs), as in a checkpoint
    widths: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # of the rows of each array
    layout: Layout | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def from_rows(cls, form: str, rows: Sequence[Array], inputs: int, order: Array | None = None) -> Self:
        return cls(tuple(rows), order, form, (len(rows[0]), inputs), tuple(array.shape[1] for array in rows))

    def to_rows(self) -> list[Array]:
        """The arrays without any layout: what `from_rows` takes, and what is stored on disk."""
        rows = self.arrays if self.layout is None else self.layout.unpack(self._weights)
        return [array[: self.shape[0], :width] for array, width in zip(rows, self.widths, strict=True)]

    def laid_out(self, layout: Layout | None) -> Self:
        """For the kernels that have this `layout`; or for none, in plain rows."""
        rows = self.to_rows()
        arrays = rows if layout is None else layout.pack(self.form, rows)
        return dataclasses.replace(self, arrays=tuple(arrays), layout=layout)

    def mapped(self, function: Callable[["Matrix"], "Matrix"]) -> "Matrix":
        """Applies `function` to what each device holds of the matrix: here, to all of it."""
        return function(self)

    def multiply(
        self,
        kernels: Kernels,
        x: Float[Array, "rows inputs"],
        live: Count,
        residual: Float[Array, "rows outputs"] | None = None,
    ) -> Float[Array, "rows outputs"]:
        """`x @ matrix.T + residual`."""
        if self.layout != kernels.layout:
            raise InputError(f"the matrix is not laid out for the {kernels.name} kernels; use laid_out(kernels.layout)")
        return kernels.matmul(x if self.order is None else x[:, self.order], self._weights, live, residual)

    def take(self, outputs: Int[Array, " count"]) -> Float[Array, "count inputs"]:
        """`matrix[outputs]` in float32: an embedding lookup. A row that does not exist is NaN."""
        taken = [x[outputs] for x in self.arrays] if self.layout is None else self.layout.take(self._weights, outputs)
        trimmed = (array[:, :width] for array, width in zip(taken, self.widths, strict=True))
        rows = quantised.WIDEN[self.form](*trimmed)[:, : self.shape[1]]
        rows = jnp.where(((outputs >= 0) & (outputs < self.shape[0]))[:, None], rows, jnp.nan)
        return rows if self.order is None else rows[:, self.order.argsort()]

    def beside_outputs(self, vector: Float[Array, " outputs"]) -> Array:
        """A vector such as a bias, lined up with what `multiply` gives on this device."""
        return vector

    @property
    def group(self) -> int:
        return self._weights.group

    @property
    def _weights(self) -> Weights:
        return Weights(self.form, self.arrays, self.shape[0], self.widths)
