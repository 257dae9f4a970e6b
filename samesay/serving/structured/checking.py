"""Checks of finished JSON, for the flaws that a grammar cannot rule out."""

import json
import math
from typing import Any

from samesay import json_text
from samesay.decode.sampling import Sampling
from samesay.errors import InputError


def strict_decoder(sampling: Sampling, text: str) -> json.JSONDecoder:
    """A decoder that refuses infinity, and a repeated key where keys are counted or an escape may have hidden it."""
    counted = any('"minProperties"' in schema for schema in (sampling.json_schema or "", *sampling.tools))
    return json.JSONDecoder(parse_float=_finite, object_pairs_hook=_unique if counted or "\\u" in text else None)


def flaw_in(sampling: Sampling, answer: str) -> str | None:
    try:
        if sampling.json_schema is not None:
            json_text.loads(answer, "the answer", strict_decoder(sampling, answer))
    except InputError as error:
        return str(error)
    return None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is too large for a float")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return fields
