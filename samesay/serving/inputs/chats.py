"""A chat as a prompt: which of its turns fit, and where its parts lie among its tokens."""

import bisect
import dataclasses
import hashlib
import itertools
import os
from collections.abc import Callable, Sequence

from samesay.errors import InputError
from samesay.model.text.chat import Message

Encode = Callable[[Sequence[Message]], list[int]]
_STRANGER = {"role": "user", "content": "\N{SNOWMAN}"}


@dataclasses.dataclass(frozen=True)
class Layout:
    """For a record, so that `explain` can tell the parts apart with no template at hand.

    Before `history_start` are the system prompt, the tools and whatever the template adds. The last turn runs from
    `turn_start`, which is where the user's last words begin.
    """

    system: str | None  # a hash of it
    history_start: int
    turn_start: int
    dropped_messages: tuple[int, ...] = ()  # by index


def encode_chat(messages: Sequence[Message], encode: Encode, most: int | None) -> tuple[list[int], int, Layout]:
    """Drops the oldest turns until there are at `most` so many tokens, or one turn. Also counts the tokens dropped."""
    tokens = whole = encode(messages)
    system = list(itertools.takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    # A turn starts with a user's message, so a call is never parted from its result.
    starts = [len(system), *(i for i in range(len(system) + 1, len(messages)) if messages[i]["role"] == "user")]

    def from_turn(start: int) -> list[int]:
        return encode([*system, *messages[start:]])

    first = starts[0]
    if most is not None and len(whole) > most:
        first = starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=lambda x: len(from_turn(x)) <= most)]
        tokens = from_turn(first)
    try:
        history_start = turn_start = len(os.path.commonprefix([tokens, encode([*system, _STRANGER])]))  # noqa: RUF071
        if first != starts[-1]:
            turn_start += max(0, len(tokens) - len(from_turn(starts[-1])))
    except InputError:  # the template takes this chat, but not its parts
        history_start = turn_start = 0
    digest = hashlib.sha256("\0".join(message["content"] for message in system).encode(errors="replace"))
    named = digest.hexdigest()[:16] if system else None
    return tokens, len(whole) - len(tokens), Layout(named, history_start, turn_start, tuple(range(len(system), first)))
