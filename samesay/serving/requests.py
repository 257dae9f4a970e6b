"""The door: a prompt and its settings become a `Request` that the rest of the engine trusts."""

import dataclasses
import datetime
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from samesay import checks
from samesay.decode.processors import Frozen, name_of
from samesay.decode.sampling import MAX_TOP_LOGPROBS, Sampling
from samesay.errors import InputError
from samesay.model import Tokenizer
from samesay.model.chat import Message
from samesay.serving.limits import Limits

Prompt = str | Sequence[Message] | Sequence[int] | np.ndarray | jax.Array
Checked = TypeVar("Checked")


class PoolTooSmall(InputError):
    """The same request would be taken by an engine with more memory."""


@dataclasses.dataclass(frozen=True)
class Request:
    tokens: tuple[int, ...]
    sampling: Sampling  # its seed is set, and its max_tokens fits the context
    dropped: int = 0  # tokens that truncation took out of the prompt
    processors: tuple[Frozen, ...] = ()  # what runs in place of `sampling.processors`

    def describe(self) -> list[Any]:
        """As JSON values, which are the same in every process."""
        settings = {name: getattr(self.sampling, name) for name in sorted(self.sampling.changed)}
        settings["processors"] = list(map(name_of, self.sampling.processors))
        return [self.tokens, settings, self.dropped]

    @classmethod
    def described(cls, tokens: list[int], settings: dict[str, Any], dropped: int) -> "Request":
        return cls(tuple(tokens), Sampling(**settings), dropped)


def as_prompts(prompts: Any) -> list[Any]:
    """A list of prompts, given several or a single one. A string is never taken for a list of letters."""
    if isinstance(prompts, np.ndarray | jax.Array):
        prompts = prompts.tolist()
    if isinstance(prompts, str):
        return [prompts]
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
    if isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Sequence):
        raise InputError(f"a prompt is text, a list of chat messages or a list of token ids, not {prompt!r:.80}")
    if isinstance(prompt, str) or (prompt and isinstance(prompt[0], Mapping)):
        return prompt
    return [token if type(token) is int else checks.integer("a token id", token, 0) for token in prompt]


@dataclasses.dataclass(frozen=True)
class Door:
    tokenizer: Tokenizer
    vocabulary: int
    end_tokens: Sequence[int]
    limits: Limits
    new_seed: Callable[[], int]
    now: datetime.datetime | None = None  # for chat templates that show the date

    def request(self, prompt: Prompt, sampling: Sampling | None, frozen: dict[int, Frozen] | None = None) -> Request:
        """The requests of one call may share `frozen`, so that a processor is traced once for all of them."""
        if not isinstance(sampling, Sampling | None):
            raise InputError(f"sampling must be a samesay.Sampling, but is {sampling!r:.80}")
        sampling = sampling or Sampling()
        sampling.check_vocabulary(self.vocabulary)
        endings, most = len(sampling.ending_tokens(self.end_tokens)), min(MAX_TOP_LOGPROBS, self.vocabulary)
        if sampling.beams and sampling.beams + endings > most:
            raise InputError(
                f"beams and end or stop tokens can number {most} in all, but are {sampling.beams} and {endings}"
            )
        whole = self._tokens(prompt)
        tokens = self._truncated(whole, sampling.max_tokens) if sampling.truncate else whole
        room = self.limits.max_context - len(tokens)
        if room < 1:
            raise InputError(
                f"the prompt has {len(tokens)} tokens, which leaves no room for a reply in a context of "
                f"{self.limits.max_context}; shorten it, or set truncate"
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
                frozen[id(processor)] = Frozen.of(processor, self.vocabulary, self.limits.max_context)
        return Request(tokens, fitted, len(whole) - len(tokens), tuple(frozen[id(x)] for x in sampling.processors))

    def tokens_to_score(self, prompt: Prompt, kv_budget: int | None) -> tuple[int, ...]:
        tokens = self._tokens(prompt)
        if len(tokens) > self.limits.max_context:
            raise InputError(f"the prompt has {len(tokens)} tokens, but the context holds {self.limits.max_context}")
        self._check_pool(len(tokens) - 1, kv_budget, f"a prompt of {len(tokens)} tokens")
        return tokens

    def _tokens(self, prompt: Any) -> tuple[int, ...]:
        tokens = prompt = plain_prompt(prompt)
        if isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt)
        elif prompt and isinstance(prompt[0], Mapping):
            tokens = self.tokenizer.encode_chat(prompt, now=self.now)
        if not tokens:
            raise InputError("the prompt is empty; a model needs at least one token to continue from")
        self.check_ids(tokens)
        return tuple(tokens)

    def _truncated(self, tokens: tuple[int, ...], max_tokens: int) -> tuple[int, ...]:
        """Keeps a start token and the newest tokens, leaving the reply its max_tokens or half the context."""
        keep = self.limits.max_context - min(max_tokens, self.limits.max_context // 2)
        if len(tokens) <= keep:
            return tokens
        start = tokens[:1] if tokens[0] == self.tokenizer.start_token and keep > 1 else ()
        return start + tokens[len(start) - keep :]

    def check_ids(self, tokens: Sequence[int]) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
            bad = next(token for token in tokens if not 0 <= token < self.vocabulary)
            raise InputError(f"token id {bad} is out of range: the model's ids run from 0 to {self.vocabulary - 1}")

    def _check_pool(self, positions: int, kv_budget: int | None, what: str) -> None:
        if (pages := self.limits.pages_for(min(positions, kv_budget or positions))) > self.limits.num_pages:
            raise PoolTooSmall(
                f"{what} needs {pages} pages of {self.limits.page_size} tokens, but the whole pool has "
                f"{self.limits.num_pages}; raise num_pages, ask for fewer tokens, or lower max_context and set truncate"
            )
