"""Keeps the engines of several processes in step.

The scheduler is deterministic. So the engines need only carry out the same commands before the same steps, and they
vote on how many. Either every process runs the same script, or a leader has all the requests and tells the others.
"""

import hashlib
import json
import random
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from samesay.errors import EngineError, InputError

Description = Callable[[], list[Any]]  # of a command, as JSON values: its name, and then its arguments
_SMALL, _LARGE = 16, 1 << 14  # bytes. Each size of exchange is a program.
_HEARTBEAT = 1.0  # seconds. An exchange that is left waiting for long is taken for a fault.


class Hosts:
    def __init__(self, mesh: Mesh, setup: object, imitate: Callable[..., object] | None) -> None:
        """Waits for the other processes, and checks that `setup` prints the same on all.

        With `imitate`, the first process leads. In the others, it gives the engine the like of each of its commands.
        """
        self._mesh, self.is_led, self._imitate = mesh, imitate is not None, imitate if jax.process_index() else None
        # How long an idle engine may wait for a command before it calls `agree`; None is for ever.
        self.patience = None if not self.is_led else 0 if self._imitate else _HEARTBEAT
        self._processes = len({device.process_index for device in mesh.devices.flat})
        self._gather = jax.jit(lambda words: words, out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._merge = jax.jit(lambda words: words.max(axis=0), out_shardings=NamedSharding(mesh, PartitionSpec()))
        if not self._all_have((setup, self.is_led))():
            raise InputError("the processes of the mesh did not all load the same model with the same settings")
        self._seeds = random.Random(self._exchange(secrets.token_bytes(_SMALL))()[0].tobytes())
        self._done = 0  # commands carried out
        self._expected: list[tuple[Callable[[], bool], str]] = []
        self._vote: Callable[[], list[int]] = lambda: [0]

    def agree(self, commands: Sequence[Description], *, busy: bool) -> int:
        """How many commands to carry out now: those that every process has, or that the leader has.

        A busy engine goes by the vote of one step ago, so that it does not wait for the device. An idle one waits.
        """
        commands = [] if self._imitate else commands
        earlier, self._vote = self._vote, self.numbers(self._done + len(commands))
        votes = earlier() if busy else self._vote()
        if (count := (max if self.is_led else min)(votes) - self._done) <= 0:
            return 0
        described = [describe() for describe in commands[:count]]
        if self.is_led:
            self._relay(described)
        elif not self._all_have(described)():
            raise EngineError("the processes of the mesh made different calls; each must make the same, in one order")
        self._done += count
        return count

    def expect_same(self, value: object, what: str) -> None:
        """Starts comparing a value with the other processes'."""
        self._expected.append((self._all_have(value), what))

    def check_expected(self) -> None:
        """Waits for those comparisons, and raises if the processes have come apart."""
        while self._expected:
            is_same, what = self._expected.pop()
            if not is_same():
                raise EngineError(f"the processes of the mesh disagree on {what}")

    def new_seed(self) -> int:
        """A seed for a request that sets none. Every process draws the same ones."""
        return self._seeds.getrandbits(53)

    def firsts(self, timings: list[float]) -> list[float]:
        """The first process's values, of these few."""
        return self._exchange(np.array(timings, np.float32).tobytes())()[0].view(np.float32)[: len(timings)].tolist()

    def numbers(self, own: int) -> Callable[[], list[int]]:
        """Starts sending a number to all. The result waits for theirs."""
        rows = self._exchange(own.to_bytes(_SMALL, "little"))
        return lambda: [int.from_bytes(words.tobytes(), "little") for words in rows()]

    def read(self, array: Any) -> np.ndarray:
        """An array of 32-bit values that each of its devices has whole. Not every process need have one of those."""
        if len({device.process_index for device in array.sharding.device_set}) == self._processes:
            return np.asarray(array)
        own = b"".join(np.asarray(shard.data).tobytes() for shard in array.addressable_shards[:1])
        return np.asarray(self._merge(self._spread(own, array.nbytes))).view(array.dtype).reshape(array.shape)

    def _relay(self, described: list[list[Any]]) -> None:
        message = json.dumps(described).encode() if described else b""
        length = max(self.numbers(len(message))())
        parts = [self._merge(self._spread(message[at : at + _LARGE], _LARGE)) for at in range(0, length, _LARGE)]
        if self._imitate:
            for command in json.loads(b"".join(np.asarray(part).tobytes() for part in parts)[:length]):
                self._imitate(*command)

    def _all_have(self, value: object) -> Callable[[], bool]:
        digests = self._exchange(hashlib.blake2b(repr(value).encode(), digest_size=_SMALL).digest())
        return lambda: len(np.unique(digests(), axis=0)) == 1

    def _exchange(self, message: bytes) -> Callable[[], np.ndarray]:
        """Starts sending a short message to all. The result waits for theirs: a row for each device."""
        gathered = self._gather(self._spread(message, _SMALL))
        return lambda: np.asarray(gathered)

    def _spread(self, message: bytes, size: int) -> jax.Array:
        """An array with a row for each device, which holds its process's message, padded with zeros."""
        words = np.frombuffer(message.ljust(size, b"\0"), np.uint32)[None]
        sharding = NamedSharding(self._mesh, PartitionSpec(self._mesh.axis_names))
        return jax.make_array_from_callback((self._mesh.size, size // 4), sharding, lambda _: words)
