"""Records: what a reply is a function of, as JSON. docs/records.md describes the format."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from samesay import checks, json_text
from samesay.decode.guard import guard_name
from samesay.decode.processors import name_of
from samesay.decode.sampling import CHAT_SETTINGS, Sampling, as_json, is_constrained
from samesay.errors import InputError
from samesay.model import CausalLM, Pretrained, families
from samesay.model.families.images import TextModel
from samesay.serving.inputs.chats import Layout
from samesay.serving.inputs.processor import Request
from samesay.serving.outputs import setups
from samesay.serving.outputs.replies import TopLogprobs
from samesay.serving.outputs.upgrades import VERSION, upgrade

# A record is of one sample, and of the tokens that its prompt became. It names an adapter by its content.
_SETTINGS = [
    field.name
    for field in dataclasses.fields(Sampling)
    if field.name not in ("n", "first_sample", "truncate", "adapter", "cache_salt", *CHAT_SETTINGS)
]
# These are always written. The others are left out at their defaults, so that a new setting changes no old record.
_ALWAYS = {"temperature", "top_k", "top_p", "min_p", "seed", "max_tokens", "stop", "stop_tokens", "ignore_eos"}
_ALWAYS |= {"top_logprobs", "kv_budget"}


@dataclasses.dataclass(frozen=True)
class Origin:
    """The part of a record that an engine's replies have in common."""

    model: Mapping[str, Any]  # under another of these, a reply is another reply; but the recipe only describes
    setup: Mapping[str, Any]  # `setups` says which of these decide the bits
    former_names: tuple[str, ...] = ()  # of the weights, in records of version 1. They are not written.
    former_reading: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of the same files, before version 3

    @classmethod
    def of(cls, pretrained: Pretrained, kv_quant: str | None) -> "Origin":
        model: dict[str, Any] = {
            "weights": pretrained.fingerprint,
            "family": family_name(type(pretrained.model)),
            "tokenizer": pretrained.tokenizer.fingerprint,
            "end_tokens": list(pretrained.end_tokens),
            "dtype": pretrained.model.dtype,
            "quant": pretrained.quant,
            "recipe": pretrained.recipe,
            "kv_quant": kv_quant,
        }
        if (config := pretrained.model.config).longrope:
            model["longrope_context"] = config.context
        former = {"tokenizer": pretrained.tokenizer.former_fingerprint, "end_tokens": [*pretrained.former_end_tokens]}
        return cls(model, setups.describe(pretrained.model), pretrained.provenance.former_names, former)

    def recognised(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """Stored fields, with the name and the recipe that their weights have here, if they are these weights.

        A former name is that of the weights before they were quantised, so it takes the recipe to complete it.
        Fields that name no family were stored before any did, and are taken to be of this one.
        """
        name, own = recorded.get("weights"), {x: self.model[x] for x in ("weights", "recipe")}
        same = name == own["weights"] or (name in self.former_names and recorded.get("recipe") == own["recipe"])
        return {**recorded, **(own if same else {}), "family": recorded.get("family") or self.model["family"]}

    def read_again(self, recorded: Mapping[str, Any]) -> dict[str, Any]:
        """`recognised` fields, with today's tokenizer and end tokens for those that these files gave before."""
        same = (name for name, former in self.former_reading.items() if recorded.get(name) == former)
        return self.recognised(recorded) | {name: self.model[name] for name in same}

    def ending_as(self, recorded: Mapping[str, Any], sampling: Sampling) -> Sampling:
        """A record's settings, changed so that its reply ends here on the end tokens that it was made with."""
        then, now = set(recorded["end_tokens"]), set(self.model["end_tokens"])
        if then == now or sampling.ignore_eos:
            return sampling
        ignore = bool(now - then) and not (is_constrained(sampling) or sampling.tools)  # which cannot go with that
        stops = sorted({*sampling.stop_tokens, *(then if ignore else then - now)})
        return dataclasses.replace(sampling, stop_tokens=stops, ignore_eos=ignore)

    def other_model(self, recorded: Mapping[str, Any]) -> str:
        """Says how a record's model differs from this one. Empty if it is the same."""
        return setups.differences(self.read_again(recorded), self.model)


@dataclasses.dataclass(frozen=True)
class Record:
    origin: Origin
    request: Request
    sample: int
    outcome: str | None  # None if the reply was cancelled or failed
    processors: tuple[str, ...]  # by name, which is all that can be stored of them
    guard: str | None

    @classmethod
    def of(cls, origin: Origin, request: Request, sample: int, outcome: str | None) -> "Record":
        if is_constrained(request.sampling) or request.sampling.tools:
            origin = dataclasses.replace(origin, setup={**origin.setup, "llguidance": llguidance_version()})
        return cls(origin, request, sample, outcome, *callbacks(request.sampling))

    def to_json(self) -> dict[str, Any]:
        sampling = self.request.sampling
        written = _ALWAYS | sampling.changed
        settings = {name: getattr(sampling, name) for name in _SETTINGS if name in written and name != "steer"}
        settings |= {name: value for name in ("processors", "guard") if (value := getattr(self, name))}
        steering = {"steer": as_json(sampling.steer)} if sampling.steer else {}  # which is slow to copy through JSON
        return {
            "version": VERSION,
            "model": _fresh(self.origin.model),
            "setup": _fresh(self.origin.setup),
            "prompt_tokens": list(self.request.tokens),
            "dropped_tokens": self.request.dropped,
            **({"chat": _fresh(vars(self.request.chat))} if self.request.chat else {}),
            "strategy": _strategy(sampling),
            "sampling": _fresh(settings) | steering,
            "sample": self.sample,
            "outcome": self.outcome,
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any] | str | bytes) -> "Record":
        fields = json_text.loads(record, "the record") if isinstance(record, str | bytes) else record
        if not isinstance(json_text.check_depth(fields, "the record"), Mapping):
            raise InputError(f"a record is a JSON object, as in reply.record, but this is {record!r:.80}")
        _field(fields, "version", int)
        fields = upgrade(fields)
        settings = _field(fields, "sampling", Mapping)
        if unknown := sorted(settings.keys() - _SETTINGS):
            raise InputError(f"the record's setting {unknown[0]!r} is unknown to this samesay; upgrade it")
        if (strategy := _field(fields, "strategy", str)) not in ("sample", "beam"):
            raise InputError(f"the record's strategy {strategy!r} is unknown to this samesay; upgrade it")
        _field(settings, "seed", int)
        sample = checks.integer("the record's sample", fields.get("sample"), 0, 2**32 - 1)
        processors = tuple(map(str, _field({"processors": [], **settings}, "processors", list)))
        runnable: dict[str, Any] = {**settings, "processors": (), "guard": None, "first_sample": sample}
        request = Request(
            tuple(_field(fields, "prompt_tokens", list)),
            Sampling(**runnable),
            _field(fields, "dropped_tokens", int),
            _layout(_field(fields, "chat", Mapping)) if "chat" in fields else None,
        )
        origin = Origin(_field(fields, "model", Mapping), _field(fields, "setup", Mapping))
        if strategy != _strategy(request.sampling):
            raise InputError(f"the record's strategy is {strategy!r}, which its settings contradict")
        guard = _field({"guard": None, **settings}, "guard", str | None)
        return cls(origin, request, sample, _field(fields, "outcome", str | None), processors, guard)


def family_name(family: type[CausalLM]) -> str:
    """The name of a model's class, after that of its module unless it is built in."""
    family = family.alone if issubclass(family, TextModel) else family
    if not family.__module__.startswith(f"{families.__name__}."):
        return f"{family.__module__}.{family.__qualname__}"
    return next(x for x in family.__mro__ if "read_config" in vars(x)).__qualname__  # the rest differ only in names


def callbacks(sampling: Sampling) -> tuple[tuple[str, ...], str | None]:
    """The names of its processors and its guard."""
    return tuple(map(name_of, sampling.processors)), guard_name(sampling.guard)


@functools.cache
def llguidance_version() -> str:
    return importlib.metadata.version("llguidance")


def _layout(fields: Mapping[str, Any]) -> Layout:
    history, turn = (_field(fields, name, int) for name in ("history_start", "turn_start"))
    return Layout(_field(fields, "system", str | None), history, turn, tuple(_field(fields, "dropped_messages", list)))


def _strategy(sampling: Sampling) -> str:
    return "beam" if sampling.beams else "sample"


def outcome(
    tokens: Sequence[int], logprobs: Sequence[float], sampling_logprobs: Sequence[float], top: Sequence[TopLogprobs]
) -> str:
    """A hash of a reply's tokens and of the bits of its logprobs."""
    ids = np.array([*tokens, *(token for position in top for token in position)], "<i4")
    values = np.array([*logprobs, *sampling_logprobs, *(x for position in top for x in position.values())], "<f4")
    return hashlib.sha256(ids.tobytes() + values.tobytes()).hexdigest()[:32]


def _fresh(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that equals what JSON would give back."""
    return json.loads(json.dumps(fields))


def _field(fields: Mapping[str, Any], name: str, kind: Any) -> Any:
    if name not in fields or not isinstance(fields[name], kind):
        raise InputError(f"this is not a whole record: its {name} is missing or of the wrong type")
    return fields[name]
