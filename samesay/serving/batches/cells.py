"""A setting's value, from the text in a table's cell."""

import re
import typing
from typing import Any

from samesay import json_text
from samesay.decode.constraints import NONE
from samesay.errors import InputError
from samesay.serving.batches.columns import SETTINGS

_FLAGS = dict.fromkeys(("true", "yes", "1"), True) | dict.fromkeys(("false", "no", "0"), False)
_MISSING = {"na", "n/a", "null", "none"}
LITERAL = "stop", "regex", "grammar", "cache_salt"  # in which "none" and spaces mean something
_GROUPED = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"  # a thousand in one country, and one in another


def read_cell(name: str, text: str) -> Any:
    """The value that a cell gives the setting `name`, or None if it sets nothing."""
    if (word := text.strip()) in ("", "NA"):
        return None
    if name in LITERAL:
        return _stop(text) if name == "stop" else text
    if word.casefold() in _MISSING and (name, word.casefold()) != ("tool_choice", NONE):
        return None
    if SETTINGS.get(name) in (str, str | None):
        return word
    kinds = typing.get_args(SETTINGS.get(name)) or (SETTINGS.get(name),)
    if name == "stop_tokens":
        return [_integer(name, part) for part in re.split(r"[,;\s]+", word.strip("[] ")) if part]
    if bool in kinds:
        return _FLAGS.get(word.casefold(), word)
    if int in kinds:
        return _integer(name, word)
    if float in kinds:
        return _real(name, word)
    return json_text.loads(word, f"{name} ({word!r:.80})")


def _stop(text: str) -> Any:
    """The stop strings in a cell: a JSON list, or else the one string."""
    if re.match(r"""\s*\[\s*["'\]]""", text):
        try:
            return json_text.loads(text, "stop")
        except InputError:
            raise InputError(f'stop must be one string, or a JSON list like ["a", "b"], but is {text!r:.80}') from None
    if re.search(r"\\[nt]", text):
        raise InputError(
            f'stop is {text}, which is ambiguous; for a newline write ["\\n"], and for a backslash ["\\\\"]'
        )
    return text


def _integer(name: str, word: str) -> Any:
    if re.fullmatch(_GROUPED, word):
        raise InputError(f"{name} is {word!r}, which is ambiguous; write it with digits alone")
    if whole := re.fullmatch(r"([+-]?\d{1,30})([.,]0+)?", word):
        return int(whole[1])
    if re.fullmatch(r"[\d.,]+e\+?\d+", word, re.IGNORECASE):
        raise InputError(f"{name} is {word!r}, which a spreadsheet may have rounded; write all its digits")
    return word  # which Sampling refuses


def _real(name: str, word: str) -> Any:
    if "," in word and re.fullmatch(_GROUPED, word):
        raise InputError(f"{name} is {word!r}, which is ambiguous; write it with a decimal point, or digits alone")
    try:
        return float(word.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return word
