"""What people do with a model, beyond asking it for replies."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samesay.lab.calibration.settings import Gptq
    from samesay.lab.evaluation import Evaluation, evaluate
    from samesay.lab.explaining import Explanation, explain
    from samesay.lab.finetuning import Trained, Training, finetune
    from samesay.lab.inspecting import Inspection, inspect
    from samesay.lab.pictures import plot
    from samesay.lab.probing import Probe, probe
    from samesay.lab.quantizing import quantize
    from samesay.lab.questions import Question, read_questions
    from samesay.lab.recall import Recall, evaluate_recall
    from samesay.lab.tasks import Accuracy, evaluate_task
    from samesay.lab.variants import Variant

__all__ = [
    "Accuracy",
    "Evaluation",
    "Explanation",
    "Gptq",
    "Inspection",
    "Probe",
    "Question",
    "Recall",
    "Trained",
    "Training",
    "Variant",
    "evaluate",
    "evaluate_recall",
    "evaluate_task",
    "explain",
    "finetune",
    "inspect",
    "plot",
    "probe",
    "quantize",
    "read_questions",
]
_HOMES = {
    "calibration.settings": ("Gptq",),
    "evaluation": ("Evaluation", "evaluate"),
    "explaining": ("Explanation", "explain"),
    "finetuning": ("Trained", "Training", "finetune"),
    "inspecting": ("Inspection", "inspect"),
    "pictures": ("plot",),
    "probing": ("Probe", "probe"),
    "quantizing": ("quantize",),
    "questions": ("Question", "read_questions"),
    "recall": ("Recall", "evaluate_recall"),
    "tasks": ("Accuracy", "evaluate_task"),
    "variants": ("Variant",),
}


def __getattr__(name: str) -> Any:
    """Imports a tool on first use, so that the processes of `chip` import only what they need."""
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"samesay.lab.{home}"), name)
    raise AttributeError(f"module 'samesay.lab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
