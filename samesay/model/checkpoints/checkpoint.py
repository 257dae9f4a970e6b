"""What a checkpoint holds beside its weights, and the loaded whole."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
from jax.sharding import Mesh

from samesay.kernels import backend
from samesay.kernels.interface import Needs
from samesay.model import families
from samesay.model.causal import CausalLM
from samesay.model.checkpoints.fingerprints import fingerprints
from samesay.model.config import Config
from samesay.model.files.fields import Fields, read_bytes, read_text
from samesay.model.files.folder import Files
from samesay.model.layers import Attention
from samesay.model.layers.delta import GatedDelta
from samesay.model.layers.latent import LatentAttention
from samesay.model.parallel.division import Division
from samesay.model.parallel.sharding import first_device
from samesay.model.text.config import FIRST_TYPE, TEMPLATES, template_files
from samesay.model.text.tokenizer import Tokenizer

Layer = TypeVar("Layer")

TENSOR_NAMES = "samesay_tensor_names.json"  # what the first checkpoint called the tensors that its family renames
# The files that this module and the tokenizer read, beside the tokenizer's own.
COMPANIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{TEMPLATES}/default.jinja",
    f"{TEMPLATES}/tool_use.jinja",
    TENSOR_NAMES,
)


class Provenance(NamedTuple):
    """What is known of some weights: their name, and what their values cannot tell."""

    fingerprint: str
    recipe: Mapping[str, Any] | None
    former_names: tuple[str, ...]  # what samesay 0.1.0 called them, by which its records are matched and nothing else

    @classmethod
    def of(cls, model: CausalLM, recipe: Mapping[str, Any] | None, former_names: Sequence[str]) -> "Provenance":
        found = fingerprints(model)
        return cls(found.current, recipe, tuple(sorted({*former_names, found.former})))


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A loaded model, with its tokenizer and what is known of its weights."""

    model: CausalLM
    tokenizer: Tokenizer
    end_tokens: tuple[int, ...]
    generation_config: Mapping[str, Any]  # as the checkpoint has it; nothing applies it unasked
    provenance: Provenance
    first_provenance: Provenance  # that of the weights that were loaded, in case they are swapped back in
    companions: Mapping[str, bytes] = dataclasses.field(repr=False)  # the small files, as they were when loaded
    former_end_tokens: tuple[int, ...] = ()  # those that records before version 3 have for these files

    def __repr__(self) -> str:
        return f"Pretrained({self.model!r}, dtype={self.model.dtype!r}, quant={self.quant!r})"

    @property
    def fingerprint(self) -> str:
        """A hash of the config and of the values that the model holds, however they came there."""
        return self.provenance.fingerprint

    @property
    def recipe(self) -> Mapping[str, Any] | None:
        """How the weights were quantised, if they were."""
        return self.provenance.recipe

    @property
    def quant(self) -> str | None:
        return None if self.recipe is None else self.recipe["format"]


@dataclasses.dataclass(frozen=True)
class Target:
    """Where a model is to run."""

    mesh: Mesh | None = None
    invariant: bool = True
    max_context: int | None = None

    def empty(self, family: Any, config: Config, dtype: str, *, imported: bool = False) -> CausalLM:
        """The model, with a `Slot` for each parameter. `imported` is as for `Needs`."""
        model = family(config)
        needs = _needs(model, Division.of(config, self.mesh), dtype, imported=imported)
        model.kernels = backend.choose(first_device(self.mesh), needs, invariant=self.invariant)
        model.dtype, model.mesh = dtype, self.mesh
        return model


def _needs(blank: CausalLM, division: Division, dtype: str, *, imported: bool) -> Needs:
    """What a model's layers ask of the kernels on each device."""

    def layers(kind: type[Layer]) -> list[Layer]:
        return [x for x in jax.tree.leaves(blank, is_leaf=lambda node: isinstance(node, kind)) if isinstance(x, kind)]

    latent = max((layer.sizes.latent for layer in layers(LatentAttention)), default=0)
    return Needs(
        dtype,
        heads=division.heads,
        kv_heads=1 if latent else division.kv_heads,
        head_dim=blank.config.head_dim,
        experts=bool(blank.config.experts),
        matrices=tuple(sorted({slot.own_shape(division) for slot in jax.tree.leaves(blank) if slot.split})),
        imported=imported,
        sinks=any(layer.sinks is not None for layer in layers(Attention)),
        latent=latent,
        other_heads=tuple(sizes.own(division.devices) for sizes in blank.config.head_sizes[1:]),
        delta_rules=tuple(sorted({layer.sizes.own(division.devices) for layer in layers(GatedDelta)})),
    )


class Checkpoint:
    """All of a checkpoint but its weights, checked, so that they are not downloaded for a model that cannot run."""

    def __init__(self, files: Files, target: Target | None = None) -> None:
        self.files = files
        self._target = target or Target()
        if (config := files.find("config.json")) is None:
            raise files.lacks("config.json")
        self.fields = Fields.read(config)
        self.family = family = families.find(self.fields)
        self.fields.require("is_causal", True)
        if family.architectures:
            self.fields.require("architectures", *([name] for name in family.architectures))
        known_as = self.fields.text(FIRST_TYPE, self.fields.text("model_type"))
        self.config = dataclasses.replace(family.read_config(self.fields), family=known_as).reaching(
            self._target.max_context
        )
        self.tokenizer = Tokenizer.read(files)
        self._generation = files.fields("generation_config.json")
        self._companions = {name: read_text(path).encode() for name in COMPANIONS if (path := files.find(name))}
        for name in (*self.tokenizer.sources, *template_files(files)):
            if name not in COMPANIONS and (path := files.find(name)):
                self._companions[name] = read_bytes(path) if name.endswith(".model") else read_text(path).encode()
        # As in transformers, the first file that names end tokens replaces the others. The tokenizer's own counts too,
        # as in vLLM, since a fine-tuned model often names its new one nowhere else.
        inner = self.fields.section("text_config")
        later, first, inside = (x.token_ids("eos_token_id") for x in (self._generation, self.fields, inner))
        self.end_tokens = self._ids(*(later or first or inside), self.tokenizer.end_token)
        self._former_end_tokens = self._ids(*later, *first, self.tokenizer.former_end_token)

    @property
    def stated_dtype(self) -> str:
        """The type that the config names for the weights, or else bfloat16."""
        sections = self.fields, self.fields.section("text_config")
        named = (fields.get(name) for fields in sections for name in ("dtype", "torch_dtype"))
        return next((name for name in named if name in ("float32", "bfloat16", "float16")), "bfloat16")

    def keep_names(self, renamed: Mapping[str, str]) -> None:
        """Keeps the stored name of each tensor that the layers call otherwise, for an export to use again."""
        if renamed:
            self._companions[TENSOR_NAMES] = json.dumps(renamed, sort_keys=True).encode()

    def empty(self, dtype: str, *, tied: bool, imported: bool = False) -> CausalLM:
        model = self._target.empty(self.family, dataclasses.replace(self.config, tied=tied), dtype, imported=imported)
        model.end_tokens = self.end_tokens
        return model

    def pretrained(self, model: CausalLM, recipe: Mapping[str, Any] | None, former_names: Sequence[str]) -> Pretrained:
        return self.known_as(model, Provenance.of(model, recipe, former_names))

    def known_as(self, model: CausalLM, known: Provenance) -> Pretrained:
        generation, files, former = self._generation.values, self._companions, self._former_end_tokens
        return Pretrained(model, self.tokenizer, self.end_tokens, generation, known, known, files, former)

    def _ids(self, *tokens: int | None) -> tuple[int, ...]:
        return tuple(sorted({token for token in tokens if token is not None and 0 <= token < self.config.vocabulary}))
