"""Reply to every row of a file. If it is stopped, the same command goes on from there."""

import argparse
import contextlib
import datetime
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from tqdm import tqdm

from samesay import storage
from samesay.cli import flags, gpus, models, processes, prompts, terminal
from samesay.decode.sampling import Sampling
from samesay.errors import EngineError, InputError
from samesay.serving.batches.columns import listed
from samesay.serving.batches.job import Job
from samesay.serving.batches.results.job_file import Sources
from samesay.serving.batches.results.output import Output
from samesay.serving.batches.rows import Defaults
from samesay.serving.batches.source import FORMATS, Shard, Source
from samesay.serving.batches.template import Template
from samesay.serving.config import EngineConfig
from samesay.serving.core import Core

SOME_ROWS_FAILED = 3  # an exit status of its own, since running the job again will not help
_REDRAW, _LOG = 1, 30  # seconds between reports of progress: on a terminal, and elsewhere


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input",
        metavar="IN",
        type=Path,
        help="JSON Lines, Parquet, CSV, TSV, a batch file of OpenAI's, or text with a prompt a line",
    )
    parser.add_argument(
        "output", metavar="OUT", type=Path, help=".jsonl, .parquet, .csv or .tsv, with a row for each reply"
    )
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt-column", metavar="NAME", help="the prompts' column; no other is then a setting")
    prompt.add_argument("--template", metavar="TEXT", help='or make them from columns, as in "Label: {body}"; or @FILE')
    parser.add_argument("--chat", action="store_true", help="send each prompt as a user's message, not as raw text")
    parser.add_argument("--system", metavar="TEXT", help="with --chat, a system message for each chat that has none")
    parser.add_argument(
        "--date",
        type=datetime.date.fromisoformat,
        help="for a chat template that shows one (default: the day that the job began)",
    )
    parser.add_argument("--format", choices=list(FORMATS), help="of IN (default: as its name says)")
    parser.add_argument("--encoding", help="of IN, as in cp1252 (default: UTF-8, or as its byte-order mark says)")
    parser.add_argument("--shard", metavar="I/N", help="do only every Nth row, where I is from 0 to N-1")
    parser.add_argument("--force", action="store_true", help="resume although the input, settings or set-up changed")
    flags.add_adapters(parser)
    flags.add_model(parser)
    flags.add_draft(parser)
    flags.add_sampling(parser)
    flags.add_limits(parser, pool="as free memory allows")
    processes.add_arguments(parser)


def run(options: argparse.Namespace) -> int:
    defaults = Defaults(flags.given(options, Sampling), options.chat, options.system, options.date, _template(options))
    config = EngineConfig(**flags.given(options, EngineConfig), owns_device=True)
    Sampling(**defaults.sampling)  # refuse bad flags before the wait for a model
    if options.system is not None and not options.chat:
        raise InputError("--system needs --chat")
    if "-" in (str(options.input), str(options.output)):
        raise InputError("IN and OUT must be files, not -, so that the job can resume")
    storage.local_path(options.input, "IN")
    storage.local_path(options.output, "OUT")
    if processes.join(options):
        return _run(options, defaults, config, joined=True)
    with gpus.claimed(options.mesh.size if options.mesh else 1):
        return _run(options, defaults, config, joined=False)


def _run(options: argparse.Namespace, defaults: Defaults, config: EngineConfig, *, joined: bool) -> int:
    if not (shared := processes.spans_hosts(options.mesh)):
        processes.part_company()
    elif jax.process_index():
        return processes.follow(lambda: models.load_core(options, config))

    with contextlib.ExitStack() as stack:
        with processes.leading(shared):
            shard, path = _share(options)
            source = _source(options, defaults, shard)
            if path.exists() and path.samefile(options.input):
                raise InputError("IN and OUT are the same file")
            output = stack.enter_context(contextlib.closing(Output(path)))
            job = Job(source, output, defaults, force=options.force)
        mesh = processes.on_every_chip(options.mesh) if joined else None
        with contextlib.closing(models.load_core(options, config, mesh)) as core:
            if options.chat:
                prompts.check_chats(core.inputs.tokenizer, options)
            Sampling(**defaults.sampling).check_vocabulary(core.inputs.vocabulary)
            job.begin(core, _sources(options, core))
            if output.is_finished:
                return _report(output, job, f"{path} was already finished")
            if output.rows:
                terminal.note(f"Resuming after line {output.last_line} of {source.path}")
            terminal.stop_progress()
            try:
                with _progress(job, source.rows, core) as tick:
                    job.run(core, tick, pool_is_fixed=config.num_pages is not None)
            except (EngineError, KeyboardInterrupt):
                terminal.note(f"Stopped. {output.lines_path} keeps the rows done, and the same command goes on.")
                raise
            return _report(output, job, f"Wrote {path}")


def _template(options: argparse.Namespace) -> Template | None:
    if options.template is not None:
        text = flags.text_or_file(options.template)
        return Template.parse(text.rstrip() if options.template.startswith("@") else text)
    return None if options.prompt_column is None else Template.of_column(options.prompt_column)


def _source(options: argparse.Namespace, defaults: Defaults, shard: Shard) -> Source:
    columns = defaults.template.columns if defaults.template else ("prompt",)
    source = Source(
        options.input, options.format, options.encoding, shard, columns=columns, as_data=bool(defaults.template)
    )
    if source.format == "openai":
        for name in ("chat", "prompt_column", "template", "top_logprobs"):
            if getattr(options, name):
                raise InputError(f"{flags.flag_of(name)} does nothing for OpenAI's rows, whose bodies say that")
    if source.settings:
        otherwise = "With --prompt-column or --template, columns are only data"
        terminal.note(f"Taking these columns as settings: {listed(source.settings)}. {otherwise}.")
    return source


def _sources(options: argparse.Namespace, core: Core) -> Sources:
    """Where the model and the adapters are, as seen from any folder."""
    adapters = {core.weights.adapters[name]: _anchored(x) for name, x in models.adapter_sources(options).items()}
    return Sources(_anchored(flags.model_name(options)), options.revision, adapters)


def _anchored(source: str) -> str:
    return os.path.abspath(path) if os.path.exists(path := os.path.expanduser(source)) else source


def _report(output: Output, job: Job, opening: str) -> int:
    summary = output.summary()
    failed = f'{summary.failed} failed: see their "error"' if summary.failed else "none failed"
    terminal.note(f"{opening}: {summary.rows} rows, {failed}. {summary.tokens} tokens, seed {job.seed}.")
    for remark in summary.remarks:
        terminal.note(remark)
    return SOME_ROWS_FAILED if summary.failed else 0


def _share(options: argparse.Namespace) -> tuple[Shard, Path]:
    """This process's rows, and where their replies go."""
    shard = Shard() if options.shard is None else Shard(*processes.place("--shard", options.shard))
    path = options.output
    if jax.process_count() > 1 and not processes.spans_hosts(options.mesh):
        if options.shard is not None:
            raise InputError("--shard is for processes that run apart; those of jax.distributed share out the rows")
        shard = Shard(jax.process_index(), jax.process_count())
        path = path.with_name(f"{path.stem}.{shard.index}-of-{shard.count}{path.suffix}")
    if shard.count > 1 and options.seed is None:
        raise InputError("shards need a --seed, or each would draw its own")
    return shard, path


@contextlib.contextmanager
def _progress(job: Job, total: int, core: Core) -> Iterator[Callable[[], None]]:
    """Shows progress: a bar on a terminal, and a line now and then in a log."""
    live, initial = sys.stderr.isatty(), total - job.rows_left
    form = "{percentage:3.0f}% " + "|{bar:20}| " * live + "{n}/{total} rows{postfix}, {remaining} left"
    started = shown = time.monotonic()

    def show() -> None:
        nonlocal shown
        tokens, shown = core.executor.stats().wait().generated_tokens, time.monotonic()
        rate, done = f"{tokens / (shown - started):.0f} tokens/s", total - job.rows_left
        meter = tqdm.format_meter(done, total, shown - started, bar_format=form, postfix=rate, initial=initial)
        print(f"\r{meter}\x1b[K" if live else f"{meter}\n", end="", file=sys.stderr, flush=True)

    try:
        yield lambda: show() if time.monotonic() > shown + (_REDRAW if live else _LOG) else None
        show()
    finally:
        print(end="\n" * (live and shown > started), file=sys.stderr)
