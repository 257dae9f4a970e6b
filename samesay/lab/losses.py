"""An adapter's loss on packed rows, and its gradient, over a frozen model on one device or on a mesh."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, PartitionSpec
from jaxtyping import Array, Float

from samesay.errors import InputError
from samesay.kernels.tiling import UNTUNED
from samesay.lab.packing import Rows
from samesay.model import Adapter, CausalLM, adapt, score
from samesay.model.config import Config
from samesay.model.parallel.division import AXIS, Division
from samesay.model.parallel.replicas import DATA
from samesay.model.parallel.sharding import EVERYWHERE, Sharded, check_mesh, specs_of
from samesay.model.parameters import is_matrix
from samesay.quant import Matrix
from samesay.quant.double import DoubleQuantised


def training_mesh(mesh: Any, config: Config) -> Mesh | None:
    """The user's mesh, checked, with axes whose shardings stay out of arrays' types."""
    if (mesh := check_mesh(mesh)) is None:
        return None
    if len(mesh.local_devices) < mesh.size:
        raise InputError("finetune runs in one process, but the mesh has devices of others")
    if Division.of(config, mesh).copies > 1:
        heads = min(sizes.keys for sizes in config.head_sizes)
        raise InputError(
            f"the mesh's axis {AXIS!r} has {mesh.shape[AXIS]} devices, but training cannot copy any of this model's "
            f"{heads} key heads; put the other devices on {DATA!r}, as --mesh 2x{heads} does"
        )
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def replicas(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.shape.get(DATA, 1)


def frozen(model: CausalLM) -> CausalLM:
    """The model with the scales of its NF4 matrices quantised too, as QLoRA has them."""
    return jax.tree.map(lambda x: _doubled(x) if is_matrix(x) and x.form == "nf4" else x, model, is_leaf=is_matrix)


@functools.partial(jax.jit, static_argnames="dropout", compiler_options=UNTUNED)
def add_gradient(
    sums: tuple[Array, Adapter], model: CausalLM, adapter: Adapter, rows: Rows, key: Array | None, dropout: float | None
) -> tuple[Array, Adapter]:
    """Adds the summed loss of these rows, and its gradient, to `sums`."""
    found = jax.value_and_grad(lambda adapter: _losses(model, adapter, rows, key, dropout).sum())(adapter)
    return jax.tree.map(jnp.add, sums, found)


@functools.partial(jax.jit, compiler_options=UNTUNED)
def token_losses(model: CausalLM, adapter: Adapter, rows: Rows) -> Float[Array, "rows width-1"]:
    """The loss on each token after the first, and 0 on those that do not count."""
    return _losses(model, adapter, rows, None, None)


def _losses(model: CausalLM, adapter: Adapter, rows: Rows, key: Array | None, dropout: float | None) -> Array:
    """The loss on each token. Each replica takes its share of the rows."""
    leaves, structure = jax.tree.flatten(model)

    def own(leaves: list[Array], adapter: Adapter, rows: Rows, key: Array | None) -> Array:
        adapted = adapt(jax.tree.unflatten(structure, leaves), adapter)
        logprobs = score(
            adapted, rows.tokens, segments=rows.segments, max_segments=rows.max_segments, key=key, dropout=dropout
        )
        return jnp.where(rows.counted[:, 1:], -logprobs, 0)

    if model.mesh is None:
        return own(leaves, adapter, rows, key)
    by_row = PartitionSpec(DATA) if DATA in model.mesh.axis_names else EVERYWHERE
    inputs = specs_of(model), EVERYWHERE, by_row, EVERYWHERE
    mapped = jax.shard_map(own, mesh=model.mesh, in_specs=inputs, out_specs=by_row, check_vma=False)
    return mapped(leaves, adapter, rows, key)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _ShardedDouble(Sharded):
    """A sharded matrix of which each device's share is `DoubleQuantised`."""

    scales: tuple[tuple[int, ...], str] = dataclasses.field(metadata={"static": True})

    @property
    def _own(self) -> Matrix:
        return DoubleQuantised(**vars(super()._own), scales=self.scales)


@jax.jit
def _doubled(matrix: Matrix) -> Matrix:
    if not isinstance(matrix, Sharded):
        return DoubleQuantised.of(matrix)
    scales = matrix.arrays[1]
    own_shape = len(scales) // matrix.share.devices, *scales.shape[1:]
    return _ShardedDouble(**vars(matrix.mapped(DoubleQuantised.of)), scales=(own_shape, scales.dtype.name))
