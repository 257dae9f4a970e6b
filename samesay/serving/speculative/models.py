"""The drafters that run a model: a smaller one, or a head that was trained on the target's hidden states."""

import dataclasses
import hashlib
from collections.abc import Iterable

import jax

from samesay.decode.features import keeper_of
from samesay.model import CausalLM
from samesay.model.heads import Head
from samesay.serving.device import programs
from samesay.serving.device.head_runner import HeadRunner
from samesay.serving.device.launcher import Replica
from samesay.serving.device.runner import Runner
from samesay.serving.device.sampler import Sampler
from samesay.serving.scheduling.cache_manager import CacheManager
from samesay.serving.scheduling.sequence import PageTable, Sequence
from samesay.serving.speculative.drafter import Counts, Drafter, Proposal
from samesay.serving.speculative.pacing import MOST_DRAFTS


def drafter_for(model: CausalLM, target: Runner, kv_quant: str | None, replica: Replica) -> Drafter:
    if isinstance(model, Head):
        config = dataclasses.replace(target.config, specs=model.groups().specs)
        group, _ = target.model.groups(kv_quant).homes[keeper_of(target.model)]
        return TrainedHead(HeadRunner(model, config, target, group, replica), target.model)
    config = dataclasses.replace(target.config, specs=model.groups(kv_quant).specs)
    return SmallModel(Runner(model, config, kv_quant, replica), target.model)


class SmallModel(Drafter):
    """A model with a pool of its own, in which each sequence that it drafts for has a shadow.

    It reads a sequence only when asked to draft for it, so while it is of no use it costs nothing. Drafting starts from
    a sequence's last two tokens on the device, so a shadow counts as computed only up to those.
    """

    _skipped = 0  # of a sequence's first tokens, which its shadow lacks
    _usual_backlog = 1

    def __init__(self, runner: Runner, target: CausalLM) -> None:
        self.runner: Runner = runner
        self.cache, self._vocabulary = CacheManager(runner.config), target.config.vocabulary
        self.relative_cost = _bytes_read(runner.model) / _bytes_read(target)
        self._shadows: dict[int, tuple[Sequence, PageTable | None, Sequence]] = {}  # by slot, after whose they are

    def propose(self, room: Counts, most: int, least_chance: float, sampler: Sampler) -> Proposal | None:
        cache, runner, counts, work = self.cache, self.runner, {}, []
        for slot in [slot for slot, (sequence, table, _) in self._shadows.items() if sequence.table is not table]:
            cache.close(self._shadows.pop(slot)[2])
        left = runner.config.max_step_tokens  # so that a long prompt holds up a step no more than it did the target's
        for sequence, count in room.items():
            shadow, length = self._shadow(sequence), sequence.computed - self._skipped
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
        drafts = runner.draft(programs.Draft(most, self._vocabulary), shadows, least_chance, sampler.state)
        return Proposal(drafts, counts, self)

    def backlog(self, sequence: Sequence) -> float:
        return max(0, self._unread(sequence) - self._usual_backlog) * self.relative_cost

    def settle(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if sequence.table and (shadow := self._shadow(sequence)).computed < len(sequence.tokens) - 2:
                self.cache.extend(shadow, len(sequence.tokens) - 2)

    def forget(self) -> None:
        self._shadows.clear()
        self.cache.forget()

    def _unread(self, sequence: Sequence) -> int:
        """The tokens that its shadow lacks. One with drafts in the step before lacks none, however that goes."""
        return 0 if sequence.unsure else self._behind(sequence)

    def _behind(self, sequence: Sequence) -> int:
        return max(0, sequence.computed - self._skipped - 2 - self._shadow(sequence).computed)

    def _shadow(self, sequence: Sequence) -> Sequence:
        _, table, shadow = self._shadows.get(sequence.slot, (None, None, None))
        if shadow is None or table is not sequence.table:
            if shadow:
                self.cache.close(shadow)
            shadow = self._new_shadow(sequence)
            shadow.wanted = max(0, sequence.computed - self._skipped - 2)
            self.cache.open(shadow, self.cache.find(shadow))
            self._shadows[sequence.slot] = sequence, sequence.table, shadow
        return shadow

    def _new_shadow(self, x: Sequence) -> Sequence:
        return Sequence(x.tokens, 0, x.limit, x.salt, x.budget, names=x.names, slot=x.slot)


class TrainedHead(SmallModel):
    """A head's shadow starts at the second token. It reads accepted drafts again, now with the target's features.

    Eviction does not move features, so a sequence with a budget gets no drafts from it.
    """

    _skipped, _usual_backlog = 1, 2 * MOST_DRAFTS

    def propose(self, room: Counts, most: int, least_chance: float, sampler: Sampler) -> Proposal | None:
        room = {x: count for x, count in room.items() if x.budget is None and x.computed > 2}
        return super().propose(room, most, least_chance, sampler)

    def backlog(self, sequence: Sequence) -> float:
        return 0 if sequence.budget else super().backlog(sequence)

    def settle(self, sequences: Iterable[Sequence]) -> None:
        pass

    def _unread(self, sequence: Sequence) -> int:
        return self._behind(sequence)

    def _shadow(self, sequence: Sequence) -> Sequence:
        shadow = super()._shadow(sequence)
        shadow.tokens += sequence.tokens[len(shadow.tokens) + 1 :]
        return shadow

    def _new_shadow(self, x: Sequence) -> Sequence:
        salt = hashlib.sha256(x.salt + x.tokens[0].to_bytes(4, "little")).digest()
        return Sequence(x.tokens[1:], 0, x.limit - 1, salt, slot=x.slot)


def _bytes_read(model: CausalLM) -> int:
    """The weights that a step multiplies."""
    whole, embedding = (sum(leaf.nbytes for leaf in jax.tree.leaves(x)) for x in (model, model.embedding))
    return whole if model.head is None else whole - embedding
