"""The work that a row asks of the engine, and the lines that come of it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from samesay.errors import InputError
from samesay.serving.answer import Answer
from samesay.serving.batches.columns import Entry
from samesay.serving.batches.rows import Carried, Defaults, error_line, read_row, reply_line
from samesay.serving.core import Call, Core
from samesay.serving.inputs.processor import InputProcessor, Request
from samesay.serving.outputs.replies import Reply
from samesay.serving.structured.matching import Stuck
from samesay.serving.structured.state import GrammarState

Line = dict[str, Any]


class Task(NamedTuple):
    """A row's calls, not yet started. Once the `answers` are all ready, `lines` gives its output."""

    lines: Callable[[], list[Line]]
    calls: Sequence[Call[Any]] = ()
    answers: Sequence[Answer[Any]] = ()
    samples: int = 1


class Dialect(Protocol):
    """A way in which rows are written."""

    def task(self, entry: Entry) -> Task:
        """Raises InputError for a row that cannot run."""

    def refusal(self, entry: Entry, error: InputError) -> Line: ...


@dataclasses.dataclass(frozen=True)
class PlainRows:
    """Rows with a prompt and settings, or with columns for a template."""

    core: Core
    inputs: InputProcessor
    defaults: Defaults
    is_table: bool

    def task(self, entry: Entry) -> Task:
        request = self.inputs.request(*read_row(entry, self.defaults, is_table=self.is_table))
        call = self.core.generation([request], continues=True)  # so a row's samples run together, and share pages
        row, replies = Carried.of(entry, self.defaults), call.results[0].replies

        def lines() -> list[Line]:
            return [reply_line(row, judged(request, reply)) for reply in replies.wait()]

        return Task(lines, [call], [replies], request.sampling.n)

    def refusal(self, entry: Entry, error: InputError) -> Line:
        return error_line(Carried.of(entry, self.defaults), str(error))


def judged(request: Request, reply: Reply) -> Reply:
    """The reply, with an error if it ran out of tokens before its constraint would accept it."""
    if reply.finish_reason != "length" or reply.error or not (rules := request.rules) or not rules.binding:
        return reply
    state = GrammarState(rules)
    try:
        for token in reply.tokens:
            state.add(token)
        could_end = (mask := state.allowed()) is None or (mask & rules.endings).any()
    except Stuck:
        could_end = False
    if could_end:
        checker = None if reply.tool_calls else rules.checker  # the engine has checked any calls
        return dataclasses.replace(reply, error=checker.flaw_in_answer(reply.text) if checker else None)
    error = f"the answer was cut short at {len(reply.tokens)} tokens, before it met its constraint; raise max_tokens"
    return dataclasses.replace(reply, error=error)
