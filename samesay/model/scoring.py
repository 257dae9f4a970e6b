"""The model over whole sequences, with no cache and with gradients. Its values are the sampler's, bit for bit."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from samesay import checks
from samesay.cache.batch import pack_batch
from samesay.errors import InputError
from samesay.kernels import gradients, slots
from samesay.kernels.interface import Pages, Ragged, Scores
from samesay.kernels.padding import pad_axis
from samesay.model.causal import CausalLM, check_kv_quant, check_model, run_block
from samesay.model.layers.step import Dropout, Step
from samesay.model.parallel.sharding import on_mesh
from samesay.model.parameters import is_matrix
from samesay.model.token_arrays import check_tokens, key_words

_PAGE = 64
_HEAD_ROWS = 512  # of logits at a time, which would otherwise be the largest array of all


def score(
    model: CausalLM,
    tokens: Int[Array, "sequences width"],
    *,
    lengths: Int[Array, " sequences"] | None = None,
    kv_quant: str | None = None,
    key: Array | None = None,
    dropout: float | None = None,
) -> Float[Array, "sequences width-1"]:
    """The logprob of each token after the first, as `Engine.score` gives it, and 0 for padding. For `jax.grad`.

    Args:
        model: Its dense matrices may be in a wider type than it was loaded in, as an optimiser's copies are.
        tokens: Each row is padded on the right with anything.
        lengths: Of each row, if they are padded.
        kv_quant: As for `samesay.load`, to match an engine that has it.
        key: Turns on dropout, after the embedding and after each branch of a block. One key, or one for each row.
        dropout: The share to drop, if there is a key. By default 0.1.
    """

    def head(model: CausalLM, x: Array, tokens: Array, step: Step) -> Array:
        @jax.checkpoint
        def chunk(x: Array, following: Array) -> Array:
            rows = dataclasses.replace(step, live=jnp.int32(len(x)))
            return step.kernels.logprobs(
                model.logits(x, rows), following, jnp.zeros_like(following), 1, rows.live
            ).chosen

        following = jnp.clip(jnp.roll(tokens, -1, axis=1), 0, model.config.vocabulary - 1).reshape(-1)
        count = -(-len(x) // _HEAD_ROWS)
        chunks = [pad_axis(array, 0, count).reshape(count, -1, *array.shape[1:]) for array in (x, following)]
        return lax.map(lambda pair: chunk(*pair), chunks).reshape(-1)[: tokens.size].reshape(tokens.shape)

    logprobs, tokens, held = _run(head, model, tokens, lengths, kv_quant, key, dropout)
    known = (tokens >= 0) & (tokens < model.config.vocabulary)
    return jnp.where(held[:, 1:], jnp.where(known[:, 1:], logprobs[:, :-1], jnp.nan), 0)


def logits(
    model: CausalLM,
    tokens: Int[Array, "sequences width"],
    *,
    lengths: Int[Array, " sequences"] | None = None,
    kv_quant: str | None = None,
    key: Array | None = None,
    dropout: float | None = None,
) -> Float[Array, "sequences width vocabulary"]:
    """The logits after each token, and 0 for padding, for a loss on whole distributions. See `score`."""

    def head(model: CausalLM, x: Array, tokens: Array, step: Step) -> Array:
        return model.logits(x, step).reshape(*tokens.shape, -1)

    values, _, held = _run(head, model, tokens, lengths, kv_quant, key, dropout)
    return jnp.where(held[..., None], values, 0)


def _run(
    head: Callable[..., Array], model: CausalLM, tokens: Any, lengths: Any, kv_quant: str | None, key: Any, rate: Any
) -> tuple[Array, Array, Array]:
    check_model(model)
    if key is None and rate is not None:
        raise InputError("dropout needs a key")
    if model.division.copies > 1:
        raise InputError("on this mesh several devices hold copies of a key head, which training would pull apart")
    tokens, lengths = check_tokens(tokens, lengths, model.config.vocabulary, model.config.context)
    if tokens.shape[1] > model.config.context:
        raise InputError(f"the rows are {tokens.shape[1]} wide, but the model's context is {model.config.context}")
    rate = checks.real("dropout", 0.1 if rate is None else rate, "from 0 to below 1", lambda x: 0 <= x < 1)
    held = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None] < lengths[:, None]
    tokens, storage = jnp.where(held, tokens, 0), slots.STORAGE[check_kv_quant(kv_quant) or model.dtype]
    dropout = None if key is None else Dropout(jnp.repeat(key_words(key, len(tokens)), tokens.shape[1], axis=0), rate)

    def own(model: CausalLM, _: None, tokens: Array, dropout: Dropout | None) -> tuple[Array, None]:
        model = jax.tree.map(functools.partial(_narrowed, model.dtype), model, is_leaf=is_matrix)
        x, step = _hidden(model, tokens, storage, dropout)
        return head(model, x, tokens, step), None

    return on_mesh(own, model, None, tokens, dropout)[0], tokens, held


def _narrowed(dtype: str, node: Any) -> Any:
    if not is_matrix(node):
        return node.astype(jnp.float32)
    if node.form != "dense" or node.arrays[0].dtype == dtype:
        return node
    return lax.optimization_barrier(jax.tree.map(lambda x: x.astype(dtype), node))  # or XLA may skip the rounding


def _hidden(model: CausalLM, tokens: Array, storage: str, dropout: Dropout | None) -> tuple[Array, Step]:
    """The last block's output. Only each block's input is kept for the backward pass, which runs the block again."""
    rows, width = tokens.shape
    table = jnp.arange(rows * -(-width // _PAGE), dtype=jnp.int32).reshape(rows, -1)
    none = jnp.zeros(rows, jnp.int32)
    # Positions that XLA cannot see, or it would work out their angles itself, with other functions than a step's.
    batch = lax.optimization_barrier(pack_batch(tokens, none + width, none, none, table, tokens.size))
    fields: dict[str, Any] = vars(model.step_of(batch)) | {"kernels": gradients.Differentiable(model.kernels)}
    step = _Whole(**fields, storage=storage)
    x = model.embed(batch.tokens, step)
    if dropout is not None:
        dropout = dropout.folded(batch.positions).folded(batch.tokens)
        x = dataclasses.replace(step, dropout=dropout).dropped(x, "embedding")
    for index, block in enumerate(model.blocks):
        x = _rematerialised(block, x, dataclasses.replace(step, dropout=dropout and dropout.folded(index)))
    return x, step


@jax.custom_vjp
def _run_twice(block: Any, x: Array, step: Step) -> Array:
    return run_block(block, x, None, step)[0]


def _run_again(arguments: tuple[Any, Array, Step], cotangent: Array) -> tuple[Any, ...]:
    """Reruns a block for its gradient. `jax.checkpoint` relies on a barrier, which XLA may drop on a CPU."""

    def backward(block: Any, x: Array, step: Step, cotangent: Array) -> tuple[Any, Array]:
        return jax.vjp(lambda block, x: run_block(block, x, None, step)[0], block, x)[1](cotangent)

    def zeros(like: Any) -> Any:
        return (np if like.dtype == jax.dtypes.float0 else jnp).zeros(like.shape, like.dtype)

    shapes, always = jax.eval_shape(backward, *arguments, cotangent), arguments[2].live > 0
    return *lax.cond(always, backward, lambda *_: jax.tree.map(zeros, shapes), *arguments, cotangent), None


_run_twice.defvjp(lambda *arguments: (_run_twice(*arguments), arguments), _run_again)
_rematerialised = jax.jit(_run_twice)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Whole(Step):
    """A step over whole sequences, in which attention's kernel gets pages that last only for its call."""

    storage: str = dataclasses.field(metadata={"static": True})

    def attend(self, qkv: Array, pages: Pages, scores: Scores) -> tuple[Array, Pages]:
        kernels, kv_heads, (sequences, each) = self.kernels, self.kv_heads, self.ragged.page_table.shape
        shape = sequences * each, _PAGE, 2, kv_heads, slots.width(qkv.shape[2], self.storage)

        def exact(qkv: Array, ragged: Ragged) -> Array:
            return kernels.attention(qkv, kernels.to_pages(jnp.zeros(shape, self.storage)), ragged, scores)[0]

        def plain(qkv: Array, _: Ragged) -> Array:
            apart = qkv.reshape(sequences, -1, *qkv.shape[1:])
            attended = jax.vmap(lambda one: gradients.causal_attention(one, kv_heads, scores))(apart)
            return attended.reshape(len(qkv), -1, qkv.shape[2])

        return gradients.with_gradient(exact, plain, qkv, self.ragged), None
