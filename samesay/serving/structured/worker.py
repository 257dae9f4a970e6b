"""The program that runs llguidance and validates JSON, in processes of its own.

llguidance's copies of a matcher share a lexer, whose cache decides whether a limit is passed. Some of its work has no
limit and cannot be interrupted, and it aborts when memory runs out. A fork is a true copy, and can die alone.
"""

import contextlib
import json
import os
import resource
import signal
import socket
import struct
import sys
import time
from collections.abc import Sequence
from typing import Any

import psutil

from samesay.errors import InputError
from samesay.serving.structured.schemas import relaxing, validation

_LENGTHS = struct.Struct("II")
_STACK_BYTES = 64 << 20  # the compiler recurses along every chain of references
_TOO_DEEP = "its parts are nested too deeply"


def send(channel: socket.socket, message: list[Any], data: bytes = b"", files: Sequence[int] = ()) -> None:
    """Sends JSON, bytes and open files. A short message is a single write, so several threads may send one."""
    text = json.dumps(message).encode()
    whole = _LENGTHS.pack(len(text), len(data)) + text + data
    if files:
        whole = whole[socket.send_fds(channel, [whole], files) :]
    if whole:
        channel.sendall(whole)


def receive(channel: socket.socket) -> tuple[list[Any], bytes, list[int]]:
    """Waits for what `send` sent. Raises EOFError if the other end has gone."""
    start, files, *_ = socket.recv_fds(channel, _LENGTHS.size, 1)
    text_length, data_length = _LENGTHS.unpack(_completed(channel, start, _LENGTHS.size))
    whole = _completed(channel, b"", text_length + data_length)
    return json.loads(whole[:text_length]), whole[text_length:], files


def _completed(channel: socket.socket, data: bytes, length: int) -> bytes:
    while len(data) < length:
        if not (more := channel.recv(length - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += more
    return data


class Worker:
    """One process's tokenizer and matcher. A message names a method, and gets its result.

    The results of `complaint`, `relax`, `check_schemas` and `validate` are each a value, and then any refusal.
    """

    bos_token_id = None

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel

    def serve(self) -> None:
        """Answers messages until the engine hangs up. One that brings a channel asks for a fork to serve that."""
        while True:
            message, _, files = receive(self._channel)
            if files:
                with socket.socket(fileno=files[0]) as channel, contextlib.suppress(OSError):
                    if os.fork() == 0:
                        os.dup2(channel.fileno(), self._channel.fileno())
            else:
                name, seconds, *arguments = message
                signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
                result = getattr(self, name)(*arguments)
                signal.setitimer(signal.ITIMER_PROF, 0)
                send(self._channel, *result)

    def __call__(self, data: bytes) -> list[int]:
        """Tokenises forced text for llguidance, by asking the engine."""
        send(self._channel, [], data)
        return receive(self._channel)[0]

    def load(self, tokens: list[str], special: list[int], memory: int) -> tuple[list[Any], bytes]:
        """Takes the vocabulary, and limits the memory that may be used beyond it."""
        import jsonschema_rs  # noqa: F401 (once, for all the forks)
        import llguidance

        # To llguidance, a first byte of 0xFF marks a special token. Its end token is one past ours, so that which
        # tokens end a reply is left to each request.
        self.tokens = [*(b"" if token.startswith("ff") else bytes.fromhex(token) for token in tokens), b"<the end>"]
        self.eos_token_id, self.special_token_ids = len(tokens), [*special, len(tokens)]
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))
        if sys.platform == "linux":
            _limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + memory)
            _limit(resource.RLIMIT_STACK, _STACK_BYTES)
        _limit(resource.RLIMIT_CORE, 0)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # from here on, the engine reports a death
        return [None], b""

    def compile(self, grammar: str, optional: int) -> tuple[list[Any], bytes]:
        """Makes the matcher. The result is its processor time, whether the text may end, and any complaint."""
        import llguidance

        self._matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_limits(optional))
        mask = self._matcher.compute_bitmask()
        complaint = self._matcher.get_error() or "; ".join(self._matcher.get_grammar_warnings())
        return [time.process_time(), self._matcher.is_accepting(), complaint], mask

    def complaint(self, grammar: str) -> tuple[list[Any], bytes]:
        """The result is why llguidance refuses a grammar, or nothing."""
        return [_complaint(grammar), None], b""

    def relax(self, schema: str, level: int) -> tuple[list[Any], bytes]:
        """The result is a schema for the grammar, provided that the whole can be checked."""

        def compiles(part: dict[str, Any]) -> bool:
            return not _complaint(json.dumps({"grammars": [{"json_schema": part}]}))

        try:
            validation.validator(json.loads(schema), self._give_up)
            return [relaxing.relaxed(json.loads(schema), level, compiles), None], b""
        except InputError as error:
            return [None, str(error)], b""
        except RecursionError:
            return [None, _TOO_DEEP], b""

    def check_schemas(self, *schemas: str) -> tuple[list[Any], bytes]:
        """Refuses a schema that `validate` could not use. llguidance passes over some parts that are malformed."""
        try:
            for schema in schemas:
                validation.validator(json.loads(schema), self._give_up)
        except InputError as error:
            return [None, str(error)], b""
        except RecursionError:
            return [None, _TOO_DEEP], b""
        return [None, None], b""

    def validate(self, schema: str, text: str) -> tuple[list[Any], bytes]:
        """The result is why the JSON does not fit, or None."""
        os.nice(10)  # the model's steps come first
        return [validation.validator(json.loads(schema), self._give_up)(text), None], b""

    def _give_up(self, cause: str) -> None:
        send(self._channel, [None, cause])
        os._exit(0)

    def takes(self, token: int) -> tuple[list[Any], bytes]:
        """The result is whether the grammar has a place for this token, or has failed."""
        return [self._matcher.validate_tokens([token]) > 0 or self._matcher.is_error()], b""

    def advance(self, token: int, most_forced: int) -> tuple[list[Any], bytes]:
        """Takes a token, and then those that are forced. The result is these, and what may follow them."""
        forced: list[int] = []
        while True:
            self._matcher.consume_token(token)
            mask, may_end = self._matcher.compute_bitmask(), self._matcher.is_accepting()
            bits = int.from_bytes(mask, "little")
            if may_end or self._matcher.is_error() or bits.bit_count() != 1 or len(forced) == most_forced:
                return [forced, may_end, self._matcher.get_error()], mask
            forced.append(token := bits.bit_length() - 1)


def _limits(optional: int = 0) -> Any:
    """llguidance's limits, with room for the four items that each optional property adds to a row of its parser."""
    import llguidance

    usual = llguidance.LLParserLimits()
    return llguidance.LLParserLimits(
        max_items_in_row=usual.max_items_in_row + 4 * optional,
        step_max_items=usual.step_max_items + 100 * optional,
        verbose_errors=False,
    )


def _complaint(grammar: str) -> str:
    import llguidance

    _, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar, limits=_limits())
    return "; ".join(messages)


def _limit(kind: int, value: int) -> None:
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # if the machine runs out of memory, Linux ends these before the engine
    with contextlib.suppress(EOFError, OSError), socket.socket(fileno=sys.stdin.fileno()) as channel:
        Worker(channel).serve()
    with contextlib.suppress(ChildProcessError):
        os.wait()  # for all its forks, since a container may have nobody to reap orphans
    os._exit(0)


if __name__ == "__main__":
    main()
