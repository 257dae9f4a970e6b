"""Data parallelism: the copies of a model along a mesh's axis "data", each as a model of its own."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from samesay.model.parallel.sharding import specs_of

DATA = "data"


def replicas_of(mesh: Mesh | None) -> list[Mesh | None]:
    """Each copy's part of the mesh. This process may have no device in some."""
    if mesh is None or mesh.shape.get(DATA, 1) == 1:
        return [mesh]
    parts = np.split(mesh.devices, mesh.shape[DATA], mesh.axis_names.index(DATA))
    return [Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types) for devices in parts]


def on_replica(model: Any, mesh: Mesh | None) -> Any:
    """The copy of a model that is on this part of its mesh. It shares the memory, and is only for running."""
    if mesh is None or mesh == model.mesh:
        return model
    (leaves, structure), own = jax.tree.flatten(model), []
    for leaf, spec in zip(leaves, specs_of(model), strict=True):
        shards = [shard.data for shard in leaf.addressable_shards if shard.device in mesh.local_devices]
        own.append(
            jax.make_array_from_single_device_arrays(leaf.shape, NamedSharding(mesh, spec), shards, dtype=leaf.dtype)
        )
    copy = jax.tree.unflatten(structure, own)
    copy.mesh = mesh
    return copy
