"""The prompt and the system message of a command that takes them."""

import argparse
from typing import Any

from samesay import json_text
from samesay.cli import flags, terminal
from samesay.errors import InputError
from samesay.model import Tokenizer
from samesay.serving.inputs.prompts import Prompt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help="a user's message; - reads it from standard input")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--raw", action="store_true", help="the prompt is text to continue, with no chat template")
    form.add_argument("--messages", action="store_true", help="the prompt is a JSON list of chat messages")
    form.add_argument("--tokens", action="store_true", help="the prompt is token ids, as in 1,504,3575")
    form.add_argument("--system", metavar="TEXT", help="a system message to put before the user's")


def read(options: argparse.Namespace) -> Prompt:
    text = terminal.read_text("-") if options.prompt == "-" else options.prompt
    if not text:
        raise InputError("the prompt is empty")
    if options.raw:
        return text
    if options.tokens:
        try:
            return flags.token_ids(text)
        except ValueError:
            raise InputError(f"--tokens needs integers, as in 1,504,3575, but got {text!r:.80}") from None
    if options.messages:
        messages = json_text.loads(text, "the prompt for --messages")
        if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
            raise InputError('--messages needs a list like [{"role": "user", "content": "Hi"}]')
        return messages
    return [*opening(options), {"role": "user", "content": text}]


def opening(options: argparse.Namespace) -> list[dict[str, Any]]:
    return [] if options.system is None else [{"role": "system", "content": options.system}]


def check_chats(tokenizer: Tokenizer, options: argparse.Namespace) -> None:
    """Tries the model's chat template, so that one that would refuse every chat gives a single error."""
    tokenizer.encode_chat([*opening(options), {"role": "user", "content": "Hi"}], template_args=options.template_args)
