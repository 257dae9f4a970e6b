"""Models as pure functions, and the checkpoints, tokenizers and adapters they come with."""

from samesay.model import layers
from samesay.model.causal import CausalLM, forward
from samesay.model.checkpoints.checkpoint import Pretrained
from samesay.model.checkpoints.exports.exporting import export
from samesay.model.checkpoints.loading import load
from samesay.model.checkpoints.stored import save
from samesay.model.checkpoints.updating import with_weights
from samesay.model.config import Config
from samesay.model.families import register
from samesay.model.files.fields import Fields
from samesay.model.lora.adapter import Adapter
from samesay.model.lora.adapting import adapt, merge
from samesay.model.rewriting import quantize
from samesay.model.text.tokenizer import Tokenizer
from samesay.model.whole.scoring import logits, score
from samesay.model.whole.tapping import Activations, activations

__all__ = [
    "Activations",
    "Adapter",
    "CausalLM",
    "Config",
    "Fields",
    "Pretrained",
    "Tokenizer",
    "activations",
    "adapt",
    "export",
    "forward",
    "layers",
    "load",
    "logits",
    "merge",
    "quantize",
    "register",
    "save",
    "score",
    "with_weights",
]
