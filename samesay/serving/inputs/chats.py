"""A chat as a prompt: which of its turns fit, and where its parts lie among its tokens."""

import bisect
import dataclasses
import datetime
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Sequence

from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.model import Tokenizer
from samesay.model.text.chat import ChatOptions
from samesay.model.text.encoding import Excerpt
from samesay.model.text.messages import SYSTEM_ROLES, Message

Encode = Callable[[Sequence[Message]], Excerpt]
_STRANGER = {"role": "user", "content": "\N{SNOWMAN}"}


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a chat's parts lie among its tokens. A record has it, so that `explain` needs no template.

    Before `history_start` are the system prompt, the tools and whatever the template adds. The last turn runs from
    `turn_start`, which is where the user's last words begin.
    """

    system: str | None  # a hash of the system prompt
    history_start: int
    turn_start: int
    dropped_messages: tuple[int, ...] = ()  # by index


def options_of(sampling: Sampling, tokenizer: Tokenizer, now: datetime.datetime) -> ChatOptions:
    """How a chat is rendered under these settings, for serving and for training alike."""
    return ChatOptions(
        now,
        list(map(json.loads, sampling.tools)),
        sampling.tool_format,
        continue_final_message=sampling.continue_final_message,
        template_args=json.loads(str(sampling.template_args or {})),
        allow_control_tokens=sampling.allow_control_tokens,
        markers=sampling.thinking_markers or tokenizer.thinking_markers or (),
    )


def encode_chat(messages: Sequence[Message], encode: Encode, most: int | None) -> tuple[Excerpt, int, Layout]:
    """A chat's tokens, how many were dropped, and its layout. Old turns go until `most` tokens or one turn remain."""
    kept = whole = encode(messages)
    system = list(itertools.takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    # A turn starts with a user's message, so a call is never parted from its result.
    starts = [len(system), *(i for i in range(len(system) + 1, len(messages)) if messages[i]["role"] == "user")]

    def from_turn(start: int) -> Excerpt:
        return encode([*system, *messages[start:]])

    first = starts[0]
    if most is not None and whole.total > most:
        first = starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=lambda x: from_turn(x).total <= most)]
        kept = from_turn(first)
    try:
        opening = os.path.commonprefix([kept.tokens, encode([*system, _STRANGER]).tokens])  # noqa: RUF071
        history_start = turn_start = len(opening)
        if first != starts[-1]:
            turn_start += max(0, kept.total - from_turn(starts[-1]).total)
    except InputError:  # the template takes this chat, but not its parts
        history_start = turn_start = 0
    digest = hashlib.sha256("\0".join(message["content"] for message in system).encode(errors="replace"))
    named = digest.hexdigest()[:16] if system else None
    return kept, whole.total - kept.total, Layout(named, history_start, turn_start, tuple(range(len(system), first)))
