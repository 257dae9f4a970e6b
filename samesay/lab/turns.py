"""A chat's answers as tokens, each after the prompt that serving would make for it."""

import contextlib
import datetime
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from samesay.errors import InputError
from samesay.lab.datasets import Chat
from samesay.lab.differences import common_length
from samesay.model import Tokenizer
from samesay.model.text.chat import ChatOptions
from samesay.model.text.messages import Message, Turn
from samesay.serving.inputs.chats import options_of

Span = tuple[int, int]  # where an answer starts, and where it has ended


class Marked(NamedTuple):
    """Tokens, and the parts of them that count towards the loss."""

    tokens: list[int]
    spans: list[Span]


def marked_answers(chat: Chat, tokenizer: Tokenizer, now: datetime.datetime, most: int) -> list[Marked]:
    """The chat as one sequence; or, if the template rewrites earlier turns, a sequence for each answer.

    An answer that would begin after `most` tokens may come with no span.
    """
    messages, writer = chat.messages, _Writer(chat, tokenizer, now)
    writer.finished(messages)  # the template may refuse them
    answers = [index for index in range(1, max(chat.learned) + 1) if messages[index]["role"] == "assistant"]
    whole, _ = writer.turn(messages[: answers[-1] + 1])
    with contextlib.suppress(InputError):  # the template takes this chat, but not its excerpts
        if spans := _spans_from_excerpts(messages, answers, whole, writer):
            return [Marked(whole, [span for index, span in zip(answers, spans, strict=True) if index in chat.learned])]
    turns: list[Marked] = []
    rewritten = False
    for index in sorted(chat.learned):
        tokens, start = writer.turn(messages[: index + 1])
        turns.append(Marked(tokens, [(start, len(tokens))]))
        rewritten = rewritten or whole[: len(tokens)] != tokens
        if rewritten and start >= most and messages[index - 1]["role"] == "user":
            break  # all later answers begin past the limit too
    if not rewritten:
        return [Marked(whole, [span for turn in turns for span in turn.spans])]
    return turns + [Marked(whole, [])] * (len(chat.learned) - len(turns))


class _Writer:
    """Renders and tokenises parts of one chat, with the options that serving makes of its settings."""

    def __init__(self, chat: Chat, tokenizer: Tokenizer, now: datetime.datetime) -> None:
        self._tokenizer, self._options = tokenizer, options_of(chat.settings, tokenizer, now)

    def finished(self, messages: Sequence[Message]) -> list[int]:
        return self._tokens(messages, self._options._replace(reply=False))

    def turn(self, messages: Sequence[Message]) -> tuple[list[int], int]:
        """The tokens up to the end of the last message, which is an answer; and where that starts."""
        *earlier, answer = messages
        prompt, whole, decode = self._tokens(earlier, self._options), self.finished(messages), self._tokenizer.decode
        start = common_length(prompt, whole)
        if start == len(prompt) or decode(whole).startswith(decode(prompt)):  # tokens may merge where the two meet
            return whole, start
        # The template writes a prompt otherwise than a finished turn. Mistral's moves the system message and the tools,
        # and others open or close the reasoning.
        markers, ending = self._options.markers, decode(prompt).rstrip()
        if not ending.endswith(tuple(markers)):
            return prompt + self._own_tokens(earlier, answer), len(prompt)
        parts, tokens = Turn.of(answer, markers), prompt
        if not ending.endswith(markers[1]):
            if reasoning := (answer.get("reasoning_content") or parts.reasoning).lstrip():
                begun = {"role": "assistant", "content": "", "reasoning_content": reasoning}
                tokens = self._tokens([*earlier, begun], self._options._replace(continue_final_message=True))
            tokens = tokens + self._tokenizer.encode_plainly(markers[1])
        said = {name: value for name, value in answer.items() if name != "reasoning_content"}
        return tokens + self._own_tokens(earlier, said | {"content": parts.answer}), common_length(prompt, tokens)

    def _own_tokens(self, earlier: Sequence[Message], answer: Message) -> list[int]:
        """An answer's tokens in the finished turn: those from where it parts from other answers."""
        has_tools = self._options.tools or any("tool_calls" in message for message in earlier)
        if "tool_calls" in answer and not has_tools and self._tokenizer.template.for_tools:
            raise InputError("this model has a template of its own for tools, so a chat with calls needs its tools")
        whole = self.finished([*earlier, answer])
        others = (self.finished([*earlier, {"role": "assistant", "content": content}]) for content in "a1")
        return whole[min(common_length(whole, other) for other in others) :]

    def _tokens(self, messages: Sequence[Message], options: ChatOptions) -> list[int]:
        return self._tokenizer.chat_excerpt(messages, options, None).tokens


def _spans_from_excerpts(
    messages: list[Message], answers: list[int], whole: list[int], writer: _Writer
) -> list[Span] | None:
    """Where each answer lies in `whole`, found in linear time: a turn is rendered after only the answer before it.

    None unless what each turn adds there makes up exactly the `whole`.
    """
    opening = messages[: answers[0]]
    joined, start = writer.turn(messages[: answers[0] + 1])
    spans = [(start, len(joined))]
    for previous, index in itertools.pairwise(answers):
        before = writer.finished([*opening, messages[previous]])
        tokens, start = writer.turn([*opening, *messages[previous : index + 1]])
        if tokens[: len(before)] != before:
            return None
        shift = len(joined) - len(before)
        joined += tokens[len(before) :]
        spans.append((start + shift, len(joined)))
    return spans if joined == whole else None
