"""A drafter's head over part of the vocabulary, which is quicker to read than the whole."""

from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from samesay.model.causal import CausalLM
from samesay.model.layers import Linear, Split
from samesay.model.parallel.division import Width
from samesay.model.parallel.sharding import replicate
from samesay.model.parameters import plain_rows
from samesay.model.placement import place
from samesay.quant import Matrix

Model = TypeVar("Model", bound=CausalLM)


def shortlisted(model: Model, tokens: np.ndarray) -> Model:
    """A copy, only for drafting, whose head has the rows for these tokens."""
    whole = (model.embedding if model.head is None else model.head).matrix
    rows: Any = [np.asarray(array)[tokens] for array in plain_rows(whole)]
    head = Linear(whole.shape[1], {model.head_name: len(tokens)}, Split("gathered", (Width(len(tokens)),)))
    slot: Any = head.matrix
    head.weight.set_value(place(model, slot, Matrix.from_rows(whole.form, rows, whole.shape[1], whole.order)))
    copy = jax.tree.map(lambda x: x, model)
    copy.head = nnx.data(head)
    set_shortlist(copy, tokens)
    return copy


def set_shortlist(model: CausalLM, tokens: np.ndarray) -> None:
    """Says which token each of the head's outputs is for."""
    places = np.full(model.config.vocabulary, len(tokens), np.int32)
    places[tokens] = np.arange(len(tokens))
    model.shortlist = nnx.data(jax.device_put(places) if model.mesh is None else replicate(places, model.mesh))
