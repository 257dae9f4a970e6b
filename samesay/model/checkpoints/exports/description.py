"""What an export says of its model: the config, the tokenizer's files, and the names of tensors and projections."""

import json
from typing import Any, Protocol, runtime_checkable

from samesay.errors import InputError
from samesay.model.checkpoints.checkpoint import TENSOR_NAMES, Pretrained
from samesay.model.files.fields import Fields
from samesay.model.lora import experts
from samesay.model.lora.adapter import Adapter, pairs_of
from samesay.model.text.config import FIRST_TYPE

CONFIG = "config.json"
# Settings that describe its files, not the model.
_OF_THE_SOURCE = "quantization_config", "compression_config", "transformers_weights"


@runtime_checkable
class PartOfMore(Protocol):
    """A family that is the language model of a larger one, whose other weights samesay does not hold."""

    def config_alone(self, fields: Fields) -> dict[str, Any]:
        """A config.json for the language model by itself, in which tensors have the layers' own names."""


class Description:
    """An export's `config`, its other small `files`, and its names for tensors."""

    def __init__(self, loaded: Pretrained, quantization: dict[str, Any] | None) -> None:
        self._model = model = loaded.model
        self.files = {name: x for name, x in loaded.companions.items() if name not in (CONFIG, TENSOR_NAMES)}
        config, self._tensors = json.loads(loaded.companions[CONFIG]), {}
        if isinstance(model, PartOfMore):
            config = model.config_alone(Fields(config, CONFIG)) | {FIRST_TYPE: model.config.family}
        elif TENSOR_NAMES in loaded.companions:
            self._tensors = json.loads(loaded.companions[TENSOR_NAMES])
        self._modules = {own.rpartition(".")[0]: x.rpartition(".")[0] for own, x in self._tensors.items()}
        self.config = {name: value for name, value in config.items() if name not in _OF_THE_SOURCE}
        # transformers 4 reads the type under its second name.
        self.config |= {"dtype": model.dtype, "torch_dtype": model.dtype, "tie_word_embeddings": model.config.tied}
        if quantization:
            self.config["quantization_config"] = quantization

    def stored_name(self, name: str) -> str:
        """What the source called one of the layers' tensors, or would have, had it been in this layout."""
        module, dot, part = name.rpartition(".")
        stored = self._tensors.get(name, f"{self._modules.get(module, module)}{dot}{part}")
        if (read := self._model.tensor_name(stored)) != name:
            raise InputError(
                f"the checkpoint's name for {name} is not known: this family reads {stored} as {read}; "
                "load the model's first checkpoint, and give it these weights with with_weights"
            )
        return stored

    def adapter(self, adapter: Adapter) -> dict[str, experts.Pair]:
        """An adapter's pairs, under the names that PEFT will find in the export."""
        pairs = experts.stacked(pairs_of(adapter), self._model.config.experts)
        if self._tensors:  # the layers' names are not the checkpoint's, and so say nothing of PEFT's
            return pairs
        tensors = {stored: self._model.tensor_name(f"{stored}.weight") for stored in pairs}
        used = {stored: tensor for stored, tensor in tensors.items() if tensor and not self._model.is_spare(tensor)}
        names = {stored: tensor.removesuffix(".weight") for stored, tensor in used.items()}
        if not isinstance(self._model, PartOfMore):
            names = {stored: self._model.module_name(name) for stored, name in names.items()}
        return {name: pairs[stored] for stored, name in names.items()}
