"""A weight matrix. Model code does not know its format."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from samesay.errors import InputError
from samesay.kernels import quantised
from samesay.kernels.cpu.bindings import Native
from samesay.kernels.interface import Count, Kernels, Layout, Weights
from samesay.kernels.lookups import layout_for
from samesay.kernels.segments import Segments


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """A matrix whose `form` and `arrays` are one of these, each array with a row for every output:

    - "dense": float32, bfloat16 or float16 values.
    - "int8": values, and a bfloat16 scale for every 64.
    - "int4": codes, then a float16 scale and a uint8 zero point for every group (32, or a multiple of it).
    - "nf4": codes, and a bfloat16 scale for every 64.
    - "q8_0": values, and a float16 scale for every 32, as GGUF has them. This and the rest are only imported.
    - "q4_1": codes, then a float16 scale and a float16 minimum for every 32, as GGUF has them.
    - "nf4_f32": codes, and a float32 scale for every 64, as bitsandbytes has them.
    - "mxfp4": E2M1 codes, and a power of two for every 32, as its exponent in a uint8.

    That is how it is made and stored. To multiply, it is `laid_out` in the order that the kernels read.

    A `stack` is that many matrices of one shape, such as a layer's experts, with their rows end to end. Laid out, its
    arrays have an axis in front for them. They share one `order`, or have a row of it each.
    """

    arrays: tuple[Array, ...]
    order: Int[Array, "*stack inputs"] | None  # the input that each stored column stands for, if they are not in order
    form: str = dataclasses.field(metadata={"static": True})
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})  # (outputs, inputs), as in a checkpoint
    widths: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # of the rows of each array
    layout: Layout | None = dataclasses.field(default=None, metadata={"static": True})
    stack: int | None = dataclasses.field(default=None, metadata={"static": True})
    whole_outputs: int | None = dataclasses.field(default=None, metadata={"static": True})  # as for `Weights`

    @classmethod
    def from_rows(cls, form: str, rows: Sequence[Array], inputs: int, order: Array | None = None) -> Self:
        return cls(tuple(rows), order, form, (len(rows[0]), inputs), tuple(array.shape[1] for array in rows))

    def to_rows(self) -> list[Array]:
        """The arrays without any layout: what `from_rows` takes, and what is stored on disk."""
        if (layout := self.layout) is None:
            return list(self.arrays)

        def unpacked(arrays: tuple[Array, ...]) -> list[Array]:
            rows = layout.unpack(weights := self._weights._replace(arrays=arrays))
            return [array[: weights.outputs, :width] for array, width in zip(rows, self.widths, strict=True)]

        if self.stack is None:
            return unpacked(self._weights.arrays)
        return [array.reshape(self.shape[0], -1) for array in jax.vmap(unpacked)(self._weights.arrays)]

    def laid_out(self, layout: Layout | None) -> Self:
        """The matrix for kernels that have this `layout`; or for none, in plain rows."""
        arrays: Sequence[Array] = self.to_rows()
        if layout is not None and self.stack is None:
            arrays = layout.pack(self.form, arrays)
        elif layout is not None:
            apart = [array.reshape(self.stack, -1, array.shape[1]) for array in arrays]
            arrays = jax.vmap(lambda rows: layout.pack(self.form, rows))(apart)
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
        return kernels.matmul(self._inputs(kernels, x), self._weights, live, residual)

    def multiply_by(self, kernels: Kernels, x: Float[Array, "rows inputs"], segments: Segments) -> Array:
        """Each row by its own matrix of the stack. On a mesh the result is only this device's part: see `joined`."""
        return kernels.grouped_matmul(self._inputs(kernels, x, segments), self._weights, segments)

    def added_by(self, kernels: Kernels, x: Array, segments: Segments, onto: Array) -> Array:
        """`onto + multiply_by(...)`, but a row with no matrix keeps its bits."""
        if isinstance(kernels, Native):  # which spares a pass over every row, padding too
            return kernels.grouped_matmul(self._inputs(kernels, x, segments), self._weights, segments, onto)
        return jnp.where(segments.of_rows(len(x))[:, None] < 0, onto, onto + self.multiply_by(kernels, x, segments))

    def joined(self, parts: Array) -> Array:
        """Finishes `multiply_by`. Sums of rows may come between the two."""
        return parts

    def take(self, outputs: Int[Array, " count"]) -> Float[Array, "count inputs"]:
        """`matrix[outputs]` in float32: an embedding lookup. A row that does not exist is NaN."""
        taken = [x[outputs] for x in self.arrays] if self.layout is None else self.layout.take(self._weights, outputs)
        trimmed = (array[:, :width] for array, width in zip(taken, self.widths, strict=True))
        rows = quantised.WIDEN[self.form](*trimmed)[:, : self.shape[1]]
        rows = jnp.where(((outputs >= 0) & (outputs < self.shape[0]))[:, None], rows, jnp.nan)
        return rows if self.order is None else rows[:, self.order.argsort()]

    def beside_outputs(self, values: Float[Array, "rows outputs"]) -> Array:
        """Something such as a bias, lined up with what `multiply`, or a stack's `multiply_by`, gives on this device."""
        return values

    def all_outputs(self, y: Array) -> Float[Array, "rows outputs"]:
        """Every output, from what `multiply` gives on this device: the reverse of `beside_outputs`."""
        return y

    def whole_inputs(self, x: Array) -> Float[Array, "rows inputs"]:
        """The whole inputs, from what `multiply` takes on this device."""
        return x

    def _inputs(self, kernels: Kernels, x: Array, segments: Segments | None = None) -> Array:
        if self.layout not in (kernels.layout, layout_for("both", kernels.layout, self.form)):
            raise InputError(f"the matrix is not laid out for the {kernels.name} kernels; use laid_out(kernels.layout)")
        if self.order is None:
            return x
        if segments is None or self.order.ndim == 1:
            return x[:, self.order]
        return jnp.take_along_axis(x, self.order[jnp.maximum(segments.of_rows(len(x)), 0)], axis=1)

    @property
    def group(self) -> int:
        return self._weights.group

    @property
    def _weights(self) -> Weights:
        return Weights(self.form, self.arrays, self.shape[0] // (self.stack or 1), self.widths, self.whole_outputs)
