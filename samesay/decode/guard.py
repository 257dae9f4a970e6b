"""The user's own filter or reward model."""

from typing import Any

from samesay import checks
from samesay.errors import InputError


class Guard:
    """Subclass it, override what you need, and pass one as `Sampling.guard`.

    It never runs on the engine's thread, so it may be slow, and may call the engine. Several threads may call it at
    once. If it raises, that reply alone ends in "error".

    Attributes:
        holdback: Text is sent once this many more characters have passed `check_reply`. No part of a flagged phrase
            is sent, if it is no longer than this.
        stride: Tokens between calls of `check_reply`. It always sees the finished reply.
    """

    holdback: int = 100
    stride: int = 1

    def check_prompt(self, prompt: str) -> str | None:
        """A reason to refuse the prompt, or None. A chat is given as its template writes it."""
        return None

    def check_reply(self, prompt: str, reply: str) -> str | None:
        """A reason to stop, or None. `reply` is all that has been drawn so far, with reasoning and tool calls."""
        return None

    def score(self, prompt: str, text: str) -> float | None:
        """How good a finished reply's text is. It becomes `Reply.score`, by which `best_of` ranks."""
        return None


def guard_name(guard: Guard | None) -> str | None:
    """A guard's name, for records."""
    return None if guard is None else type(guard).__qualname__


def check_guard(guard: Any) -> Guard | None:
    if guard is None:
        return None
    if not isinstance(guard, Guard):
        raise InputError(f"guard must be an instance of a subclass of samesay.Guard, but is {guard!r:.80}")
    checks.integer("a guard's holdback", guard.holdback, 0)
    checks.integer("a guard's stride", guard.stride, 1)
    return guard
