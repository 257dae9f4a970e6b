"""Training examples: rows of data as tokens, with the ones that count towards the loss marked."""

import datetime
import logging
from collections.abc import Iterator
from typing import NamedTuple

from samesay.errors import InputError
from samesay.lab.datasets import Chat, Completion, Dataset, Drawn, Text
from samesay.lab.differences import common_length
from samesay.lab.turns import Marked, marked_answers
from samesay.model import Tokenizer
from samesay.serving.outputs.detokenizer import Detokenizer

logger = logging.getLogger(__name__)


class Example(NamedTuple):
    tokens: list[int]
    counted: list[bool]  # the first token never is, since nothing predicts it


def read_examples(data: Dataset, tokenizer: Tokenizer, most: int, now: datetime.datetime) -> list[Example]:
    """A file's examples, of at `most` so many tokens. `now` is for a chat template that shows the date."""
    examples: list[Example] = []
    cut = 0
    for line, row in data.rows():
        with data.at(line):
            if isinstance(row, Text):
                examples += _windows(_ended(tokenizer, row.text), most)
                continue
            for tokens, spans in _marked(row, tokenizer, now, most):
                cut += len(tokens) > most
                counted = {index for start, end in spans for index in range(max(start, 1), min(end, most))}
                if counted:
                    examples.append(Example(tokens[:most], [x in counted for x in range(min(len(tokens), most))]))
    if cut:
        message = "%s: %d examples are over max_length=%d, and lose their ends or are left out"
        logger.warning(message, data.path, cut, most)
    if not examples:
        raise InputError(f"{data.path} has nothing to train on")
    return examples


def _ended(tokenizer: Tokenizer, text: str) -> list[int]:
    tokens, end = tokenizer.encode(text), tokenizer.end_token
    return [*tokens, end] if text and end is not None and tokens[-1:] != [end] else tokens


def _windows(tokens: list[int], most: int) -> Iterator[Example]:
    """A text's examples, which overlap by one token, so that every token is predicted once."""
    for start in range(0, len(tokens) - 1, most - 1):
        window = tokens[start : start + most]
        yield Example(window, [index > 0 for index in range(len(window))])


def _marked(row: Completion | Chat | Drawn, tokenizer: Tokenizer, now: datetime.datetime, most: int) -> list[Marked]:
    if isinstance(row, Chat):
        return marked_answers(row, tokenizer, now, most)
    if isinstance(row, Completion):
        tokens = _ended(tokenizer, row.prompt + row.completion)
        return [Marked(tokens, [(common_length(tokenizer.encode(row.prompt), tokens), len(tokens))])]
    _check_drawn(row, tokenizer)
    tokens = [*(prompt := row.record.request.tokens), *row.tokens]
    return [Marked(tokens, [(len(prompt), len(tokens))])]


def _check_drawn(row: Drawn, tokenizer: Tokenizer) -> None:
    """Refuses a reply whose tokens do not say to this model what its text says to a reader."""
    cure = 'write rows with "messages", or "prompt" and "completion", and no record'
    if (theirs := row.record.origin.model.get("tokenizer")) != tokenizer.fingerprint:
        raise InputError(
            f"the job's model has the tokenizer {theirs!s:.80} and this one has {tokenizer.fingerprint}, and a job's "
            f"output holds its prompts only as tokens; {cure}"
        )
    if row.text is None:
        return
    request = row.record.request
    pieces = list(map(Detokenizer(tokenizer, request.tokens).push, row.tokens))
    text, whole, unended = (_letters("".join(x)) for x in ([row.text], pieces, pieces[:-1]))
    is_a_part = request.sampling.stop or request.sampling.tools or request.sampling.thinking_markers
    if not (text in whole if is_a_part else text in (whole, unended)):
        raise InputError(f"the reply's text was changed after the job, and its tokens were not; to train on it, {cure}")


def _letters(text: str) -> str:
    """A text's letters and digits, which outlast a table's quoting and its line endings."""
    return "".join(filter(str.isalnum, text))
