"""Compiled grammars, and a sample's state in one. Each state is held by a worker process, and copied by a fork."""

import contextlib
import copy
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from samesay.errors import EngineError, InputError
from samesay.serving.structured import worker
from samesay.serving.structured.vocabulary import Mask, Vocabulary

MAX_FORCED = 8192  # bytes in a row, all of which are tokenised again for each of their tokens
MAX_MEMORY = 512 << 20
# Processor time, as a last resort for work that llguidance does not count. What it counts takes far less.
COMPILE_SECONDS, TOKEN_SECONDS, CHECK_SECONDS = 4, 1, 4
_MOST_KEPT = 64
_QUICK_SECONDS = 0.05
_LOOK_AHEAD = 16  # forced tokens
_PLAINLY = {
    "NoExtensionBias": "no token can continue it",
    "recursion limit exceeded": "it is nested too deeply: the limit is 124 levels of lists and objects",
    "maximum number of nested parentheses": "a pattern is nested too deeply: the limit is 250 levels",
    "lark grammar too deeply nested": "it is nested too deeply: the limit is 28 levels of brackets",
    "intersection stack level exceeded": "the parts to merge are nested too deeply: the limit is 128 levels",
    "schema too large": "it is too large once its parts are merged: the limit is 50000 parts",
}

Outlook = tuple[Mask, bool] | str  # the tokens that may come next and whether the text may end, or else a failure


class Stuck(Exception):
    """A constraint cannot say what may come next."""


class Unsupported(InputError):
    """llguidance refuses a grammar for what it says, rather than for a limit."""


class _Complaint(str):
    """The words of such a refusal."""


class _Process:
    """The engine's end of a worker process, which exits when this is dropped."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.users: weakref.WeakSet[Match] = weakref.WeakSet()
        self._channel, self.far_end = socket.socketpair()
        for end in (self._channel, self.far_end):
            end.setblocking(True)  # whatever socket.setdefaulttimeout says
        self._hang_up = weakref.finalize(self, self._channel.close)

    def is_alive(self) -> bool:
        try:
            return bool(self._channel.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def fork(self) -> "_Process":
        try:
            with (child := _Process(self.vocabulary)).far_end:
                worker.send(self._channel, [], files=[child.far_end.fileno()])
        except OSError as error:
            raise Stuck(f"no process could be started for it: {error}") from None
        return child

    def begin(self, name: str, seconds: float, *arguments: Any) -> "_Process":
        """Starts a method of the worker, which may use so much processor time."""
        self._seconds = seconds
        with contextlib.suppress(OSError):  # `result` reports a process that has ended
            worker.send(self._channel, [name, seconds, *arguments])
        return self

    def result(self) -> tuple[list[Any], bytes]:
        """Waits for that method's result, and meanwhile tokenises the forced text that the worker sends."""
        try:
            while not (answer := worker.receive(self._channel)[:2])[0]:
                if len(forced := answer[1]) > MAX_FORCED:
                    raise InputError(f"it forces too long a stretch of text: the limit is {MAX_FORCED} bytes")
                worker.send(self._channel, self.vocabulary.spell(forced, special=False))
            return answer
        except InputError as error:
            cause = str(error)
        except (EOFError, OSError):
            cause = f"its process ended; the limits are {MAX_MEMORY >> 20} MiB and {self._seconds} s of processor time"
        self._hang_up()
        raise Stuck(cause)


class Match:
    """A place in a grammar. Its process has seen the tokens that lead here and no others, so only they can fail it."""

    def __init__(self, process: _Process, forced: Iterable[int], then: Outlook) -> None:
        self.process, self._forced = process, deque(forced)
        self._then = then  # after the forced tokens
        self._is_behind = False  # the process is working on the last token
        process.users.add(self)

    def __copy__(self) -> "Match":
        self._catch_up()
        return Match(self.process, self._forced, self._then)

    def add(self, token: int, *, look_ahead: bool) -> None:
        """Takes a token. After `look_ahead`, only tokens that `allowed` gives may follow."""
        self._catch_up()
        try:
            if self._forced:
                if self._forced.popleft() != token:
                    raise Stuck(f"the token {token} does not fit it")
            elif not isinstance(self._then, str):
                self._begin("advance", token, _LOOK_AHEAD if look_ahead else 0)
                self._is_behind = True
        except Stuck as error:
            self._forced, self._then = deque(), str(error)

    def takes(self, token: int) -> bool:
        """Whether the grammar has a place for this token's bytes. A failure is left for `allowed` to raise."""
        self._catch_up()
        try:
            return isinstance(self._then, str) or self._begin("takes", token).result()[0][0]
        except Stuck as error:
            self._then = str(error)
            return True

    def allowed(self) -> tuple[Mask, bool]:
        """The tokens that may come next, and whether the text may end here."""
        self._catch_up()
        if self._forced:
            return self.process.vocabulary.mask([self._forced[0]]), False
        if isinstance(self._then, str):
            raise Stuck(self._then)
        return self._then

    def forced(self) -> list[int]:
        """Some of the tokens that have to come next."""
        self._catch_up()
        return list(self._forced)

    def _begin(self, name: str, *arguments: Any) -> _Process:
        """Starts a call, in a fork if other matches still need the process as it is."""
        if len((shared := self.process).users) > 1:
            self.process = shared.fork()
            self.process.users.add(self)
            shared.users.remove(self)
        return self.process.begin(name, TOKEN_SECONDS, *arguments)

    def _catch_up(self) -> None:
        if self._is_behind:
            self._is_behind = False
            try:
                (forced, may_end, complaint), mask = self.process.result()
                self._forced.extend(forced)
                self._then = _outlook(mask, may_end, complaint)
            except Stuck as error:
                self._then = str(error)


Grammar = Callable[[], Match]  # gives a new match at the grammar's start


class Grammars:
    """One model's compiled grammars.

    One that is slow to compile lasts just as long as its requests. A quick one is among the last few kept, or else is
    compiled again, so that a long queue of requests does not hold a process each.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._lock = vocabulary, threading.Lock()
        self._root = _launched(vocabulary)
        self._quick: dict[str, Match] = {}  # the one last used is last
        self._slow: weakref.WeakValueDictionary[str, Match] = weakref.WeakValueDictionary()

    def get(self, what: str, text: str, optional: int = 0) -> Grammar:
        """Compiles a grammar on the caller's time. `what` names its setting in an InputError.

        `optional` is how many optional properties it has, which the parser gets room for.
        """
        try:
            (start := self._start(text, optional)).allowed()
        except Stuck as error:
            kind = Unsupported if isinstance(error.args[0], _Complaint) else InputError
            raise kind(f"the {what} cannot be used: {error}") from None
        held = start if text in self._slow else None
        return lambda: copy.copy(held or self._start(text, optional))

    def asker(self) -> Callable[..., Any]:
        """Calls a method of a new worker by name, for work on a schema. The call raises Stuck or InputError."""
        process = self._fork()
        return lambda name, *arguments: _returned(process.begin(name, COMPILE_SECONDS, *arguments))

    def check_schemas(self, schemas: Iterable[str]) -> None:
        """Raises InputError or Stuck unless `validate` can use each of these."""
        _returned(self._fork().begin("check_schemas", COMPILE_SECONDS, *schemas))

    def validate(self, schema: str, text: str) -> str | None:
        """Why JSON does not fit a schema, if it does not. A new process decides, so nothing else can. Raises Stuck."""
        return _returned(self._fork().begin("validate", CHECK_SECONDS, schema, text))

    def _fork(self) -> _Process:
        with self._lock:
            if not self._root.is_alive():
                self._root = _launched(self._vocabulary)
        return self._root.fork()

    def _start(self, text: str, optional: int) -> Match:
        with self._lock:
            if start := self._quick.pop(text, None):
                self._quick[text] = start
            if (start := start or self._slow.get(text)) and start.process.is_alive():
                return start
        try:
            process = self._fork().begin("compile", COMPILE_SECONDS, text, optional)
            (seconds, *then), mask = process.result()
        except Stuck as error:
            return Match(self._root, (), str(error))
        start = Match(process, (), outlook := _outlook(mask, *then))
        if not isinstance(outlook, str):
            with self._lock:
                self._quick.pop(text, None)
                (self._quick if seconds < _QUICK_SECONDS else self._slow)[text] = start
                if len(self._quick) > _MOST_KEPT:
                    del self._quick[next(iter(self._quick))]
        return start


def _launched(vocabulary: Vocabulary) -> _Process:
    """The process that the others are forked from. It has the vocabulary, and neither JAX nor threads."""
    try:
        with (root := _Process(vocabulary)).far_end:
            program = subprocess.Popen(
                [sys.executable, "-P", "-m", worker.__name__],
                stdin=root.far_end.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "RUST_BACKTRACE": "0"},
                start_new_session=True,  # out of reach of Ctrl-C
            )
        weakref.finalize(root, _end, program)
        tokens = [token.hex() for token in vocabulary.bytes]
        root.begin("load", 0, tokens, list(vocabulary.special), MAX_MEMORY).result()
    except (OSError, Stuck) as error:
        cause = error if isinstance(error, OSError) else "it ended at once; see stderr"
        raise EngineError(f"the process for structured output could not start: {cause}") from None
    return root


def _end(program: subprocess.Popen[bytes]) -> None:
    program.kill()
    program.wait()


def _returned(process: _Process) -> Any:
    (value, refusal), _ = process.result()
    if refusal:
        raise InputError(refusal)
    return value


def _outlook(mask: bytes, may_end: bool, complaint: str) -> Outlook:
    if not complaint:
        return np.frombuffer(mask, np.uint32), may_end
    complaint = complaint.partition("<backtrace>")[0].partition("<non-verbose")[0]
    plain = (words for sign, words in _PLAINLY.items() if sign in complaint)
    return next(plain, _Complaint(" ".join(complaint.split())[:400]))
