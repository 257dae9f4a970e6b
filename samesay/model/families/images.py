"""The text model of a checkpoint that also has an image encoder. The encoder is never read."""

import functools
import re
from typing import Any, ClassVar, NamedTuple

from samesay.errors import CheckpointError
from samesay.model.causal import CausalLM
from samesay.model.config import Config
from samesay.model.files.fields import Fields
from samesay.model.rope import for_text

_OF_IMAGES = re.compile(
    r"(model\.)?(vision_tower|multi_modal_projector|visual|vision_model|connector|image_newline"
    r"|audio_tower|embed_audio|embed_vision|vision_embedder)\b"
)
# transformers leaves these out of a text_config that has them at their defaults.
_SIZES = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}
_DEFAULTS = {
    "llama": _SIZES | {"intermediate_size": 11008},
    "mistral": _SIZES | {"intermediate_size": 14336},
    "qwen2": _SIZES | {"intermediate_size": 22016, "vocab_size": 151936},
}
_MARKS = "bos_token_id", "pad_token_id"


class Multimodal(NamedTuple):
    """A kind of checkpoint that, given only text, computes just what its text model does."""

    text_type: str  # unless its text_config names another
    tied: bool = False  # unless either config says
    holder: str = "language_model"  # the text model's name among transformers' modules
    defaults: dict[str, Any] | None = None  # for a text model that has a type of its own, and is read as `text_type`

    def text_fields(self, fields: Fields) -> Fields:
        """The config of the text model by itself."""
        is_flat = not fields.get("text_config")
        text = fields if is_flat else fields.section("text_config")
        kind = self.text_type if is_flat or self.defaults is not None else text.text("model_type", self.text_type)
        tied = fields.flag("tie_word_embeddings", self.tied) or text.flag("tie_word_embeddings", False)
        values = {**_DEFAULTS.get(kind, {}), **(self.defaults or {}), **text.values}
        values = {name: x for name, x in values.items() if name not in ("architectures", "vision_config")}
        return for_text(Fields(values, text.source).replaced(model_type=kind, tie_word_embeddings=tied))


_QWEN2 = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80}
MULTIMODAL = {
    "gemma3": Multimodal("gemma3_text", tied=True),
    "gemma4": Multimodal("gemma4_text", tied=True),
    "gemma4_unified": Multimodal("gemma4_unified_text", tied=True),
    "idefics3": Multimodal("llama", holder="text_model"),
    "internvl": Multimodal("qwen2", tied=True),
    "llava": Multimodal("llama"),
    "llava_next": Multimodal("llama"),
    "llava_onevision": Multimodal("qwen2"),
    "mistral3": Multimodal("mistral", tied=True),
    "qwen2_5_vl": Multimodal("qwen2", defaults=_QWEN2),
    "qwen2_vl": Multimodal("qwen2", defaults=_QWEN2),
    "qwen3_5": Multimodal("qwen3_5_text"),
    "qwen3_5_moe": Multimodal("qwen3_5_moe_text"),
    "qwen3_vl": Multimodal("qwen3", defaults={"rope_theta": 5e5, "max_position_embeddings": 128000}),
    "smolvlm": Multimodal("llama", holder="text_model"),
}


def text_name(stored: str) -> str | None:
    """What the text model by itself calls a stored tensor. None for one of an encoder of images or sound."""
    if _OF_IMAGES.match(stored):
        return None
    return re.sub(r"^model\.(language|text)_model\.", "model.", stored).removeprefix("language_model.")


class TextModel(CausalLM):
    """A family, under the names that it has inside a larger model."""

    architectures = ()
    alone: ClassVar[type[CausalLM]]
    whole: ClassVar[Multimodal]

    @classmethod
    def read_config(cls, fields: Fields) -> Config:
        listed = fields.get("architectures") or []
        for name in listed if isinstance(listed, list) else [listed]:
            if not str(name).endswith(("ForConditionalGeneration", "ForCausalLM")):
                raise CheckpointError(f"{fields.source}: architectures has {name!r:.80}, which does not generate text")
        return cls.alone.read_config(cls.whole.text_fields(fields))

    @classmethod
    def tensor_name(cls, stored: str) -> str | None:
        return (name := text_name(stored)) and cls.alone.tensor_name(name)

    def module_name(self, name: str) -> str:
        return super().module_name(name).replace("model.", f"model.{self.whole.holder}.", 1)

    def config_alone(self, fields: Fields) -> dict[str, Any]:
        """The config of an export, which has no encoder. Its end tokens are those that the whole had."""
        marks = {name: fields.get(name) for name in _MARKS if fields.get(name) is not None}
        own = {"architectures": [*self.alone.architectures[:1]] or None, "eos_token_id": [*self.end_tokens] or None}
        return {**marks, **self.whole.text_fields(fields).values, **own}


@functools.cache
def inside(model_type: str, family: type[CausalLM]) -> type[CausalLM]:
    """A family as the text model of this kind of checkpoint."""
    members = {"alone": family, "whole": MULTIMODAL[model_type], "__module__": family.__module__}
    return type(family)(family.__name__, (TextModel, family), members)  # type: ignore[misc]
