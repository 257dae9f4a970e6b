"""Parses the command line, and turns errors into one line and an exit status."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from samesay.cli import (
    batch,
    chat,
    check,
    evaluate,
    explain,
    export,
    finetune,
    generate,
    info,
    inspect,
    probe,
    quantize,
    replay,
    serve,
    terminal,
)
from samesay.errors import Error, InputError
from samesay.version import __version__

_COMMANDS = {
    "generate": generate,
    "chat": chat,
    "batch": batch,
    "serve": serve,
    "replay": replay,
    "info": info,
    "check": check,
    "quantize": quantize,
    "finetune": finetune,
    "export": export,
    "eval": evaluate,
    "inspect": inspect,
    "probe": probe,
    "explain": explain,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def make_parser() -> argparse.ArgumentParser:
    # No abbreviations: one that works today would break when a flag is added.
    parser = _Parser(prog="samesay", description="Reproducible LLM inference.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"samesay {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with terminal.messages():
            options = make_parser().parse_args(arguments)
            status = _COMMANDS[options.command].run(options)
            sys.stdout.flush()
            return status
    except Error as error:
        terminal.note(f"samesay: error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except OSError as error:  # the library reports its own, so this is from writing the output
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries again as it exits
        if isinstance(error, BrokenPipeError):  # the reader has gone, as `head` does
            return 141
        terminal.note(f"samesay: error: {error}")
        return 1
