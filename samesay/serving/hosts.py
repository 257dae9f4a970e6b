"""Keeps the engines of several processes in step.

Every process runs the same script, so each engine gets the same commands in the same order, but at times of its own.
The scheduler is deterministic. So the engines need only agree on how many commands to carry out before each step.
"""

import hashlib
import random
import secrets
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from samesay.errors import EngineError, InputError

_WORDS = 4


class Hosts:
    def __init__(self, mesh: Mesh, setup: object) -> None:
        """Waits for the other processes, and checks that `setup` prints the same on all."""
        self._mesh = mesh
        self._gather = jax.jit(lambda words: words, out_shardings=NamedSharding(mesh, PartitionSpec()))
        self._done = 0  # commands carried out
        self._vote: Callable[[], np.ndarray] | None = None
        if not self._all_have(setup):
            raise InputError("the processes of the mesh did not all load the same model with the same settings")
        self._seeds = random.Random(self._exchange(secrets.token_bytes(4 * _WORDS))()[0].tobytes())

    def new_seed(self) -> int:
        """For a request that sets none. Every process draws the same ones."""
        return self._seeds.getrandbits(53)

    def firsts(self, timings: list[float]) -> list[float]:
        """The first process's values, of these few."""
        message = np.array([*timings, *[0] * (_WORDS - len(timings))], np.float32).tobytes()
        return self._exchange(message)()[0].view(np.float32)[: len(timings)].tolist()

    def agree(self, commands: Sequence[Callable[[], object]], *, busy: bool) -> int:
        """How many of these commands every process has. Each gives a description that prints the same on all.

        A busy engine goes by the vote of one step ago, so that it does not wait for the device. An idle one waits.
        """
        earlier = self._vote
        self._vote = self._exchange((self._done + len(commands)).to_bytes(4 * _WORDS, "little"))
        if not (vote := earlier if busy else self._vote):
            return 0
        count = max(0, min(int.from_bytes(words.tobytes(), "little") for words in vote()) - self._done)
        if count and not self._all_have([describe() for describe in commands[:count]]):
            raise EngineError("the processes of the mesh made different calls; each must make the same, in one order")
        self._done += count
        return count

    def _all_have(self, value: object) -> bool:
        digests = self._exchange(hashlib.blake2b(repr(value).encode(), digest_size=4 * _WORDS).digest())()
        return bool((digests == digests[0]).all())

    def _exchange(self, message: bytes) -> Callable[[], np.ndarray]:
        """Starts sending a few words to all. The result waits for them: one row for each device."""
        words = np.frombuffer(message, np.uint32)[None]
        sharding = NamedSharding(self._mesh, PartitionSpec(self._mesh.axis_names))
        gathered = self._gather(jax.make_array_from_callback((self._mesh.size, _WORDS), sharding, lambda _: words))
        return lambda: np.asarray(gathered)
