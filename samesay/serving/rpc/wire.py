"""The library's types as protocol buffers, and back. No bit is lost either way."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.model.chat import check_message
from samesay.serving.replies import Chunk, Reply
from samesay.serving.requests import Prompt, plain_prompt
from samesay.v1 import inference_pb2 as pb

_PER_TOKEN = "tokens", "logprobs", "sampling_logprobs"


def refuse_unknown_fields(request: Message) -> None:
    """A newer client's setting would otherwise be passed over in silence."""
    for part in filter(None, (request, getattr(request, "sampling", None), *getattr(request, "messages", ()))):
        if len(unknown := UnknownFieldSet(part)):
            field = f"field {unknown[0].field_number} of {part.DESCRIPTOR.name}"
            raise InputError(f"{field} is unknown to this server; upgrade the server")


def read_prompt(request: Any, names: Sequence[str] = ("prompt", "messages", "prompt_tokens")) -> Any:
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
    return {"messages": [build(pb.Message, check_message(message, i)) for i, message in enumerate(plain)]}


def read_sampling(message: pb.Sampling) -> Sampling:
    return Sampling(**_present(message))


def sampling_message(sampling: Sampling | None) -> pb.Sampling:
    if not isinstance(sampling, Sampling | None):
        raise InputError(f"sampling must be a samesay.Sampling, but is {sampling!r:.80}")
    if sampling and sampling.processors:
        raise InputError("processors are functions, and cannot be sent to a server")
    fields = {name: getattr(sampling, name) for name in sampling.changed} if sampling else {}
    return build(pb.Sampling, fields | {"logit_bias": dict(fields.get("logit_bias", ()))})


def build(kind: Any, fields: Mapping[str, Any]) -> Any:
    message = kind()
    for name, value in fields.items():
        try:
            message.MergeFrom(kind(**{name: value}))
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} cannot be sent to a server: {error}") from error
    return message


def completion(reply: Reply) -> pb.Completion:
    record = json.dumps(reply.record)
    return pb.Completion(**_joined([reply]), finish_reason=reply.finish_reason, error=reply.error, record=record)


def read_completion(message: pb.Completion) -> Reply:
    record, error = json.loads(message.record), message.error if message.HasField("error") else None
    prompt = list(record["prompt_tokens"])
    return Reply(
        **_parts(message), prompt_tokens=prompt, finish_reason=message.finish_reason, error=error, record=record
    )


def chunk_message(chunks: Sequence[Chunk]) -> pb.GenerateChunk:
    """Of one sample's next few."""
    reply = chunks[-1].reply
    return pb.GenerateChunk(**_joined(chunks), completion=None if reply is None else completion(reply))


def read_chunk(message: pb.GenerateChunk) -> Chunk:
    return Chunk(
        **_parts(message), reply=read_completion(message.completion) if message.HasField("completion") else None
    )


def _joined(parts: Sequence[Chunk | Reply]) -> dict[str, Any]:
    fields: dict[str, Any] = {name: [x for part in parts for x in getattr(part, name)] for name in _PER_TOKEN}
    top = [pb.TopLogprobs(tokens=list(x), logprobs=list(x.values())) for part in parts for x in part.top_logprobs]
    return fields | {"text": "".join(part.text for part in parts), "top_logprobs": top, "sample": parts[0].sample}


def _parts(message: pb.Completion | pb.GenerateChunk) -> dict[str, Any]:
    fields: dict[str, Any] = {name: list(getattr(message, name)) for name in _PER_TOKEN}
    top = [dict(zip(x.tokens, x.logprobs, strict=True)) for x in message.top_logprobs]
    return fields | {"text": message.text, "top_logprobs": top, "sample": message.sample}


def _present(message: Message) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else value

    return {field.name: plain(value) for field, value in message.ListFields()}
