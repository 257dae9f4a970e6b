"""Quantises a model that is already in memory."""

from typing import Any

import jax

from samesay.errors import InputError
from samesay.model.causal import CausalLM, check_model
from samesay.model.layers import Linear
from samesay.model.parameters import check_for_any_jit, is_linear
from samesay.model.placement import Rounding, finish, use_of
from samesay.quant import Matrix, recipes
from samesay.quant.rounding import check_format


def quantize(model: CausalLM, quant: str) -> CausalLM:
    """A copy with its matrices rounded, as `load` would with this `quant`. It can run inside `jit`."""
    check_model(model)
    check_format(quant)

    def rewrite(layer: Any) -> Any:
        if not is_linear(layer) or layer.matrix.form == recipes.KEPT:
            return layer
        if layer.matrix.form != "dense":
            raise InputError(f"the model is already quantised: it has {layer.matrix.form} weights")
        rounding = Rounding(quant).of(layer.split)
        use = use_of(model, layer.split, is_embedding=layer is model.embedding)
        return with_matrix(layer, finish(layer.matrix, model.dtype, rounding, layer.split.layout(model.kernels), use))

    check_for_any_jit(quantised := jax.tree.map(rewrite, model, is_leaf=is_linear))
    return quantised


def with_matrix(layer: Linear, matrix: Matrix) -> Linear:
    """A copy of the layer that has this matrix."""
    copy = jax.tree.map(lambda x: x, layer)
    copy.weight.set_value(matrix)
    return copy
