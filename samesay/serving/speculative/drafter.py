"""What a drafter does: it guesses the next tokens. A guess can cost time, but it cannot change a reply."""

import abc
from collections.abc import Iterable
from typing import NamedTuple

from samesay.decode.speculation import Drafts
from samesay.serving.device.runner import Runner
from samesay.serving.device.sampler import Sampler
from samesay.serving.scheduling.sequence import Sequence

Counts = dict[Sequence, int]


class Proposal(NamedTuple):
    drafts: Drafts  # in a row for each slot
    counts: Counts  # the most that there can be, for each sequence that has any
    author: "Drafter"


class Drafter(abc.ABC):
    """Drafts for sequences that a step has been planned for. The step before may still be drawing their tokens."""

    runner: Runner | None = None  # for its own model and cache, if it has them
    relative_cost = 0.0  # roughly, a token of its own over one of the target's

    @abc.abstractmethod
    def propose(self, room: Counts, most: int, least_chance: float, sampler: Sampler) -> Proposal | None:
        """Drafts up to each sequence's `room`.

        A drafter that can tell may stop where its drafts have less than `least_chance` of all being right.
        """

    def backlog(self, sequence: Sequence) -> float:
        """What it has to read before it can draft for a sequence, as the target's tokens that would take as long."""
        return 0

    def welcome(self, sequences: Iterable[Sequence]) -> None:  # noqa: B027
        """Hears that these sequences have been given slots."""

    def settle(self, sequences: Iterable[Sequence]) -> None:  # noqa: B027
        """Hears that these sequences have got the tokens of a step with its own drafts."""

    def forget(self) -> None:  # noqa: B027
        """Hears that the cache's contents are gone."""
