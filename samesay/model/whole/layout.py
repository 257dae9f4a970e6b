"""Where the sequences lie in an array of tokens: padded on either side, or several to a row."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from samesay import checks
from samesay.cache import Batch
from samesay.errors import InputError
from samesay.kernels.interface import Ragged
from samesay.model.config import Config
from samesay.model.token_arrays import as_integers, check_ids, check_tokens, refuse


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    """Rows of sequences. Padding is computed too, as the end of the sequence before it, or as one of its own."""

    tokens: Int[Array, "rows width"]  # 0 for padding
    held: Bool[Array, "rows width"]
    opens: Bool[Array, "rows width"]  # a sequence starts here
    failed: Bool[Array, " rows"]  # it is traced, and would have been refused
    most: int = dataclasses.field(metadata={"static": True})  # sequences in a row

    @classmethod
    def of(cls, config: Config, tokens: Any, lengths: Any, mask: Any, segments: Any, max_segments: Any) -> Self:
        """Checks the arguments of `score`."""
        if segments is None and max_segments is not None:
            raise InputError("max_segments does nothing without segments")
        if segments is not None and (lengths is not None or mask is not None):
            raise InputError("segments cannot be used with lengths or mask; give padding a negative segment")
        if segments is None:
            padded = check_tokens(tokens, lengths, mask, config.vocabulary, config.context)
            tokens, held, failed, most = padded.tokens, padded.held, padded.lengths == 0, 1 + (mask is not None)
            opens = _opening(held.astype(np.int32) - 1)
        else:
            tokens = as_integers("the array of tokens", tokens, "[rows, width]", (None, None))
            segments = as_integers("segments", segments, str(list(tokens.shape)), tokens.shape)
            held, opens = segments >= 0, _opening(segments)
            check_ids(tokens, held, config.vocabulary)
            counts = (opens & held).sum(axis=1, dtype=jnp.int32)
            if max_segments is None:
                max_segments = tokens.shape[1] if isinstance(counts, jax.core.Tracer) else max(1, int(counts.max()))
            failed = counts > (most := checks.integer("max_segments", max_segments, 1))
            refuse(failed, f"row {{row}} has more segments than max_segments, which is {most}")
            most = min(most + 1, tokens.shape[1])
        if tokens.shape[1] > config.context:
            raise InputError(f"the rows are {tokens.shape[1]} wide, but the model's context is {config.context}")
        return jax.tree.map(jnp.asarray, cls(tokens * held.astype(np.int32), held, opens, failed, most))

    @property
    def page_size(self) -> int:
        return 64 if self.most <= 2 else 16  # every sequence starts a page

    @property
    def num_pages(self) -> int:
        rows, width = self.tokens.shape
        return rows * (-(-width // self.page_size) + self.most - 1)

    def batch(self) -> Batch:
        """All the sequences as one step."""
        (rows, width), size = self.tokens.shape, self.page_size
        number = jnp.minimum(jnp.cumsum(self.opens, axis=1, dtype=jnp.int32), self.most) - 1
        lengths = jax.vmap(lambda own: jnp.zeros(self.most, jnp.int32).at[own].add(1))(number).reshape(-1)
        pages = (lengths + size - 1) // size
        table = (jnp.cumsum(pages) - pages)[:, None] + jnp.arange(-(-width // size), dtype=jnp.int32)[None]
        starts = jnp.concatenate([jnp.zeros(1, jnp.int32), jnp.cumsum(lengths)])
        ragged = Ragged(starts, lengths, jnp.minimum(table, self.num_pages - 1))
        batch = Batch(self.tokens.reshape(-1), ragged, jnp.zeros(rows, jnp.int32), jnp.int32(0))
        # Positions that XLA cannot see, or it would work out their angles itself, with other functions than a step's.
        return lax.optimization_barrier(batch)

    def shown(self, values: Array) -> Array:
        """Values for each token, with 0 for padding, and NaN throughout a row that failed."""
        values = values.reshape(*self.tokens.shape, -1)
        return jnp.where(self.failed[:, None, None], jnp.nan, jnp.where(self.held[..., None], values, 0))


def _opening(segments: Int[Array, "rows width"]) -> Bool[Array, "rows width"]:
    changes = (segments[:, 1:] != segments[:, :-1]) & (segments[:, 1:] >= 0)
    xp: Any = jnp if isinstance(changes, jax.core.Tracer) else np
    return xp.pad(changes, [(0, 0), (1, 0)], constant_values=True)
