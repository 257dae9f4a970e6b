"""The drafters, which guess the next tokens. A guess can cost time, but it cannot change a reply."""

import abc
import array
import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from samesay.decode.progress import Guesses
from samesay.decode.speculation import Drafts
from samesay.model import CausalLM
from samesay.serving.config import ResolvedConfig
from samesay.serving.device import programs
from samesay.serving.device.launcher import Replica
from samesay.serving.device.runner import Runner
from samesay.serving.device.sampler import Sampler
from samesay.serving.scheduling.cache_manager import CacheManager
from samesay.serving.scheduling.sequence import PageTable, Sequence

Counts = dict[Sequence, int]


class Drafter(abc.ABC):
    """Drafts for sequences that a step has been planned for. The step before may still be drawing their tokens."""

    runner: Runner | None = None  # for its own model and cache, if it has them
    relative_cost = 0.0  # roughly, a token of its own over one of the target's

    @abc.abstractmethod
    def propose(self, room: Counts, most: int, least_chance: float, sampler: Sampler) -> tuple[Drafts, Counts] | None:
        """Drafts in a row for each slot, and the most that there can be for each sequence that has any.

        A drafter that can tell may stop where its drafts have less than `least_chance` of all being right.
        """

    def backlog(self, sequence: Sequence) -> float:
        """What it has to read before it can draft for a sequence, as the target's tokens that would take as long."""
        return 0

    def settle(self, sequences: Iterable[Sequence]) -> None:  # noqa: B027
        """Hears that these sequences have got the tokens of a step with its drafts."""

    def forget(self) -> None:  # noqa: B027
        """Hears that the cache's contents are gone."""


class Lookup(Drafter):
    """Finds the last few tokens earlier in the prompt or reply, and guesses what followed them there.

    Where a constraint leaves no choice, it has no need to guess.
    """

    _MATCHES = 12, 8, 5, 3, 2  # lengths to look for; a longer match is trusted further

    def propose(self, room: Counts, most: int, least_chance: float, sampler: Sampler) -> tuple[Drafts, Counts] | None:
        guesses: Any = np.zeros((sampler.slots, 2 * most + 3), np.int32), np.zeros((sampler.slots, 3), np.int32)
        counts = {}
        for sequence, count in room.items():
            known, drawing = sequence.tokens, sequence.pending - 1
            ahead = drawing + sequence.unsure  # the most tokens that the step before can add
            if len(own := sequence.forced()[: ahead + count]) <= drawing:
                own = self.guess(known, ahead) if ahead else []
                own += self.guess(known + own, count) if len(own) >= drawing else []
            if len(own) > drawing:
                counts[sequence] = min(count, len(own) - drawing)
                guesses[0][sequence.slot, : 2 + len(own)] = [0, *known[-2:]][-2:] + own
                guesses[1][sequence.slot] = len(known), len(known) + len(own), counts[sequence]
        return (sampler.align(Guesses(*guesses)), counts) if counts else None

    def guess(self, tokens: list[int], count: int) -> list[int]:
        text = (words := array.array("I", tokens)).tobytes()
        size = words.itemsize
        for length in self._MATCHES:
            end, ending = len(text) - size, text[-length * size :]
            while (at := text.rfind(ending, 0, end)) > 0 and at % size:  # it matched across the edges of tokens
                end = at + len(ending) - 1
            if at >= 0:
                following = tokens[at // size + length :]  # if that runs out, the text is repeating itself
                return [following[index % len(following)] for index in range(min(count, 3 * length - 4))]
        return []


class SmallModel(Drafter):
    """A model with a pool of its own, in which each sequence that it drafts for has a shadow.

    It reads a sequence only when asked to draft for it, so while it is of no use it costs nothing. Drafting starts from
    a sequence's last two tokens on the device, so a shadow counts as computed only up to those.
    """

    def __init__(
        self, model: CausalLM, target: CausalLM, config: ResolvedConfig, kv_quant: str | None, replica: Replica
    ) -> None:
        config = dataclasses.replace(config, specs=model.groups(kv_quant).specs)
        self.runner: Runner = Runner(model, config, kv_quant, replica)
        self.cache, self._vocabulary = CacheManager(config), target.config.vocabulary
        self.relative_cost = _bytes(model) / _bytes(target)
        self._shadows: dict[int, tuple[Sequence, PageTable | None, Sequence]] = {}  # by slot, after whose they are

    def propose(self, room: Counts, most: int, least_chance: float, sampler: Sampler) -> tuple[Drafts, Counts] | None:
        cache, runner, counts, work = self.cache, self.runner, {}, []
        for slot in [slot for slot, (sequence, table, _) in self._shadows.items() if sequence.table is not table]:
            cache.close(self._shadows.pop(slot)[2])
        left = runner.config.max_step_tokens  # so that a long prompt holds up a step no more than it did the target's
        for sequence, count in room.items():
            shadow, length = self._shadow(sequence), sequence.computed
            if self._unread(sequence) and left:
                shadow.wanted = length - 2
                cache.catch_up(shadow)
                start = shadow.computed
                if start < length - 2 and (end := cache.extend(shadow, min(length - 2, start + left))) > start:
                    work.append((shadow, start, end, 0))
                    left -= end - start
            if not self._unread(sequence):
                last = length + sequence.unsure - 1  # the newest token's position, at most
                if (count := cache.reserve(shadow, last + count) - last) > 0:
                    counts[sequence] = count
        runner.apply(cache.changes())
        if work:
            runner.read_ahead(work, runner.config.max_step_tokens - left, sampler.latest)
        if not counts:
            return None
        shadows = {self._shadow(sequence): count for sequence, count in counts.items()}
        return runner.draft(programs.Draft(most, self._vocabulary), shadows, least_chance, sampler.state), counts

    def backlog(self, sequence: Sequence) -> float:
        return max(0, self._unread(sequence) - 1) * self.relative_cost

    def settle(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if sequence.table and (shadow := self._shadow(sequence)).computed < len(sequence.tokens) - 2:
                self.cache.extend(shadow, len(sequence.tokens) - 2)

    def forget(self) -> None:
        self._shadows.clear()
        self.cache.forget()

    def _unread(self, sequence: Sequence) -> int:
        """The tokens that its shadow lacks. One with drafts in the step before lacks none, however that goes."""
        return 0 if sequence.unsure else max(0, sequence.computed - 2 - self._shadow(sequence).computed)

    def _shadow(self, sequence: Sequence) -> Sequence:
        _, table, shadow = self._shadows.get(sequence.slot, (None, None, None))
        if shadow is None or table is not sequence.table:
            if shadow:
                self.cache.close(shadow)
            shadow = sequence.shadow()
            shadow.wanted = max(0, sequence.computed - 2)
            self.cache.open(shadow, self.cache.find(shadow))
            self._shadows[sequence.slot] = sequence, sequence.table, shadow
        return shadow


def _bytes(model: CausalLM) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(model))
