"""Clients for `samesay serve`, which take and give the library's own types."""

import contextlib
import dataclasses
import os
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Sequence
from typing import Any, Self

import grpc

from samesay import json_text
from samesay.decode.sampling import Sampling, as_json
from samesay.decode.steering import Steer, check_steers
from samesay.errors import InputError, ServerError
from samesay.model.text.messages import Message
from samesay.serving.inputs.prompts import Prompt, as_prompts, check_each, with_settings
from samesay.serving.outputs.replies import Chunk, Reply
from samesay.serving.server.grpc import wire
from samesay.serving.server.settings import check_token
from samesay.storage import local_path
from samesay.v1 import inference_pb2 as pb
from samesay.v1.inference_pb2_grpc import InferenceStub

Prompts = Iterable[Prompt] | Prompt
Settings = Sampling | Sequence[Sampling] | None
_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    # So that a call to a host that vanished without a word ends. Proxies may hang up on pings under 5 minutes apart.
    "grpc.keepalive_time_ms": 360_000,
    "grpc.http2.max_pings_without_data": 0,
}
_IN_FLIGHT = 128  # sequences, for one call: enough to fill a batch, and far from filling the queue


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What a server runs. Servers with the same `fingerprint` give the same replies; `identity` spells it out."""

    model: str
    fingerprint: str
    identity: dict[str, Any]
    vocabulary: int
    max_context: int
    end_tokens: list[int]
    adapters: list[str]


class _Base:
    _channels: Any  # grpc, or grpc.aio

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
        fingerprint: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """Opens a channel, which connects at the first call.

        Args:
            address: As in "host:port".
            token: The server's bearer token.
            tls: True trusts the usual authorities, and a file trusts the certificates in it.
            fingerprint: Has every request refused by a server that runs anything else.
            timeout: Seconds for each request, after which the server drops it.
        """
        metadata = [] if token is None else [("authorization", f"Bearer {check_token(token)}")]
        self._how = {"metadata": metadata, "timeout": timeout}
        self._pin = {"fingerprint": fingerprint}
        options = [*_OPTIONS.items()]
        if tls is False:
            self._channel = self._channels.insecure_channel(address, options)
        else:
            self._channel = self._channels.secure_channel(address, grpc.ssl_channel_credentials(_roots(tls)), options)
        self._stub = InferenceStub(self._channel)

    def _generation(self, prompt: Prompt, sampling: Sampling | None) -> pb.GenerateRequest:
        fields = wire.prompt_fields(prompt) | {"sampling": wire.sampling_message(sampling)}
        return wire.build(pb.GenerateRequest, fields | self._pin)

    def _generations(self, prompts: Prompts, sampling: Settings) -> list[pb.GenerateRequest]:
        return check_each(self._generation, *with_settings(prompts, sampling))

    def _scorings(
        self, prompts: Prompts, kv_budget: int | None, adapter: str | None, steer: Sequence[Steer]
    ) -> list[pb.ScoreRequest]:
        common = {"kv_budget": kv_budget, "adapter": adapter, "steer": as_json(check_steers(steer)), **self._pin}
        return check_each(lambda x: wire.build(pb.ScoreRequest, wire.prompt_fields(x) | common), as_prompts(prompts))

    def _tokenizing(self, prompt: str | Sequence[Message]) -> pb.TokenizeRequest:
        fields = {"text": prompt} if isinstance(prompt, str) else wire.prompt_fields(prompt)
        return wire.build(pb.TokenizeRequest, fields | self._pin)

    def _detokenizing(self, tokens: Iterable[int]) -> pb.DetokenizeRequest:
        return wire.build(pb.DetokenizeRequest, {"tokens": tokens, **self._pin})

    def _calls(self, method: Any, requests: list[Any], info: Any) -> Generator[tuple[int, Any], None, None]:
        """Each request's call in turn, with the next few already under way. Closing this cancels those."""
        sizes = list(map(wire.sequences, requests))
        room = min(_IN_FLIGHT, info.limits.max_batch + info.limits.max_queue) if info else 1
        started: deque[Any] = deque()
        try:
            for index in range(len(requests)):
                while (end := index + len(started)) < len(requests) and (
                    end == index or sum(sizes[index : end + 1]) <= room
                ):
                    started.append(method(requests[end], **self._how))
                yield index, started[0]
                started.popleft()
        finally:
            for call in started:
                call.cancel()


class Client(_Base):
    """Calls a server as one would an `Engine`. Any thread may use it. A refusal or failure raises `ServerError`."""

    _channels = grpc

    def generate(self, prompts: Prompts, sampling: Settings = None) -> list[Reply]:
        return _replies(self._all(self._stub.Generate, self._generations(prompts, sampling)))

    def stream(self, prompt: Prompt, sampling: Sampling | None = None) -> Generator[Chunk, None, None]:
        """The reply in chunks, as it is drawn. Leaving the loop early cancels the request."""
        call = self._stub.GenerateStream(self._generation(prompt, sampling), **self._how)
        with _translated(), _cancelling(call):
            yield from map(wire.read_chunk, call)

    def score(
        self, prompts: Prompts, *, kv_budget: int | None = None, adapter: str | None = None, steer: Sequence[Steer] = ()
    ) -> list[list[float]]:
        requests = self._scorings(prompts, kv_budget, adapter, steer)
        return [list(x.logprobs) for x in self._all(self._stub.Score, requests)]

    def tokenize(self, prompt: str | Sequence[Message]) -> list[int]:
        return list(self._all(self._stub.Tokenize, [self._tokenizing(prompt)])[0].tokens)

    def detokenize(self, tokens: Iterable[int]) -> str:
        return self._all(self._stub.Detokenize, [self._detokenizing(tokens)])[0].text

    def model_info(self) -> ModelInfo:
        return _info(*self._all(self._stub.GetModelInfo, [pb.GetModelInfoRequest()]))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _all(self, method: Any, requests: list[Any]) -> list[Any]:
        responses = []
        with _translated():
            info = self._stub.GetModelInfo(pb.GetModelInfoRequest(), **self._how) if len(requests) > 1 else None
        with contextlib.closing(self._calls(method.future, requests, info)) as calls:
            for index, call in calls:
                with _translated(index if len(requests) > 1 else None):
                    responses.append(call.result())
        return responses


class AsyncClient(_Base):
    """`Client` for asyncio. Make it on the event loop that will use it."""

    _channels = grpc.aio

    async def generate(self, prompts: Prompts, sampling: Settings = None) -> list[Reply]:
        return _replies(await self._all(self._stub.Generate, self._generations(prompts, sampling)))

    async def stream(self, prompt: Prompt, sampling: Sampling | None = None) -> AsyncGenerator[Chunk, None]:
        """The reply in chunks, as it is drawn. Closing the generator early cancels the request."""
        call = self._stub.GenerateStream(self._generation(prompt, sampling), **self._how)
        with _translated(), _cancelling(call):
            async for message in call:
                yield wire.read_chunk(message)

    async def score(
        self, prompts: Prompts, *, kv_budget: int | None = None, adapter: str | None = None, steer: Sequence[Steer] = ()
    ) -> list[list[float]]:
        requests = self._scorings(prompts, kv_budget, adapter, steer)
        return [list(x.logprobs) for x in await self._all(self._stub.Score, requests)]

    async def tokenize(self, prompt: str | Sequence[Message]) -> list[int]:
        return list((await self._all(self._stub.Tokenize, [self._tokenizing(prompt)]))[0].tokens)

    async def detokenize(self, tokens: Iterable[int]) -> str:
        return (await self._all(self._stub.Detokenize, [self._detokenizing(tokens)]))[0].text

    async def model_info(self) -> ModelInfo:
        return _info(*await self._all(self._stub.GetModelInfo, [pb.GetModelInfoRequest()]))

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _all(self, method: Any, requests: list[Any]) -> list[Any]:
        responses = []
        with _translated():
            info = await self._stub.GetModelInfo(pb.GetModelInfoRequest(), **self._how) if len(requests) > 1 else None
        with contextlib.closing(self._calls(method, requests, info)) as calls:
            for index, call in calls:
                with _translated(index if len(requests) > 1 else None):
                    responses.append(await call)
        return responses


@contextlib.contextmanager
def _translated(index: int | None = None) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        which = "" if index is None else f"prompts[{index}]: "
        raise ServerError(f"{which}{error.details()}", error.code().name) from None
    except InputError as error:  # a response could not be read, which is no fault of the caller's input
        raise ServerError(str(error), "INTERNAL") from None


@contextlib.contextmanager
def _cancelling(call: Any) -> Iterator[None]:
    try:
        yield
    finally:
        call.cancel()


def _roots(tls: Any) -> bytes | None:
    try:
        return None if tls is True else local_path(tls, "tls").read_bytes()
    except (OSError, TypeError) as error:
        raise InputError(f"tls must be True, False or a file of certificates: {error}") from error


@_translated()
def _replies(responses: list[pb.GenerateResponse]) -> list[Reply]:
    return [wire.read_completion(completion) for response in responses for completion in response.completions]


@_translated()
def _info(info: pb.ModelInfo) -> ModelInfo:
    plain = {name: getattr(info, name) for name in ("model", "fingerprint", "vocabulary", "max_context")}
    identity = json_text.loads(info.identity, "the server's identity")
    return ModelInfo(**plain, identity=identity, end_tokens=list(info.end_tokens), adapters=list(info.adapters))
