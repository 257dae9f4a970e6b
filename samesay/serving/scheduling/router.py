"""Decides which replica of a model takes each sequence. Host code: it imports no JAX."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator

from samesay.serving.config import ResolvedConfig
from samesay.serving.scheduling.sequence import Sequence


class Router:
    """Sends a sequence to a replica that has had most of its prompt, unless that is far busier than another.

    It goes by what it has sent, and not by what a pool holds, so prompts that arrive together stay together too.
    """

    def __init__(self, config: ResolvedConfig) -> None:
        self._config, self._slack = config, max(2, config.max_batch // 4)
        self._sent = [OrderedDict[bytes, None]() for _ in range(config.replicas)]  # pages' names, the latest last

    def route(self, sequences: Iterable[Sequence], loads: list[int]) -> Iterator[int]:
        """Each sequence's replica, where the replicas already have so many."""
        size = self._config.page_size
        for _, group in itertools.groupby(sequences, lambda x: (x.salt, x.wanted, x.tokens)):
            first, *_ = samples = list(group)
            first.name(len(first.tokens), size)
            shared = [size * _run(first.names[: first.wanted // size], sent) for sent in self._sent]
            shared = [count if 2 * count >= first.wanted else 0 for count in shared]
            taken = set()
            for _ in samples:
                willing = [x for x, load in enumerate(loads) if load < min(loads) + self._slack]
                replica = min(willing, key=lambda x: (-shared[x], loads[x]))
                loads[replica], shared[replica] = loads[replica] + 1, first.wanted // size * size
                taken.add(replica)
                yield replica
            for replica in taken:
                self._note(self._sent[replica], first.names)

    def _note(self, sent: OrderedDict[bytes, None], names: list[bytes]) -> None:
        for name in reversed(names):
            sent[name] = None
            sent.move_to_end(name)
        while len(sent) > self._config.num_pages:
            sent.popitem(last=False)


def _run(names: list[bytes], sent: OrderedDict[bytes, None]) -> int:
    return sum(1 for _ in itertools.takewhile(sent.__contains__, names))
