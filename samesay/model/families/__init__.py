"""The architectures that samesay runs, by the `model_type` in their config.json."""

from samesay.errors import CheckpointError, InputError
from samesay.model.causal import CausalLM
from samesay.model.families import (
    deepseek,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    images,
    llama,
    ministral,
    mistral,
    neox,
    olmo,
    phi,
    qwen,
    qwen_hybrid,
    smollm,
)
from samesay.model.files.fields import Fields

_FAMILIES: dict[str, type[CausalLM]] = {
    "deepseek_v3": deepseek.DeepseekV3,
    "gemma2": gemma.Gemma2,
    "gemma3_text": gemma.Gemma3,
    "gemma4_text": gemma4.Gemma4,
    "gemma4_unified_text": gemma4.Gemma4Unified,
    "gpt2": gpt2.Gpt2,
    "gpt_neox": neox.GptNeox,
    "gpt_oss": gpt_oss.GptOss,
    "granite": granite.Granite,
    "granitemoehybrid": granite.Granite4,
    "kimi_k2": deepseek.DeepseekV3,
    "llama": llama.Llama,
    "ministral": mistral.Mistral,
    "ministral3": ministral.Ministral3,
    "mistral": mistral.Mistral,
    "mixtral": mistral.Mixtral,
    "olmo2": olmo.Olmo2,
    "olmo3": olmo.Olmo3,
    "phi3": phi.Phi3,
    "qwen2": qwen.Qwen2,
    "qwen3": qwen.Qwen3,
    "qwen3_5_moe_text": qwen_hybrid.Qwen35Moe,
    "qwen3_5_text": qwen_hybrid.Qwen35,
    "qwen3_moe": qwen.Qwen3Moe,
    "qwen3_next": qwen_hybrid.Qwen3Next,
    "smollm3": smollm.SmolLM3,
}


def register(model_type: str, family: type[CausalLM]) -> None:
    """Makes checkpoints of this `model_type` load as this class, in place of any other of that name."""
    if not isinstance(model_type, str) or not (isinstance(family, type) and issubclass(family, CausalLM)):
        raise InputError(f"register takes a name and a subclass of CausalLM, not {model_type!r:.80} and {family!r:.80}")
    _FAMILIES[model_type] = family


def find(fields: Fields) -> type[CausalLM]:
    if (name := fields.text("model_type")) in _FAMILIES:
        return _FAMILIES[name]
    if name in images.MULTIMODAL:
        text = images.MULTIMODAL[name].text_fields(fields)
        if (inner := text.text("model_type")) in _FAMILIES:
            return images.inside(name, _FAMILIES[inner])
        raise CheckpointError(f"{text.source}: the text model's architecture, {inner!r:.80}, is not supported")
    known = ", ".join(sorted({*_FAMILIES, *images.MULTIMODAL}))
    raise CheckpointError(f"{fields.source}: the architecture {name!r:.80} is not supported; these are: {known}")
