"""Run recorded replies again, and make sure that every token and logprob bit is the same."""

import argparse
import itertools

from samesay.cli import flags, saved, terminal
from samesay.errors import CheckpointError, Error
from samesay.serving.config import EngineConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="records, or the output of batch or generate --json; - reads standard input")
    parser.add_argument("--json", action="store_true", help=flags.REPLIES_HELP)
    saved.add_rows(parser, "Each may be repeated. Without them, every row is replayed.")
    flags.add_adapters(parser)
    flags.add_model(parser, default=f"the one named in the file or its .job, or {flags.DEFAULT_MODEL}")
    flags.add_limits(parser)


def run(options: argparse.Namespace) -> int:
    config = EngineConfig(**flags.given(options, EngineConfig))
    entries = saved.read(options.file, options.rows, options.sample)
    first = list(itertools.islice(entries, 2))
    engine, loaded, status = None, None, 0
    for number, entry in enumerate(itertools.chain(first, entries), 1):
        try:
            source = saved.model_options(entry, options)
            if engine is None or source != loaded:
                engine = None  # free the last model first
                engine, loaded = saved.engine_for(entry, options, config), source
            saved.prepare(engine, entry, options)
            reply = engine.replay(entry.record)
        except Error as error:
            is_for_all = isinstance(error, CheckpointError) and (options.model or entry.field("line"))
            if len(first) == 1 or is_for_all:
                raise
            row = f" (line {entry.field('line')})" if entry.field("line") else ""
            terminal.note(f"samesay: error: record {number}{row}: {error}")
            status = 1
            continue
        if options.json:
            terminal.print_json(reply, flags.model_name(source), source.revision)
        else:
            terminal.show(terminal.answer(reply))
    return status
