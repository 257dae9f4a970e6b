"""Owns the running sequences' state on the device, and draws from the logits that the runner leaves there."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from samesay.checks import MAX_DRAFT_TOKENS
from samesay.decode import Drawn, Row
from samesay.decode.draws import PADDING, Edits, chains_of, history_widths, make_edits
from samesay.decode.progress import Chains, Guesses, Latest, Progress, Rows
from samesay.decode.speculation import Drafts, Tried
from samesay.serving.config import ResolvedConfig
from samesay.serving.device import programs
from samesay.serving.device.launcher import Launcher, padded
from samesay.serving.structured.vocabulary import Mask, mask_words

_SEATED_AT_ONCE = 8


class Results(NamedTuple):
    """A step's tokens, on the host. Row `r` has those from `bounds[r]` to `bounds[r + 1]`: several, with drafts."""

    drawn: Drawn
    tokens: list[int]  # these three are `drawn`'s own, as lists
    logprobs: list[float]
    sampling_logprobs: list[float]
    bounds: Sequence[int]
    drafted: Sequence[int]  # how many drafts each row had, in a step with drafts
    logits: Callable[[int], np.ndarray]  # fetches those that a token was drawn from


class Sampler:
    """Draws tokens for the running sequences. If a call or its result raises, their state is lost."""

    def __init__(self, launcher: Launcher, config: ResolvedConfig, vocabulary: int) -> None:
        self._launcher, self._config, self._vocabulary, self.slots = launcher, config, vocabulary, config.max_batch
        self.read = launcher.read
        self.reset()

    def reset(self) -> None:
        self._progress: Progress | None = None
        self._edits: Edits | None = None
        self._edited: dict[int, Row] = {}  # by slot. The other slots' edits are neutral.
        self._chains: Chains | None = None
        self._unmasked: dict[int, Array] = {}

    @property
    def latest(self) -> Latest:
        return self.state[0].latest

    @property
    def state(self) -> tuple[Progress, Chains | None]:
        assert self._progress is not None
        return self._progress._replace(edits=self._edits if self._edited else None), self._chains

    def seat(self, rows: Mapping[int, Row], taken: Iterable[int]) -> None:
        """Gives slots to new sequences, before a step in which these slots are `taken`. A row's tokens may grow."""
        slots, launcher = self.slots, self._launcher
        if self._progress is None:
            self._progress = launcher.place(Progress.of([PADDING] * slots))
        for start in range(0, len(rows), _SEATED_AT_ONCE):
            own = list(rows)[start : start + _SEATED_AT_ONCE]
            values = Progress.of([*map(rows.__getitem__, own), *[PADDING] * (_SEATED_AT_ONCE - len(own))])
            sent = (padded(own, _SEATED_AT_ONCE, slots),), values
            self._progress = launcher.start(programs.put, self._progress, sent).owned
        changes = {slot: row for slot, row in rows.items() if row.settings.edits}
        if self._edited or changes:
            left = self._edited.keys() - (set(taken) - rows.keys())
            self._edit(dict.fromkeys(left, PADDING) | changes)

    def align(self, guesses: Guesses) -> Drafts:
        return self._launcher.start(programs.align, None, guesses, self.latest).resident

    def start(self, values: Array | Tried, rows: Rows, masks: Mapping[int, Mask]) -> Callable[[], Results]:
        """Starts drawing, with masks for some of the rows of logits. The result waits for the step."""
        (progress, chains), tried = self.state, values if isinstance(values, Tried) else None
        logits: Any = tried.logits if tried else values
        # Edits always come with masks, which keeps down the number of programs.
        allowed = self._allowed(len(logits), masks) if masks or progress.edits else None
        width = progress.edits and progress.edits.history.shape
        variant = logits.shape, tried and tried.drafts.tokens.shape, allowed is None, width
        progress, _, fetch = self._launcher.start(
            programs.sample, progress, chains, (values, rows, allowed), variant=variant
        )
        self._progress, self._edits = progress._replace(edits=None), progress.edits or self._edits

        def results() -> Results:
            if tried is None:
                drawn = fetch()
                return _listed(drawn, range(len(logits) + 1), (), lambda at: self.read(logits)[at].copy())
            drawn, counts, drafted = fetch()
            kept = np.arange(drawn.tokens.shape[1])[None] < counts[:, None]
            bounds = [0, *np.cumsum(counts).tolist()]

            def logits_at(at: int) -> np.ndarray:
                return self.read(logits)[self.read(tried.first)[bounds.index(at)]].copy()

            return _listed(jax.tree.map(lambda x: x[kept], drawn), bounds, drafted.tolist(), logits_at)

        return results

    def _edit(self, changes: Mapping[int, Row]) -> None:
        """Keeps the table of edits just wide enough for the sequences that have any."""
        slots, launcher = self.slots, self._launcher
        self._edited = {slot: row for slot, row in (self._edited | dict(changes)).items() if row is not PADDING}
        edits = {slot: row.settings.edits for slot, row in self._edited.items()}
        longest = max((len(row.tokens) for row in self._edited.values()), default=0) + MAX_DRAFT_TOKENS
        biases = max((len(own.biases) for own in edits.values() if own), default=0)
        width = history_widths(min(longest, self._config.max_context), biases)[-1]
        table = self._edits or launcher.place(make_edits([PADDING] * slots, history_widths(0, 0)[0]))
        while (old := table.history.shape[1]) != width:
            ladder = history_widths(max(old, width), 0)
            resize = programs.Resize(ladder[ladder.index(old) + (1 if width > old else -1)])
            table = launcher.start(resize, None, None, table, variant=old).resident
        for slot, row in changes.items():
            table = launcher.start(programs.put, table, ((padded([slot], 1, 0),), make_edits([row], width))).owned
        self._edits = table
        if changes:
            index, chains = chains_of([edits.get(slot) for slot in range(slots)])
            self._chains = Chains(index, chains) if chains else None

    def _allowed(self, rows: int, masks: Mapping[int, Mask]) -> Array:
        if not masks and rows in self._unmasked:
            return self._unmasked[rows]
        allowed = np.full((rows, mask_words(self._vocabulary)), 2**32 - 1, np.uint32)
        for row, mask in masks.items():
            allowed[row] = mask
        placed = self._launcher.place(allowed)
        return placed if masks else self._unmasked.setdefault(rows, placed)


def _listed(drawn: Drawn, *rest: Any) -> Results:
    return Results(drawn, drawn.tokens.tolist(), drawn.logprobs.tolist(), drawn.sampling_logprobs.tolist(), *rest)
