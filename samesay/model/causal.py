"""What every family has in common: an embedding, blocks over a paged cache, and a head."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float, Int

from samesay.cache import Batch, KVCache
from samesay.cache.spec import Groups, Spec, pools_of
from samesay.errors import InputError
from samesay.kernels import slots
from samesay.kernels.interface import Kernels, Pages
from samesay.kernels.packed import BITS, Packed
from samesay.kernels.segments import Segments
from samesay.model.config import Config
from samesay.model.files.fields import Fields
from samesay.model.layers import Lent, Linear, Norm, Step
from samesay.model.layers.pages import KeysAndValues, Room, packed_specs
from samesay.model.layers.slots import BY_VOCABULARY
from samesay.model.parallel.division import Division
from samesay.model.parallel.sharding import SHARED_OUT, on_mesh
from samesay.model.token_arrays import refuse

KV_QUANTS = "int8", *BITS
Visit = Callable[[int, nnx.Module, Array, Pages, Step], tuple[Array, Pages]]  # of a layer's number, and its block


class CausalLM(nnx.Module):
    """A model with its weights. It is a pytree: pass it to `jit` as an argument.

    A family is a subclass with a `read_config`, and an `__init__` that takes only the config. Each block maps
    `(x, pages, step)` to `(x, pages)`.
    """

    architectures: tuple[str, ...] = ()  # that a config.json may name; any, if there are none
    embedding_name, head_name = "model.embed_tokens", "lm_head"  # in the checkpoint

    # The loader sets these.
    kernels: Kernels
    dtype: str
    mesh: Mesh | None
    end_tokens: tuple[int, ...]
    # For a drafter whose head has only some tokens: each token's output, or their number if it has none.
    shortlist: Int[Array, " vocabulary"] | None = None

    def __init__(self, config: Config, blocks: Iterable[nnx.Module], norm: Norm) -> None:
        self.config = config
        self.embedding = Linear(config.hidden, {self.embedding_name: config.vocabulary}, BY_VOCABULARY)
        self.blocks = nnx.List(blocks)
        self.norm = norm
        self.head = None if config.tied else Linear(config.hidden, {self.head_name: config.vocabulary}, BY_VOCABULARY)

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        """Reads config.json. It must refuse any value that would change the maths and is not implemented."""
        raise NotImplementedError

    @staticmethod
    def tensor_name(stored: str) -> str | None:
        """What the layers call a tensor of the checkpoint's. None for one that is to be left out."""
        return stored

    def is_spare(self, tensor: str) -> bool:
        """Whether a checkpoint or an adapter may have this tensor, though the config gives it no part to play."""
        return False

    def multi_token_head(self) -> "CausalLM | None":
        """The blank draft head that the family's checkpoints may carry."""
        return None

    def module_name(self, name: str) -> str:
        """What transformers calls one of the layers' projections, for an adapter that PEFT is to load."""
        return name

    @property
    def division(self) -> Division:
        return Division.of(self.config, self.mesh)

    @property
    def owners(self) -> tuple[int, ...]:
        """The layer whose pages each layer uses. That is itself, unless a family shares an earlier one's."""
        return tuple(range(self.config.layers))

    @property
    def specs(self) -> tuple[Spec, ...]:
        """What each block keeps: the `spec` of its modules. One with no single spec keeps every key and value."""

        def has_spec(node: Any) -> bool:
            return isinstance(getattr(node, "spec", None), Spec)

        found = ({x.spec for x in jax.tree.leaves(block, is_leaf=has_spec) if has_spec(x)} for block in self.blocks)
        return tuple(own.pop() if len(own) == 1 else Spec() for own in found)

    def groups(self, kv_quant: str | None = None) -> Groups:
        """How its layers share an engine's pools."""
        specs, recents = zip(*(packed_specs(spec, check_kv_quant(kv_quant)) for spec in self.specs), strict=True)
        layers = enumerate(zip(specs, self.owners, strict=True))
        owned = [spec if owner == layer else owner for layer, (spec, owner) in layers]
        return Groups.of(owned, recents if any(recents) else ())

    def __repr__(self) -> str:
        config, size = self.config, sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(self))
        sizes = f"layers={config.layers}, hidden={config.hidden}, vocabulary={config.vocabulary}"
        return f"{type(self).__name__}({sizes}, context={config.context}, weights={size / 1e6:,.1f} MB)"

    __str__ = __repr__

    def __call__(self, tokens: Int[Array, "rows width"], **options: Any) -> Float[Array, "rows width vocabulary"]:
        """`samesay.model.logits` of this model."""
        from samesay.model.whole.scoring import logits  # which is built on this module

        return logits(self, tokens, **options)

    def blank(self) -> Self:
        """The same model, with a `Slot` for each parameter."""
        family: Any = type(self)
        blank = family(self.config)
        blank.kernels, blank.dtype, blank.mesh, blank.end_tokens = self.kernels, self.dtype, self.mesh, self.end_tokens
        return blank

    def embed(self, tokens: Int[Array, " tokens"], step: Step) -> Float[Array, "tokens hidden"]:
        return self.embedding.matrix.take(tokens)

    def layer_inputs(
        self, tokens: Int[Array, " tokens"], x: Float[Array, "tokens hidden"], step: Step
    ) -> Sequence[Any]:
        """What each block gets as `step.layer_input`, from the tokens and their embeddings."""
        return [None] * len(self.blocks)

    def logits(self, x: Float[Array, "rows hidden"], step: Step) -> Float[Array, "rows vocabulary"]:
        logits = (self.embedding if self.head is None else self.head)(self.norm(x, step), step)
        cap = self.config.logit_cap
        return logits if cap is None else step.kernels.soft_cap(logits, cap, step.live)

    def step_of(self, batch: Batch) -> Step:
        ragged, positions = batch.ragged, batch.positions
        angles = tuple(rope.angles(self.kernels.maths, positions) for rope in self.config.ropes)
        if batch.adapters is None:
            adapters = Segments(jnp.stack([ragged.starts[0], batch.live_tokens]), jnp.zeros(1, jnp.int32))
        else:
            adapters = Segments(ragged.starts, batch.adapters)
        shares = self.division.kv_heads, self.division.devices
        return Step(ragged, batch.live_tokens, positions, angles, adapters, None, self.kernels, *shares)

    def hidden(
        self, cache: KVCache | None, batch: Batch, step: Step, visit: Visit | None = None
    ) -> tuple[Float[Array, "tokens hidden"], KVCache]:
        """The one loop over the blocks. A `visit` runs each of them in its own way."""
        cache = cache or KVCache((None,) * len(self.blocks))
        x, arrays, groups = step.dropped(self.embed(batch.tokens, step), "embedding"), list(cache.layers), cache.groups
        inputs, owners, lent = self.layer_inputs(batch.tokens, x, step), self.owners, dict[int, Any]()
        homes = groups.homes if groups else [(0, owner) for owner in owners]
        steer, in_group = batch.steerer(), functools.cache(step.in_group) if groups else None
        for layer, (block, (group, index), owner) in enumerate(zip(self.blocks, homes, owners, strict=True)):
            recent = groups.recents[layer] if groups and groups.recents else None
            own = dataclasses.replace(
                in_group(group, recent and recent[0]) if in_group else step,
                layer_input=inputs[layer],
                borrowed=lent.get(owner),
                balance=cache.balances[owner] if cache.balances else None,
            )
            pages = Packed(arrays[index], arrays[recent[1]], cache.bits) if recent and cache.bits else arrays[index]
            given = block, steer(layer, x), pages, own
            x, pages = visit(layer, *given) if visit else run_block(*given)
            pages, lent[layer] = pages if isinstance(pages, Lent) else (pages, None)
            if recent:
                pages, arrays[recent[1]] = pages.history, pages.recent
            arrays[index] = pages
        return x, dataclasses.replace(cache, layers=tuple(arrays))

    def empty_cache(self, num_pages: int, page_size: int = 16, kv_quant: str | None = None) -> KVCache:
        return self.cache_shapes(num_pages, page_size, kv_quant).zeros()

    def cache_shapes(self, num_pages: int, page_size: int, kv_quant: str | None) -> KVCache:
        """The shapes of a cache whose layers have one page table. On a mesh, each device has its part of every page."""
        if check_kv_quant(kv_quant) in BITS:
            raise InputError(
                f"an {kv_quant} cache has two kinds of page, so one page table cannot lay it out; "
                "use an engine, or samesay.decode.prefill or generate"
            )
        specs = self.specs  # which walks every block
        shapes = {spec.page: self.page_shapes(spec, num_pages, page_size, kv_quant) for spec in set(specs)}
        layers = enumerate(zip(specs, self.owners, strict=True))
        return KVCache(
            tuple(shapes[spec.page] if owner == layer else None for layer, (spec, owner) in layers), None, page_size
        )

    def pool_shapes(self, pages: Sequence[int], page_size: int, kv_quant: str | None) -> KVCache:
        """The shapes of an engine's pages, with so many in each of its pools."""
        groups = self.groups(kv_quant)
        kinds = dict(zip(pools_of(groups.specs), groups.specs, strict=True))
        shapes = [self.page_shapes(kinds[pool], count, page_size, kv_quant) for pool, count in enumerate(pages)]
        return KVCache(tuple(shapes[pool] for pool in groups.pools), groups, page_size, BITS.get(kv_quant or ""))

    def storage(self, kv_quant: str | None) -> str:
        """How keys and values are held, as in `slots.STORAGE`, but for the codes of an int4 or int3 cache."""
        return slots.STORAGE["int8" if check_kv_quant(kv_quant) == "int8" else self.dtype]

    def page_shapes(self, spec: Spec, num_pages: int, page_size: int, kv_quant: str | None) -> Pages:
        """One layer's arrays, with those of a mesh's devices end to end."""
        storage, division = self.storage(kv_quant), self.division
        own = (spec.page or KeysAndValues()).shapes(Room(num_pages, page_size, storage, self.kernels, division))
        sharding = None if self.mesh is None else NamedSharding(self.mesh, SHARED_OUT)
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((len(x) * division.devices, *x.shape[1:]), x.dtype, sharding=sharding), own
        )

    def cache_bytes_per_token(self, kv_quant: str | None = None, page_size: int = 16) -> int:
        """The bytes that a token takes in all layers, over all devices, leaving out what is kept only for a while.

        That is its inputs in a recurrent layer, and its unrounded copy in an int4 or int3 cache.
        """
        owned = Counter(spec for layer, spec in enumerate(self.specs) if self.owners[layer] == layer)
        pages = (
            count * KVCache((self.page_shapes(packed_specs(spec, kv_quant)[0], 1, page_size, kv_quant),)).nbytes
            for spec, count in owned.items()
            if not spec.recurrent
        )
        return -(-sum(pages) // page_size)


def check_model(model: object) -> None:
    if not isinstance(model, CausalLM):
        raise InputError(f"this must be a model, as in samesay.model.load(...).model, but is {model!r:.80}")


def check_kv_quant(kv_quant: str | None) -> str | None:
    if kv_quant not in (None, *KV_QUANTS):
        raise InputError(f"kv_quant is {kv_quant!r}, but the supported formats are {', '.join(KV_QUANTS)}")
    return kv_quant


@jax.custom_jvp
def without_derivatives(_: list[Array]) -> Array:
    """Computes nothing, and raises if any of these arrays is being differentiated."""
    return jnp.zeros(())


@without_derivatives.defjvp
def _refuse_derivatives(*_: Any) -> NoReturn:
    raise InputError(
        "decoding has no derivatives; give it jax.lax.stop_gradient(model), "
        "and differentiate samesay.model.score of the tokens that it draws"
    )


def forward(model: CausalLM, cache: KVCache, batch: Batch) -> tuple[Float[Array, "rows vocabulary"], KVCache]:
    """The logits after each of `batch.outputs`, and the cache with the batch's keys and values written in."""
    without_derivatives(jax.tree.leaves(model))
    batch = jax.tree.map(jnp.asarray, batch)
    if cache.page_size is None:
        raise InputError("the cache must come from model.empty_cache")
    clashing = batch.clashing(jax.tree.leaves(cache)[0].shape[0], cache.page_size)
    refuse(clashing, "span {row} writes to a page that another writes too; each branch needs a page of its own")
    logits, cache = on_mesh(own_forward, model, cache, batch)
    return jnp.where(clashing[batch.owners[batch.outputs]][:, None], jnp.nan, logits), cache


def own_forward(model: CausalLM, cache: KVCache, batch: Batch, visit: Visit | None = None) -> tuple[Array, KVCache]:
    """`forward` on one device, for a batch whose pages samesay has given out itself."""
    x, cache = model.hidden(cache, batch, step := model.step_of(batch), visit)
    return model.logits(x[batch.outputs], dataclasses.replace(step, live=batch.live_outputs)), cache


@jax.jit
def run_block(block: nnx.Module, x: Array, pages: Pages, step: Step) -> tuple[Array, Pages]:
    """Blocks that are alike are traced and lowered once."""
    return block(x, pages, step)
