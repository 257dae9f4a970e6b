"""Reads and writes an adapter's two files as PEFT has them."""

import collections
import json
import os
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from safetensors import numpy as safetensors

from samesay.errors import CheckpointError, InputError
from samesay.model.files import buckets
from samesay.model.files.folder import Files
from samesay.model.files.tensors import Tensors
from samesay.model.layers.slots import DOWN, GATE_UP
from samesay.model.lora import experts
from samesay.model.lora.experts import Pair
from samesay.model.lora.settings import Settings, Size

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX, _HALVES = "base_model.model.", ("A.weight", "B.weight")
_LONGEST_NAME, _MOST_NAMED = 1000, 4
# PEFT wraps a module of experts once for each stack that it adapts, and names tensors by their wrapper's depth.
_INNER, _OUTERMOST_FIRST = ".base_layer", (DOWN, GATE_UP)
_WRAPPER = re.compile(r"(.+\.experts)((?:\.base_layer)*)")
_TRANSPOSED = re.compile(r"\.h\.\d+\.\w+\.c_\w+\.weight$")  # GPT-2's matrices


def read(files: Files) -> dict[str, Pair]:
    """The pairs that PEFT would apply, by the names of their projections."""
    if not files.find(CONFIG) or not (path := files.find(WEIGHTS)):
        raise files.lacks(f"{CONFIG} and {WEIGHTS} (pickled .bin weights are never read)")
    settings, tensors = Settings(files.fields(CONFIG)), Tensors(files.name, [path])
    modules: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in sorted(tensors.entries):
        module, _, half = name.removeprefix(_PREFIX).rpartition(".lora_")
        if not module or len(name) > _LONGEST_NAME:
            raise CheckpointError(f"{path}: {name:.200} is not one of LoRA's two matrices, so it cannot be applied")
        modules[module][half] = name
    if not modules:
        raise CheckpointError(f"{path} is empty")
    if not (targets := _targets(settings, modules)):
        raise CheckpointError(f"{settings.source} targets none of the adapter's tensors, which are for {_few(modules)}")
    sizes, pairs = settings.sizes(set(targets.values())), {}
    for module, target in targets.items():
        is_stack, (rank, scale) = _WRAPPER.fullmatch(module), sizes[target]
        size = Size(rank if is_stack else rank // experts.projections_in(target), scale)
        pairs[target if is_stack else module] = _pair(tensors, module, modules[module], size)
    try:
        pairs = _as_in_transformers_5(settings, pairs)
    except InputError as error:
        raise CheckpointError(f"{path}: {error}") from None
    if left_out := [module for module in modules if module not in targets]:
        warnings.warn(f"{settings.source} does not target {_few(left_out)}, whose tensors are left out", stacklevel=3)
    return pairs


def _base(name: str | None) -> dict[str, str | None]:
    """The fields that name the base model. PEFT takes a hub name's revision apart from it."""
    found = re.fullmatch(r"(\w[\w.-]*(?:/[^@]+)?)@(.+)", name) if name and not os.path.exists(name) else None
    return {"base_model_name_or_path": found[1], "revision": found[2]} if found else {"base_model_name_or_path": name}


def contents(pairs: Mapping[str, Pair], base_model: str | None) -> dict[str, bytes]:
    """The files of an adapter, with the config last."""
    # transformers 5 holds stacks and routers in modules that PEFT can adapt only through their parameters.
    parameters = {name: name for name, pair in pairs.items() if np.ndim(pair.a) == 3}
    parameters |= {name: f"{name}.weight" for name in pairs if name.endswith((".mlp.gate", ".mlp.router"))}
    ranks = {parameters.get(name, name): np.shape(pair.a)[-2] for name, pair in pairs.items()}
    alphas = {name: pair.scale * ranks[name] for name, pair in zip(ranks, pairs.values(), strict=True)}
    rank, alpha = next(iter(ranks.values())), next(iter(alphas.values()))
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        **_base(base_model),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {name: own for name, own in alphas.items() if own != alpha},
        "target_modules": sorted(pairs.keys() - parameters.keys()),
        **({"target_parameters": sorted(parameters.values())} if parameters else {}),
    }
    tensors = {}
    for name, pair in pairs.items():
        module, a, b = name, np.asarray(pair.a, np.float32), np.asarray(pair.b, np.float32)
        if a.ndim == 3:
            if name not in _wrappers(outer := name.rpartition(".")[0], pairs):
                raise InputError(f"the adapter has a stack for {name}, but only {GATE_UP} and {DOWN} can have one")
            module = outer + _INNER * _wrappers(outer, pairs).index(name)
            a, b = a.reshape(-1, a.shape[2]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        for half, matrix in zip(_HALVES, (a, b), strict=True):
            tensors[f"{_PREFIX}{module}.lora_{half}"] = np.ascontiguousarray(matrix)
    config = (json.dumps(settings, indent=1) + "\n").encode()
    return {WEIGHTS: safetensors.save(tensors, {"format": "pt"}), CONFIG: config}


def replace(folder: buckets.AnyPath, files: dict[str, bytes]) -> None:
    """Writes an adapter's files, each whole and the config last, so that weights never lie beside another's config."""
    config, is_local = files[CONFIG], not buckets.in_bucket(folder)
    buckets.forget_listings(folder)
    if is_local:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / f"{name}.new").write_bytes(content)
    if (folder / CONFIG).exists() and (folder / CONFIG).read_bytes() != config:
        (folder / CONFIG).unlink()
    for name, content in files.items():
        if is_local:
            (folder / f"{name}.new").replace(folder / name)
        else:
            (folder / name).write_bytes(content)


def _targets(settings: Settings, modules: Collection[str]) -> dict[str, str]:
    """For each module whose tensors apply, the name of the module or the parameter that they change."""
    wrappers = {module: found for module in modules if (found := _WRAPPER.fullmatch(module))}
    stacks = settings.stacks({found[1] for found in wrappers.values()})
    named, targets = settings.modules([module for module in modules if module not in wrappers]), {}
    for module in modules:
        if found := wrappers.get(module):
            if (depth := found[2].count(_INNER)) < len(own := _wrappers(found[1], stacks)):
                targets[module] = own[depth]
        elif settings.has_parameter(weight := f"{module}.weight"):
            if _TRANSPOSED.search(weight):
                raise CheckpointError(
                    f"{settings.source}: target_parameters has {weight}, which is stored transposed; "
                    "only target_modules is supported for it"
                )
            targets[module] = weight
        elif module in named:
            targets[module] = module
        elif (stack := experts.stack_of(_renamed(module))) and settings.has_parameter(stack):
            targets[module] = stack
    return targets


def _wrappers(module: str, adapted: Collection[str]) -> list[str]:
    return [name for stack in _OUTERMOST_FIRST if (name := f"{module}.{stack}") in adapted]


def _pair(tensors: Tensors, module: str, halves: Mapping[str, str], size: Size) -> Pair:
    for half, name in halves.items():
        entry = tensors.entries[name]
        if half not in _HALVES or len(entry.shape) != 2:
            raise CheckpointError(f"{entry.path}: {name} is not one of LoRA's two matrices, so it cannot be applied")
        tensors.require(name, entry.shape)
    if len(halves) < 2:
        raise CheckpointError(f"{entry.path} has only one of the matrices for {module}")
    shapes = [tensors.entries[halves[half]].shape for half in _HALVES]
    count = shapes[0][0] // size.rank if (is_stack := _WRAPPER.fullmatch(module)) else 1
    if not 0 < shapes[0][0] == shapes[1][1] == count * size.rank or not shapes[0][1] * shapes[1][0]:
        raise CheckpointError(
            f"{entry.path}: the matrices for {module} are {shapes[0]} and {shapes[1]}, but r and rank_pattern in "
            f"{CONFIG} give a rank of {size.rank}{' for each expert' if is_stack else ''}"
        )
    read: Any = (tensors.read(halves[half]).astype(np.float32) for half in _HALVES)
    a, b = read
    if is_stack:  # A's rows go by expert and then by rank, and B's columns the other way round
        a, b = a.reshape(count, size.rank, -1), b.reshape(-1, size.rank, count).transpose(2, 0, 1).copy()
    return Pair(a, b, size.scale)


def _as_in_transformers_5(settings: Settings, pairs: dict[str, Pair]) -> dict[str, Pair]:
    """Stacks the pairs of single experts, unless they may be only some of the model's, whose number is not known."""
    groups = collections.defaultdict(set)
    for found in filter(None, map(experts.OF_ONE.fullmatch, pairs)):
        groups[found["experts"], found["part"]].add(int(found["number"]))
    count = max((max(numbers) + 1 for numbers in groups.values()), default=0)
    further = {f"{module}.{count}.{part}" for module, part in groups}  # which PEFT would have saved, were they there
    if any(len(numbers) < count for numbers in groups.values()) or _targets(settings, further).keys() != further:
        return pairs
    stacked = experts.stacked(pairs, count)
    renamed = {_renamed(name): x for name, x in stacked.items()}
    return renamed if len(renamed) == len(stacked) else stacked


def _renamed(name: str) -> str:
    """What transformers 5 calls one of Mixtral's modules."""
    return re.sub(r"\.block_sparse_moe\.(?=gate$|experts\.)", ".mlp.", name)


def _few(names: Collection[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(list(names)[:_MOST_NAMED]) + more
