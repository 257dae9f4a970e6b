"""The engine's whole step for a model that has shapes and no values, on devices that need not exist."""

import jax
import numpy as np
from jax.sharding import NamedSharding

from samesay.cache import Span, make_batch
from samesay.cache.batch import BatchShape
from samesay.cache.budget import Budget
from samesay.decode import Row, Sampling, make_draws
from samesay.decode.eviction import make_eviction
from samesay.decode.sampler import Weightless
from samesay.decode.speculation import Drafts, Goal
from samesay.kernels import backend
from samesay.lab.chip.models import checkpoint
from samesay.model import Adapter, placement
from samesay.model.checkpoints.checkpoint import Target
from samesay.model.lora import adapting
from samesay.model.parallel import sharding
from samesay.quant import Matrix
from samesay.serving.device import programs, transfer
from samesay.serving.structured.vocabulary import mask_words

PAGES = 8192  # so the page table is as wide as the whole context


def shaped(shape, dtype, mesh, spec=sharding.EVERYWHERE):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))


def abstract_model(monkeypatch, config, kernels, mesh, quant):
    def shares(share, shape, dtype, _):
        return shaped((share.devices * shape[0], shape[1]), dtype, mesh, sharding.SHARED_OUT)

    finish = placement.finish
    monkeypatch.setattr(backend, "choose", lambda *_, **__: kernels)
    monkeypatch.setattr("samesay.model.checkpoints.checkpoint.first_device", lambda _: None)
    monkeypatch.setattr(sharding, "_from_shares", shares)
    monkeypatch.setattr(placement, "replicate", lambda x, mesh: shaped(x.shape, x.dtype, mesh))
    monkeypatch.setattr(placement, "finish", finish.eval_shape)
    empty = checkpoint(config, Target(mesh)).empty("bfloat16", tied=config.get("tie_word_embeddings", False))

    def value_of(slot):
        zeros = np.broadcast_to(np.zeros((), jax.numpy.bfloat16), slot.shape)
        value = Matrix.from_rows("dense", [zeros], slot.shape[1]) if slot.split else zeros
        return placement.place(empty, slot, value, quant and placement.Rounding(quant))

    return jax.tree.map(value_of, empty)


def _step(model, cache, sent, carried):
    (_, logits), cache = programs.logits(model, cache, sent[0], carried)
    return programs.Sample(len(carried))(Weightless.of(model), None, (sent[1], None), logits)[0], cache


def _verify(model, cache, sent, drafts):
    (_, tried), cache = programs.try_drafts(model, cache, sent[::2], drafts)
    allowed = jax.lax.optimization_barrier(np.ones((len(tried.logits), mask_words(model.config.vocabulary)), np.uint32))
    return programs.accept(Weightless.of(model), None, (sent[1], allowed), tried)[0], cache


def abstractly_adapted(model):
    """With two adapters."""
    adapter = jax.eval_shape(lambda: Adapter.new(model, jax.random.key(0)))
    return adapting.attach(model, jax.eval_shape(lambda one: adapting.stack(model, [one, one]), adapter))


def traced_step(model, tokens, kv_quant=None, program="step"):
    """One of the engine's programs, or both halves of one, and the cache that it is given."""
    mesh, rows, (leaves, structure) = model.mesh, min(tokens, 64), jax.tree.flatten(model)
    weights = [shaped(x.shape, x.dtype, mesh, s) for x, s in zip(leaves, sharding.specs_of(model), strict=True)]
    batch = make_batch([Span([0], 0, [0], adapter=0)], BatchShape(tokens, rows, rows, PAGES))
    plain, edited = (
        make_draws([Row(Sampling(seed=0, presence_penalty=x), 0, (0, 0), -1, [0], 1)], rows) for x in (0, 1)
    )
    numbers, drafts = np.zeros(rows, np.int32), Drafts(*(shaped(shape, np.int32, mesh) for shape in [(64, 4), (64,)]))
    function, sent, resident = {
        "step": (_step, (batch, plain), shaped((64, programs.CARRIED), np.int32, mesh)),
        "verify": (_verify, (batch, edited, numbers), drafts),
        "draft": (programs.Draft(64, 4, model.config.vocabulary), (batch, plain, Goal(numbers, np.float32(0))), None),
        "evict": (programs.evict, make_eviction([0] * 512, Budget.of(512), range(32), range(24), 16), None),
    }[program]
    run, cache = (
        programs.Program(function, structure, transfer.Form.of(sent)).run,
        model.cache_shapes(PAGES, 16, kv_quant),
    )
    return run.trace(weights, cache, shaped(transfer.join(sent).shape, np.int32, mesh), resident), cache
