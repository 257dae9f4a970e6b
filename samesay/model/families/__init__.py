"""The architectures that samesay runs, by the `model_type` in their config.json."""

from samesay.errors import CheckpointError, InputError
from samesay.model.causal import CausalLM
from samesay.model.families import gemma, gpt2, llama, mistral, qwen, smollm
from samesay.model.files.fields import Fields

_FAMILIES: dict[str, type[CausalLM]] = {
    "gemma2": gemma.Gemma2,
    "gemma3": gemma.Gemma3WithImages,
    "gemma3_text": gemma.Gemma3,
    "gpt2": gpt2.Gpt2,
    "llama": llama.Llama,
    "mistral": mistral.Mistral,
    "mixtral": mistral.Mixtral,
    "qwen2": qwen.Qwen2,
    "qwen3": qwen.Qwen3,
    "qwen3_moe": qwen.Qwen3Moe,
    "smollm3": smollm.SmolLM3,
}


def register(model_type: str, family: type[CausalLM]) -> None:
    """Makes checkpoints of this `model_type` load as this class, in place of any other of that name."""
    if not isinstance(model_type, str) or not (isinstance(family, type) and issubclass(family, CausalLM)):
        raise InputError(f"register takes a name and a subclass of CausalLM, not {model_type!r:.80} and {family!r:.80}")
    _FAMILIES[model_type] = family


def find(fields: Fields) -> type[CausalLM]:
    if (name := fields.text("model_type")) not in _FAMILIES:
        raise CheckpointError(
            f"{fields.source}: the architecture {name!r} is not supported; these are: {', '.join(sorted(_FAMILIES))}"
        )
    return _FAMILIES[name]
