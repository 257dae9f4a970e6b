"""The engine's whole step for a model that has shapes and no values, on devices that need not exist."""

import dataclasses

import jax
import numpy as np
from jax.sharding import NamedSharding

from samesay.cache import KVCache
from samesay.cache.budget import Budget
from samesay.decode.draws import PADDING, make_edits
from samesay.decode.eviction import make_eviction
from samesay.decode.progress import Progress, Spans
from samesay.decode.sampler import Weightless
from samesay.decode.speculation import Drafts, Goal
from samesay.kernels import backend
from samesay.kernels.quantised import FORMATS
from samesay.kernels.segments import Segments
from samesay.lab.chip.models import checkpoint
from samesay.model import Adapter, placement
from samesay.model.checkpoints.checkpoint import Target
from samesay.model.lora import adapting
from samesay.model.parallel import sharding
from samesay.quant import Matrix
from samesay.serving.config import EngineConfig
from samesay.serving.device import programs, transfer
from samesay.serving.device.launcher import Program
from samesay.serving.structured.vocabulary import mask_words

PAGES = 8192  # so the page table is as wide as the whole context
_HYBRID = {"model_type": "qwen3_5_text", "vocab_size": 4000, "num_hidden_layers": 2, "full_attention_interval": 2}
_HYBRID |= {"num_key_value_heads": 2, "head_dim": 256, "linear_num_key_heads": 16, "max_position_embeddings": 131072}
# One layer of each kind, with the heads of these models. The second has a dense MLP in place of its experts.
HYBRIDS = {
    "Qwen3.5-0.8B": _HYBRID
    | {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "linear_num_value_heads": 16},
    "Qwen3-Next": _HYBRID
    | {"hidden_size": 2048, "intermediate_size": 5120, "num_attention_heads": 16, "linear_num_value_heads": 32},
}
# These too have few layers, and the last has few experts.
_GEMMA4 = {"model_type": "gemma4_text", "num_hidden_layers": 4, "tie_word_embeddings": True, "global_head_dim": 512}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "final_logit_softcapping": 30.0}
E2B = _GEMMA4 | {"hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1}
E2B |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
A4B = _GEMMA4 | {"hidden_size": 2816, "intermediate_size": 2112, "hidden_size_per_layer_input": 0}
A4B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
A4B |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GPT_OSS = {"model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880}
GPT_OSS |= {"num_hidden_layers": 2, "num_attention_heads": 64, "num_local_experts": 32}
DEEPSEEK = {"model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432}
DEEPSEEK |= {"num_attention_heads": 128, "num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 16}


def shaped(shape, dtype, mesh, spec=sharding.EVERYWHERE):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))


def abstract_model(monkeypatch, config, kernels, mesh, quant, *, mxfp4=False):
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
        if mxfp4 and slot.split and slot.stack:
            (outputs, inputs), types = slot.shape, {8: np.uint32, 32: np.uint8}
            rows = [np.broadcast_to(dtype(0), (outputs, inputs // each)) for each, dtype in types.items()]
            value = Matrix.from_rows("mxfp4", rows, inputs)
        return placement.place(empty, slot, value, quant and placement.Rounding(quant))

    return jax.tree.map(value_of, empty)


def traced_products(kernels, form, mesh, rows):
    """A product with a matrix of an imported format, and one with a stack of eight."""
    stored, shape = FORMATS[form], (8 * 1024, 4096)
    codes = shaped(shape, np.int8, mesh) if stored.bits == 8 else shaped((shape[0], shape[1] // 8), np.uint32, mesh)
    grid = [shaped((shape[0], shape[1] // stored.group), jax.numpy.dtype(x), mesh) for x in stored.grid.values()]

    def products(arrays, x, live, segments):
        matrix = Matrix.from_rows(form, arrays, shape[1])
        stack = dataclasses.replace(matrix, stack=8).laid_out(kernels.layout)
        return matrix.laid_out(kernels.layout).multiply(kernels, x, live), stack.multiply_by(kernels, x, segments)

    everywhere = jax.shard_map(
        products, mesh=mesh, in_specs=sharding.EVERYWHERE, out_specs=sharding.EVERYWHERE, check_vma=False
    )
    x, (live, *segments) = (
        shaped((rows, shape[1]), np.float32, mesh),
        (shaped(x, np.int32, mesh) for x in ((), (9,), (8,))),
    )
    return jax.jit(everywhere).trace([codes, *grid], x, live, Segments(*segments))


def _both_halves(model, cache, spans, state):
    page_tables, progress, drafts = state
    (_, (values, rows)), cache = programs.logits(model, cache, spans, (page_tables, progress.latest, None, drafts))
    allowed = drafts and jax.lax.optimization_barrier(
        np.ones((len(values.logits), mask_words(model.config.vocabulary)), np.uint32)
    )
    (fetched, _), progress = programs.sample(Weightless.of(model), progress, None, (values, rows, allowed))
    return (fetched, progress), cache


def _balances(model):
    return sharding.on_mesh(programs.balance, model, KVCache(()), None, None)[1].balances


def abstractly_adapted(model):
    """With two adapters."""
    adapter = jax.eval_shape(lambda: Adapter.new(model, jax.random.key(0)))
    return adapting.attach(model, jax.eval_shape(lambda one: adapting.stack(model, [one, one]), adapter))


def traced_step(model, tokens, kv_quant=None, program="step"):
    """One of the engine's programs, or both halves of one, and the cache that it is given."""
    mesh, rows, (leaves, structure) = model.mesh, min(tokens, 64), jax.tree.flatten(model)
    weights = [shaped(x.shape, x.dtype, mesh, s) for x, s in zip(leaves, sharding.specs_of(model), strict=True)]
    groups, numbers = len(model.groups(kv_quant).specs), np.zeros(rows, np.int32)
    spans = Spans(np.zeros(tokens, np.int32), np.zeros((rows, 5), np.int32), numbers, numbers)
    plain, drafts = Progress.of([PADDING] * 64), Drafts(np.zeros((64, 4), np.int32), np.zeros(64, np.int32))
    edited, tables = plain._replace(edits=make_edits([PADDING] * 64, 512)), np.zeros((groups, 64, PAGES), np.int32)
    eviction = make_eviction([0] * 512, Budget.of(512), [range(32)] * groups, [range(24)] * groups, 16)
    function, sent, resident = {
        "step": (_both_halves, spans, (tables, plain, None)),
        "verify": (_both_halves, spans, (tables, edited, drafts)),
        "draft": (
            programs.Draft(4, model.config.vocabulary),
            (spans, None, Goal(numbers, np.float32(0))),
            (tables, plain, None),
        ),
        "evict": (programs.evict, eviction, None),
        "balance": (programs.balance, numbers, None),
    }[program]
    words, resident = jax.tree.map(lambda x: shaped(x.shape, x.dtype, mesh), (transfer.join(sent), resident))
    cache = model.pool_shapes(
        [PAGES * len(x) for x in EngineConfig().resolve(1, 1, model.groups(kv_quant).specs).pools], 16, kv_quant
    )
    if cache.bits:
        found = jax.eval_shape(lambda weights: _balances(structure.unflatten(weights)), weights)
        balances = jax.tree.map(lambda x: shaped(x.shape, x.dtype, mesh, sharding.SHARED_OUT), found)
        cache = dataclasses.replace(cache, balances=balances)
    return Program(function, structure, transfer.Form.of(sent)).run.trace(weights, cache, words, resident), cache
