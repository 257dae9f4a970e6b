"""The input processor: a prompt and its settings become a `Request` that the rest of the engine trusts."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from samesay import checks, json_text
from samesay.decode.guard import guard_name
from samesay.decode.processors import Frozen, name_of
from samesay.decode.sampling import MAX_TOP_LOGPROBS, ON_HOST, Sampling, ending_tokens, is_constrained
from samesay.errors import InputError
from samesay.model import Tokenizer
from samesay.model.text.chat import Message
from samesay.model.text.tools import CALL_FORMATS
from samesay.serving.config import ResolvedConfig
from samesay.serving.inputs import chats
from samesay.serving.structured.outline import Outline
from samesay.serving.structured.state import GrammarCompiler, Rules

Prompt = str | Sequence[Message] | Sequence[int] | np.ndarray | jax.Array
Checked = TypeVar("Checked")


class PoolTooSmall(InputError):
    """The same request would be taken by an engine with more memory."""


@dataclasses.dataclass(frozen=True)
class Request:
    tokens: tuple[int, ...]
    sampling: Sampling  # it has a seed, the model's markers and tool format, and a max_tokens that fits the context
    dropped: int = 0  # tokens that truncation took out of the prompt
    chat: chats.Layout | None = None
    processors: tuple[Frozen, ...] = ()  # what runs in place of `sampling.processors`
    outline: Outline | None = None
    rules: Rules | None = None

    @functools.cached_property
    def on_device(self) -> Sampling:
        """The settings that are left for the sampler."""
        neutral = {name: getattr(Sampling, name) for name in (*ON_HOST, "adapter")}
        return dataclasses.replace(self.sampling, **neutral, processors=self.processors)

    def describe(self) -> list[Any]:
        """As JSON values, which are the same in every process."""
        settings = {name: getattr(self.sampling, name) for name in sorted(self.sampling.changed)}
        settings["processors"] = list(map(name_of, self.sampling.processors))
        settings["guard"] = guard_name(self.sampling.guard)
        return [self.tokens, settings]


def as_prompts(prompts: Any) -> list[Any]:
    """A list of prompts, given several or a single one. A string is never taken for a list of letters."""
    if isinstance(prompts, np.ndarray | jax.Array):
        prompts = prompts.tolist()
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Mapping):
        json_text.check_depth(prompts, "prompts")
    if isinstance(prompts, bytes | Mapping | set | frozenset) or not isinstance(prompts, Iterable):
        raise InputError(f"prompts must be a list of texts, chats or lists of token ids, but is {prompts!r:.80}")
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], Mapping | int | np.integer) else listed


def with_settings(prompts: Any, sampling: Any) -> tuple[list[Any], list[Any]]:
    """The prompts, and a Sampling for each."""
    listed = as_prompts(prompts)
    settings = list(sampling) if isinstance(sampling, list | tuple) else [sampling] * len(listed)
    if len(settings) != len(listed):
        raise InputError(f"there are {len(listed)} prompts but {len(settings)} Sampling objects")
    return listed, settings


def check_each(check: Callable[..., Checked], *columns: list[Any]) -> list[Checked]:
    """Checks all the prompts before any starts, and says which one was refused."""
    checked = []
    for index, arguments in enumerate(zip(*columns, strict=True)):
        try:
            checked.append(check(*arguments))
        except InputError as error:
            if len(columns[0]) == 1:
                raise
            raise InputError(f"prompts[{index}]: {error}") from None
    return checked


def plain_prompt(prompt: Any) -> Any:
    """Text, a list of messages, or a list of ints."""
    if isinstance(prompt, np.ndarray | jax.Array):
        prompt = prompt.tolist()
    json_text.check_depth(prompt, "the prompt")
    if isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Sequence):
        raise InputError(f"a prompt is text, a list of chat messages or a list of token ids, not {prompt!r:.80}")
    if isinstance(prompt, str) or (prompt and isinstance(prompt[0], Mapping)):
        return prompt
    return [token if type(token) is int else checks.integer("a token id", token, 0) for token in prompt]


@dataclasses.dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer
    vocabulary: int
    end_tokens: Sequence[int]
    config: ResolvedConfig
    new_seed: Callable[[], int]
    compiler: GrammarCompiler
    now: datetime.datetime | None = None  # for chat templates that show the date

    def request(self, prompt: Prompt, sampling: Sampling | None, frozen: dict[int, Frozen] | None = None) -> Request:
        """The requests of one call may share `frozen`, so that a processor is traced once for all of them."""
        if not isinstance(sampling, Sampling | None):
            raise InputError(f"sampling must be a samesay.Sampling, but is {sampling!r:.80}")
        sampling = self._with_the_models_ways(sampling or Sampling())
        sampling.check_vocabulary(self.vocabulary)
        endings, most = len(ending_tokens(sampling, self.end_tokens)), min(MAX_TOP_LOGPROBS, self.vocabulary)
        if sampling.beams and sampling.beams + endings > most:
            raise InputError(
                f"beams and end or stop tokens can number {most} in all, but are {sampling.beams} and {endings}"
            )
        tokens, dropped, chat = self._fitted(plain_prompt(prompt), sampling)
        room = self.config.max_context - len(tokens)
        if room < 1:
            cure = "shorten the system prompt or the last turn" if sampling.truncate else "shorten it, or set truncate"
            raise InputError(
                f"the prompt has {len(tokens)} tokens, which leaves no room for a reply in a context of "
                f"{self.config.max_context}; {cure}"
            )
        max_tokens = min(sampling.max_tokens, room)
        # A reply is never cut to fit the pool, or it would depend on the pool's size. The last token needs no slot.
        self._check_pool(
            len(tokens) + max_tokens - 1,
            sampling.kv_budget,
            f"a prompt of {len(tokens)} tokens with max_tokens={max_tokens}",
        )
        seed = sampling.seed if sampling.seed is not None else 0 if sampling.beams else self.new_seed()
        fitted = dataclasses.replace(
            sampling, seed=seed, max_tokens=max_tokens, min_tokens=min(sampling.min_tokens, max_tokens)
        )
        frozen = {} if frozen is None else frozen
        for processor in sampling.processors:
            if id(processor) not in frozen:
                frozen[id(processor)] = Frozen.of(processor, self.vocabulary, self.config.max_context)
        return self._steered(Request(tokens, fitted, dropped, chat, tuple(frozen[id(x)] for x in sampling.processors)))

    def described(self, tokens: list[int], settings: dict[str, Any]) -> Request:
        """Undoes `Request.describe`, for one that another process has checked."""
        return self._steered(Request(tuple(tokens), Sampling(**settings)))

    def tokens_to_score(self, prompt: Prompt, kv_budget: int | None) -> tuple[int, ...]:
        tokens, *_ = self._fitted(plain_prompt(prompt), Sampling())
        if len(tokens) > self.config.max_context:
            raise InputError(f"the prompt has {len(tokens)} tokens, but the context holds {self.config.max_context}")
        self._check_pool(len(tokens) - 1, kv_budget, f"a prompt of {len(tokens)} tokens")
        return tokens

    def _with_the_models_ways(self, sampling: Sampling) -> Sampling:
        """They go into the settings, so that a record does not depend on the chat template."""
        ways: dict[str, Any] = {}
        if sampling.thinking_markers is None and self.tokenizer.thinking_markers:
            ways["thinking_markers"] = self.tokenizer.thinking_markers
        if sampling.thinking_budget is not None and not (ways or sampling.thinking_markers):
            raise InputError("thinking_budget needs thinking_markers, and this model has none of its own")
        if sampling.tools:
            ways["tool_format"] = name = sampling.tool_format or self.tokenizer.tool_format
            if name is None:
                raise InputError(
                    "this model's chat template asks for tool calls in a form that samesay does not know; "
                    f"tool_format can hold it to one of {', '.join(CALL_FORMATS)}"
                )
            if is_constrained(sampling) and not CALL_FORMATS[name].after_text:
                raise InputError(f"tools cannot go with a constraint here: a call in {name}'s format is just JSON")
        return dataclasses.replace(sampling, **ways) if ways else sampling

    def _fitted(self, prompt: Any, sampling: Sampling) -> tuple[tuple[int, ...], int, chats.Layout | None]:
        """Its tokens, and how many were dropped. Truncation leaves the reply its max_tokens, or half the context."""
        context, chat = self.config.max_context, None
        keep = context - min(sampling.max_tokens, context // 2) if sampling.truncate else None
        if prompt and isinstance(prompt[0], Mapping):
            tools = list(map(json.loads, sampling.tools))
            encode = functools.partial(
                self.tokenizer.encode_chat, tools=tools, tool_format=sampling.tool_format, now=self.now
            )
            tokens, dropped, chat = chats.encode_chat(prompt, encode, keep)
            self.check_ids(tokens)
        else:
            self.check_ids(tokens := self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)
            if keep and (dropped := max(0, len(tokens) - keep)):
                start = int(tokens[0] == self.tokenizer.start_token and keep > 1)
                tokens = tokens[:start] + tokens[start + dropped :]
            else:
                dropped = 0
        if not tokens:
            raise InputError("the prompt is empty; a model needs at least one token to continue from")
        return tuple(tokens), dropped, chat

    def _steered(self, request: Request) -> Request:
        outline = Outline.of(request.sampling, request.tokens, self.tokenizer, self.end_tokens)
        return dataclasses.replace(request, outline=outline, rules=self.compiler.rules(request.sampling, outline))

    def check_ids(self, tokens: Sequence[int]) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
            bad = next(token for token in tokens if not 0 <= token < self.vocabulary)
            raise InputError(f"token id {bad} is out of range: the model's ids run from 0 to {self.vocabulary - 1}")

    def _check_pool(self, positions: int, kv_budget: int | None, what: str) -> None:
        if (pages := self.config.pages_for(min(positions, kv_budget or positions))) > self.config.num_pages:
            raise PoolTooSmall(
                f"{what} needs {pages} pages of {self.config.page_size} tokens, but the whole pool has "
                f"{self.config.num_pages}; raise num_pages, ask for fewer tokens, or lower max_context and set truncate"
            )
