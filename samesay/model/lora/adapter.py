"""A LoRA adapter."""

import dataclasses
import json
import os
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jaxtyping import Array

from samesay import checks
from samesay.errors import InputError
from samesay.model.causal import CausalLM, check_model
from samesay.model.files import buckets
from samesay.model.files.folder import Files
from samesay.model.lora import peft_format, projections
from samesay.model.lora.experts import MOST_RANK, Pair
from samesay.model.token_arrays import key_words


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapter:
    """A LoRA adapter, which adds `scale * B @ A` to the weights of projections, named as in the checkpoint.

    It is a pytree, and `weights` holds `(A, B)`: `[rank, inputs]` and `[outputs, rank]`. For a layer's experts they
    have one more axis in front, under names that end in "experts.gate_up_proj" and "experts.down_proj".
    """

    weights: dict[str, tuple[Array, Array]]
    scales: tuple[tuple[str, float], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def new(
        cls,
        model: CausalLM,
        key: Array,
        *,
        rank: int = 16,
        alpha: float | None = None,
        targets: Iterable[str] | None = None,
    ) -> Self:
        """A new adapter, which changes nothing yet. The scale is `alpha / rank`, by default 2.

        `targets` are the ends of names, as in "q_proj". By default they are all those of attention and of plain MLPs.
        "experts", "experts.gate_up_proj" and "experts.down_proj" name experts, and "gate" their routers.
        """
        check_model(model)
        key = jax.random.wrap_key_data(key_words(key, 1)[0], impl="threefry2x32")
        rank = checks.integer("rank", rank, 1, MOST_RANK)
        scale = 2.0 if alpha is None else checks.real("alpha", alpha, "above 0", lambda x: x > 0) / rank
        shapes, weights = projections.targeted(model, None if targets is None else check_targets(targets)), {}
        for index, (name, (*stack, outputs, inputs)) in enumerate(sorted(shapes.items())):
            start = jax.random.uniform(jax.random.fold_in(key, index), (*stack, rank, inputs), jnp.float32, -1, 1)
            weights[model.module_name(name)] = start * inputs**-0.5, jnp.zeros((*stack, outputs, rank), jnp.float32)
        return cls(weights, tuple((name, scale) for name in weights))

    @classmethod
    def load(cls, source: str | os.PathLike[str], *, revision: str | None = None) -> Self:
        """Reads an adapter in PEFT's format, from a hub name, a folder or a gs:// URL."""
        pairs = sorted(peft_format.read(Files(source, revision, peft_format.CONFIG)).items())
        return cls({name: (x.a, x.b) for name, x in pairs}, tuple((name, x.scale) for name, x in pairs))

    def save(self, folder: str | os.PathLike[str], *, base_model: str | None = None) -> None:
        """Writes the adapter in PEFT's format, to a folder or a gs:// URL. It replaces one that is there.

        `base_model` is noted in its config, and may end in a revision, as in EleutherAI/pythia-160m@step1000.
        """
        path, contents = buckets.locate(folder), peft_format.contents(pairs_of(self), base_model)
        with buckets.failing_as(f"could not write the adapter to {folder}"):
            peft_format.replace(path, contents)

    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(json.dumps(sorted(self.scales)).encode())
        for matrix in jax.tree.leaves(self.weights):
            digest.update(repr(matrix.shape).encode() + np.asarray(matrix, np.float32).tobytes())
        return f"xxh3:{digest.hexdigest()}"


def check_targets(targets: Any) -> tuple[str, ...]:
    """The names of the projections to adapt, sorted, since their own order means nothing."""
    names = [targets] if isinstance(targets, str) or not isinstance(targets, Iterable) else list(targets)
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f'targets must name one projection or more, as in ["q_proj"], but is {targets!r:.80}')
    return tuple(sorted(set(names)))


def pairs_of(adapter: Adapter) -> dict[str, Pair]:
    return {name: Pair(*adapter.weights[name], scale) for name, scale in adapter.scales}
