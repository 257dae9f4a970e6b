"""New weights for a model that is already loaded."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from samesay.errors import InputError
from samesay.model.causal import CausalLM
from samesay.model.checkpoints.checkpoint import Pretrained, Provenance
from samesay.model.checkpoints.fingerprints import fingerprints
from samesay.model.checkpoints.weights import fill
from samesay.model.layers.slots import Slot
from samesay.model.parameters import check_plain, is_matrix, is_quantised, parameters, plain_rows
from samesay.model.placement import Rounding, place
from samesay.quant import Matrix, recipes


@jax.core.eval_context()
def with_weights(pretrained: Pretrained, params: CausalLM) -> Pretrained:
    """The model with a copy of these weights, in its own formats and on its own devices, under their fingerprint.

    `params` is a model of the same shape: one from `load`, or what an optimiser made of it.
    """
    given, recipe = _checked(pretrained, params), pretrained.recipe
    blank, old = pretrained.model.blank(), dict(parameters(pretrained.model))
    names = {id(slot): name for name, slot in parameters(blank)}
    bits = 3 if recipe and recipe["bits"] == 3 else 4

    def rounding_to(like: Any) -> Rounding | None:
        form = recipes.format_of(like.form) if is_matrix(like) else None
        return Rounding(form, bits if form == "int4" else 4) if form else None

    def value_of(slot: Slot) -> Any:
        new, like = given[name := names[id(slot)]], old[name]
        if _form(new) == _form(like):
            return jax.tree.map(_copy, new, like)
        if is_matrix(new):
            rows = plain_rows(new)
            if pretrained.model.mesh is None:
                rows = jax.device_put(rows, like.arrays[0].sharding)
            new = Matrix.from_rows(new.form, rows, new.shape[1], new.order)
        placed = place(blank, slot, new, rounding_to(like))
        if _form(placed) == _form(like):
            return placed
        if is_matrix(new) and new.form == "dense":
            raise InputError(
                f"{name} is in the {like.form} of its checkpoint, which samesay's rounding does not give; "
                "load the model with another quant, or unquantised"
            )
        raise InputError(f"{name} is not quantised as the model's own is; give weights that are not quantised")

    model = jax.block_until_ready(fill(blank, value_of))
    former_names = []
    if rounded := [old[name] for name, value in given.items() if is_matrix(value) and value.form != old[name].form]:
        recipe = recipes.rounding(pretrained.quant or rounded[0].form, bits)
        former_names = [fingerprints(params).former]
    elif not is_quantised(model):  # what was widened from a quantised checkpoint is now just floats
        recipe = None
    known, first = Provenance.of(model, recipe, former_names), pretrained.first_provenance
    if known.fingerprint == first.fingerprint:
        known = first._replace(former_names=tuple(sorted({*first.former_names, *known.former_names})))
    return dataclasses.replace(pretrained, model=model, provenance=known)


def _checked(pretrained: Pretrained, params: Any) -> dict[str, Any]:
    if not isinstance(pretrained, Pretrained):
        raise InputError(f"with_weights takes what samesay.model.load gives, and then weights, not {pretrained!r:.80}")
    check_plain(params)
    ours, theirs = pretrained.model.config.identity(), params.config.identity()
    if name := next((name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)), None):
        raise InputError(f"the weights are of another model: their {name} is {theirs.get(name)}, not {ours.get(name)}")
    given, old = dict(parameters(params)), dict(parameters(pretrained.model))
    if odd := sorted(given.keys() ^ old.keys()):
        raise InputError(f"the weights {'have' if odd[0] in given else 'lack'} {odd[0]}")
    for name, value in given.items():
        if any(isinstance(x, jax.core.Tracer) or not hasattr(x, "dtype") for x in jax.tree.leaves(value)):
            raise InputError(f"{name} must hold arrays, outside any jit")
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(value)):
            raise InputError(f"{name} has been donated or deleted")
        if value.shape != old[name].shape or (is_matrix(value) and not _is_whole(value, params.dtype)):
            raise InputError(f"{name} has the shape {_shapes(value)}, which does not fit {old[name].shape}")
    return given


def _is_whole(matrix: Matrix, dtype: str) -> bool:
    """Whether a matrix's arrays fit its own description. An optimiser may keep a dense one in a wider type."""
    if matrix.form == "dense":
        matrix = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, dtype, sharding=getattr(x, "sharding", None)), matrix
        )
    try:
        rows = plain_rows.eval_shape(matrix)[0].shape
        fits = rows == matrix.shape if matrix.form == "dense" else rows[0] == matrix.shape[0]
        return fits and _shapes(_again.eval_shape(matrix)) == _shapes(matrix)
    except (TypeError, ValueError, IndexError):
        return False


def _shapes(value: Any) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(value)]


def _form(value: Any) -> object:
    return jax.tree.structure(value), _shapes(value)


def _copy(new: Any, like: Any) -> jax.Array:
    return jax.device_put(jnp.array(new, like.dtype, copy=True), like.sharding)


_again = jax.jit(lambda matrix: matrix.laid_out(matrix.layout))
