"""Logprobs in OpenAI's two forms. A float32 is written with the digits of its float64, so it loses no bit."""

import math
from collections.abc import Sequence
from typing import Any

from samesay.serving.openai.served import Served
from samesay.serving.outputs.replies import Chunk, Reply, TopLogprobs

_IMPOSSIBLE = -9999.0  # OpenAI's logprob for -inf, which JSON lacks


def chat_logprobs(served: Served, part: Reply | Chunk) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        text, data = served.token_text(token), list(served.token_bytes[token])
        return {"token": text, "logprob": _finite(logprob), "bytes": data, "id": token}

    content = [
        entry(token, logprob) | {"sampling_logprob": _finite(drawn), "top_logprobs": [entry(*x) for x in top.items()]}
        for token, logprob, drawn, top in zip(
            part.tokens,
            part.logprobs,
            part.sampling_logprobs,
            part.top_logprobs or [{}] * len(part.tokens),
            strict=True,
        )
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(
    served: Served,
    tokens: Sequence[int],
    logprobs: Sequence[float | None],
    tops: Sequence[TopLogprobs],
    offsets: list[int],
) -> dict[str, list[Any]]:
    """The older form, in columns. A prompt's first token has no logprob, and each other is among its own top ones."""
    top_logprobs = [
        None if logprob is None else _by_text(served, top | {token: logprob})
        for token, logprob, top in zip(tokens, logprobs, tops or [{}] * len(tokens), strict=True)
    ]
    return {
        "tokens": list(map(served.token_text, tokens)),
        "token_logprobs": [None if logprob is None else _finite(logprob) for logprob in logprobs],
        "top_logprobs": top_logprobs,
        "text_offset": offsets,
    }


def _by_text(served: Served, top: TopLogprobs) -> dict[str, float]:
    """Two tokens may have one text, and then the less likely one goes by its id."""
    named: dict[str, float] = {}
    for token, logprob in top.items():
        text = served.token_text(token)
        named[f"token_id:{token}" if text in named else text] = _finite(logprob)
    return named


def _finite(logprob: float) -> float:
    return _IMPOSSIBLE if logprob == -math.inf else logprob
