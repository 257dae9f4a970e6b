"""The configurations that an evaluation compares, loaded one at a time, and their logits over a window."""

import dataclasses
import functools
import logging
import os
import warnings
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from samesay.cache import Span, make_batch
from samesay.cache.batch import BatchShape
from samesay.cache.budget import Budget
from samesay.cache.spec import check_evictable
from samesay.decode import rows
from samesay.decode.eviction import evict
from samesay.decode.sampling import check_kv_budget
from samesay.errors import InputError
from samesay.kernels.packed import BITS, BLOCK
from samesay.kernels.tiling import UNTUNED
from samesay.model import CausalLM, Pretrained
from samesay.model.causal import check_kv_quant
from samesay.model.checkpoints import loading
from samesay.model.files.folder import Files
from samesay.model.parallel.sharding import on_mesh
from samesay.quant.rounding import check_format

logger = logging.getLogger(__name__)

CHUNK, _PAGE = 128, rows.SMALL_PAGE

# What a budget keeps. An engine always goes by attention; the others are here to compare it with.
POLICIES = {
    "attention": lambda budget: budget,
    "recent": lambda budget: budget._replace(first=0, recent=budget.kept),
    "first+recent": lambda budget: budget._replace(first=4, recent=budget.kept - 4),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant:
    """A configuration to compare with the unquantised model. `model` names another checkpoint of it."""

    model: str | None = None
    dtype: str | None = None
    quant: str | None = None
    kv_quant: str | None = None
    kv_budget: int | None = None
    keep: str | None = None  # one of POLICIES

    def __post_init__(self) -> None:
        loading.dtype_name(self.dtype)
        check_kv_quant(self.kv_quant)
        check_kv_budget(self.kv_budget)
        if self.quant is not None:
            check_format(self.quant)
        if self.keep is not None and (self.keep not in POLICIES or self.kv_budget is None):
            raise InputError(f"keep is {self.keep!r}, but needs a kv_budget and must be one of {', '.join(POLICIES)}")

    @property
    def label(self) -> str:
        named = [f"{name}={value}" for name, value in dataclasses.asdict(self).items() if value is not None]
        return ", ".join(setting.removeprefix("quant=").removeprefix("model=") for setting in named) or "unquantised"

    @property
    def budget(self) -> Budget | None:
        return None if self.kv_budget is None else POLICIES[self.keep or "attention"](Budget.of(self.kv_budget))

    def cache_bytes(self, model: CausalLM, window: int) -> int:
        """The most that the cache holds for a window, with the tokens that int4 and int3 also keep unrounded."""
        held = min(window, self.kv_budget or window)
        unrounded = min(held, BLOCK + 1) * (self.kv_quant in BITS)
        return held * model.cache_bytes_per_token(self.kv_quant) + unrounded * model.cache_bytes_per_token()


class Subjects:
    """The unquantised model and then its variants. Only the `current` one is in memory."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        variants: Sequence[Variant],
        revision: str | None,
        dtype: str | None,
        window: int,
    ) -> None:
        if not isinstance(variants, Sequence):
            raise InputError(f"variants must be a list of samesay.lab.Variant, but is {variants!r:.80}")
        for variant in variants:
            if not isinstance(variant, Variant):
                raise InputError(f"each variant must be a samesay.lab.Variant, but one is {variant!r:.80}")
            if variant.kv_budget and variant.kv_budget >= window - 1:
                warnings.warn(f"a window of {window} tokens never reaches kv_budget={variant.kv_budget}", stacklevel=3)
            if variant.model is not None:
                Files(variant.model, None)  # so that a mistyped name fails now
        self._model, self._revision, self._dtype = model, revision, dtype
        self._variants, self._window = variants, window
        self.current = self._opened(Variant())
        if self.current.recipe:
            raise InputError(f"{model} is quantised; give the unquantised model, and this one as a variant of it")
        for kv_quant in {variant.kv_quant for variant in variants}:
            self.current.model.cache_bytes_per_token(kv_quant)  # a kind of page may refuse it

    def __iter__(self) -> Iterator[Variant]:
        """Makes each variant the `current` one in turn."""
        vocabulary, loaded = _vocabulary(self.current), Variant()
        for variant in (Variant(), *self._variants):
            logger.info("Evaluating %s", variant.label)
            if (wanted := Variant(model=variant.model, dtype=variant.dtype, quant=variant.quant)) != loaded:
                del self.current
                self.current, loaded = self._opened(wanted), wanted
                if _vocabulary(self.current) != vocabulary:
                    raise InputError(
                        f"{variant.model} has another tokenizer than {self._model}, so the two cannot be compared"
                    )
            yield variant

    def _opened(self, variant: Variant) -> Pretrained:
        name, revision = (self._model, self._revision) if variant.model is None else (variant.model, None)
        dtype = variant.dtype or self._dtype
        return loading.open_model(
            name, revision=revision, dtype=dtype, quant=variant.quant, max_context=self._window, capped=True
        )


def _vocabulary(subject: Pretrained) -> list[str]:
    """What each id means. Tokenizer files that were saved again differ in their bytes, but not in this."""
    return [subject.tokenizer.decode([token]) for token in range(subject.model.config.vocabulary)]


def window_logits(
    model: CausalLM, tokens: list[int], kv_quant: str | None, budget: Budget | None
) -> Iterator[tuple[Array, int]]:
    """The logits after each token, as an engine computes them, in padded chunks with their true lengths."""
    if budget:
        check_evictable(model.specs)
    pages = range(-(-len(tokens) // _PAGE))
    cache, start, evicted = _empty(model, 1, len(tokens), _PAGE, kv_quant), 0, 0
    table = rows.page_table(cache, 1, len(tokens))
    while start < len(tokens):
        if budget and start - evicted == budget.slots:
            cache = _evict(model, cache, rows.eviction(cache, table, tokens[:start], budget))
            evicted += budget.slots - budget.kept
        end = min(len(tokens), start + CHUNK, evicted + budget.slots if budget else len(tokens))
        span = Span(tokens[start:end], start, pages, end - start, evicted)
        batch = make_batch([span], BatchShape(CHUNK, CHUNK, 1, len(pages)))
        batch = dataclasses.replace(batch, ragged=dataclasses.replace(batch.ragged, page_table=jnp.asarray(table)))
        logits, cache = _forward(model, cache, batch)
        yield logits, end - start
        start = end


_forward, _evict = (
    jax.jit(x, donate_argnums=1, compiler_options=UNTUNED)
    for x in (functools.partial(on_mesh, functools.partial(rows.forward, width=CHUNK)), evict)
)
_empty = jax.jit(rows.empty, static_argnums=(1, 2, 3, 4), compiler_options=UNTUNED)
