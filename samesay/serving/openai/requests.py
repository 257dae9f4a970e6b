"""Reads the body of a request for a completion or a chat completion into prompts and a `Sampling`."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from samesay import checks
from samesay.decode.sampling import MAX_TOP_LOGPROBS, Sampling
from samesay.errors import InputError
from samesay.serving.inputs.prompts import Prompt
from samesay.serving.openai.errors import RequestError
from samesay.serving.openai.fields import Fields
from samesay.serving.openai.served import Served

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
NO_LIMIT = 2**31 - 1  # as max_tokens. The input processor lowers it to the room that the context has.
_LEAST_TOP_P = 1e-6  # for OpenAI's 0: it keeps only the most likely token

_TOOL_SETTINGS = "tools", "tool_choice", "tool_format"
_READ_APART = "processors", "guard", "adapter", "max_tokens", "top_logprobs", *_TOOL_SETTINGS
_SETTINGS = [field.name for field in dataclasses.fields(Sampling) if field.name not in _READ_APART]
_WITHOUT_EFFECT = {  # on a reply, at OpenAI too
    "user": str,
    "safety_identifier": str,
    "metadata": dict,
    "store": bool,
    "service_tier": str,
    "prediction": dict,
    "prompt_cache_key": str,
    "prompt_cache_retention": str,
    "prompt_cache_options": dict,
}
_NEUTRAL = {"modalities": ["text"], "verbosity": "medium", "suffix": ""}
ADVICE = {
    "audio": "replies are text",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "moderation": "a guard needs the library",
    "web_search_options": "offer a tool that searches",
    "adapter": "give the adapter's name as the model",
    "processors": "functions need the library",
    "guard": "functions need the library",
    # vLLM's names
    "chat_template_kwargs": "use template_args",
    "add_generation_prompt": "use continue_final_message",
    "stop_token_ids": "use stop_tokens",
    "guided_json": "use response_format",
    "guided_regex": "use regex",
    "guided_choice": "use choices",
    "guided_grammar": "use grammar",
    "structured_outputs": "use response_format, regex, choices or grammar",
    "use_beam_search": "use beams",
    "prompt_logprobs": f"use echo and logprobs, at {COMPLETIONS}",
    "truncate_prompt_tokens": "use truncate",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompletionRequest:
    """What a body asks for. Its choices are in order of prompt, and then of sample."""

    is_chat: bool
    model: str | None  # as it was given. If it names an adapter, `sampling` has that.
    prompts: list[Prompt]  # a chat has one
    sampling: Sampling
    generates: bool = True  # false for max_tokens=0, which only echoes
    echo: bool = False
    logprobs: bool = False
    parallel_tool_calls: bool = True
    stream: bool = False
    include_usage: bool = False
    return_token_ids: bool = False
    return_record: bool = False
    fingerprint: str | None = None  # that it is pinned to


def read_request(url: str, body: Any, served: Served, flags: Mapping[str, Any] = {}) -> CompletionRequest:
    """The request in a body that was sent to `url`. Messages and tools are left for the input processor to check.

    `flags` are a batch job's settings. The body overrides them, and they override the checkpoint's.
    """
    if url not in (CHAT, COMPLETIONS):
        raise RequestError(f"the url must be {CHAT} or {COMPLETIONS}, but is {url!r:.80}", "url", status=404)
    fields = Fields(body)
    settings = fields.given(*_SETTINGS)
    asked = _chat(fields, settings) if url == CHAT else _completion(fields, settings)
    if (model := fields.take("model", str)) in served.adapters:
        settings["adapter"] = model
    _response_format(fields.section("response_format"), settings)
    asked |= _delivery(fields)
    for name, kind in _WITHOUT_EFFECT.items():
        fields.take(name, kind)
    for name, neutral in _NEUTRAL.items():
        if fields.take(name, default=neutral) != neutral:
            raise fields.error(name, f"is not supported, except as {neutral!r}", "unsupported_parameter")
    effort = fields.take("reasoning_effort", str) if url == CHAT else None
    fields.finish(ADVICE)
    settings = {**flags, **settings}
    if url == COMPLETIONS and served.tokenizer.thinking_markers and "thinking_budget" not in settings:
        settings.setdefault("thinking_markers", ())  # a completion is all that the model writes
    sampling = _sampling(settings, served)
    if effort is not None:
        sampling = _sampling(settings | {"template_args": _with_effort(sampling, effort, served)}, served)
    return CompletionRequest(is_chat=url == CHAT, model=model, sampling=sampling, **asked)


def read_messages(fields: Fields) -> list[Any]:
    messages = fields.need("messages", list)
    if not messages or not isinstance(messages[0], dict):  # or it would be taken for a list of tokens
        raise fields.error("messages", "must be like [{'role': 'user', 'content': 'Hi'}], with one message or more")
    return messages


def _chat(fields: Fields, settings: dict[str, Any]) -> dict[str, Any]:
    messages = read_messages(fields)
    limits = {name: fields.take(name, int) for name in ("max_completion_tokens", "max_tokens")}
    if len(given := set(limits.values()) - {None}) > 1:
        raise fields.error("max_tokens", "and max_completion_tokens differ; give one")
    settings["max_tokens"] = given.pop() if given else NO_LIMIT
    logprobs, settings["top_logprobs"] = fields.take("logprobs", bool, False), fields.take("top_logprobs", int, 0)
    if settings["top_logprobs"] and not logprobs:
        raise fields.error("top_logprobs", "needs logprobs to be true")
    settings |= fields.given(*_TOOL_SETTINGS)
    parallel = fields.take("parallel_tool_calls", bool, True)
    return {"prompts": [messages], "logprobs": logprobs, "parallel_tool_calls": parallel}


def _completion(fields: Fields, settings: dict[str, Any]) -> dict[str, Any]:
    prompt = fields.need("prompt")
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    if not all(isinstance(x, str) or (isinstance(x, list) and set(map(type, x)) <= {int}) for x in prompts):
        raise fields.error("prompt", "must be a string, a list of token ids, or a list of either", "invalid_type")
    echo, limit = fields.take("echo", bool, False), fields.take("max_tokens", int, NO_LIMIT)
    if limit == 0 and not echo:
        raise fields.error("max_tokens", "can be 0 only with echo, which then scores the prompt")
    settings["max_tokens"] = limit or 1
    if (top := fields.take("logprobs", int)) is not None:
        if not 0 <= top <= MAX_TOP_LOGPROBS:
            raise fields.error("logprobs", f"must be from 0 to {MAX_TOP_LOGPROBS}, but is {top!r:.80}")
        settings["top_logprobs"] = top
    if fields.take("best_of", int, 1) not in (1, settings.get("n")):
        raise fields.error("best_of", "is not supported, except as n; use beams", "unsupported_parameter")
    if not limit and (unused := sorted(name for name in ("truncate", "beams") if settings.get(name))):
        raise fields.error(unused[0], "does nothing with max_tokens=0")
    return {"prompts": prompts, "echo": echo, "generates": limit != 0, "logprobs": top is not None}


def _response_format(fields: Fields, settings: dict[str, Any]) -> None:
    kind, schema = fields.take("type", str), {"type": "object"}
    if kind not in (None, "text", "json_object", "json_schema"):
        raise fields.error("type", f"must be text, json_object or json_schema, but is {kind!r:.80}")
    if kind == "json_schema":
        named = fields.section("json_schema")
        schema = named.need("schema", dict)
        for name, its_kind in (("name", str), ("description", str), ("strict", bool)):
            named.take(name, its_kind)
        named.finish()
    fields.finish()
    if settings.get("tools") and settings.get("tool_choice", "auto") not in ("auto", "none"):
        return  # the reply must be a call, so it has no answer to shape
    if kind == "text":
        settings.setdefault("json_schema", None)  # in place of a batch job's
    elif kind and settings.setdefault("json_schema", schema) is not schema:
        raise RequestError("response_format and json_schema each say what the answer must be; give one", "json_schema")


def _delivery(fields: Fields) -> dict[str, Any]:
    """The fields that say how replies are sent, and change none."""
    flags = {name: fields.take(name, bool, False) for name in ("stream", "return_token_ids", "return_record")}
    options = fields.section("stream_options")
    flags["include_usage"] = options.take("include_usage", bool, False)
    options.take("include_obfuscation", bool)
    options.finish()
    return flags | {"fingerprint": fields.take("fingerprint", str)}


def _with_effort(sampling: Sampling, effort: str, served: Served) -> dict[str, Any]:
    """The template's arguments, with the one that gpt-oss's takes."""
    name, tokenizer = "reasoning_effort", served.tokenizer
    # With no template, the chat itself is refused.
    if tokenizer.chat_fingerprint and not tokenizer.template.reads(name):
        message = f"{name} is not supported by this model's chat template; use thinking_budget"
        raise RequestError(message, name, "unsupported_parameter")
    return json.loads(str(sampling.template_args or "{}")) | {name: effort}


def _sampling(settings: dict[str, Any], served: Served) -> Sampling:
    try:
        if type(seed := settings.get("seed")) is int and seed < 0:  # OpenAI's are signed
            settings["seed"] = checks.integer("seed", seed, -(2**63), 2**64 - 1) + 2**64
        if type(settings.get("top_p")) in (int, float) and settings["top_p"] == 0:
            settings["top_p"] = _LEAST_TOP_P
        return served.suggested.sampling(**settings)
    except InputError as error:
        first_word = re.split(r"\W", str(error), maxsplit=1)[0]
        raise RequestError(str(error), first_word if first_word in settings else None, "invalid_value") from None
