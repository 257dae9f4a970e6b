"""Runs a job's rows, or those that earlier runs left, and writes their replies in order."""

import dataclasses
import datetime
import itertools
import json
import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from samesay.decode.keys import new_seed
from samesay.decode.sampling import Sampling
from samesay.errors import EngineError, InputError
from samesay.serving.batches.columns import PROMPTS, Entry, meaning
from samesay.serving.batches.output import Output
from samesay.serving.batches.rows import Defaults, error_line, read_row, reply_line
from samesay.serving.batches.source import Source
from samesay.serving.core import Call, Core
from samesay.serving.inputs.processor import PoolTooSmall
from samesay.serving.outputs import setups
from samesay.serving.outputs.outlet import Outlet

logger = logging.getLogger(__name__)
_BATCHES_AHEAD = 16  # of the row that is to be written next, so that one long reply does not leave the batch empty
_TICK = 0.5  # seconds


class _Pending(NamedTuple):
    entry: Entry
    call: Call[Outlet] | None = None
    error: str = ""
    fatal: bool = False
    written: int = 0  # of its samples, by an earlier run

    @property
    def size(self) -> int:
        return len(self.call.jobs) if self.call else 1


class Job:
    """A run of a batch job. Without `force`, it refuses to resume if that would mix two kinds of reply in one file."""

    def __init__(self, source: Source, output: Output, defaults: Defaults, *, force: bool) -> None:
        self._source, self._output, self._force = source, output, force
        given = dict(defaults.sampling)
        if "seed" not in given:
            given["seed"] = output.job["settings"].get("seed") if output.job else new_seed()
        sampling = Sampling(**given)
        self.seed, self._defaults = sampling.seed, dataclasses.replace(defaults, sampling=given)
        settings = {name: getattr(sampling, name) for name in sorted(sampling.changed - {"cache_salt"})}
        kept = output.job["settings"].get("date") if output.job else None
        settings["date"] = self._date = str(defaults.date or kept or datetime.date.today())
        shard = f"{source.shard.index}/{source.shard.count}"
        self._rows_before = sum(1 for _ in itertools.takewhile(lambda x: x.line <= output.last_line, source.entries()))
        self._sections: dict[str, Any] = {
            "input": {"content": source.digest, "format": source.format, "encoding": source.encoding, "shard": shard},
            "settings": json.loads(json.dumps({**settings, "chat": defaults.chat, "system": defaults.system})),
            "missing_rows": self._rows_before - output.rows,  # after an edit to either file
        }
        if output.job:
            self._check(**{x: setups.differences(output.job[x], self._sections[x]) for x in ("input", "settings")})

    @property
    def rows_left(self) -> int:
        return self._source.rows - self._output.rows - self._sections["missing_rows"]

    def begin(self, core: Core) -> None:
        """Checks that this engine may carry on the job, and makes the output ready for `run`."""
        if core.inputs.tokenizer.shows_date and self._source.shard.count > 1 and not self._defaults.date:
            raise InputError("this model's chat template shows the date, so shards need a --date")
        self._sections["setup"] = core.identity
        if self._output.job:
            earlier = core.weights.origin.recognised(self._output.job["setup"])
            self._check(setup=setups.differences(setups.binding(earlier), setups.binding(core.identity)))
            if noted := setups.differences(*setups.noted(earlier, core.identity)):
                logger.info("Going on with another set-up: %s", noted)
        self._output.begin(self._sections)

    def run(self, core: Core, tick: Callable[[], None], *, pool_is_fixed: bool) -> None:
        """Runs the rows. Calls `tick` for each, and now and then while it waits."""
        window: deque[_Pending] = deque()
        held, room = 0, _BATCHES_AHEAD * core.inputs.config.capacity
        for pending in self._started(core, pool_is_fixed):
            fields = {name: value for name, value in pending.entry.fields.items() if meaning(name) not in PROMPTS}
            window.append(pending._replace(entry=Entry(pending.entry.line, fields)))  # its prompt may be large
            held += pending.size
            while window and (held >= room or not window[0].call or window[0].call.results[0].replies.ready):
                held -= window[0].size
                self._write(window.popleft(), tick)
        while window:
            self._write(window.popleft(), tick)
        self._output.sync()

    def _check(self, **found: str) -> None:
        """Refuses to resume if `found` says that a section has changed, or if rows are missing."""
        output, changes = self._output, [f"in the {name}, {text}" for name, text in found.items() if text]
        if not changes and self._sections["missing_rows"] != output.job.get("missing_rows"):
            changes = [f"it has {output.rows} rows, where the input has {self._rows_before} up to the same line"]
        if changes and not self._force:
            raise InputError(
                f"{output.path} is from another job: {'; '.join(changes)}. Delete it to start again, or use --force "
                f"to go on after line {output.last_line} of the input"
            )

    def _started(self, core: Core, pool_is_fixed: bool) -> Iterator[_Pending]:
        last_line, last_samples = self._output.last_line, self._output.last_samples
        inputs = dataclasses.replace(core.inputs, now=datetime.datetime.fromisoformat(self._date))
        for entry in self._source.entries():
            if entry.line < last_line or (entry.line == last_line and last_samples is None):
                continue
            written = last_samples or 0 if entry.line == last_line else 0
            try:
                request = inputs.request(*read_row(entry, self._defaults, is_table=self._source.is_table))
                call = core.generation([request], continues=True)  # so a row's samples run together, and share pages
            except InputError as error:
                if isinstance(error, PoolTooSmall) and not pool_is_fixed:  # another run may find more free memory
                    yield _Pending(entry, error=f"line {entry.line}: {error}", fatal=True)
                    return
                if not written:
                    yield _Pending(entry, error=str(error))
                continue
            if written < request.sampling.n:
                core.start(call)
                yield _Pending(entry, call, written=written)

    def _write(self, pending: _Pending, tick: Callable[[], None]) -> None:
        if pending.fatal:
            raise EngineError(pending.error)
        if pending.call is None:
            lines = [error_line(pending.entry, pending.error)]
        else:
            answer = pending.call.results[0].replies
            while not answer.within(_TICK):
                tick()
            pending.call.check()  # such a row is left for the next run, not written off
            lines = [reply_line(pending.entry, reply) for reply in answer.wait()[pending.written :]]
        self._output.write(lines)
        tick()
