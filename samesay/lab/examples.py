"""Training data: JSON Lines of texts or chats, as tokens, with the ones that count towards the loss marked."""

import contextlib
import datetime
import functools
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from samesay import json_text
from samesay.errors import InputError
from samesay.lab.differences import common_length
from samesay.model import Tokenizer
from samesay.model.text.messages import check_messages
from samesay.storage import local_path
from samesay.textfiles import read_text

logger = logging.getLogger(__name__)

_FORMS = [{"text"}, {"messages"}, {"prompt", "completion"}]
_OF_CHATS = "template_args", "allow_control_tokens"  # as in Sampling


class Example(NamedTuple):
    tokens: list[int]
    counted: list[bool]  # the first token never is, since nothing predicts it


def read_examples(
    path: str | os.PathLike[str], tokenizer: Tokenizer, most: int, now: datetime.datetime
) -> list[Example]:
    """A file's examples, of at `most` so many tokens. One bad row refuses the file: going on would hide it."""
    text, cut = read_text(local_path(path, "the data")), 0
    examples: list[Example] = []
    if Path(path).suffix.lower() == ".txt":
        rows: Any = [(1, {"text": text})]
    else:
        rows = [
            (number, line.removeprefix("\ufeff"))
            for number, line in enumerate(re.split("[\r\n]", text), 1)
            if line.strip()
        ]
    for number, row in rows:
        try:
            fields = _fields(row)
            if "text" in fields:
                examples += _windows(_ended(tokenizer, fields["text"]), most)
                continue
            for tokens, counted in _answered(fields, tokenizer, now, most):
                cut += len(tokens) > most
                examples += [Example(tokens[:most], counted[:most])] * any(counted[:most])
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if cut:
        logger.warning("%s: %d examples are over max_length=%d, and lose their ends or are left out", path, cut, most)
    if not examples:
        raise InputError(f"{path} has nothing to train on")
    return examples


def _fields(row: Any) -> dict[str, Any]:
    try:
        value = json_text.loads(row, "it") if isinstance(row, str) else row
    except InputError as error:
        raise InputError(f"{error}; each line must be one whole object") from None
    given = {name.strip().lower(): x for name, x in value.items() if x is not None} if isinstance(value, dict) else {}
    if (names := given.keys() & set().union(*_FORMS)) not in _FORMS:
        raise InputError(f'a row has "text", or "messages", or "prompt" and "completion", but this is {row!s:.80}')
    if name := next((name for name in names if not isinstance(given[name], list if name == "messages" else str)), None):
        raise InputError(f"{name} must be {'a list' if name == 'messages' else 'text'}, but is {given[name]!r:.80}")
    if given.get("text") == "":
        raise InputError("the text is empty")
    if "messages" not in names and given.get("template_args"):
        raise InputError('template_args is for a chat, but the row has no "messages"')
    return {name: given[name] for name in (*names, *_OF_CHATS) if name in given}


def _ended(tokenizer: Tokenizer, text: str) -> list[int]:
    tokens, end = tokenizer.encode(text), tokenizer.end_token
    return [*tokens, end] if text and end is not None and tokens[-1:] != [end] else tokens


def _windows(tokens: list[int], most: int) -> Iterator[Example]:
    """A text's examples, which overlap by one token, so that every token is predicted once."""
    for start in range(0, len(tokens) - 1, most - 1):
        window = tokens[start : start + most]
        yield Example(window, [index > 0 for index in range(len(window))])


def _answered(fields: dict[str, Any], tokenizer: Tokenizer, now: datetime.datetime, most: int) -> list[Example]:
    if "completion" in fields:
        tokens = _ended(tokenizer, fields["prompt"] + fields["completion"])
        return [_marked(tokens, [(common_length(tokenizer.encode(fields["prompt"]), tokens), len(tokens))])]
    messages, options = check_messages(fields["messages"]), {x: fields[x] for x in _OF_CHATS if x in fields}
    encode: Callable[..., list[int]] = functools.partial(tokenizer.encode_chat, now=now, **options)
    encode(messages, reply=False)  # the template may refuse them
    answers = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
    if not answers:
        raise InputError("the chat has no answer from the assistant to learn from")
    whole, _ = _turn(messages[: answers[-1] + 1], encode)
    with contextlib.suppress(InputError):  # the template takes this chat, but not its excerpts
        if spans := _spans_from_excerpts(messages, answers, whole, encode):
            return [_marked(whole, spans)]
    turns: list[tuple[list[int], int]] = []
    rewritten = False  # the template changes earlier turns, so each answer is an example of its own
    for index in answers:
        tokens, start = _turn(messages[: index + 1], encode)
        turns.append((tokens, start))
        rewritten = rewritten or whole[: len(tokens)] != tokens
        if rewritten and start >= most and messages[index - 1]["role"] == "user":
            break  # all later answers begin past the limit too
    if not rewritten:
        return [_marked(whole, [(start, len(tokens)) for tokens, start in turns])]
    left_out = [_marked(whole, [])] * (len(answers) - len(turns))
    return [_marked(tokens, [(start, len(tokens))]) for tokens, start in turns] + left_out


def _spans_from_excerpts(
    messages: list[Any], answers: list[int], whole: list[int], encode: Callable[..., list[int]]
) -> list[tuple[int, int]] | None:
    """Where each answer lies in `whole`, found in linear time: a turn is rendered after only the answer before it.

    None unless what each turn adds there makes up exactly the `whole`.
    """
    opening = messages[: answers[0]]
    joined, start = _turn(messages[: answers[0] + 1], encode)
    spans = [(start, len(joined))]
    for previous, index in itertools.pairwise(answers):
        before = encode([*opening, messages[previous]], reply=False)
        tokens, start = _turn([*opening, *messages[previous : index + 1]], encode)
        if tokens[: len(before)] != before:
            return None
        shift = len(joined) - len(before)
        joined += tokens[len(before) :]
        spans.append((start + shift, len(joined)))
    return spans if joined == whole else None


def _turn(messages: list[Any], encode: Callable[..., list[int]]) -> tuple[list[int], int]:
    """The tokens up to the end of the last message, which is an answer; and where that starts."""
    *earlier, question, answer = messages
    prompt, whole = encode([*earlier, question]), encode(messages, reply=False)
    longer = {**question, "content": f"{question['content']} x"}
    question_ends = common_length(prompt, encode([*earlier, longer]))
    # The prompt's last token may have merged with the answer's first.
    if (start := common_length(prompt, whole)) >= question_ends - 1:
        return whole, start
    # The template writes a question one way while it is the last message, as Mistral's does, and another afterwards.
    others = (encode([*earlier, question, {**answer, "content": content}], reply=False) for content in "a1")
    return prompt + whole[min(common_length(whole, other) for other in others) :], len(prompt)


def _marked(tokens: list[int], spans: list[tuple[int, int]]) -> Example:
    counted = {index for start, end in spans for index in range(max(start, 1), end)}
    return Example(tokens, [index in counted for index in range(len(tokens))])
