"""Starts `samesay serve` on loopback, and puts it under a bounded load, over gRPC and HTTP at once."""

import asyncio
import contextlib
import dataclasses
import json
import random
import re
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h11
from prometheus_client.parser import text_string_to_metric_families

from samesay import AsyncClient, Reply, Sampling, ServerError
from samesay.serving.server.status import Status

CLIENTS = 64
DOORS = "gRPC", "HTTP"
_PATIENCE, _HASTE = 900, 0.05  # seconds
_STREAMED = "streamed", "cancelled"
# HTTP takes what a request leaves out from the checkpoint, so these are always sent.
_SENT = "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "seed", "max_tokens", "ignore_eos"


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    address: str
    url: str  # of OpenAI's API
    metrics_url: str
    log: Path

    def metrics(self) -> dict[str, float]:
        with urllib.request.urlopen(self.metrics_url, timeout=60) as page:
            families = text_string_to_metric_families(page.read().decode())
        return {x.name.removeprefix("samesay_"): x.value for family in families for x in family.samples}


@contextlib.contextmanager
def server(*flags: object) -> Iterator[Server]:
    ports = "--port=0", "--http-port=0", "--metrics-port=0"
    command = [sys.executable, "-m", "samesay", "serve", *ports, *map(str, flags)]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as process:
        try:
            log, deadline = Path(file.name), time.monotonic() + _PATIENCE
            while not (ready := re.search(r"API at (\S+)\nMetrics at (\S+)\nServing on (\S+) ", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start: {log.read_text()}")
                time.sleep(0.05)
            yield Server(process, ready[3], ready[1], ready[2], log)
        finally:
            process.kill()


class Result(NamedTuple):
    """What both doors tell of a reply. The record has a hash of all its logprobs."""

    text: str
    tokens: list[int]
    logprobs: list[float]
    record: dict[str, Any]

    @classmethod
    def of(cls, reply: Reply) -> "Result":
        return cls(reply.text, reply.tokens, reply.logprobs, reply.record)


@dataclasses.dataclass
class Errand:
    """A request, and what became of it."""

    prompt: tuple[int, ...]
    sampling: Sampling
    manner: str  # "whole" or "streamed"; or "cancelled", "late" or "invalid"
    door: str
    result: Result | None = None
    code: str = "OK"
    first_token: float | None = None  # seconds, as the client saw them
    per_token: float | None = None


def errands(
    count: int, vocabulary: int, seed: int, *, distinct: int | None = None, troubled: bool, doors: Sequence[str] = DOORS
) -> list[Errand]:
    """Prompts of 8 to 48 tokens and replies of 8 to 40. If `troubled`, one in five is not meant to finish."""
    rng = random.Random(seed)
    kinds = [{}, {}, {"temperature": 0}, {"top_p": 0.9}, {"top_k": 40, "top_logprobs": 3}, {"repetition_penalty": 1.1}]
    pool = [
        (
            tuple(rng.randrange(2, vocabulary) for _ in range(rng.randint(8, 48))),
            Sampling(seed=rng.getrandbits(64), max_tokens=rng.randint(8, 40), ignore_eos=True, **rng.choice(kinds)),
        )
        for _ in range(distinct or count)
    ]
    manners = ["whole", "streamed"] * 6 + ["cancelled", "late", "invalid"] * troubled
    listed = [
        Errand(*pool[i % len(pool)], manners[i % len(manners)], doors[i // len(manners) % len(doors)])
        for i in range(count)
    ]
    return rng.sample(listed, count)


def run(server: Server, work: Sequence[Errand]) -> None:
    """Each client sends its next request when its last has ended."""
    queue, address = iter(work), server.address

    async def client() -> None:
        async with AsyncClient(address, timeout=_PATIENCE) as patient, AsyncClient(address, timeout=_HASTE) as hasty:
            with contextlib.closing(_Connection(server.url)) as connection:
                for errand in queue:
                    late = errand.manner == "late"
                    try:
                        if errand.door == "gRPC":
                            await _over_grpc(hasty if late else patient, errand)
                        else:
                            await asyncio.wait_for(_over_http(connection, errand), _HASTE if late else _PATIENCE)
                    except ServerError as error:
                        errand.code = error.code
                    except TimeoutError:
                        errand.code = "DEADLINE_EXCEEDED"

    async def main() -> None:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    asyncio.run(main())


async def _over_grpc(client: AsyncClient, errand: Errand) -> None:
    if errand.manner not in _STREAMED:
        [reply] = await client.generate([(-1,) if errand.manner == "invalid" else errand.prompt], errand.sampling)
        errand.result = Result.of(reply)
    elif chunks := await _timed(client.stream(errand.prompt, errand.sampling), errand):
        errand.result = Result.of(chunks[-1].reply)


async def _over_http(connection: "_Connection", errand: Errand) -> None:
    body = {name: getattr(errand.sampling, name) for name in _SENT}
    body |= {"prompt": (-1,) if errand.manner == "invalid" else errand.prompt, "stream": errand.manner in _STREAMED}
    body |= {"logprobs": errand.sampling.top_logprobs, "return_token_ids": True, "return_record": True}
    if body["stream"]:
        parts = await _timed(connection.post(body), errand)
    else:
        parts = [part async for part in connection.post(body)]
    if parts:
        events = b"".join(parts).removesuffix(b"\n\ndata: [DONE]\n\n").split(b"\n\n")
        choices = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]
        errand.result = Result(
            "".join(choice["text"] for choice in choices),
            [token for choice in choices for token in choice["token_ids"]],
            [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"]],
            choices[-1]["record"],
        )


async def _timed(stream: Any, errand: Errand) -> list[Any]:
    """A stream's parts, or none if the errand is to cancel it."""
    start, parts = time.perf_counter(), []
    async with contextlib.aclosing(stream):
        async for part in stream:
            errand.first_token = errand.first_token or time.perf_counter() - start
            if errand.manner == "cancelled":
                errand.code = "CANCELLED"
                return []
            parts.append(part)
    errand.per_token = (time.perf_counter() - start - errand.first_token) / (errand.sampling.max_tokens - 1)
    return parts


class _Connection:
    """A bare HTTP client. It shares the server's cores, and OpenAI's would take a good part of one."""

    def __init__(self, url: str) -> None:
        self._url, self._writer = urllib.parse.urlsplit(url), None

    async def post(self, body: dict[str, Any]) -> AsyncIterator[bytes]:
        """The response's body, as it comes. Leaving early disconnects."""
        try:
            if self._writer is None or self._reader.at_eof():
                self.close()
                self._reader, self._writer = await asyncio.open_connection(self._url.hostname, self._url.port)
                self._http = h11.Connection(h11.CLIENT)
            http, data = self._http, json.dumps(body).encode()
            headers = [
                ("host", self._url.netloc),
                ("content-type", "application/json"),
                ("content-length", str(len(data))),
            ]
            request = h11.Request(method="POST", target=f"{self._url.path}/completions", headers=headers)
            self._writer.write(b"".join(map(http.send, [request, h11.Data(data), h11.EndOfMessage()])))
            while not isinstance(event := http.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    http.receive_data(await self._reader.read(1 << 16))
                elif isinstance(event, h11.Response) and event.status_code != 200:
                    raise ServerError("the request was refused", Status(event.status_code).name)
                elif isinstance(event, h11.Data):
                    yield event.data
            http.start_next_cycle()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None
