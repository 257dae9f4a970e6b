"""Model text and settings, in a form that is safe to show."""

import json
import unicodedata
from collections.abc import Iterable

from samesay.serving.core import Core

# The upper end of each band of probability, with its name and its colour.
BANDS = (
    (0.02, "under 2%", (244, 150, 140)),
    (0.1, "2 to 10%", (250, 195, 140)),
    (0.3, "10 to 30%", (250, 232, 160)),
    (0.7, "30 to 70%", (205, 228, 240)),
    (1.01, "over 70%", (240, 244, 248)),
)


def band(probability: float) -> int:
    return next(index for index, (upper, *_) in enumerate(BANDS) if probability < upper)


def token_texts(core: Core, tokens: Iterable[int]) -> dict[int, str]:
    """The text of each token. Part of a character is shown as bytes, as in \\xf0."""
    table = core.inputs.tokenizer.token_bytes(core.inputs.vocabulary)
    return {token: table[token].decode(errors="backslashreplace") for token in sorted(tokens)}


def visible(text: str) -> str:
    """Spells out what would command a terminal or reorder a line. Newlines and tabs stay."""
    return "".join(x.encode("unicode_escape").decode() if _is_hidden(x) else x for x in text)


def quoted(text: str, most: int = 60) -> str:
    return visible(json.dumps(text if len(text) <= most else f"{text[: most - 3]}...", ensure_ascii=False))


def percent(probability: float) -> str:
    if probability == 0:
        return "0"
    return f"{probability:.1%}" if probability >= 0.001 else f"{probability:.0e}"


def _is_hidden(character: str) -> bool:
    return unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp") and character not in "\n\t\u200c\u200d"
