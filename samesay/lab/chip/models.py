"""Models of real shapes with random weights, made on the device."""

import functools
import json
import tempfile
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

from samesay.compilation import keep_compilations
from samesay.kernels import backend
from samesay.kernels.interface import Kernels, Needs
from samesay.lab.chip.cases import DTYPE, heads
from samesay.model import Pretrained
from samesay.model.checkpoints.checkpoint import Checkpoint, Target
from samesay.model.checkpoints.weights import fill
from samesay.model.files.folder import Files
from samesay.model.layers.slots import Slot
from samesay.model.placement import Rounding, place
from samesay.quant import Matrix, recipes


def checkpoint(config: dict[str, Any], target: Target) -> Checkpoint:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?")).save(f"{folder}/tokenizer.json")
        return Checkpoint(Files(folder, None), target)


def random_model(config: dict[str, Any], quant: str | None, target: Target) -> Pretrained:
    keep_compilations()
    source = checkpoint(config, target)
    empty = source.empty(DTYPE, tied=source.config.tied)

    def value_of(slot: Slot) -> Any:
        if not slot.split:
            return place(empty, slot, np.ones(slot.shape))
        values = random_matrix(zlib.crc32(next(iter(slot.tensors)).encode()) >> 1, slot.shape)
        return place(
            empty, slot, Matrix.from_rows("dense", [values], slot.shape[1]), Rounding(quant) if quant else None
        )

    return source.pretrained(fill(empty, value_of), recipes.rounding(quant) if quant else None, [])


@functools.partial(jax.jit, static_argnums=1)
def random_matrix(seed: int, shape: tuple[int, ...]) -> jax.Array:
    return (jax.random.normal(jax.random.key(seed), shape) * shape[-1] ** -0.5).astype(jnp.dtype(DTYPE))


def own_kernels(config: dict[str, Any]) -> Kernels:
    """The device's own kernels, even those that an engine would replace for failing their probe."""
    chosen = backend.choose(jax.local_devices()[0], Needs(DTYPE, *heads(config)))
    return getattr(chosen, "fast", chosen)
