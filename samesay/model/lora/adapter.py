"""A LoRA adapter, and PEFT's format for it."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jaxtyping import Array
from safetensors import numpy as safetensors

from samesay import checks
from samesay.errors import CheckpointError, InputError
from samesay.model.causal import CausalLM, check_model
from samesay.model.files import buckets
from samesay.model.files.fields import Fields
from samesay.model.files.folder import Files
from samesay.model.files.tensors import Tensors
from samesay.model.parameters import linears
from samesay.model.token_arrays import key_words

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MOST_RANK = 256
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# The settings that are read here, or that matter only in training or for finding the tensors. Others must be off.
_UNDERSTOOD = {
    "peft_type",
    "r",
    "lora_alpha",
    "use_rslora",
    "alpha_pattern",
    "rank_pattern",
    "bias",
    "init_lora_weights",
}
_UNDERSTOOD |= {"task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"}
_UNDERSTOOD |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"}
_UNDERSTOOD |= {"lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapter:
    """A LoRA adapter, which adds `scale * B @ A` to the weights of projections, named as in the checkpoint.

    It is a pytree, and `weights` holds `(A, B)`: `[rank, inputs]` and `[outputs, rank]`.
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

        `targets` are the ends of names, as in "q_proj". By default they are all the projections that can be adapted.
        """
        check_model(model)
        key = jax.random.wrap_key_data(key_words(key, 1)[0], impl="threefry2x32")
        rank, shapes = checks.integer("rank", rank, 1, MOST_RANK), adaptable(model)
        scale = 2.0 if alpha is None else checks.real("alpha", alpha, "above 0", lambda x: x > 0) / rank
        if targets is not None:
            ends = tuple(f".{end}" for end in check_targets(targets))
            if unknown := [end for end in ends if not any(f".{name}".endswith(end) for name in shapes)]:
                known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in shapes))
                raise InputError(f"targets must be among {known}, but one is {unknown[0][1:]!r}")
            shapes = {name: shape for name, shape in shapes.items() if f".{name}".endswith(ends)}
        weights = {}
        for index, (name, (outputs, inputs)) in enumerate(sorted(shapes.items())):
            start = (
                jax.random.uniform(jax.random.fold_in(key, index), (rank, inputs), jnp.float32, -1, 1) * inputs**-0.5
            )
            weights[model.module_name(name)] = start, jnp.zeros((outputs, rank), jnp.float32)
        return cls(weights, tuple((name, scale) for name in weights))

    @classmethod
    def load(cls, source: str | os.PathLike[str], *, revision: str | None = None) -> Self:
        """Reads an adapter in PEFT's format, from a hub name, a folder or a gs:// URL."""
        files = Files(source, revision, CONFIG)
        if not files.find(CONFIG) or not (path := files.find(WEIGHTS)):
            raise files.lacks(f"{CONFIG} and {WEIGHTS} (pickled .bin weights are never read)")
        settings, tensors = _checked(files.fields(CONFIG)), Tensors(files.name, [path])
        halves: dict[str, dict[str, Any]] = {}
        for name, entry in tensors.entries.items():
            if not (found := _TENSOR.fullmatch(name)) or len(entry.shape) != 2:
                raise CheckpointError(f"{path}: {name} is not one of LoRA's two matrices, so it cannot be applied")
            tensors.require(name, entry.shape)
            halves.setdefault(found[1], {})[found[2]] = tensors.read(name).astype(np.float32)
        if not halves or (lone := next((name for name, pair in halves.items() if len(pair) < 2), None)):
            raise CheckpointError(f"{path} has only one of the matrices for {lone}" if halves else f"{path} is empty")
        weights = {name: (halves[name]["A"], halves[name]["B"]) for name in sorted(halves)}
        return cls(weights, tuple((name, _scale(settings, name, len(a))) for name, (a, _) in weights.items()))

    def save(self, folder: str | os.PathLike[str], *, base_model: str | None = None) -> None:
        """Writes the adapter in PEFT's format, to a folder or a gs:// URL. It replaces one that is there."""
        path, contents = buckets.locate(folder), peft_files(self, base_model)
        with buckets.failing_as(f"could not write the adapter to {folder}"):
            _replace(path, contents)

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


def adaptable(model: CausalLM) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the projections in the blocks, other than experts and their routers."""
    slots: list[Any] = [layer.matrix for layer in linears(model.blank())]
    own = [slot for slot in slots if slot.split.kind in ("inputs", "outputs") and slot.stack is None]
    return {name.removesuffix(".weight"): shape for slot in own for name, shape in slot.tensors.items()}


def peft_files(adapter: Adapter, base_model: str | None) -> dict[str, bytes]:
    """The files of an adapter in PEFT's format, with the config last."""
    ranks = {name: len(a) for name, (a, _) in adapter.weights.items()}
    alphas = {name: scale * ranks[name] for name, scale in adapter.scales}
    rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {name: own for name, own in alphas.items() if own != alpha},
        "target_modules": sorted(adapter.weights),
    }
    tensors = {
        f"base_model.model.{name}.lora_{half}.weight": np.ascontiguousarray(matrix, np.float32)
        for name, pair in adapter.weights.items()
        for half, matrix in zip("AB", pair, strict=True)
    }
    config = (json.dumps(settings, indent=1) + "\n").encode()
    return {WEIGHTS: safetensors.save(tensors, {"format": "pt"}), CONFIG: config}


def _replace(folder: buckets.AnyPath, contents: dict[str, bytes]) -> None:
    """Writes an adapter's files, each whole and the config last, so that weights never lie beside another's config."""
    config, is_local = contents[CONFIG], not buckets.in_bucket(folder)
    buckets.forget_listings(folder)
    if is_local:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            (folder / f"{name}.new").write_bytes(content)
    if (folder / CONFIG).exists() and (folder / CONFIG).read_bytes() != config:
        (folder / CONFIG).unlink()
    for name, content in contents.items():
        if is_local:
            (folder / f"{name}.new").replace(folder / name)
        else:
            (folder / name).write_bytes(content)


def _checked(settings: Fields) -> Fields:
    settings.require("peft_type", "LORA")
    settings.require("bias", "none")
    settings.require("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")  # the others change the base
    for name, value in settings.values.items():
        if value and name not in _UNDERSTOOD:
            raise CheckpointError(f"{settings.source}: {name} is {value!r:.80}, which is not supported")
    return settings


def _scale(settings: Fields, name: str, rank: int) -> float:
    patterns = settings.section("alpha_pattern")
    try:
        own = next((key for key in patterns.values if re.fullmatch(rf"(.*\.)?({key})", name)), None)
    except re.error as error:
        raise CheckpointError(f"{patterns.source} has a pattern that is not valid: {error}") from error
    alpha = settings.number("lora_alpha", 8) if own is None else patterns.number(own)
    return alpha / (math.sqrt(max(rank, 1)) if settings.flag("use_rslora", False) else max(rank, 1))
