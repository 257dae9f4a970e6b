"""Reads the bodies of /tokenize and /detokenize. OpenAI has neither, so they are vLLM's."""

from typing import Any, NamedTuple

from samesay.decode.sampling import CHAT_SETTINGS, Sampling
from samesay.serving.inputs.prompts import Prompt
from samesay.serving.openai.fields import Fields
from samesay.serving.openai.requests import ADVICE, read_messages


class TokenizeRequest(NamedTuple):
    model: str | None
    prompt: Prompt
    sampling: Sampling = Sampling()  # only for a chat
    add_start: bool = True  # only for a text


def read_tokenize(body: Any) -> TokenizeRequest:
    fields = Fields(body)
    model = fields.take("model", str)
    if (text := fields.take("prompt", str)) is not None:
        request = TokenizeRequest(model, text, add_start=fields.take("add_special_tokens", bool, True))
    elif body.get("messages") is None:
        raise fields.error("prompt", "is missing, and so is messages; give one", "missing_required_parameter")
    else:
        settings = fields.given("tools", "tool_format", *CHAT_SETTINGS)
        request = TokenizeRequest(model, read_messages(fields), Sampling(**settings))
    fields.finish(ADVICE)
    return request


def read_detokenize(body: Any) -> tuple[str | None, list[int]]:
    """The model, if one is named, and the tokens."""
    fields = Fields(body)
    model, tokens = fields.take("model", str), fields.need("tokens", list)
    if not set(map(type, tokens)) <= {int}:
        raise fields.error("tokens", "must be a list of integers", "invalid_type")
    fields.finish()
    return model, tokens
