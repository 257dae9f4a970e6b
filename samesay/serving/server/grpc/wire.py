"""The library's types as protocol buffers, and back. No bit is lost either way."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from samesay import json_text
from samesay.decode.sampling import Sampling, as_json
from samesay.decode.steering import Steer
from samesay.errors import InputError
from samesay.model.text.messages import check_messages
from samesay.serving.inputs.prompts import Prompt, plain_prompt
from samesay.serving.outputs.replies import Chunk, Reply, ToolCall
from samesay.serving.server.metrics import Summary
from samesay.v1 import inference_pb2 as pb

_PER_TOKEN = "tokens", "logprobs", "sampling_logprobs"
_SCALARS = "text", "reasoning", "reasoning_tokens", "sample"


def parse(kind: type[Message], data: bytes) -> Message:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        cause = "it is damaged, is nested too deeply, or has text that is not UTF-8"
        raise InputError(f"this is not a valid {kind.DESCRIPTOR.name}: {cause}") from None


def optional(message: Any, name: str) -> Any:
    """The value of a field, or None if the message leaves it out or has no such field."""
    return getattr(message, name) if hasattr(message, name) and message.HasField(name) else None


def read_request(request: Message) -> tuple[Any, ...]:
    """A request's contents, as the arguments of the frontend's method for it."""
    _refuse_unknown_fields(request)
    match request:
        case pb.GenerateRequest():
            return _read_prompt(request), _read_sampling(request.sampling)
        case pb.ScoreRequest():
            kv_budget, steer = optional(request, "kv_budget"), _read_steers(request)
            return _read_prompt(request), Sampling(kv_budget=kv_budget, adapter=request.adapter or None, steer=steer)
        case pb.TokenizeRequest():
            return (_read_prompt(request, ("text", "messages")),)
        case pb.DetokenizeRequest():
            return (list(request.tokens),)
    return ()


def _refuse_unknown_fields(request: Message) -> None:
    """A newer client's setting would otherwise be passed over in silence."""
    if len(unknown := UnknownFieldSet(request)):
        field = f"field {unknown[0].field_number} of {request.DESCRIPTOR.name}"
        raise InputError(f"{field} is unknown to this server; upgrade the server")
    for descriptor, value in request.ListFields():
        if descriptor.message_type and not isinstance(value, Mapping):
            for part in [value] if isinstance(value, Message) else value:
                _refuse_unknown_fields(part)


def sequences(request: Message) -> int:
    """How many places a request takes in a server's queue."""
    if isinstance(request, pb.GenerateRequest):
        return max(1, request.sampling.n, request.sampling.beams)
    return 0 if isinstance(request, pb.GetModelInfoRequest) else 1


def _read_prompt(request: Any, names: Sequence[str] = ("prompt", "messages", "prompt_tokens")) -> Any:
    given = [name for name in names if getattr(request, name) or (name == names[0] and request.HasField(name))]
    if len(given) != 1:
        raise InputError(f"give exactly one of {', '.join(names)}, but there is {' and '.join(given) or 'none'}")
    if given == ["messages"]:
        return [{"role": x.role, "content": x.content} | _present(x) for x in request.messages]
    return value if isinstance(value := getattr(request, given[0]), str) else list(value)


def prompt_fields(prompt: Prompt) -> dict[str, Any]:
    plain: Any = plain_prompt(prompt)
    if isinstance(plain, str):
        return {"prompt": plain}
    if not plain or not isinstance(plain[0], Mapping):
        return {"prompt_tokens": plain}
    return {"messages": list(map(_message, check_messages(plain)))}


def _read_sampling(message: pb.Sampling) -> Sampling:
    fields = _present(message)
    if "thinking_markers" in fields:
        fields["thinking_markers"] = message.thinking_markers.opening, message.thinking_markers.closing
    if "steer" in fields:
        fields["steer"] = _read_steers(message)
    # A client that fills in every field has no other way to say none.
    return Sampling(**{name: x for name, x in fields.items() if x != "" or name not in ("adapter", "template_args")})


def _read_steers(message: pb.Sampling | pb.ScoreRequest) -> list[Steer]:
    return [Steer(x.layer, list(x.vector)) for x in message.steer]


def sampling_message(sampling: Sampling | None) -> pb.Sampling:
    if not isinstance(sampling, Sampling | None):
        raise InputError(f"sampling must be a samesay.Sampling, but is {sampling!r:.80}")
    if sampling and (sampling.processors or sampling.guard is not None):
        raise InputError("processors and guards are functions, and cannot be sent to a server")
    fields = {name: as_json(getattr(sampling, name)) for name in sampling.changed} if sampling else {}
    if "thinking_markers" in fields:
        fields["thinking_markers"] = dict(zip(("opening", "closing"), fields["thinking_markers"], strict=False))
    return build(pb.Sampling, fields | {"logit_bias": dict(fields.get("logit_bias", ()))})


def build(kind: Any, fields: Mapping[str, Any]) -> Any:
    message = kind()
    for name, value in fields.items():
        try:
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} cannot be sent to a server: {error}") from error
    return message


def _completion(reply: Reply) -> pb.Completion:
    calls = [_call(x.id, x.name, x.arguments) for x in reply.tool_calls]
    reason, record = reply.finish_reason, json.dumps(reply.record)
    return pb.Completion(**_fields(reply), finish_reason=reason, error=reply.error, record=record, tool_calls=calls)


def read_completion(message: pb.Completion) -> Reply:
    record = json_text.loads(message.record, "the server's record")
    calls = [
        ToolCall(id=x.id, name=x.name, arguments=json_text.loads(x.arguments, "the server's tool call"))
        for x in message.tool_calls
    ]
    return Reply(
        **_parts(message),
        tool_calls=calls,
        prompt_tokens=list(record["prompt_tokens"]),
        finish_reason=message.finish_reason,
        error=optional(message, "error"),
        record=record,
    )


def response(replies: list[Reply], summary: Summary) -> pb.GenerateResponse:
    return pb.GenerateResponse(completions=map(_completion, replies), **_summary(summary))


def chunk_message(chunk: Chunk, summary: Summary | None) -> pb.GenerateChunk:
    completion = _completion(chunk.reply) if chunk.reply else None
    return pb.GenerateChunk(**_fields(chunk), completion=completion, **_summary(summary) if summary else {})


def read_chunk(message: pb.GenerateChunk) -> Chunk:
    reply = read_completion(message.completion) if message.HasField("completion") else None
    return Chunk(**_parts(message), reply=reply)


def _summary(summary: Summary) -> dict[str, Any]:
    return {"usage": summary.usage._asdict(), "timings": summary.timings._asdict(), "fingerprint": summary.fingerprint}


def _message(message: dict[str, Any]) -> pb.Message:
    calls = [_call(call.get("id"), **call["function"]) for call in message.get("tool_calls", ())]
    return build(pb.Message, message | {"tool_calls": calls})


def _call(identifier: str | None, name: str, arguments: dict[str, Any] | str) -> pb.ToolCall:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return build(pb.ToolCall, {"id": identifier, "name": name, "arguments": text})


def _fields(part: Chunk | Reply) -> dict[str, Any]:
    top = [pb.TopLogprobs(tokens=list(x), logprobs=list(x.values())) for x in part.top_logprobs]
    return {name: getattr(part, name) for name in (*_PER_TOKEN, *_SCALARS)} | {"top_logprobs": top}


def _parts(message: pb.Completion | pb.GenerateChunk) -> dict[str, Any]:
    fields: dict[str, Any] = {name: list(getattr(message, name)) for name in _PER_TOKEN}
    top = [dict(zip(x.tokens, x.logprobs, strict=True)) for x in message.top_logprobs]
    return fields | {name: getattr(message, name) for name in _SCALARS} | {"top_logprobs": top}


def _present(message: Message) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, pb.ToolCall):
            return _present(value)
        return list(map(plain, value)) if isinstance(value, Iterable) and not isinstance(value, str) else value

    return {field.name: plain(value) for field, value in message.ListFields()}
