"""Keeps the engines of several processes in step.

The scheduler is deterministic. So the engines need only carry out the same commands before the same steps. Either every
process runs the same script (`Lockstep`), or one has all the requests and tells the others (`Relay`).
"""

import hashlib
import json
import random
import secrets
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from samesay.errors import EngineError, InputError

Description = Callable[[], list[Any]]  # of a command, as JSON values: its name, and then its arguments
_SMALL, _LARGE = 16, 1 << 14  # bytes. Each size of exchange is a program.
_HEARTBEAT = 1.0  # seconds. An exchange that is left waiting for long is taken for a fault.


class Hosts:
    def __init__(self, mesh: Mesh, setup: object) -> None:
        """Waits for the other processes, and checks that `setup` prints the same on all."""
        self._mesh = mesh
        self._gather = jax.jit(lambda words: words, out_shardings=NamedSharding(mesh, PartitionSpec()))
        if not self.all_have(setup):
            raise InputError("the processes of the mesh did not all load the same model with the same settings")
        self._seeds = random.Random(self.exchange(secrets.token_bytes(_SMALL))()[0].tobytes())

    def new_seed(self) -> int:
        """For a request that sets none. Every process draws the same ones."""
        return self._seeds.getrandbits(53)

    def firsts(self, timings: list[float]) -> list[float]:
        """The first process's values, of these few."""
        return self.exchange(np.array(timings, np.float32).tobytes())()[0].view(np.float32)[: len(timings)].tolist()

    def numbers(self, own: int) -> Callable[[], list[int]]:
        """Starts sending a number to all. The result waits for theirs."""
        rows = self.exchange(own.to_bytes(_SMALL, "little"))
        return lambda: [int.from_bytes(words.tobytes(), "little") for words in rows()]

    def all_have(self, value: object) -> bool:
        digests = self.exchange(hashlib.blake2b(repr(value).encode(), digest_size=_SMALL).digest())()
        return bool((digests == digests[0]).all())

    def exchange(self, message: bytes, size: int = _SMALL) -> Callable[[], np.ndarray]:
        """Starts sending a message to all, padded to `size`. The result waits for theirs: a row for each device."""
        words = np.frombuffer(message.ljust(size, b"\0"), np.uint32)[None]
        sharding = NamedSharding(self._mesh, PartitionSpec(self._mesh.axis_names))
        gathered = self._gather(jax.make_array_from_callback((self._mesh.size, size // 4), sharding, lambda _: words))
        return lambda: np.asarray(gathered)


class Peers(Protocol):
    patience: float | None  # how long an idle engine may wait for a command before it calls `agree`; None is for ever

    def agree(self, commands: Sequence[Description], *, busy: bool) -> int:
        """How many commands to carry out now.

        A busy engine goes by what was sent one step ago, so that it does not wait for the device. An idle one waits.
        """


class Lockstep:
    """Each engine gets the same commands in the same order, but at times of its own."""

    patience: float | None = None

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._done = 0  # commands carried out
        self._vote: Callable[[], list[int]] | None = None

    def agree(self, commands: Sequence[Description], *, busy: bool) -> int:
        earlier, self._vote = self._vote, self._hosts.numbers(self._done + len(commands))
        if not (vote := earlier if busy else self._vote):
            return 0
        count = max(0, min(vote()) - self._done)
        if count and not self._hosts.all_have([describe() for describe in commands[:count]]):
            raise EngineError("the processes of the mesh made different calls; each must make the same, in one order")
        self._done += count
        return count


class Relay:
    """The leader sends its commands to the others, who `follow` each by giving their own engines its like."""

    def __init__(self, hosts: Hosts, follow: Callable[..., object] | None) -> None:
        self.patience: float | None = 0 if follow else _HEARTBEAT
        self._hosts, self._follow = hosts, follow
        self._message = b""
        self._lengths: Callable[[], list[int]] = lambda: [0]  # of the message that has been announced

    def agree(self, commands: Sequence[Description], *, busy: bool) -> int:
        count = self._deliver()
        unsent = [] if self._follow else [describe() for describe in commands[count:]]
        self._message = json.dumps(unsent).encode() if unsent else b""
        self._lengths = self._hosts.numbers(len(self._message))
        return count if busy or count else self._deliver()

    def _deliver(self) -> int:
        length, self._lengths = max(self._lengths()), lambda: [0]
        if not length:
            return 0
        parts = [self._hosts.exchange(self._message[at : at + _LARGE], _LARGE)() for at in range(0, length, _LARGE)]
        commands = json.loads(b"".join(rows.max(axis=0).tobytes() for rows in parts)[:length])  # the others sent zeros
        if self._follow:
            for command in commands:
                self._follow(*command)
        return len(commands)
