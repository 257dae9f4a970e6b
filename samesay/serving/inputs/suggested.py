"""The one reader of the settings that a checkpoint's generation_config.json suggests."""

import dataclasses
import json
import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, Self

from samesay.decode.constraints import AUTO, forbids_calls
from samesay.decode.sampling import RULED_OUT, Sampling, is_constrained
from samesay.errors import CheckpointError, InputError
from samesay.model import Pretrained

_FILE = "generation_config.json"
_BASIC = "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"
# What `Sampling` calls each of the others that it has. The names that transformers lacks are vLLM's.
_RENAMED = {"min_new_tokens": "min_tokens", "stop_strings": "stop", "stop_token_ids": "stop_tokens"}
_RENAMED |= {name: name for name in ("presence_penalty", "frequency_penalty", "min_tokens", "stop")}
# The value at which each of these changes nothing. Null does for all.
_NEUTRAL: dict[str, Any] = dict.fromkeys(("num_beams", "num_return_sequences", "n", "best_of", "guidance_scale"), 1)
_NEUTRAL |= dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "penalty_alpha"), 0)
_NEUTRAL |= {"epsilon_cutoff": 0, "eta_cutoff": 0, "encoder_repetition_penalty": 1}
_NEUTRAL |= {"token_healing": False, "ignore_eos": False, "begin_suppress_tokens": []}
_OF_BEAMS = {"length_penalty": 1, "early_stopping": False, "num_beam_groups": 1, "diversity_penalty": 0}
_OF_BEAMS |= {"renormalize_logits": False, "low_memory": False}
_NEVER_NEUTRAL = """max_length max_new_tokens max_time top_h forced_bos_token_id forced_eos_token_id watermarking_config
    exponential_decay_length_penalty dola_layers constraints force_words_ids cache_implementation"""
# These say how transformers computes a reply or what it returns beside it. The end tokens are read with the checkpoint.
_WITHOUT_EFFECT = """transformers_version bos_token_id eos_token_id pad_token_id decoder_start_token_id use_cache
    cache_config max_cache_len compile_config disable_compile continuous_batching_config prefill_chunk_size
    remove_invalid_values output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    return_legacy_cache is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    assistant_early_exit assistant_lookbehind target_lookbehind assistant_ensemble_weight prompt_lookup_num_tokens
    max_matching_ngram_size speculation_type use_mtp"""
# transformers once wrote its own defaults into every config.json, so there they say nothing of the model.
_ONCE_WRITTEN = {"do_sample": False, "temperature": 1, "top_k": 50, "top_p": 1, "typical_p": 1, "max_length": 20}
_ONCE_WRITTEN |= {"repetition_penalty": 1}

Biases = list[tuple[list[int], float]]  # each is added to the last of its tokens, where the others came before it
_BIASES: dict[str, Callable[[Any], Biases]] = {
    "sequence_bias": lambda given: [(tokens, bias) for tokens, bias in given],
    "logit_bias": lambda given: [([x], bias) for x, bias in dict(Sampling(logit_bias=given).logit_bias).items()],
    "bad_words_ids": lambda given: [(tokens, -math.inf) for tokens in given],
    "suppress_tokens": lambda given: [([token], -math.inf) for token in given],
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Suggested:
    """The settings that a checkpoint suggests, in its generation_config.json or else its config.json.

    Attributes:
        settings: Those that `Sampling` can express, as its arguments.
        unapplied: Every other field that could change a reply, as the file has it.
    """

    settings: Mapping[str, Any]
    unapplied: Mapping[str, Any]

    @classmethod
    def of(cls, loaded: Pretrained) -> Self:
        """The settings of a model that `samesay.model.load` gave. An engine's are its `suggested`."""
        if not isinstance(loaded, Pretrained):
            raise InputError(f"Suggested.of takes what samesay.model.load gives, not {loaded!r:.80}")
        source, given = _fields(loaded)
        is_greedy, settings, left = given.get("do_sample") is False, {}, dict(given)
        if isinstance(given.get("do_sample"), bool):
            del left["do_sample"]
        for name in (name for name in _BASIC if name in given):
            try:
                Sampling(**{name: given[name]})
                settings[name] = left.pop(name)
            except InputError as error:
                if not is_greedy or name == "repetition_penalty":  # otherwise transformers never looks at it
                    raise CheckpointError(f"{source}: {error}") from error
        if is_greedy:
            settings["temperature"] = 0
        for name, own in _RENAMED.items():
            value = _checked(own, given[name], loaded) if name in given else None
            if value is not None and (not value or settings.setdefault(own, value) == value):
                del left[name]
        if biases := _take_biases(left, loaded):
            settings["logit_bias"] = biases
        return cls(settings=settings, unapplied={x: y for x, y in left.items() if _matters(x, given, loaded)})

    @property
    def warning(self) -> str | None:
        """One line that names what is not applied, if there is any."""
        named = [f"{repr(name)[1:-1]:.40}={reprlib.repr(value)}" for name, value in self.unapplied.items()]
        verb = "is" if len(named) == 1 else "are"
        return f"the checkpoint suggests {', '.join(named)}, which {verb} not applied" if named else None

    def sampling(self, **settings: Any) -> Sampling:
        """A `Sampling` with these settings, and the suggested ones for the rest, but for any that cannot go with them.

        Beams take none. A constraint or a tool says where a reply ends, and so takes no `stop` or `min_tokens`.
        """
        if settings.get("beams") is not None:
            return Sampling(**settings)
        defaults = dict(self.settings)
        if defaults.keys() & {"logit_bias", "min_tokens", "stop", "stop_tokens"}:
            own = Sampling(**settings)
            calls = bool(own.tools) and not forbids_calls(own.tool_choice, own.tools)
            if is_constrained(own) or (calls and own.tool_choice != AUTO):
                defaults.pop("stop", None)
            if own.ignore_eos:
                defaults.pop("stop_tokens", None)
            least = 0 if is_constrained(own) or calls else defaults.get("min_tokens", 0)
            defaults["min_tokens"] = min(least, own.max_tokens)
            settings["logit_bias"] = dict(defaults.get("logit_bias", ())) | dict(own.logit_bias)
        return Sampling(**defaults | settings)


def _fields(loaded: Pretrained) -> tuple[str, dict[str, Any]]:
    """The file that has the settings, and those of them that are not null."""
    if loaded.generation_config or _FILE in loaded.companions:
        return _FILE, {name: x for name, x in loaded.generation_config.items() if x is not None}
    config = json.loads(loaded.companions["config.json"])
    known = {"do_sample", *_BASIC, *_RENAMED, *_BIASES, *_NEUTRAL, *_OF_BEAMS, *_NEVER_NEUTRAL.split()} - {"n"}
    parts = [x for x in (config.get("text_config"), config) if isinstance(x, dict)]
    found = ((name, x) for part in parts for name, x in part.items() if name in known and x is not None)
    return "config.json", {name: x for name, x in found if x != _ONCE_WRITTEN.get(name)}


def _checked(name: str, value: Any, loaded: Pretrained) -> Any:
    """A value as `Sampling` holds it, or None if this model cannot take it."""
    try:
        sampling = Sampling(**{"max_tokens": 2**31 - 1, name: value})
        sampling.check_vocabulary(loaded.model.config.vocabulary)
    except InputError:
        return None
    return getattr(sampling, name)


def _take_biases(left: dict[str, Any], loaded: Pretrained) -> tuple[tuple[int, float], ...]:
    """The biases on single tokens. Of their fields, `left` keeps the entries for several, and any that is malformed."""
    total: dict[int, float] = {}
    for name, read in _BIASES.items():
        try:
            entries = read(left.get(name, ()))
            single = {tokens[0]: bias for tokens, bias in entries if len(tokens) == 1}
            checked = dict(Sampling(logit_bias=single).logit_bias)
        except (InputError, LookupError, TypeError, ValueError):
            continue
        for token, bias in checked.items():
            is_spared = name == "bad_words_ids" and token in loaded.end_tokens  # as in transformers
            if token < loaded.model.config.vocabulary and not is_spared:
                total[token] = min(max(total.get(token, 0) + bias, RULED_OUT), -RULED_OUT)
        given = left.pop(name, ())
        if rest := [x for x, (tokens, _) in zip(given, entries, strict=True) if len(tokens) != 1]:
            left[name] = rest
    return tuple(sorted(total.items()))


def _matters(name: str, given: Mapping[str, Any], loaded: Pretrained) -> bool:
    """Whether a field could change a reply. One that is unknown could."""
    value = given[name]
    if name in _OF_BEAMS:
        return given.get("num_beams", 1) != 1 and value != _OF_BEAMS[name]
    if name in ("max_length", "max_new_tokens", "max_tokens"):
        return not (type(value) is int and value >= loaded.model.config.context)
    if name == "cache_implementation":
        return value == "quantized"
    return not (name.startswith("_") or name in _WITHOUT_EFFECT.split() or value == _NEUTRAL.get(name))
