"""Quantises a model that is already in memory."""

from typing import Any

import jax

from samesay.errors import InputError
from samesay.model.causal import CausalLM
from samesay.model.layers import Linear
from samesay.model.placement import Rounding, finish
from samesay.quant import Matrix
from samesay.quant.rounding import check_format


def quantize(model: CausalLM, quant: str) -> CausalLM:
    """A copy with its matrices rounded, as `load` would with this `quant`. It can run inside `jit`."""
    check_format(quant)

    def rewrite(layer: Any) -> Any:
        if not isinstance(layer, Linear):
            return layer
        if layer.matrix.form != "dense":
            raise InputError(f"the model is already quantised: it has {layer.matrix.form} weights")
        rounded = finish(layer.matrix, model.dtype, Rounding(quant).of(layer.split), model.kernels.layout)
        return jax.tree.map(lambda x: rounded if _is_matrix(x) else x, layer, is_leaf=_is_matrix)

    return jax.tree.map(rewrite, model, is_leaf=lambda node: isinstance(node, Linear))


def _is_matrix(node: Any) -> bool:
    return isinstance(node, Matrix)
