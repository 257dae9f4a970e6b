"""Files of records, as `generate --json` and `batch` write them, and the flags that choose a row of one."""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from samesay import json_text, storage
from samesay.cli import flags, models, terminal
from samesay.cli.processes import MeshShape
from samesay.errors import CheckpointError, InputError, ReplayError
from samesay.model import Adapter
from samesay.serving.batches.results import job_file
from samesay.serving.batches.results.job_file import Sources
from samesay.serving.batches.results.reading import read_lines
from samesay.serving.batches.rows import plain_lines
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine, core_of
from samesay.serving.outputs.records import Record


class Saved(NamedTuple):
    """A record, or a reply that has one, and where its file says that its model is."""

    entry: Any
    sources: Sources

    @property
    def record(self) -> Any:
        return self.entry.get("record", self.entry) if isinstance(self.entry, dict) else self.entry

    def field(self, name: str) -> Any:
        """The line, id or sample of a batch job's row. None for any other entry."""
        return self.entry.get(name) if _is_row(self.entry) else None


class Row(NamedTuple):
    """What --id or --line asks for."""

    field: str
    value: Any

    def matches(self, saved: Saved) -> bool:
        found = saved.field(self.field)
        return found is not None and str(self.value) == (found if isinstance(found, str) else json.dumps(found))


def add_rows(parser: argparse.ArgumentParser, description: str) -> None:
    group = parser.add_argument_group("rows of a batch job's OUT", description)
    common: dict[str, Any] = {"dest": "rows", "action": "append"}
    group.add_argument("--id", type=lambda text: Row("id", text), metavar="ID", help="the row with this id", **common)
    group.add_argument("--line", type=line, metavar="N", help="the row whose line field is this", **common)
    group.add_argument("--sample", type=int, action="append", metavar="K", help="only this sample of it")


def line(text: str) -> Row:
    return Row("line", int(text))


def read(path: str, rows: Sequence[Row] | None = None, samples: Sequence[int] | None = None) -> Iterator[Saved]:
    """The entries in a file; or those of some rows, in the order that they are asked for."""
    if samples and not rows:
        raise InputError("--sample needs --id or --line")
    if not rows:
        return _with_records(path)
    found: dict[Row, list[Saved]] = {row: [] for row in rows}
    for saved in _all(path):
        for row in (row for row in found if row.matches(saved)):
            found[row].append(saved)
    return iter([saved for row in rows for saved in _chosen(path, row, found[row], samples)])


def engine_for(saved: Saved, options: argparse.Namespace, config: EngineConfig) -> Engine:
    """An engine on a record's model, with the adapters that the flags name."""
    adapters = models.read_adapters(options)
    try:
        pretrained, draft = models.load_with_draft(source := model_options(saved, options))
    except CheckpointError as error:
        if options.model is not None:
            raise
        raise CheckpointError(f"{error}. Say where the record's model is with --model") from error
    return Engine(pretrained, config, source.kv_quant, draft, adapters)


def model_options(saved: Saved, options: argparse.Namespace) -> argparse.Namespace:
    """The options with which to load a record's model: the flags, and for the rest what the file says."""
    origin, named = Record.from_json(saved.record).origin, saved.sources if options.model is None else Sources()
    stored: dict[str, Any] = {"model": named.model, "revision": named.revision}
    stored |= {name: origin.model.get(name) for name in ("dtype", "quant", "kv_quant")}
    stored["max_context"] = context if type(context := origin.model.get("longrope_context")) is int else None
    stored["invariant"], devices = map(origin.setup.get, ("invariant", "mesh"))
    # Without so many, one device gives the same bits, or else the error names the mesh.
    stored["mesh"] = MeshShape(1, devices) if isinstance(devices, int) and devices <= jax.device_count() else None
    stored |= dict.fromkeys(("draft", "draft_quant", "draft_tokens", "draft_vocabulary"))
    flagged = {name: value for name in stored if (value := getattr(options, name, None)) is not None}
    return argparse.Namespace(**stored | flagged)


def prepare(engine: Engine, saved: Saved, options: argparse.Namespace) -> str | None:
    """Checks that an engine has a record's model, and gives it the record's adapter. Returns that adapter's name."""
    weights, wanted = core_of(engine).weights, dict(Record.from_json(saved.record).origin.model)
    adapter = wanted.pop("adapter", None)
    if options.model is None and (changed := weights.origin.other_model(wanted)):
        tried = flags.model_name(model_options(saved, options))
        why = (
            ""
            if saved.sources.model
            else ", which was tried since no model is named in the file or in a .job beside it"
        )
        raise ReplayError(f"the record is of another model than {tried}{why}. Name its own with --model. ({changed})")
    if adapter is None:
        return None
    if name := next((name for name, fingerprint in weights.adapters.items() if fingerprint == adapter), None):
        return name
    cure = "say where it is with --load-adapter"
    if (source := saved.sources.adapters.get(str(adapter))) is None:
        raise ReplayError(f"the record needs the adapter whose fingerprint is {adapter}; {cure}")
    try:
        if (loaded := Adapter.load(source)).fingerprint() != adapter:
            raise CheckpointError("it has changed")
    except CheckpointError as error:
        raise ReplayError(f"the record needs the adapter that was at {source}, but {error}; {cure}") from error
    engine.load_adapter(adapter, loaded)
    return adapter


def _with_records(path: str) -> Iterator[Saved]:
    saved = None
    for saved in (x for x in _all(path) if not _is_row(x.entry) or "record" in x.entry):
        yield saved
    if saved is None:
        raise InputError(f"there is no record in {path}")


def _chosen(path: str, row: Row, found: list[Saved], samples: Sequence[int] | None) -> list[Saved]:
    named = f"the {row.field} {row.value!r:.80}"
    if not found:
        raise InputError(f"no row of {path} has {named}")
    if not (ran := [saved for saved in found if "record" in saved.entry]):
        cause = found[0].entry.get("error", "it asked for no reply")
        raise InputError(f"the row of {path} with {named} has no record: {cause}")
    for sample in samples or ():
        if sample not in (had := [saved.field("sample") for saved in ran]):
            raise InputError(f"the row with {named} has no sample {sample}; it has {str(had)[1:-1]:.80}")
    return [saved for sample in samples for saved in ran if saved.field("sample") == sample] if samples else ran


def _all(path: str) -> Iterator[Saved]:
    lines, of_job = None, Sources()
    if path != "-" and (file := storage.local_path(path, "a file to read")).name:
        lines = read_lines(file)
        try:
            of_job = Sources.of(job) if file.parent.is_dir() and (job := job_file.read(file)) else of_job
        except InputError as error:  # the records are still good, given --model
            terminal.note(f"samesay: warning: {error}")
    for entry in _values(terminal.read_text(path)) if lines is None else lines:
        if _is_row(entry) or not isinstance(entry, dict) or "record" not in entry:  # a row's "model" is the user's
            yield Saved(entry, of_job)
        else:
            yield Saved(entry, Sources(entry.get("model"), entry.get("revision")))


def _is_row(entry: Any) -> bool:
    return isinstance(entry, Mapping) and "line" in entry


def _values(text: str) -> Iterator[Any]:
    """JSON values one after another, on one line each or not, or in a list."""
    at = 0
    while at < len(text):
        if text[at].isspace():
            at += 1
            continue
        value, at = json_text.raw_decode(text, at, "a record")
        for entry in value if isinstance(value, list) else [value]:
            yield from plain_lines(entry)
