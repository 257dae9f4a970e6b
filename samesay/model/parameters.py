"""A model's parameters by name."""

from collections.abc import Iterator
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array

from samesay.errors import InputError
from samesay.kernels import backend
from samesay.model.causal import CausalLM, check_model
from samesay.model.layers import Linear
from samesay.quant import Matrix


def is_matrix(node: Any) -> bool:
    return isinstance(node, Matrix)


def is_linear(node: Any) -> bool:
    return isinstance(node, Linear)


def linears(model: nnx.Module) -> list[Linear]:
    return list(filter(is_linear, jax.tree.leaves(model, is_leaf=is_linear)))


def is_quantised(model: CausalLM) -> bool:
    return any(layer.matrix.form != "dense" for layer in linears(model))


def check_plain(model: CausalLM) -> None:
    check_model(model)
    if any(layer.lora is not None for layer in linears(model)):
        raise InputError("the model has an adapter attached; use the plain model, or merge the adapter into that")


def check_for_any_jit(model: CausalLM) -> None:
    """Refuses a model whose kernels could not keep batch invariance inside the user's own `jit`."""
    backend.check_for_any_jit(model.kernels, {layer.matrix.form for layer in linears(model)})


def parameters(model: CausalLM) -> Iterator[tuple[str, Any]]:
    """The parameters, by names such as "blocks.0.mlp.down.weight". Stored checkpoints depend on them."""
    for path, value in jax.tree.leaves_with_path(model, is_leaf=is_matrix):
        yield jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"), value


@jax.jit
def plain_rows(matrix: Matrix) -> list[Array]:
    return matrix.to_rows()
