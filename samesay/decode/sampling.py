"""A request's settings, checked once."""

import dataclasses
import difflib
import enum
import functools
import inspect
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from samesay import checks, json_text
from samesay.cache.budget import MIN_BUDGET
from samesay.decode import constraints, traced
from samesay.decode.guard import Guard, check_guard
from samesay.decode.keys import seed_number
from samesay.decode.processors import Processor
from samesay.decode.steering import Steer, check_steers
from samesay.errors import InputError
from samesay.model.text.call_formats import check_tool_format
from samesay.model.text.chat import check_template_args

MAX_TOP_LOGPROBS = 64
MAX_SAMPLES = 100_000
_LONGEST_SALT = 1024
RULED_OUT = -1e30  # the bias that stands for -inf
# What transformers, vLLM and OpenAI call a setting.
_ELSEWHERE = {
    "max_tokens": ("max_new_tokens", "max_completion_tokens", "max_length"),
    "min_tokens": ("min_new_tokens", "min_length"),
    "temperature": ("do_sample",),
    "n": ("num_return_sequences",),
    "beams": ("num_beams",),
    "stop": ("stop_strings", "stop_sequences"),
    "stop_tokens": ("stop_token_ids", "eos_token_id"),
    "top_logprobs": ("logprobs",),
    "processors": ("logits_processor", "logits_processors"),
}

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Trait(enum.Flag):
    FITS_BEAMS = enum.auto()  # beam search refuses any other setting, rather than ignore it
    NEEDS_HOST = enum.auto()  # so a pure function refuses it
    CONSTRAINS = enum.auto()  # it says what the answer must be
    RENDERS = enum.auto()  # it says how a chat becomes tokens, and has no part in what follows


_OF_CHATS = _Trait.RENDERS | _Trait.FITS_BEAMS | _Trait.NEEDS_HOST


def _setting(default: Any, traits: _Trait) -> Any:
    return dataclasses.field(default=default, metadata={"traits": traits})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to draw a reply. The defaults change nothing.

    The logits go through `logit_bias`, the three penalties, `min_tokens`, `processors` and any constraint, and then
    through the temperature and the filters, each in the order listed.

    The same prompt under the same seed always gives the same reply. For different ones, use `n` or `first_sample`.

    For `decode.draw` and `decode.generate`, the temperature, the filters and the three penalties may be traced.

    Attributes:
        temperature: Divides the logits. 0 is greedy.
        top_k: Keeps the k most likely tokens. 0 or -1 keeps all.
        top_p: Keeps the fewest most likely tokens whose probabilities reach this sum.
        min_p: Keeps the tokens at least this fraction as likely as the most likely one.
        mirostat_tau: Turns on Mirostat 2, which cuts off unlikely tokens so as to hold this mean surprise, in bits.
        mirostat_eta: How fast it adapts.
        typical_p: Keeps the fewest tokens whose surprise is nearest the entropy and whose probabilities reach this sum.
        logit_bias: Maps token ids to amounts to add to their logits. -inf rules a token out.
        repetition_penalty: Divides the positive logits of tokens in the prompt or reply, and multiplies negative ones.
        frequency_penalty: Is subtracted from a token's logit for each time that it is in the reply.
        presence_penalty: Is subtracted from it once, if it is in the reply.
        processors: Pure JAX functions `(logits, history) -> logits`, of one row.
        beams: Searches with this many beams instead of sampling. The samples are then the best `n` that it finds.
        length_penalty: A beam's score is its logprob over its length to this power.
        seed: An integer below 2**64, or a JAX key. If unset, one is drawn for each prompt and recorded.
        n: How many samples to draw for each prompt.
        first_sample: The number of the first of them.
        max_tokens: The most tokens in a reply. It also ends when it fills the context.
        min_tokens: Nothing ends the reply before it has this many, but for the context.
        stop: Strings that end the reply, and are left out of its text. None means no string.
        stop_tokens: Token ids that end the reply, beside the checkpoint's end tokens.
        ignore_eos: Goes on past the checkpoint's end tokens.
        top_logprobs: How many of the most likely tokens to report at each position.
        json_schema: The answer is JSON that fits this: a dict, JSON text or a Pydantic model. It is kept as text.
        regex: The whole answer matches this.
        choices: The answer is one of these strings.
        grammar: The answer fits this Lark grammar.
        leading_space: A constrained answer or a required call may start with a space that is left out of its text.
            By default it may if the tokenizer puts a space before a text's first word, as SentencePiece does.
        tools: Each has a `name`, a `description`, and a schema of its `parameters`. They are kept as JSON text.
        tool_choice: "auto", "none", "required", or the name of the one to call.
        tool_format: How calls are written, such as "hermes" or "llama". By default, as the chat template has them.
        thinking_budget: Closes the reasoning after this many tokens.
        thinking_markers: The two strings around the reasoning. By default the model's, if it has any; () is none.
        guard: Can refuse the prompt, stop the reply, or score it.
        kv_budget: The most tokens to keep in the cache. Past it, those least attended to are evicted.
        truncate: Makes room for the reply by dropping a chat's oldest turns, or another prompt's oldest tokens.
        adapter: A LoRA adapter: a name given to `Engine.load_adapter`, or a folder.
        steer: Vectors to add to the model's residual stream, at every position of the prompt and the reply.
        cache_salt: Only requests with the same one share cached prefixes. It changes no bit, and is in no record.
        continue_final_message: Goes on with the assistant's message that ends the chat, and opens no new turn.
        template_args: Variables for the chat template, as in `{"enable_thinking": False}`. They are kept as JSON text.
        allow_control_tokens: A control token's name in a chat, its tools or `template_args` becomes that token.
            Otherwise it stays text.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    mirostat_tau: float | None = None
    mirostat_eta: float = 0.1
    typical_p: float = 1.0
    logit_bias: Mapping[int, float] | Sequence[tuple[int, float]] = ()
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    processors: Sequence[Processor] = ()
    beams: int | None = _setting(None, _Trait.FITS_BEAMS | _Trait.NEEDS_HOST)
    length_penalty: float = _setting(1.0, _Trait.FITS_BEAMS)
    seed: int | jax.Array | None = _setting(None, _Trait.FITS_BEAMS)
    n: int = _setting(1, _Trait.FITS_BEAMS)
    first_sample: int = _setting(0, _Trait.FITS_BEAMS)
    max_tokens: int = _setting(256, _Trait.FITS_BEAMS)
    min_tokens: int = _setting(0, _Trait.FITS_BEAMS)
    stop: str | Sequence[str] = _setting((), _Trait.NEEDS_HOST)
    stop_tokens: Sequence[int] = _setting((), _Trait.FITS_BEAMS)
    ignore_eos: bool = _setting(False, _Trait.FITS_BEAMS)
    top_logprobs: int = _setting(0, _Trait.FITS_BEAMS)
    json_schema: Any = _setting(None, _Trait.NEEDS_HOST | _Trait.CONSTRAINS)
    regex: str | None = _setting(None, _Trait.NEEDS_HOST | _Trait.CONSTRAINS)
    choices: Sequence[str] | None = _setting(None, _Trait.NEEDS_HOST | _Trait.CONSTRAINS)
    grammar: str | None = _setting(None, _Trait.NEEDS_HOST | _Trait.CONSTRAINS)
    leading_space: bool | None = _setting(None, _Trait.NEEDS_HOST)
    tools: Sequence[Any] = _setting((), _Trait.NEEDS_HOST)
    tool_choice: str = _setting(constraints.AUTO, _Trait.NEEDS_HOST)
    tool_format: str | None = _setting(None, _Trait.NEEDS_HOST)
    thinking_budget: int | None = _setting(None, _Trait.NEEDS_HOST)
    thinking_markers: Sequence[str] | None = _setting(None, _Trait.FITS_BEAMS | _Trait.NEEDS_HOST)
    guard: Guard | None = _setting(None, _Trait.FITS_BEAMS | _Trait.NEEDS_HOST)
    kv_budget: int | None = _setting(None, _Trait.NEEDS_HOST)
    truncate: bool = _setting(False, _Trait.FITS_BEAMS)
    adapter: str | None = _setting(None, _Trait.FITS_BEAMS)
    steer: Sequence[Steer] = _setting((), _Trait.FITS_BEAMS)
    cache_salt: str | None = _setting(None, _Trait.FITS_BEAMS)
    continue_final_message: bool = _setting(False, _OF_CHATS)
    template_args: Mapping[str, Any] | str | None = _setting(None, _OF_CHATS)
    allow_control_tokens: bool = _setting(False, _OF_CHATS)

    def __post_init__(self) -> None:
        unknown = traced.of(self)
        vars(self).update(traced.stand_ins(unknown))
        json_text.check_depth(vars(self), "a setting")
        n = checks.integer("n", self.n, 1, MAX_SAMPLES)
        checked = {
            "temperature": checks.real("temperature", self.temperature, "of at least 0", lambda x: x >= 0),
            "top_k": max(0, checks.integer("top_k", self.top_k, -1)),
            "top_p": checks.real("top_p", self.top_p, "above 0 and at most 1", lambda x: 0 < x <= 1),
            "min_p": checks.real("min_p", self.min_p, "from 0 to 1", lambda x: 0 <= x <= 1),
            "mirostat_tau": None
            if self.mirostat_tau is None
            else _between("mirostat_tau", self.mirostat_tau, 0.01, 100),
            "mirostat_eta": _between("mirostat_eta", self.mirostat_eta, 1e-4, 10),
            "typical_p": checks.real("typical_p", self.typical_p, "above 0 and at most 1", lambda x: 0 < x <= 1),
            "logit_bias": _logit_bias(self.logit_bias),
            "repetition_penalty": _between("repetition_penalty", self.repetition_penalty, 1e-3, 1000),
            "frequency_penalty": _between("frequency_penalty", self.frequency_penalty, -1000, 1000),
            "presence_penalty": _between("presence_penalty", self.presence_penalty, -1000, 1000),
            "processors": tuple(map(_processor, _listed("processors", self.processors))),
            "beams": None if self.beams is None else checks.integer("beams", self.beams, 1, MAX_TOP_LOGPROBS),
            "length_penalty": _between("length_penalty", self.length_penalty, -10, 10),
            "seed": None if self.seed is None else seed_number(self.seed),
            "n": n,
            "first_sample": checks.integer("first_sample", self.first_sample, 0, 2**32 - n),
            "max_tokens": (max_tokens := checks.integer("max_tokens", self.max_tokens, 1)),
            "min_tokens": checks.integer("min_tokens, which cannot exceed max_tokens,", self.min_tokens, 0, max_tokens),
            "stop": _stop_strings(self.stop),
            "stop_tokens": tuple(
                checks.integer("a stop token", x, 0) for x in _listed("stop_tokens", self.stop_tokens)
            ),
            "ignore_eos": checks.flag("ignore_eos", self.ignore_eos),
            "top_logprobs": checks.integer("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS),
            "json_schema": constraints.check_schema(self.json_schema),
            "regex": constraints.check_pattern("regex", self.regex),
            "choices": constraints.check_choices(self.choices),
            "grammar": constraints.check_pattern("grammar", self.grammar),
            "leading_space": None if self.leading_space is None else checks.flag("leading_space", self.leading_space),
            "tools": (tools := constraints.check_tools(self.tools)),
            "tool_choice": constraints.check_tool_choice(self.tool_choice, tools),
            "tool_format": check_tool_format(self.tool_format),
            "thinking_budget": None
            if self.thinking_budget is None
            else checks.integer("thinking_budget", self.thinking_budget, 0),
            "thinking_markers": constraints.check_markers(self.thinking_markers),
            "guard": check_guard(self.guard),
            "kv_budget": check_kv_budget(self.kv_budget),
            "truncate": checks.flag("truncate", self.truncate),
            "adapter": check_adapter(self.adapter),
            "steer": check_steers(self.steer),
            "cache_salt": _cache_salt(self.cache_salt),
            "continue_final_message": checks.flag("continue_final_message", self.continue_final_message),
            "template_args": check_template_args(self.template_args),
            "allow_control_tokens": checks.flag("allow_control_tokens", self.allow_control_tokens),
        }
        for name, value in (checked | unknown).items():
            object.__setattr__(self, name, value)
        self._check_together()

    def _check_together(self) -> None:
        for name, needed in (("mirostat_eta", "mirostat_tau"), ("length_penalty", "beams"), ("tool_format", "tools")):
            if name in self.changed and needed not in self.changed:
                raise InputError(f"{name} does nothing without {needed}")
        self._check_constraints()
        if self.beams is None:
            return
        if self.first_sample + self.n > self.beams:
            raise InputError(f"{self.beams} beams give {self.beams} replies, but first_sample + n is more than that")
        for name in sorted(
            self.changed - _having(_Trait.FITS_BEAMS) - ({"temperature"} if self.temperature == 0 else set())
        ):
            raise InputError(f"{name} cannot be used with beams, which go by the model's own logprobs")

    def _check_constraints(self) -> None:
        calls = bool(self.tools) and not constraints.forbids_calls(self.tool_choice, self.tools)
        given = sorted(self.changed & CONSTRAINTS) + ["tool_choice"] * (calls and "tool_choice" in self.changed)
        if len(given) > 1:
            raise InputError(f"{given[0]} and {given[1]} each say what the answer must be; give one")
        if self.leading_space and not given:
            raise InputError("leading_space does nothing without a constraint, or a tool_choice that requires a call")
        unfit = {"ignore_eos", "min_tokens", *["stop"] * bool(given)} & self.changed
        if unfit and (given or calls):
            raise InputError(f"{min(unfit)} cannot be used with {[*given, 'tools'][0]}, which says where a reply ends")

    @functools.cached_property
    def changed(self) -> frozenset[str]:
        """The names of the settings that are not at their defaults."""
        unknown = traced.of(self)
        return frozenset(
            x.name for x in dataclasses.fields(self) if x.name in unknown or vars(self)[x.name] != x.default
        )

    def check_vocabulary(self, size: int) -> None:
        """Refuses what does not fit a model of this many tokens."""
        for what, tokens in (("stop token", self.stop_tokens), ("logit_bias's token", dict(self.logit_bias))):
            if (last := max(tokens, default=0)) >= size:
                raise InputError(f"{what} {last} is out of range: the model's ids run from 0 to {size - 1}")
        if self.top_logprobs > size:
            raise InputError(f"top_logprobs is {self.top_logprobs}, but the model has {size} tokens")


def _setting_meant(name: str) -> str | None:
    own = [field.name for field in dataclasses.fields(Sampling)]
    known = (setting for setting, others in _ELSEWHERE.items() if name in others)
    return next(known, None) or next(iter(difflib.get_close_matches(name, own, 1, 0.8)), None)


def takes_a_sampling(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a function refuse a keyword that it lacks with an InputError, which names the setting that was meant."""
    known, called = frozenset(inspect.signature(function).parameters), function.__qualname__.removesuffix(".__init__")

    @functools.wraps(function)
    def checked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if unknown := keywords.keys() - known:
            meant = _setting_meant(name := min(unknown))
            cure = f"use Sampling({meant}=...)" if meant else "help(samesay.Sampling) lists the settings"
            raise InputError(f"{called} takes no {name!r:.80}; {cure}")
        return function(*arguments, **keywords)

    return checked


Sampling.__init__ = takes_a_sampling(Sampling.__init__)  # type: ignore[method-assign]


@functools.cache
def _having(trait: _Trait) -> frozenset[str]:
    return frozenset(x.name for x in dataclasses.fields(Sampling) if trait in x.metadata.get("traits", _Trait(0)))


CONSTRAINTS = _having(_Trait.CONSTRAINS)
CHAT_SETTINGS = _having(_Trait.RENDERS)


def as_json(value: Any) -> Any:
    """A setting's value as JSON can hold it, and as `Sampling` takes it back."""
    is_steers = isinstance(value, tuple) and value and isinstance(value[0], Steer)
    return [{"layer": x.layer, "vector": x.vector.tolist()} for x in value] if is_steers else value


def is_bound(sampling: Sampling) -> bool:
    """Whether free text is no answer: there is a constraint, or a call is required."""
    choice = sampling.tool_choice
    return is_constrained(sampling) or (
        choice != constraints.AUTO and not constraints.forbids_calls(choice, sampling.tools)
    )


def is_constrained(sampling: Sampling) -> bool:
    return not sampling.changed.isdisjoint(CONSTRAINTS)


def ending_tokens(sampling: Sampling, end_tokens: Iterable[int]) -> set[int]:
    """The tokens that end a reply, given the checkpoint's end tokens."""
    return {*sampling.stop_tokens, *(() if sampling.ignore_eos else end_tokens)}


def check_pure(sampling: Sampling) -> None:
    """Refuses what needs an engine."""
    if names := sampling.changed & _having(_Trait.NEEDS_HOST):
        raise InputError(f"{min(names)} needs the host, which a pure function cannot call; use an engine")
    if sampling.adapter:
        raise InputError("a pure function has no adapters by name; give it samesay.model.adapt(model, adapter)")


def _processor(value: Any) -> Processor:
    if not callable(value):
        raise InputError(f"each processor must be a function of (logits, history), but one is {value!r:.80}")
    return value


def _between(name: str, value: Any, low: float, high: float) -> float:
    return checks.real(name, value, f"from {low} to {high}", lambda x: low <= x <= high)


def _logit_bias(given: Any) -> tuple[tuple[int, float], ...]:
    """The checked biases, as sorted pairs. JSON has only strings for keys, and no infinity."""
    try:
        pairs = [(token, bias) for token, bias in (given.items() if isinstance(given, Mapping) else given)]
    except (TypeError, ValueError) as error:
        raise InputError(f"logit_bias must map token ids to numbers, but is {given!r:.80}") from error
    biases: dict[int, float] = {}
    for token, bias in pairs:
        token = int(token) if isinstance(token, str) and token.isdecimal() and len(token) < 20 else token
        if (token := checks.integer("a token of logit_bias", token, 0)) in biases:
            raise InputError(f"logit_bias has token {token} twice")
        ruled_out = isinstance(bias, numbers.Real) and bias == -math.inf
        biases[token] = RULED_OUT if ruled_out else _between("a logit bias", bias, RULED_OUT, -RULED_OUT)
    return tuple(sorted(biases.items()))


def check_adapter(adapter: Any) -> str | None:
    name = os.fspath(adapter) if isinstance(adapter, os.PathLike) else adapter
    if name is not None and not (isinstance(name, str) and name):
        raise InputError(
            f"adapter must be a name or a folder, but is {adapter!r:.80}; Engine.load_adapter takes others"
        )
    return name


def _cache_salt(salt: Any) -> str | None:
    if salt is not None and not (isinstance(salt, str) and 0 < len(salt) <= _LONGEST_SALT):
        raise InputError(f"cache_salt must be a string of 1 to {_LONGEST_SALT} characters, but is {salt!r:.80}")
    return salt


def check_kv_budget(kv_budget: Any) -> int | None:
    return None if kv_budget is None else checks.integer("kv_budget", kv_budget, MIN_BUDGET)


def _listed(name: str, values: Any) -> Iterable[Any]:
    try:
        return sorted(values) if isinstance(values, set | frozenset) else list(values)
    except TypeError as error:
        raise InputError(f"{name} must be a list, but is {values!r:.80}") from error


def _stop_strings(given: Any) -> tuple[str, ...]:
    listed = () if given is None else [given] if isinstance(given, str) else _listed("stop", given)
    return tuple(map(_stop_string, listed))


def _stop_string(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"each stop must be a string of one character or more, but one is {value!r:.80}")
    return value
