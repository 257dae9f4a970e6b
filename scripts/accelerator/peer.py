"""transformers on the same shapes, as it comes: its own `generate`, not compiled."""

import functools
from typing import Any

from samesay.lab.chip.cases import DECODE, DTYPE, Cases, Figures, Setting, Skipped


def transformers(setting: Setting) -> Cases:
    for model, config in setting.models.items():
        yield f"{model} {DTYPE}", functools.partial(_decode, setting, config)


def _decode(setting: Setting, config: dict[str, Any]) -> Figures:
    try:
        import torch
        import transformers
    except ImportError as error:
        raise Skipped(f"{error.name} is not installed") from error
    if not torch.cuda.is_available() and not setting.on_cpu:
        raise Skipped("PyTorch cannot use this device")
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        settings = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
        prompt = torch.tensor([[5]])

    def generate(tokens: int) -> None:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        model.generate(prompt, do_sample=True, temperature=0.8, top_p=0.95, top_k=0, **lengths).tolist()

    return {"version": transformers.__version__, DECODE: 1 / setting.decoding(generate)}
