"""How many tokens to draft, from what steps have cost and how often drafts have been right. Host code."""

import statistics
from collections import deque

MOST_DRAFTS = 16
_SAMPLES, _LIFETIME = 5, 600  # of a size's timings: how many count, and for how many steps
_WORTH_IT = 1.03  # timings are noisy
# A size that has not run is costed hopefully, and may have to be compiled. And a gain below this may be only a change
# in the machine's load since the last plain step, so every few steps is a plain one.
_CLEARLY_WORTH_IT, _RECHECK = 1.25, 8
_HORIZON = 150  # tokens of a reply, over which a drafter's reading of its backlog must pay off
_PROBING = 0.01  # of the time may go on trying a drafter that seems to be of no use
_MEMORY, _LEAST_MEMORY = 0.97, 4  # of acceptance: its decay each step, and the judged drafts below which it stops


class Costs:
    """The seconds that a step takes, by its number of tokens."""

    def __init__(self) -> None:
        self._steps = 0
        self._timings: dict[int, deque[float]] = {}
        self._known: dict[int, tuple[float, int]] = {}  # the median, and when it was last added to
        self._fastest: dict[int, float] = {}

    def note(self, tokens: int, seconds: float) -> None:
        self._steps += 1
        size = tokens if tokens <= 32 else tokens >> (shift := tokens.bit_length() - 4) << shift
        timings = self._timings.setdefault(size, deque(maxlen=_SAMPLES))
        timings.append(seconds * size / tokens)
        self._known[size] = statistics.median_low(timings), self._steps
        self._fastest[size] = min(timings[-1], self._fastest.get(size, timings[-1]))
        for stale in [size for size, (_, when) in self._known.items() if when < self._steps - _LIFETIME]:
            del self._known[stale], self._timings[stale], self._fastest[stale]

    def of(self, tokens: int) -> float:
        """A size's seconds. For one that has not run, the least that it could take; so one that might pay gets tried.

        More tokens never take less time, and never more time each.
        """
        if tokens in self._known:
            return self._known[tokens][0]
        return max((seconds * min(1, tokens / size) for size, (seconds, _) in self._known.items()), default=0)

    def ran(self, tokens: int) -> bool:
        return any(size <= tokens <= size * 9 // 8 for size in self._known)

    def slowdown(self, tokens: int) -> float:
        """How much longer this size takes now than it did at its fastest."""
        sizes = [size for size in self._known if size <= tokens <= size * 9 // 8]
        return max((self._known[size][0] / self._fastest[size] for size in sizes), default=1)

    def least_per_token(self) -> float:
        return min((seconds / size for size, (seconds, _) in self._known.items()), default=0)


class Pace:
    def __init__(self, relative_cost: float) -> None:
        """`relative_cost` is a first guess at a drafter's step over the target's."""
        self._relative_cost = relative_cost
        self._since_plain = 0
        self.steps, self.drafting = Costs(), Costs()  # the second is by rows, for one token each
        self._accepted, self._judged = 2.1, 3.0  # a hopeful start
        self._longest = 1
        self._share = 1.0  # of the rows that are offered drafts and get some: an n-gram is not always found
        self._credit = 0.0  # seconds

    def length(self, rows: int, tokens: int, backlog: float = 0) -> int:
        """The drafts for each of `rows` in a step of `tokens`, if the drafter must first do `backlog` tokens' work."""
        if not self.steps.ran(rows):
            return 0
        reading, counts = backlog * self.steps.least_per_token(), range(1, min(2 * self._longest, MOST_DRAFTS) + 1)
        gains = {n: 1 / (1 / self._gain(rows, tokens, n) + reading / self.steps.of(rows) / _HORIZON) for n in counts}
        best = max(gains, key=gains.__getitem__)
        # When the machine is busy, plain steps look slow beside what was timed before.
        if gains[best] > (clearly := _CLEARLY_WORTH_IT * self.steps.slowdown(rows)):
            return best
        if proven := [n for n in counts if gains[n] > _WORTH_IT and self.steps.ran(rows + self._drafting(rows) * n)]:
            best = max(proven, key=gains.__getitem__)
            return best if gains[best] > _CLEARLY_WORTH_IT or self._since_plain < _RECHECK else 0
        # Unless even a drafter that is always right could hardly pay, try it now and then.
        count, reading = (best, 0.0) if gains[best] > _WORTH_IT else (1, reading)
        extra = self._extra(rows, tokens, count)
        promising = (1 + count * self._drafting(rows) / rows) / (1 + extra / self.steps.of(rows)) > clearly
        return count if promising and self._credit >= extra / count + reading else 0

    def least_chance(self, rows: int, count: int) -> float:
        """The chance that the drafts so far must have of all being right, for one more to repay its time."""
        if not (plain := self.steps.of(rows)):
            return 0
        tokens_forgone = self._extra(rows, rows, count) / count / plain * self._gain(rows, rows, count)
        return min(0.7, tokens_forgone / max(self._chance, 0.1))

    def repays(self, backlog: float, rows: int, tokens_left: int) -> bool:
        """Whether reading a sequence's backlog would cost well under the rest of its reply."""
        return backlog * self.steps.least_per_token() <= 0.25 * tokens_left * self.steps.of(rows) / rows

    def draft_seconds(self, rows: int) -> float:
        """The time that the drafter takes over one token for each row."""
        return self.drafting.of(rows) if self.drafting.ran(rows) else self._relative_cost * self.steps.of(rows)

    def note_plain(self, seconds: float) -> None:
        self._credit = min(self._credit + _PROBING * seconds, 20 * seconds)
        self._since_plain = 0
        self._forget()

    def note_drafts(self, rows: int, counts: list[int], accepted: list[int], seconds: float) -> None:
        """Takes in a step with drafts for some of `rows`. `seconds` is all of the round, the drafter's reading too."""
        plain = self.steps.of(rows)
        saved = plain * (1 + sum(accepted) / rows) - seconds
        self._share = (self._share + len(counts) / rows) / 2
        self._credit = max(0, min(self._credit + saved, 2 * plain))
        self._since_plain += 1
        self._forget()
        self._accepted += sum(accepted)
        self._judged += sum(min(right + 1, count) for right, count in zip(accepted, counts, strict=True))
        self._longest = max(self._longest, *counts)

    @property
    def _chance(self) -> float:
        return min(self._accepted / self._judged, 0.97)

    def _drafting(self, rows: int) -> int:
        """How many of the rows get drafts, in a step that has any."""
        return max(1, round(self._share * rows))

    def _extra(self, rows: int, tokens: int, count: int) -> float:
        """The seconds that `count` drafts a row add."""
        checking = max(0, self.steps.of(tokens + self._drafting(rows) * count) - self.steps.of(tokens))
        return checking + count * self.draft_seconds(rows)

    def _gain(self, rows: int, tokens: int, count: int) -> float:
        plain, right = self.steps.of(rows), (self._chance - self._chance ** (count + 1)) / (1 - self._chance)
        return (1 + right * self._drafting(rows) / rows) * plain / (plain + self._extra(rows, tokens, count))

    def _forget(self) -> None:
        if self._judged > _LEAST_MEMORY:
            self._accepted *= _MEMORY
            self._judged *= _MEMORY
