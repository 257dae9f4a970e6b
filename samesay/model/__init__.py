"""Models as pure functions, and the checkpoints, tokenizers and adapters they come with."""

from samesay.model import layers
from samesay.model.adapter import Adapter
from samesay.model.adapting import adapt, merge
from samesay.model.causal import CausalLM, forward
from samesay.model.checkpoint import Pretrained
from samesay.model.config import Config
from samesay.model.families import register
from samesay.model.fields import Fields
from samesay.model.loading import load
from samesay.model.rewriting import quantize
from samesay.model.scoring import logits, score
from samesay.model.stored import save
from samesay.model.tokenizer import Tokenizer
from samesay.model.updating import with_weights

__all__ = [
    "Adapter",
    "CausalLM",
    "Config",
    "Fields",
    "Pretrained",
    "Tokenizer",
    "adapt",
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
