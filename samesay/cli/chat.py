"""Talk to a model over several turns. /reset starts again; /exit or Ctrl-D ends; Ctrl-C stops a reply."""

import argparse
import contextlib
import importlib
import itertools
import re
import sys
from collections.abc import Iterator
from typing import Any

from samesay.cli import flags, models, prompts, terminal
from samesay.decode.keys import new_seed
from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.serving.config import EngineConfig
from samesay.serving.engine import Engine
from samesay.serving.inputs.suggested import Suggested


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message to start with")
    parser.add_argument("--stats", action="store_true", help="after each reply, say how much of the cache was reused")
    flags.add_model(parser)
    flags.add_draft(parser)
    flags.add_sampling(parser, without=("n", "top_logprobs", "continue_final_message"))
    flags.add_limits(parser)


def run(options: argparse.Namespace) -> int:
    chosen, config = flags.given(options, Sampling), EngineConfig(**flags.given(options, EngineConfig))
    Sampling(**chosen)  # refuse bad flags before the wait for a model
    adapters, (pretrained, draft) = models.read_adapters(options), models.load_with_draft(options)
    prompts.check_chats(pretrained.tokenizer, options)
    if (suggested := Suggested.of(pretrained)).warning:
        terminal.note(f"samesay: warning: {suggested.warning}")
    sampling = suggested.sampling(**{"seed": new_seed(), **chosen})
    if options.seed is None and not options.beams:
        terminal.note(f"[to get this conversation again: --seed {sampling.seed}]")

    history = prompts.opening(options)
    failed = False
    with Engine(pretrained, config, options.kv_quant, draft, adapters) as engine:
        for line in _lines():
            if line == "/reset":
                history = prompts.opening(options)
            elif re.fullmatch(r"/\w+", line):
                terminal.note("[the commands are /reset and /exit]")
            elif line:
                history = [*history, _message(history, line)]
                if _unanswered(history):
                    continue
                answered = _turn(engine, history, sampling, options.stats)
                history, failed = answered or history[:-1], failed or not answered
    return int(failed and not sys.stdin.isatty())


def _unanswered(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The calls of the last reply that have no result yet."""
    results = len(list(itertools.takewhile(lambda message: message["role"] == "tool", reversed(history))))
    return history[-1 - results].get("tool_calls", [])[results:] if history else []


def _message(history: list[dict[str, Any]], line: str) -> dict[str, Any]:
    for call in _unanswered(history):
        return {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": line}
    return {"role": "user", "content": line}


def _turn(engine: Engine, messages: list[dict[str, Any]], sampling: Sampling, stats: bool) -> list[dict[str, Any]]:
    """The conversation with its next reply, or nothing if the turn failed."""
    reused_before = engine.stats().cached_tokens
    try:
        handle = engine.submit(messages, sampling)
    except InputError as error:
        terminal.note(f"samesay: error: {error}; /reset starts a new conversation")
        return []
    try:
        reply = terminal.print_stream(handle.stream())
    except KeyboardInterrupt:
        handle.cancel()
        [reply] = handle.result()
        print()
    if reply.error:
        terminal.note(f"samesay: error: {reply.error}")
        return []
    if reply.finish_reason == "length":
        terminal.note(f"[stopped at the limit of {len(reply.tokens)} tokens]")
    if dropped := reply.record["chat"]["dropped_messages"]:
        terminal.note(f"[the oldest {len(dropped)} messages were left out]")
    if reply.tool_calls:
        terminal.note("[type each call's result on a line]")
    if stats:
        reused = engine.stats().cached_tokens - reused_before
        terminal.note(f"[{reused} of {len(reply.prompt_tokens)} prompt tokens came from the cache]")
    return [*messages, reply.message]


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives input() editing and history
    while True:
        try:
            line = input("> " if interactive else "").removeprefix("\ufeff").strip()
        except EOFError:
            return
        except KeyboardInterrupt:  # often meant for a reply that has just ended
            if not interactive:
                raise
            print("\n[/exit or Ctrl-D ends the chat]", file=sys.stderr)
            continue
        except UnicodeDecodeError as error:
            raise InputError(f"standard input is not valid {error.encoding}") from error
        if line == "/exit":
            return
        yield line
