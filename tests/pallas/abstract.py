"""The engine's whole step for a model that has shapes and no values, on devices that need not exist."""

import jax
import numpy as np
from jax.sharding import NamedSharding

from samesay.cache.batch import BatchShape
from samesay.kernels import backend
from samesay.model import placement, sharding
from samesay.model.checkpoint import Target
from samesay.quant import Matrix
from samesay.serving import transfer
from samesay.serving.runner import Program
from scripts.accelerator.models import checkpoint

PAGES = 8192  # so the page table is as wide as the whole context


def shaped(shape, dtype, mesh, spec=sharding.EVERYWHERE):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))


def abstract_model(monkeypatch, config, kernels, mesh, quant):
    def shares(share, shape, dtype, _):
        return shaped((share.devices * shape[0], shape[1]), dtype, mesh, sharding.SHARED_OUT)

    finish = placement.finish
    monkeypatch.setattr(backend, "choose", lambda *_, **__: kernels)
    monkeypatch.setattr("samesay.model.checkpoint.first_device", lambda _: None)
    monkeypatch.setattr(sharding, "_from_shares", shares)
    monkeypatch.setattr(placement, "replicate", lambda x, _: shaped(x.shape, x.dtype, mesh))
    monkeypatch.setattr(placement, "finish", finish.eval_shape)
    empty = checkpoint(config, Target(mesh)).empty("bfloat16", tied=config.get("tie_word_embeddings", False))

    def value_of(slot):
        zeros = np.broadcast_to(np.zeros((), jax.numpy.bfloat16), slot.shape)
        value = Matrix.from_rows("dense", [zeros], slot.shape[1]) if slot.split else zeros
        return placement.place(empty, slot, value, quant and placement.Rounding(quant))

    return jax.tree.map(value_of, empty)


def traced_step(model, tokens, kv_quant=None):
    """The step, and the cache that it is given."""
    leaves, structure = jax.tree.flatten(model)
    weights = [shaped(x.shape, x.dtype, model.mesh, s) for x, s in zip(leaves, sharding.specs_of(model), strict=True)]
    program = Program(structure, BatchShape(tokens, min(tokens, 64), min(tokens, 64), PAGES))
    cache = model.cache_shapes(PAGES, 16, kv_quant)
    inputs = shaped(transfer.join(program.inputs_like).shape, np.int32, model.mesh)
    return program.step.trace(weights, cache, inputs, shaped((64, 3), np.uint32, model.mesh)), cache
