"""Pictures of what the lab finds."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from samesay.errors import InputError
from samesay.lab.evaluation import Evaluation
from samesay.lab.explaining import Explanation
from samesay.lab.inspecting import Inspection
from samesay.lab.pictures import decoding, evaluations, markup
from samesay.lab.probing import Probe
from samesay.lab.recall import Recall
from samesay.lab.tasks import Accuracy
from samesay.storage import local_path

PICTURES, HTML = (".png", ".svg", ".pdf"), (".html",)
_OF_ONE: dict[type, Any] = {Inspection: decoding.draw_inspection, Explanation: decoding.draw_explanation}
_OF_SEVERAL: dict[type, Any] = {
    Evaluation: evaluations.draw,
    Recall: evaluations.draw_recalls,
    Probe: decoding.draw_probes,
    Accuracy: decoding.draw_accuracies,
}
# Model text is not to be read as a formula.
_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
}


def check_path(path: str | os.PathLike[str], suffixes: tuple[str, ...] = PICTURES) -> None:
    if local_path(path, "a picture").suffix.lower() not in suffixes:
        raise InputError(f"a picture's name must end in {', '.join(suffixes)}, but is {path}")
    if not os.access(Path(path).parent, os.W_OK) or Path(path).is_dir():
        raise InputError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")


def plot(found: Any, path: str | os.PathLike[str]) -> None:
    """Saves a picture of what a function of the lab gave, as .png, .svg or .pdf. An `Inspection` may also be .html."""
    check_path(path, PICTURES + HTML * isinstance(found, Inspection))
    if (draw := _OF_ONE.get(type(found))) is None:
        found = list(found) if isinstance(found, Iterable) else [found]
        if len(kinds := set(map(type, found))) != 1 or (draw := _OF_SEVERAL.get(kinds.pop())) is None:
            raise InputError(
                "plot takes what evaluate, evaluate_recall, evaluate_task, inspect, probe or explain gives, "
                f"not {found!r:.80}"
            )
    try:
        if Path(path).suffix.lower() in HTML:
            Path(path).write_text(markup.render(found), "utf-8")
            return
        import matplotlib  # slow to import
        from matplotlib.figure import Figure

        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # it is drawn as a box
            draw(figure := Figure(layout="constrained"), found)
            figure.savefig(path, dpi=100)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
