"""PEFT's adapter_config.json: which projections an adapter changes, with what rank and what scale."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from samesay.errors import CheckpointError
from samesay.model.files.fields import Fields
from samesay.model.lora.experts import HELD, projections_in
from samesay.model.lora.patterns import first_matches

READ = {"peft_type", "bias", "init_lora_weights", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
READ |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"}
# Notes on where the adapter is from, and settings for training or for placing it on devices.
HARMLESS = {"task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"}
HARMLESS |= {"lora_dropout", "runtime_config", "megatron_config", "megatron_core"}
HARMLESS |= {"fan_in_fan_out"}  # PEFT sets it by the type of each layer
# These matter only together with a setting or a target that is refused, or before training.
HARMLESS |= {"loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"}
HARMLESS |= {"qalora_group_size", "ensure_weight_tying"}
# Any other setting must be off. For these variants an empty object means "on, with the defaults".
_VARIANTS = {"arrow_config", "kasa_config", "monteclora_config", "use_bdlora", "velora_config"}
_STARTS = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"  # the others change the base model
_USUAL_TARGETS = frozenset({"q_proj", "v_proj", "c_attn", "query_key_value"})  # PEFT's, for a config that has none
_HEADS = {"lm_head", "embed_out"}
_ANY_LAYER = r".*?\.[^.]*\.(?P<layer>\d+)\."


class Size(NamedTuple):
    rank: int
    scale: float


class Settings:
    """A checked adapter_config.json. Names of modules and parameters are transformers'."""

    def __init__(self, fields: Fields) -> None:
        fields.require("peft_type", "LORA")
        fields.require("bias", "none")
        fields.require("init_lora_weights", *_STARTS)
        for name, value in fields.values.items():
            if name not in READ and name not in HARMLESS and (value or (name in _VARIANTS and value is not None)):
                raise CheckpointError(f"{fields.source}: {name:.80} is {value!r:.80}, which is not supported")
        self.source, self._fields = fields.source, fields
        self._parameters = frozenset(self._listed("target_parameters", str, "a list of names", alone=False))
        has_stacks = any(not name.endswith(".weight") for name in self._parameters)
        self._targets = self._names_or_pattern("target_modules", frozenset() if has_stacks else _USUAL_TARGETS)
        self._excluded = self._names_or_pattern("exclude_modules", frozenset())
        self._layers = set(self._listed("layers_to_transform", int, "a layer's number or a list of them"))
        self._layer_lists = self._listed("layers_pattern", str, "a pattern or a list of them")
        if self._layers and isinstance(self._targets, str):
            raise CheckpointError(f"{self.source}: layers_to_transform needs target_modules to be a list, as in PEFT")

    def modules(self, names: Collection[str]) -> set[str]:
        """Those of the modules that are targets."""
        found = self._named(names) - self._among("exclude_modules", self._excluded, names)
        if not self._layers:
            return found
        patterns = [rf"(?:^|.*?\.){own}\.(?P<layer>\d+)\." for own in self._layer_lists] or [_ANY_LAYER]
        matches = first_matches(f"{self.source}: layers_pattern", "match", patterns, found)
        within = {name for name, match in matches.items() if match.layer and int(match.layer) in self._layers}
        return within | found.intersection(self._targets)  # a whole name is a target in any layer

    def has_parameter(self, name: str) -> bool:
        return not self._parameters.isdisjoint(_ends(name))

    def stacks(self, modules: Collection[str]) -> set[str]:
        """The stacks that are targets in these modules of experts: by name, or by those of all that they hold."""
        parts = [name for held in HELD.values() for names in held for name in names]
        named = self._named([f"{module}.{part}" for module in modules for part in parts])
        return {
            f"{module}.{stack}"
            for module in modules
            for stack, held in HELD.items()
            if self.has_parameter(f"{module}.{stack}")
            or all(any(f"{module}.{part}" in named for part in names) for names in held)
        }

    def sizes(self, targets: Collection[str]) -> dict[str, Size]:
        fields, sizes = self._fields, {}
        ranks, alphas = fields.section("rank_pattern"), fields.section("alpha_pattern")
        rank_keys, alpha_keys = _keys(ranks, targets), _keys(alphas, targets)
        for name in targets:
            parts = 1 if self.has_parameter(name) else projections_in(name)  # as PEFT fuses them
            rank = ranks.count(rank_keys[name]) if name in rank_keys else fields.count("r", 8) * parts
            alpha = _alpha(alphas, alpha_keys[name]) if name in alpha_keys else _alpha(fields, "lora_alpha") * parts
            sizes[name] = Size(rank, alpha / (math.sqrt(rank) if fields.flag("use_rslora", False) else rank))
        return sizes

    def _named(self, names: Collection[str]) -> set[str]:
        if isinstance(self._targets, str) and self._targets.lower() == "all-linear":
            return {name for name in names if name.rpartition(".")[2] not in _HEADS}
        return self._among("target_modules", self._targets, names)

    def _among(self, setting: str, wanted: str | frozenset[str], names: Collection[str]) -> set[str]:
        if isinstance(wanted, str):
            return set(first_matches(f"{self.source}: {setting}", "fullmatch", [wanted], names))
        return {name for name in names if not wanted.isdisjoint(_ends(name))}

    def _names_or_pattern(self, setting: str, default: frozenset[str]) -> str | frozenset[str]:
        if (value := self._fields.get(setting)) is None or isinstance(value, str):
            return default if value is None else value
        return frozenset(self._listed(setting, str, "a pattern or a list of names"))

    def _listed(self, setting: str, kind: type, described: str, *, alone: bool = True) -> list[Any]:
        value = self._fields.get(setting)
        values = [] if value in (None, "") else [value] if alone and type(value) is kind else value
        if not isinstance(values, list) or any(type(x) is not kind for x in values):
            raise CheckpointError(f"{self.source}: {setting} must be {described}, but is {value!r:.80}")
        return values


def _ends(name: str) -> list[str]:
    return [name, *(name[at + 1 :] for at, character in enumerate(name) if character == ".")]


def _keys(patterns: Fields, names: Collection[str]) -> Mapping[str, str]:
    """Each name's key in `rank_pattern` or `alpha_pattern`, if it has one."""
    keys = list(patterns.values)
    matches = first_matches(patterns.source, "match", [rf"(.*\.)?({key})$" for key in keys], names)
    return {name: keys[match.pattern] for name, match in matches.items()}


def _alpha(fields: Fields, name: str) -> float:
    """Unlike most numbers it may be 0 or negative, to turn a change off or around."""
    if type(value := fields.get(name)) in (int, float) and value <= 0:
        return -Fields({name: -value}, fields.source).number(name) if value else 0.0
    return fields.number(name, 8)
