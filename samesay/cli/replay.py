"""Run recorded replies again, and make sure that every token and logprob bit is the same."""

import argparse
from typing import Any

import jax

from samesay.cli import flags, models, saved, terminal
from samesay.cli.processes import MeshShape
from samesay.errors import Error
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine
from samesay.serving.outputs.records import Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="records, or the output of batch or generate --json; - reads standard input")
    parser.add_argument("--json", action="store_true", help="print each reply, with its record, as a line of JSON")
    flags.add_adapters(parser)
    flags.add_model(parser, default=f"the one named in the file, or {flags.DEFAULT_MODEL}")
    flags.add_limits(parser)


def run(options: argparse.Namespace) -> int:
    config = EngineConfig(**flags.given(options, EngineConfig))
    entries = saved.read_entries(options.file)
    engine, loaded, status, adapters = None, None, 0, models.read_adapters(options)
    for number, entry in enumerate(entries, 1):
        record = entry.get("record", entry) if isinstance(entry, dict) else entry
        try:
            source = _source(options, entry, Record.from_json(record))
            if engine is None or source != loaded:
                engine = None  # free the last model first
                engine, loaded = Engine(models.load_model(source), config, source.kv_quant, None, adapters), source
            reply = engine.replay(record)
        except Error as error:
            if len(entries) == 1:
                raise
            terminal.note(f"samesay: error: record {number}: {error}")
            status = 1
            continue
        if options.json:
            terminal.print_json(reply, flags.model_name(source), source.revision)
        else:
            terminal.show(terminal.answer(reply))
    return status


def _source(options: argparse.Namespace, entry: Any, record: Record) -> argparse.Namespace:
    """The options with which to load a record's model: the flags, and for the rest what the file says."""
    stored = saved.model_named(entry if options.model is None else None)
    stored |= {name: record.origin.model.get(name) for name in ("dtype", "quant", "kv_quant")}
    stored["invariant"], devices = map(record.origin.setup.get, ("invariant", "mesh"))
    # Without so many, one device gives the same bits, or else the error names the mesh.
    stored["mesh"] = MeshShape(1, devices) if isinstance(devices, int) and devices <= jax.device_count() else None
    flagged = {name: value for name in stored if (value := getattr(options, name)) is not None}
    return argparse.Namespace(**stored | flagged)
