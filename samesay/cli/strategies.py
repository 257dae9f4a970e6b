"""Named settings from the command line, as in "top_k=40,temperature=0.8"."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.serving.batches.cells import read_cell
from samesay.serving.batches.columns import SETTINGS, meaning

_NAMED: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "sampled": {},
    "beam": {"beams": 4},
    "vote": {"n": 5},
}
_DRAWING = "temperature", "top_k", "top_p", "min_p", "typical_p", "mirostat_tau", "mirostat_eta"


def read(texts: Sequence[str], common: Mapping[str, Any]) -> dict[str, Sampling]:
    """Each strategy's settings, by its text. A beam search takes none of the `common` ones that say how to draw."""
    strategies = {}
    for text in texts:
        try:
            pairs = [pair for part in re.split(r",(?=\s*[A-Za-z])", text) for pair in _part(part).items()]
            if len(own := dict(pairs)) < len(pairs):
                raise InputError("it gives one setting twice")
            shared = {name: value for name, value in common.items() if not ("beams" in own and name in _DRAWING)}
            strategies[text] = Sampling(**shared | own)
        except InputError as error:
            raise InputError(f"the strategy {text}: {error}; --strategy chooses others") from None
    return strategies


def _part(text: str) -> dict[str, Any]:
    written, equals, cell = text.strip().partition("=")
    if not equals and written in _NAMED:
        return _NAMED[written]
    if (name := meaning(written) or "") not in SETTINGS or (value := read_cell(name, cell)) is None:
        raise InputError(f"{text!r} is neither a setting with a value, as in top_p=0.9, nor one of {', '.join(_NAMED)}")
    return {name: value}
