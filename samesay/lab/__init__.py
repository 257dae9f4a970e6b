"""What people do with a model, beyond asking it for replies."""

from samesay.lab.evaluation import Evaluation, Variant, evaluate
from samesay.lab.explaining import Explanation, explain
from samesay.lab.finetuning import Trained, Training, finetune
from samesay.lab.inspecting import Inspection, inspect
from samesay.lab.pictures import plot
from samesay.lab.probing import Probe, probe
from samesay.lab.quantizing import Gptq, quantize
from samesay.lab.questions import Question, read_questions
from samesay.lab.tasks import Accuracy, evaluate_task

__all__ = [
    "Accuracy",
    "Evaluation",
    "Explanation",
    "Gptq",
    "Inspection",
    "Probe",
    "Question",
    "Trained",
    "Training",
    "Variant",
    "evaluate",
    "evaluate_task",
    "explain",
    "finetune",
    "inspect",
    "plot",
    "probe",
    "quantize",
    "read_questions",
]
