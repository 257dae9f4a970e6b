"""Users' own logits processors, and what keeps them from harming other requests or depending on them."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, Float, Int

from samesay.errors import InputError


class History(NamedTuple):
    """What a logits processor knows of its sequence."""

    # The prompt and the reply so far, padded with the vocabulary's size to a width that only `length` decides.
    tokens: Int[Array, " width"]
    length: Int[Array, ""]
    prompt_length: Int[Array, ""]


Processor = Callable[[Float[Array, " vocabulary"], History], Float[Array, " vocabulary"]]


def widths(most: int, least: int = 512) -> list[int]:
    """The widths of histories, up to one that holds `most` tokens. They are far apart, since each is compiled."""
    return [least] if most <= least else [least, *widths(most, 8 * least)]


def name_of(processor: Processor) -> str:
    """A processor's name, for records and messages."""
    function: Any = processor.func if isinstance(processor, functools.partial) else processor
    return getattr(function, "__qualname__", type(function).__qualname__)


@dataclasses.dataclass(frozen=True)
class Frozen:
    """A processor as it was when its request came in. Two are equal if they compute the same.

    An engine keeps compiled programs, so it cannot go by the processor's own identity: what it refers to may change.
    """

    digest: str
    jaxprs: Mapping[int, Any] = dataclasses.field(compare=False, repr=False)  # by width

    def __call__(self, logits: Array, history: History) -> Array:
        # Another request's longer history brings branches that this one never takes.
        jaxpr = self.jaxprs.get(len(history.tokens))
        return logits if jaxpr is None else jaxpr_as_fun(jaxpr)(logits, *history)[0]

    @classmethod
    def of(cls, processor: Processor, vocabulary: int, context: int) -> "Frozen":
        """Refuses one that would fail a step, which other requests share."""
        logits, number = jax.ShapeDtypeStruct((vocabulary,), "float32"), jax.ShapeDtypeStruct((), "int32")
        name, digest, jaxprs = name_of(processor), hashlib.sha256(), {}
        for width in widths(context):
            try:
                fresh = jax.jit(lambda logits, *history: processor(logits, History(*history)))
                traced = fresh.trace(logits, jax.ShapeDtypeStruct((width,), "int32"), number, number)
                digest.update(traced.lower().as_text().encode())
            except Exception as error:
                raise InputError(f"the processor {name} cannot be traced at width {width}: {error!r:.300}") from error
            result = traced.out_info
            if (getattr(result, "shape", None), getattr(result, "dtype", None)) != (logits.shape, logits.dtype):
                raise InputError(f"the processor {name} must return float32[{vocabulary}], not {result!r:.200}")
            if traced.jaxpr.effects or "callback" in str(traced.jaxpr):
                raise InputError(f"the processor {name} must be pure, with no callback to the host")
            for constant in traced.jaxpr.consts:
                is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
                digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
            jaxprs[width] = traced.jaxpr
        return cls(digest.hexdigest(), jaxprs)
