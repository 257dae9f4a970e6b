"""What a grammar cannot rule out, and so is looked for in the finished JSON."""

import json
import math
from typing import Any

from samesay.decode.sampling import Sampling


def strict_decoder(sampling: Sampling, text: str) -> json.JSONDecoder:
    """A repeated key can break a schema only if keys are counted, or if an escape hid it from the grammar."""
    counted = any('"minProperties"' in schema for schema in (sampling.json_schema or "", *sampling.tools))
    return json.JSONDecoder(parse_float=_finite, object_pairs_hook=_unique if counted or "\\u" in text else None)


def flaw_in(sampling: Sampling, answer: str) -> str | None:
    try:
        if sampling.json_schema is not None:
            strict_decoder(sampling, answer).decode(answer)
    except (ValueError, RecursionError) as error:
        return f"the answer cannot be read: {error}"
    return None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is too large for a float")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return fields
