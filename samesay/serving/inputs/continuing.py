"""The settings of a reply that goes on with a message which the assistant has begun."""

import dataclasses

from samesay.decode.constraints import forbids_calls
from samesay.decode.sampling import Sampling
from samesay.errors import InputError
from samesay.model.text.call_formats import CALL_FORMATS
from samesay.model.text.messages import Message, Turn, is_reasoning


def settings_after(message: Message, sampling: Sampling) -> Sampling:
    """The settings for what is left of a message. They must already name the model's markers and tool format.

    Once the answer has begun there is no reasoning to look for. A record then says so, and needs no messages.
    """
    markers = sampling.thinking_markers or ()
    turn = Turn.of(message, markers)
    if is_reasoning(message, markers) or not (turn.closing or turn.answer.strip()):
        return sampling
    _check_answer(turn.answer, sampling)
    return dataclasses.replace(sampling, thinking_markers=(), thinking_budget=None) if markers else sampling


def _check_answer(begun: str, sampling: Sampling) -> None:
    """Refuses a begun answer that holds the start of something which a grammar can only write whole."""
    if sampling.json_schema is not None and any(begun.count(a) > begun.count(b) for a, b in ("{}", "[]")):
        raise InputError(
            "continue_final_message with json_schema adds a whole JSON value, but the message has begun one; "
            "end the message before it, and give fixed values as const in the schema"
        )
    if not sampling.tools or forbids_calls(sampling.tool_choice, sampling.tools):
        return
    form = CALL_FORMATS[sampling.tool_format or ""]
    if begun.strip() and (form.bare or not form.after_text):
        raise InputError(
            f"continue_final_message cannot go with tools here: in {sampling.tool_format}'s format no call follows text"
        )
    if any(opening in begun for opening in form.openings):
        raise InputError(
            "continue_final_message cannot go on with a tool call; end the message before it, and set tool_choice"
        )
