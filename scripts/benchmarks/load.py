"""Starts `samesay serve` on loopback, and puts it under a bounded load."""

import asyncio
import contextlib
import dataclasses
import random
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from samesay import AsyncClient, Reply, Sampling, ServerError

CLIENTS = 64
_PATIENCE = 900  # seconds


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    address: str
    metrics_url: str
    log: Path

    def metrics(self) -> dict[str, float]:
        with urllib.request.urlopen(self.metrics_url, timeout=60) as page:
            families = text_string_to_metric_families(page.read().decode())
        return {x.name.removeprefix("samesay_"): x.value for family in families for x in family.samples}


@contextlib.contextmanager
def server(*flags: object) -> Iterator[Server]:
    command = [sys.executable, "-m", "samesay", "serve", "--port=0", "--metrics-port=0", *map(str, flags)]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as process:
        try:
            log, deadline = Path(file.name), time.monotonic() + _PATIENCE
            while not (ready := re.search(r"Metrics at (\S+)\nServing on (\S+) ", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start: {log.read_text()}")
                time.sleep(0.05)
            yield Server(process, ready[2], ready[1], log)
        finally:
            process.kill()


@dataclasses.dataclass
class Errand:
    """A request, and what became of it."""

    prompt: tuple[int, ...]
    sampling: Sampling
    manner: str  # "whole" or "streamed"; or "cancelled", "late" or "invalid"
    reply: Reply | None = None
    code: str = "OK"
    first_token: float | None = None  # seconds, as the client saw them
    per_token: float | None = None


def errands(count: int, vocabulary: int, seed: int, *, distinct: int | None = None, troubled: bool) -> list[Errand]:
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
    listed = [Errand(*pool[index % len(pool)], manners[index % len(manners)]) for index in range(count)]
    return rng.sample(listed, count)


def run(address: str, work: Sequence[Errand]) -> None:
    """Each client sends its next request when its last has ended."""
    queue = iter(work)

    async def client() -> None:
        async with AsyncClient(address, timeout=_PATIENCE) as patient, AsyncClient(address, timeout=0.05) as hasty:
            for errand in queue:
                try:
                    await _send(hasty if errand.manner == "late" else patient, errand)
                except ServerError as error:
                    errand.code = error.code

    async def main() -> None:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    asyncio.run(main())


async def _send(client: AsyncClient, errand: Errand) -> None:
    if errand.manner in ("whole", "late", "invalid"):
        [errand.reply] = await client.generate(
            [(-1,) if errand.manner == "invalid" else errand.prompt], errand.sampling
        )
        return
    start = time.perf_counter()
    async with contextlib.aclosing(client.stream(errand.prompt, errand.sampling)) as chunks:
        async for chunk in chunks:
            errand.first_token = errand.first_token or time.perf_counter() - start
            if errand.manner == "cancelled":
                errand.code = "CANCELLED"
                return
            errand.reply = chunk.reply
    errand.per_token = (time.perf_counter() - start - errand.first_token) / (errand.sampling.max_tokens - 1)
