"""The input processor: a prompt and its settings become a `Request` that the rest of the engine trusts."""

import dataclasses
import datetime
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from samesay.cache.spec import check_evictable
from samesay.decode.constraints import forbids_calls
from samesay.decode.guard import guard_name
from samesay.decode.lowering import SamplerSettings, StopRules
from samesay.decode.processors import Frozen, name_of
from samesay.decode.sampling import (
    CHAT_SETTINGS,
    MAX_TOP_LOGPROBS,
    Sampling,
    as_json,
    ending_tokens,
    is_bound,
    is_constrained,
)
from samesay.decode.steering import check_fit
from samesay.errors import InputError
from samesay.model import Tokenizer
from samesay.model.text import thinking
from samesay.model.text.call_formats import CALL_FORMATS, FORMAT_NAMES
from samesay.model.text.chat import ChatOptions
from samesay.model.text.encoding import Excerpt
from samesay.model.text.messages import Message, check_messages
from samesay.serving.config import ResolvedConfig
from samesay.serving.inputs import chats, continuing
from samesay.serving.inputs.prompts import Prompt, plain_prompt
from samesay.serving.structured.outline import Outline
from samesay.serving.structured.state import GrammarCompiler, Rules

# The settings that have done their work once a chat is tokens, at their defaults.
_RENDERED: dict[str, Any] = {name: getattr(Sampling, name) for name in CHAT_SETTINGS}
_PLAIN = Sampling()
_EMPTY = "the prompt is empty; a model needs at least one token to continue from"


class PoolTooSmall(InputError):
    """A refusal of a request that an engine with more memory would take."""


@dataclasses.dataclass(frozen=True)
class Request:
    """A checked prompt, and its settings. The engine goes by their lowered parts, and a record keeps the whole."""

    tokens: tuple[int, ...]
    sampling: Sampling  # it has a seed, the model's markers and tool format, and a max_tokens that fits the context
    dropped: int = 0  # tokens that truncation took out of the prompt
    chat: chats.Layout | None = None
    sampler: SamplerSettings = SamplerSettings()
    stops: StopRules = StopRules()
    outline: Outline | None = None  # how the reply divides into reasoning, text and calls
    rules: Rules | None = None  # its constraints

    def describe(self) -> list[Any]:
        """The tokens and settings as JSON values, which are the same in every process."""
        settings = {name: as_json(getattr(self.sampling, name)) for name in sorted(self.sampling.changed)}
        settings["processors"] = list(map(name_of, self.sampling.processors))
        settings["guard"] = guard_name(self.sampling.guard)
        return [self.tokens, settings]


@dataclasses.dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer
    vocabulary: int
    end_tokens: Sequence[int]
    config: ResolvedConfig
    new_seed: Callable[[], int]
    compiler: GrammarCompiler
    stream: tuple[int, int]  # the model's number of layers, and their width
    now: datetime.datetime | None = None  # for chat templates that show the date

    def request(self, prompt: Prompt, sampling: Sampling | None, frozen: dict[int, Frozen] | None = None) -> Request:
        """Checks a prompt and its settings. One call's requests may share `frozen`, to trace a processor once."""
        if not isinstance(sampling, Sampling | None):
            raise InputError(f"sampling must be a samesay.Sampling, but is {sampling!r:.80}")
        sampling = self._with_model_defaults(sampling or Sampling())
        self.check_settings(sampling)
        endings, most = len(ending_tokens(sampling, self.end_tokens)), min(MAX_TOP_LOGPROBS, self.vocabulary)
        if sampling.beams and sampling.beams + endings > most:
            raise InputError(
                f"beams and end or stop tokens can number {most} in all, but are {sampling.beams} and {endings}"
            )
        found, dropped, chat = self._fitted(checked := _checked(prompt, sampling), sampling)
        if sampling.continue_final_message:
            sampling = continuing.settings_after(checked[-1], sampling)
        tokens = tuple(found.tokens)
        room = self.config.max_context - len(tokens)
        if room < 1:
            cure = "shorten the system prompt or the last turn" if sampling.truncate else "shorten it, or set truncate"
            raise InputError(
                f"the prompt has {found.amount} tokens, which leaves no room for a reply in a context of "
                f"{self.config.max_context}; {cure}"
            )
        max_tokens = min(sampling.max_tokens, room)
        # A reply is never cut to fit the pool, or it would depend on the pool's size. The last token needs no slot.
        self.check_pool(
            len(tokens) + max_tokens - 1,
            sampling.kv_budget,
            f"a prompt of {len(tokens)} tokens with max_tokens={max_tokens}",
        )
        seed = sampling.seed if sampling.seed is not None else 0 if sampling.beams else self.new_seed()
        fitted = dataclasses.replace(
            sampling, seed=seed, max_tokens=max_tokens, min_tokens=min(sampling.min_tokens, max_tokens), **_RENDERED
        )
        frozen = {} if frozen is None else frozen
        for processor in sampling.processors:
            if id(processor) not in frozen:
                frozen[id(processor)] = Frozen.of(processor, self.vocabulary, self.config.max_context)
        return self._lowered(Request(tokens, fitted, dropped, chat), [frozen[id(x)] for x in sampling.processors])

    def check_settings(self, sampling: Sampling) -> None:
        """Refuses tokens and steering vectors that do not fit the model."""
        sampling.check_vocabulary(self.vocabulary)
        check_fit(sampling.steer, *self.stream)

    def described(self, tokens: list[int], settings: dict[str, Any]) -> Request:
        """The request that another process has checked, from its `Request.describe`."""
        return self._lowered(Request(tuple(tokens), Sampling(**settings)), [])

    def tokens_to_score(self, prompt: Prompt, kv_budget: int | None) -> tuple[int, ...]:
        found = self.as_written(prompt, left_open=False)
        if not (tokens := tuple(found.tokens)):
            raise InputError(_EMPTY)
        if len(tokens) > self.config.max_context:
            raise InputError(f"the prompt has {found.amount} tokens, but the context holds {self.config.max_context}")
        self.check_pool(len(tokens) - 1, kv_budget, f"a prompt of {len(tokens)} tokens")
        return tokens

    def as_written(self, prompt: Prompt, *, left_open: bool) -> Excerpt:
        """A prompt's tokens, with no turn opened after an assistant's last message, which is closed or `left_open`.

        Tokenising stops once the context is passed by more than a token.
        """
        checked, most = _checked(prompt, _PLAIN), self.config.max_context + 1
        if isinstance(checked, str):
            found = self.tokenizer.encoding(checked, add_start=True).first(most)
        elif checked and isinstance(checked[0], Mapping):
            answered, options = checked[-1]["role"] == "assistant", self._chat_options(_PLAIN)
            options = options._replace(reply=not answered, continue_final_message=answered and left_open)
            found = self.tokenizer.chat_excerpt(checked, options, most)
        else:
            found = Excerpt(checked, len(checked))
        self.check_ids(found.tokens)
        return found

    def _with_model_defaults(self, sampling: Sampling) -> Sampling:
        """The settings with the model's markers and tool format, so that a record does not depend on the template."""
        defaults: dict[str, Any] = {}
        form = None
        if sampling.tools:
            defaults["tool_format"] = name = sampling.tool_format or self.tokenizer.tool_format
            if name is None:
                raise InputError(
                    "this model's chat template asks for tool calls in a form that samesay does not know; the setting "
                    f"tool_format (--tool-format) can hold it to one of {', '.join(FORMAT_NAMES)}"
                )
            form = None if forbids_calls(sampling.tool_choice, sampling.tools) else CALL_FORMATS[name]
            if form and form.bare and is_constrained(sampling):
                raise InputError(f"tools cannot go with a constraint here: a call in {name}'s format is just JSON")
        needed, markers = form.markers if form else (), sampling.thinking_markers
        if markers is None and (own := needed or self.tokenizer.thinking_markers):
            defaults["thinking_markers"] = markers = own
        if needed and markers != needed:
            raise InputError(f"calls in {name}'s format need its own thinking_markers; leave those unset")
        if sampling.thinking_budget is not None and not markers:
            raise InputError("thinking_budget needs thinking_markers, and this model has none of its own")
        headed = bool(thinking.of_markers(markers or ()).headers)
        if sampling.leading_space and headed:
            raise InputError(
                "leading_space cannot be used with these thinking_markers, under which an answer has a header"
            )
        if sampling.leading_space is None and is_bound(sampling):
            defaults["leading_space"] = not (headed or sampling.continue_final_message) and _adds_a_space(
                self.tokenizer
            )
        return dataclasses.replace(sampling, **defaults) if defaults else sampling

    def _fitted(self, prompt: Any, sampling: Sampling) -> tuple[Excerpt, int, chats.Layout | None]:
        """A prompt's tokens after any truncation, how many that dropped, and the layout if it is a chat.

        Truncation leaves the reply its max_tokens, or half the context. Tokenising stops once the context is passed.
        """
        context, chat, dropped = self.config.max_context, None, 0
        keep = context - min(sampling.max_tokens, context // 2) if sampling.truncate else None
        if prompt and isinstance(prompt[0], Mapping):
            options = self._chat_options(sampling)

            def encode(messages: Sequence[Message]) -> Excerpt:
                # The layout is found by encoding other chats, which end with a user's message.
                own = options if messages[-1] is prompt[-1] else options._replace(continue_final_message=False)
                return self.tokenizer.chat_excerpt(messages, own, context)

            found, dropped, chat = chats.encode_chat(prompt, encode, keep)
        elif isinstance(prompt, str):
            encoding = self.tokenizer.encoding(prompt, add_start=True)
            found = encoding.last(keep) if keep else encoding.first(context)
        else:
            found = Excerpt(prompt, len(prompt))
        self.check_ids(tokens := found.tokens)
        if not tokens:
            raise InputError(_EMPTY)
        if keep and not chat and found.total > keep:
            start = int(tokens[0] == self.tokenizer.start_token and keep > 1)
            found, dropped = Excerpt(tokens[:start] + tokens[start - keep :], keep), found.total - keep
        return found, dropped, chat

    def _chat_options(self, sampling: Sampling) -> ChatOptions:
        return chats.options_of(sampling, self.tokenizer, self.now or datetime.datetime.now())

    def _lowered(self, request: Request, processors: Sequence[Frozen]) -> Request:
        sampling = request.sampling
        sampler, stops = SamplerSettings.of(sampling, processors), StopRules.of(sampling, self.end_tokens)
        outline = Outline.of(sampling, request.tokens, self.tokenizer, self.end_tokens)
        rules = self.compiler.rules(sampling, outline)
        outline = rules.outline if rules and rules.outline.spaced else outline
        return dataclasses.replace(request, sampler=sampler, stops=stops, outline=outline, rules=rules)

    def check_ids(self, tokens: Sequence[int]) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocabulary:
            bad = next(token for token in tokens if not 0 <= token < self.vocabulary)
            raise InputError(f"token id {bad} is out of range: the model's ids run from 0 to {self.vocabulary - 1}")

    def check_pool(self, positions: int, kv_budget: int | None, what: str) -> None:
        if kv_budget:
            check_evictable(self.config.specs)
        if (pages := self.config.pages_needed(positions, kv_budget)) > self.config.num_pages:
            raise PoolTooSmall(
                f"{what} needs {pages} pages of {self.config.page_size} tokens, but the whole pool has "
                f"{self.config.num_pages}; raise num_pages, ask for fewer tokens, or lower max_context and set truncate"
            )
        if not self.config.fits(positions, kv_budget):
            raise PoolTooSmall(
                f"with a kv_budget of {kv_budget}, {what} needs more pages than the layers with a window have; "
                "lower it, leave it out, or raise memory_share and max_batch"
            )


def _adds_a_space(tokenizer: Tokenizer) -> bool:
    """Whether a text's first token has a space that decoding leaves out."""
    return tokenizer.decode(tokenizer.encode_plainly("a") * 2) == "a a"


def _checked(prompt: Prompt, sampling: Sampling) -> Any:
    """A prompt as text, checked messages or a list of ints."""
    if (plain := plain_prompt(prompt)) and isinstance(plain[0], Mapping):
        return check_messages(plain)
    for name in sorted(sampling.changed & CHAT_SETTINGS - {"allow_control_tokens"}):  # which a raw prompt always does
        raise InputError(f"{name} is for a chat, but the prompt is {'text' if isinstance(plain, str) else 'token ids'}")
    return plain
