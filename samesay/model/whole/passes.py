"""One pass of the model over whole sequences, with taps that read and patch its activations."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from samesay import checks
from samesay.cache import KVCache
from samesay.errors import InputError
from samesay.kernels import gradients
from samesay.kernels.packed import BITS
from samesay.kernels.tangents import as_if
from samesay.model.causal import CausalLM, check_kv_quant
from samesay.model.layers.step import Dropout, Lent, Step
from samesay.model.parallel.sharding import on_mesh
from samesay.model.parameters import is_matrix
from samesay.model.token_arrays import key_words
from samesay.model.whole.balancing import balances
from samesay.model.whole.layout import Layout
from samesay.model.whole.step import Pool, WholeStep

Site = Literal["residual", "attention", "mlp"]
Patch = Callable[[Float[Array, "rows width hidden"]], Array]
Patches = Mapping[tuple[Site, int], Patch]
Result = TypeVar("Result")

_BRANCHES: tuple[Site, ...] = "attention", "mlp"  # in the order in which a block adds them


class Passed(NamedTuple):
    """What a pass leaves on each device, with a row for each token."""

    model: CausalLM  # whose `logits` take `x`
    x: Float[Array, "tokens hidden"]
    step: Step
    seen: dict[tuple[Site, int], Array]  # after any patch


@dataclasses.dataclass(frozen=True)
class Pass:
    """How to run the model over a layout."""

    layout: Layout
    kv_quant: str | None
    dropout: Dropout | None
    patches: Patches

    @classmethod
    def of(cls, model: CausalLM, layout: Layout, kv_quant: str | None, key: Any, rate: Any, patches: Any) -> Self:
        """Checks the arguments of `score`."""
        if key is None and rate is not None:
            raise InputError("dropout needs a key")
        if model.division.copies > 1:
            raise InputError(
                "on this mesh several devices hold copies of a key head, which gradients would pull apart; "
                "score, logits and activations need a mesh with no more devices than key heads"
            )
        rate = checks.real("dropout", 0.1 if rate is None else rate, "from 0 to below 1", lambda x: 0 <= x < 1)
        rows, width = layout.tokens.shape
        dropout = None if key is None else Dropout(jnp.repeat(key_words(key, rows), width, axis=0), rate)
        if check_kv_quant(kv_quant):
            model.cache_bytes_per_token(kv_quant, layout.page_size)  # a kind of page may refuse it
        return cls(layout, kv_quant, dropout, _check_patches(patches, model.config.layers))

    def run(self, model: CausalLM, head: Callable[[Passed, Layout], Result], *, watched: bool = False) -> Result:
        """Gives what `head` makes of the pass. Only if it is `watched` are the branches `seen`."""

        def own(model: CausalLM, _: None, layout: Layout, dropout: Dropout | None) -> tuple[Result, None]:
            model = jax.tree.map(functools.partial(_narrowed, model.dtype), model, is_leaf=is_matrix)
            passed = dataclasses.replace(self, layout=layout, dropout=dropout)._through(model, watched)
            return head(passed, layout), None

        return on_mesh(own, model, None, self.layout, self.dropout)[0]

    def _through(self, model: CausalLM, watched: bool) -> Passed:
        layout, batch, seen = self.layout, self.layout.batch(), {}
        fields: dict[str, Any] = vars(model.step_of(batch)) | {
            "kernels": gradients.Differentiable(model.kernels),
            "dropout": self.dropout and self.dropout.folded(batch.positions).folded(batch.tokens),
        }
        bits = BITS.get(self.kv_quant or "")
        pool = Pool(len(layout.tokens), layout.num_pages, layout.page_size, model.storage(self.kv_quant), bits)
        step = WholeStep(**fields, pool=pool)
        cache = KVCache((None,) * len(model.blocks), balances=balances(model) if bits else ())

        def tap(site: Site, layer: int, x: Array) -> Array:
            if patch := self.patches.get((site, layer)):
                given = x.astype(jnp.float32).reshape(*layout.tokens.shape, -1)
                if getattr(made := patch(given), "shape", None) != given.shape:
                    wanted = list(given.shape)
                    raise InputError(f"the patch of {site} {layer} must return an array of {wanted}, not {made!r:.80}")
                x = jnp.asarray(made, jnp.float32).reshape(x.shape)
            seen[site, layer] = x
            return x

        def visit(layer: int, block: nnx.Module, x: Array, _: None, step: Step) -> tuple[Array, Lent | None]:
            x = tap("residual", layer, x)
            step = dataclasses.replace(step, dropout=step.dropout and step.dropout.folded(layer))
            if any((site, layer) in self.patches for site in _BRANCHES):  # a patch may refer to traced arrays
                x, lent, branches = _tapped(block, x, step, lambda site, branch: tap(site, layer, branch))
                if not branches:
                    raise InputError(f"block {layer} does not add attention and then an MLP, so neither can be patched")
                return x, lent
            x, lent, branches = _rematerialised(block, x, step, watched)
            seen.update({(site, layer): branch for site, branch in zip(_BRANCHES, branches, strict=False)})
            return x, lent

        x, step = model.hidden(cache, batch, step, visit)[0], dataclasses.replace(step, dropout=None)
        if watched or ("residual", model.config.layers) in self.patches:
            x, model = tap("residual", model.config.layers, model.norm(x, step)), copy.copy(model)
            model.norm = cast(Any, _Unchanged())
        return Passed(model, x, step, seen)


class _Unchanged(nnx.Module):
    def __call__(self, x: Array, step: Step) -> Array:
        return x


def _check_patches(patches: Any, layers: int) -> Patches:
    example = '{("mlp", 3): lambda x: 0 * x}'
    if not isinstance(patches, Mapping | None):
        raise InputError(f"patch must map places to functions, as in {example}, but is {patches!r:.80}")
    checked = {}
    for place, function in (patches or {}).items():
        if not (isinstance(place, tuple) and len(place) == 2 and place[0] in ("residual", *_BRANCHES)):
            raise InputError(f'a place to patch is "residual", "attention" or "mlp", and a layer, as in {example}')
        if not callable(function):
            raise InputError(f"the patch of {place} must be a function, as in {example}, but is {function!r:.80}")
        count = layers + (place[0] == "residual")
        place = place[0], checks.integer(f"the layer of a patch of {place[0]}", place[1], -count, count - 1) % count
        if place in checked:
            raise InputError(f"{place[0]} {place[1]} has two patches")
        checked[place] = function
    return checked


def _narrowed(dtype: str, node: Any) -> Any:
    if not is_matrix(node):
        return node.astype(jnp.float32)
    if node.form != "dense" or node.arrays[0].dtype == dtype:
        return node
    return lax.optimization_barrier(jax.tree.map(lambda x: x.astype(dtype), node))  # or XLA may skip the rounding


class _Output(NamedTuple):
    """What a block gives."""

    x: Array
    lent: Lent | None
    branches: list[Array]


@functools.partial(jax.jit, static_argnums=3)
def _rematerialised(block: nnx.Module, x: Array, step: Step, watched: bool) -> _Output:
    """A block of which only the input is kept for the backward pass, which runs it again."""

    def run(block: nnx.Module, x: Array, step: Step) -> _Output:
        if watched:
            return _tapped(block, x, step, lambda _, branch: branch)
        x, pages = block(x, None, step)
        return _Output(x, Lent.without_pages(pages), [])

    return as_if(run, run(*lax.stop_gradient((block, x, step))), (block, x, step), late=True)


def _tapped(block: nnx.Module, x: Array, step: Step, tap: Callable[[Site, Array], Array]) -> _Output:
    """A block's output and its two branches; or no branch, if it adds some other number."""
    branches: list[Array] = []

    def joined(total: Array, branch: Array) -> Array:
        branches.append(made := tap(_BRANCHES[len(branches)], branch) if len(branches) < 2 else branch)
        # A product may have been fused with its sum, so a patch that changes nothing must leave the total as it is.
        return total if made is branch else total + (made - branch)

    x, pages = block(x, None, dataclasses.replace(cast(WholeStep, step), tap=joined))
    return _Output(x, Lent.without_pages(pages), branches if len(branches) == 2 else [])
