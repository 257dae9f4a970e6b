"""Tensor parallelism: matrices that are spread over a mesh, and running a function of the model there.

Each device runs the whole function on its own share, inside one `shard_map`, and model code does not know. An array of
a `Sharded` matrix or of the cache is the devices' own arrays end to end, each in the kernels' layout.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from samesay.errors import InputError
from samesay.kernels.interface import Count, Kernels, Layout
from samesay.kernels.quantised import GROUP
from samesay.kernels.segments import Segments
from samesay.model.parallel.division import AXIS, Cut, joined_indices
from samesay.quant import Matrix

SHARED_OUT, EVERYWHERE = PartitionSpec(AXIS), PartitionSpec()
Result = TypeVar("Result")


def check_mesh(mesh: Any) -> Mesh | None:
    if mesh is not None and (not isinstance(mesh, Mesh) or AXIS not in mesh.axis_names):
        example = f"jax.make_mesh((jax.device_count(),), ({AXIS!r},))"
        raise InputError(
            f"mesh must be a jax.sharding.Mesh with an axis {AXIS!r}, such as {example}, but is {mesh!r:.80}"
        )
    if mesh is not None and not mesh.local_devices:
        raise InputError("the mesh has none of this process's devices")
    return mesh


def first_device(mesh: Mesh | None) -> Any:
    """The first of this process's devices, within the mesh if it has any there."""
    return (mesh.local_devices if mesh is not None and mesh.local_devices else jax.local_devices())[0]


class Share(NamedTuple):
    """How a matrix is cut, and how `multiply` takes and gives its rows.

    - "outputs": takes a whole input, and gives the device's own outputs.
    - "gathered": is cut by outputs, takes a whole input and gives a whole output.
    - "between": is cut by outputs, takes the device's own inputs, gathers them, and goes on as "gathered".
    - "inputs": takes the device's own inputs, and gives the sum over the devices. That is one exchange where "between"
      has two, but it alone cuts a sum, and so only `invariant=False` uses it.
    """

    mesh: Mesh
    kind: Literal["outputs", "inputs", "gathered", "between"]
    cuts: tuple[Cut, ...]  # of the tensors that lie end to end along the axis that is cut

    @property
    def devices(self) -> int:
        return self.mesh.shape[AXIS]

    @property
    def indices(self) -> np.ndarray:
        """The indices along the cut axis that each device holds, as `[devices, each]`, with -1 for filling."""
        return joined_indices(self.cuts, self.devices)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Sharded(Matrix):
    """A matrix cut over a mesh, to multiply inside `on_mesh`. `shape` is the whole's, and `widths` each device's."""

    share: Share = dataclasses.field(metadata={"static": True})

    @classmethod
    def scatter(cls, matrix: Matrix, share: Share, *, invariant: bool) -> Self:
        """Shards a matrix of plain rows, on the host or in storage. Only this process's shares are read."""
        [outputs, inputs], each = matrix.shape, share.cuts[0].each
        group = GROUP if matrix.form == "dense" else matrix.group  # a dense one may yet be quantised
        if share.kind == "inputs" and (invariant or matrix.order is not None or each % group):
            outputs_each = outputs // (matrix.stack or 1)
            cut = Cut(outputs_each, -(-outputs_each // share.devices))
            share = Share(share.mesh, "between", (cut,) * (matrix.stack or 1))
        indices = share.indices

        def scattered(array: Any) -> Array:
            if share.kind == "inputs":
                width = each if matrix.form == "dense" else each * array.shape[1] // (inputs + -inputs % group)
                return _from_shares(
                    share, (outputs, width), array.dtype, lambda d: array[:, d * width : (d + 1) * width]
                )
            shape = indices.shape[1], array.shape[1]
            return _from_shares(share, shape, array.dtype, lambda d: _rows_or_zeros(array, indices[d]))

        arrays = tuple(scattered(np.asarray(x) if isinstance(x, jax.Array) else x) for x in matrix.arrays)
        widths = tuple(array.shape[1] for array in arrays)
        order = None if matrix.order is None else replicate(matrix.order, share.mesh)
        return cls(arrays, order, matrix.form, matrix.shape, widths, None, matrix.stack, share=share)

    def mapped(self, function: Callable[[Matrix], Matrix]) -> Self:
        def own(sharded: Self) -> tuple[Array, ...]:
            results.append(function(sharded._own))
            return results[-1].arrays

        results: list[Matrix] = []
        arrays = _shard_map(own, self.share.mesh, SHARED_OUT, self)
        result = results[-1]
        return dataclasses.replace(self, arrays=arrays, form=result.form, widths=result.widths, layout=result.layout)

    def laid_out(self, layout: Layout | None) -> Self:
        return self.mapped(lambda own: own.laid_out(layout))

    def to_rows(self) -> list[Array]:
        """The whole matrix, on every device."""
        indices, inputs = self.share.indices, self.shape[1]

        def whole(array: Array) -> Array:
            if self.share.kind != "inputs":
                values, first = np.unique(indices, return_index=True)
                return lax.all_gather(array, AXIS, tiled=True)[first[values >= 0]]
            depth = inputs if self.form == "dense" else inputs + -inputs % self.group
            return lax.all_gather(array, AXIS, axis=1, tiled=True)[:, : depth * array.shape[1] // indices.shape[1]]

        return _shard_map(lambda sharded: [*map(whole, sharded._own.to_rows())], self.share.mesh, EVERYWHERE, self)

    def multiply(self, kernels: Kernels, x: Array, live: Count, residual: Array | None = None) -> Array:
        if self.share.kind == "outputs":
            return self._own.multiply(kernels, x, live, residual)
        y = self.joined(self._own.multiply(kernels, self._own_inputs(x), live))
        return y if residual is None else y + residual

    def multiply_by(self, kernels: Kernels, x: Array, segments: Segments) -> Array:
        return self._own.multiply_by(kernels, self._own_inputs(x), segments)

    def joined(self, parts: Array) -> Array:
        if self.share.kind == "inputs":
            return lax.psum(parts, AXIS)
        return lax.all_gather(parts, AXIS, axis=1, tiled=True)[:, : self.share.cuts[0].size]

    def take(self, outputs: Array) -> Array:
        """The rows at `outputs`. One device has each and the others add zeros, so the sum's order cannot matter."""
        [cut] = self.share.cuts
        place = outputs - lax.axis_index(AXIS) * cut.each
        rows = lax.psum(jnp.where(((place >= 0) & (place < cut.each))[:, None], self._own.take(place), 0), AXIS)
        return jnp.where(((outputs >= 0) & (outputs < cut.size))[:, None], rows, jnp.nan)

    def beside_outputs(self, values: Array) -> Array:
        if self.share.kind != "outputs" and self.stack is None:
            return values
        if self.share.kind == "inputs":  # the devices' parts are yet to be added up
            return jnp.where(lax.axis_index(AXIS) == 0, values, 0)
        indices = jnp.asarray(np.split(self.share.indices, self.stack or 1, axis=1)[0])[lax.axis_index(AXIS)]
        return jnp.where(indices[None] < 0, 0, values[:, indices])

    def all_outputs(self, y: Array) -> Array:
        if self.share.kind != "outputs":
            return y
        values, first = np.unique(self.share.indices, return_index=True)
        return lax.all_gather(y, AXIS, axis=1, tiled=True)[:, first[values >= 0]]

    def whole_inputs(self, x: Array) -> Array:
        is_cut = self.share.kind in ("inputs", "between")
        return lax.all_gather(x, AXIS, axis=1, tiled=True)[:, : self.shape[1]] if is_cut else x

    def _own_inputs(self, x: Array) -> Array:
        return self.whole_inputs(x) if self.share.kind == "between" else x

    @property
    def _own(self) -> Matrix:
        each = sum(cut.each for cut in self.share.cuts)
        shape = (self.shape[0], each) if self.share.kind == "inputs" else (each, self.shape[1])
        whole = self.shape[0] // (self.stack or 1)
        return Matrix(self.arrays, self.order, self.form, shape, self.widths, self.layout, self.stack, whole)


def on_mesh(function: Callable[..., tuple[Result, Any]], model: Any, cache: Any, *others: Any) -> tuple[Result, Any]:
    """Calls `function(model, cache, *others)` on each device of the model's mesh. All must get the same first result.

    `model` may be a tuple of a model and others on its mesh.
    """
    mesh = (model[0] if isinstance(model, tuple) else model).mesh
    if mesh is None or AXIS in jax.sharding.get_abstract_mesh().manual_axes:
        return function(model, cache, *others)
    leaves, structure = jax.tree.flatten(model)

    def own(leaves: list[Array], cache: Any, others: Any) -> tuple[Result, Any]:
        return function(jax.tree.unflatten(structure, leaves), cache, *others)

    inputs, outputs = (specs_of(model), SHARED_OUT, EVERYWHERE), (EVERYWHERE, SHARED_OUT)
    return jax.shard_map(own, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)(leaves, cache, others)


def specs_of(tree: Any) -> list[PartitionSpec]:
    """The partition spec of each of a tree's leaves."""
    specs = []
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Sharded)):
        shared_out = len(node.arrays) if isinstance(node, Sharded) else 0
        specs += [SHARED_OUT] * shared_out + [EVERYWHERE] * (len(jax.tree.leaves(node)) - shared_out)
    return specs


def replicate(array: Any, mesh: Mesh) -> Array:
    host = np.asarray(array)
    return jax.make_array_from_callback(host.shape, NamedSharding(mesh, EVERYWHERE), lambda _: host, host.dtype)


def _shard_map(function: Callable[[Any], Any], mesh: Mesh, result: PartitionSpec, tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    mapped = jax.shard_map(
        lambda leaves: function(jax.tree.unflatten(structure, leaves)),
        mesh=mesh,
        in_specs=(specs_of(tree),),
        out_specs=result,
        check_vma=False,
    )
    return mapped(leaves)


def _from_shares(share: Share, shape: Sequence[int], dtype: Any, own: Callable[[int], np.ndarray]) -> Array:
    def filled(index: Any) -> np.ndarray:
        part = own((index[0].start or 0) // shape[0])
        return np.pad(part, [(0, 0), (0, shape[1] - part.shape[1])]) if part.shape[1] < shape[1] else part

    sharding = NamedSharding(share.mesh, SHARED_OUT)
    return jax.make_array_from_callback((share.devices * shape[0], shape[1]), sharding, filled, dtype)


def _rows_or_zeros(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    rows = np.zeros((len(indices), array.shape[1]), array.dtype)
    rows[indices >= 0] = array[indices[indices >= 0]]
    return rows
