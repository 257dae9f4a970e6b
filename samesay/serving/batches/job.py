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
from samesay.decode.sampling import Sampling, as_json
from samesay.errors import EngineError, InputError
from samesay.serving.batches.columns import PROMPTS, Entry, meaning
from samesay.serving.batches.openai_rows import OpenAIRows
from samesay.serving.batches.results.job_file import Sources
from samesay.serving.batches.results.output import Output
from samesay.serving.batches.results.parquet_file import Original
from samesay.serving.batches.rows import Defaults, carried_names
from samesay.serving.batches.source import MOST_COLUMNS, Source
from samesay.serving.batches.tasks import Dialect, Line, PlainRows, Task
from samesay.serving.core import Core
from samesay.serving.inputs.processor import PoolTooSmall
from samesay.serving.openai.served import Served
from samesay.serving.outputs import setups

logger = logging.getLogger(__name__)
_BATCHES_AHEAD = 16  # of the row that is to be written next, so that one long reply does not leave the batch empty
_CHARACTERS = 1 << 16  # of carried text that take the room of one sample there
_TICK = 0.5  # seconds


class _Pending(NamedTuple):
    task: Task
    size: int
    written: int = 0  # of its samples, by an earlier run

    @property
    def is_ready(self) -> bool:
        return all(answer.ready for answer in self.task.answers)


class Job:
    """A run of a batch job. Without `force`, it refuses to resume if that would mix two kinds of reply in one file."""

    def __init__(self, source: Source, output: Output, defaults: Defaults, *, force: bool) -> None:
        self._source, self._output, self._force = source, output, force
        if output.is_table and len(source.names) > MOST_COLUMNS:
            raise InputError(f"{source.path} has over {MOST_COLUMNS} columns, too many for a table; write JSON Lines")
        given = dict(defaults.sampling)
        if "seed" not in given:
            given["seed"] = output.job["settings"].get("seed") if output.job else new_seed()
        sampling = Sampling(**given)
        self.seed, self._defaults = sampling.seed, dataclasses.replace(defaults, sampling=given)
        # In OpenAI's rows, even a flag that repeats our default overrides the checkpoint's.
        named = set(given) if source.format == "openai" else sampling.changed
        settings = {name: as_json(getattr(sampling, name)) for name in sorted(named - {"cache_salt"})}
        kept = output.job["settings"].get("date") if output.job else None
        settings["date"] = self._date = str(defaults.date or kept or datetime.date.today())
        settings |= {"chat": defaults.chat, "system": defaults.system}
        if defaults.template:
            settings["template"] = vars(defaults.template)
        shard = f"{source.shard.index}/{source.shard.count}"
        self._rows_before = sum(1 for _ in itertools.takewhile(lambda x: x.line <= output.last_line, source.entries()))
        self._sections: dict[str, Any] = {
            "input": {"content": source.digest, "format": source.format, "encoding": source.encoding, "shard": shard},
            "settings": json.loads(json.dumps(settings)),
            "missing_rows": self._rows_before - output.rows,  # after an edit to either file
        }
        if output.is_finished:
            self._sections["missing_rows"] = output.job.get("missing_rows")
        if output.job:
            self._check(**{x: setups.differences(output.job[x], self._sections[x]) for x in ("input", "settings")})
            read_as = output.job["input"], "template" in output.job["settings"]
            if output.job.get("mixed_input") or read_as != (self._sections["input"], "template" in settings):
                self._sections["mixed_input"] = True

    @property
    def rows_left(self) -> int:
        return self._source.rows - self._output.rows - self._sections["missing_rows"]

    def begin(self, core: Core, sources: Sources) -> None:
        """Checks that this engine may carry on the job, and makes the output ready for `run`."""
        if core.inputs.tokenizer.shows_date and self._source.shard.count > 1 and not self._defaults.date:
            raise InputError("this model's chat template shows the date, so shards need a --date")
        self._sections |= {"setup": (setup := core.identity), "sources": sources._asdict()}
        inputs = dataclasses.replace(core.inputs, now=datetime.datetime.fromisoformat(self._date))
        self._dialect: Dialect = PlainRows(core, inputs, self._defaults, self._source.is_table)
        if self._source.format == "openai":
            served, flags = Served.of(core, sources.model or ""), self._defaults.sampling
            setup["generation_config"] = json.loads(json.dumps(served.suggested.settings))
            name = f"{self._source.digest} {self.seed}"
            self._dialect = OpenAIRows(core, inputs, served, flags, name, plainly=self._output.is_table)
        if self._output.job:
            earlier = core.weights.origin.recognised(self._output.job["setup"])
            self._check(setup=setups.differences(setups.binding(earlier), setups.binding(setup)))
            if noted := setups.differences(*setups.noted(earlier, setup)):
                logger.info("Going on with another set-up: %s", noted)
        self._output.begin(self._sections)

    def run(self, core: Core, tick: Callable[[], None], *, pool_is_fixed: bool) -> None:
        """Runs the rows, and finishes the output. Calls `tick` for each, and now and then while it waits."""
        window: deque[_Pending] = deque()
        held, room = 0, _BATCHES_AHEAD * core.inputs.config.capacity
        for pending in self._started(core, pool_is_fixed):
            window.append(pending)
            held += pending.size
            while window and (held >= room or window[0].is_ready):
                held -= window[0].size
                self._write(window.popleft(), tick)
        while window:
            self._write(window.popleft(), tick)
        self._output.finish(self._original())

    def _check(self, **found: str) -> None:
        """Refuses to resume if `found` says that a section has changed, or if rows are missing."""
        output, changes = self._output, [f"in the {name}, {text}" for name, text in found.items() if text]
        if not changes and self._sections["missing_rows"] != output.job.get("missing_rows"):
            changes = [f"it has {output.rows} rows, where the input has {self._rows_before} up to the same line"]
        if changes and output.is_finished:
            raise InputError(
                f"{output.path} is the finished table of another job: {'; '.join(changes)}. Delete it to start again, "
                "or choose another name"
            )
        if changes and not self._force:
            raise InputError(
                f"{output.lines_path} is from another job: {'; '.join(changes)}. Delete it to start again, or use "
                f"--force to go on after line {output.last_line} of the input"
            )

    def _started(self, core: Core, pool_is_fixed: bool) -> Iterator[_Pending]:
        last_line, last_samples = self._output.last_line, self._output.last_samples
        for entry in self._source.entries():
            if entry.line < last_line or (entry.line == last_line and last_samples is None):
                continue
            written, size = last_samples or 0 if entry.line == last_line else 0, self._carried_size(entry)
            try:
                task = self._dialect.task(entry)
            except InputError as error:
                if isinstance(error, PoolTooSmall) and not pool_is_fixed:  # another run may find more free memory
                    yield _Pending(_failing(f"line {entry.line}: {error}"), size + 1)
                    return
                if not written:
                    yield _Pending(Task([self._dialect.refusal(entry, error)].copy), size + 1)
                continue
            if written < task.samples:
                for call in task.calls:
                    core.start(call)
                yield _Pending(task, size + max(1, sum(len(call.jobs) for call in task.calls)), written)

    def _carried_size(self, entry: Entry) -> int:
        kept = (x for name, x in entry.fields.items() if self._defaults.template or meaning(name) not in PROMPTS)
        return sum(len(value) for value in kept if isinstance(value, str | list)) // _CHARACTERS

    def _write(self, pending: _Pending, tick: Callable[[], None]) -> None:
        for answer in pending.task.answers:
            while not answer.within(_TICK):
                tick()
        for call in pending.task.calls:
            call.check()  # such a row is left for the next run, not written off
        self._output.write(pending.task.lines()[pending.written :])
        tick()

    def _original(self) -> Original | None:
        """The input, if it is Parquet and is sure to be what every line was made from."""
        if self._source.format != "parquet" or "mixed_input" in self._sections:
            return None
        names = carried_names(self._source.names, as_data=self._defaults.template is not None)
        return Original(self._source, names)


def _failing(message: str) -> Task:
    """A task that stops the job when its turn comes."""

    def fail() -> list[Line]:
        raise EngineError(message)

    return Task(fail)
