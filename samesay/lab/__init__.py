"""What people do with a model, beyond asking it for replies."""

from samesay.lab.evaluation import Evaluation, Variant, evaluate
from samesay.lab.finetuning import Trained, Training, finetune
from samesay.lab.plots import plot_evaluations
from samesay.lab.quantizing import Gptq, quantize

__all__ = [
    "Evaluation",
    "Gptq",
    "Trained",
    "Training",
    "Variant",
    "evaluate",
    "finetune",
    "plot_evaluations",
    "quantize",
]
