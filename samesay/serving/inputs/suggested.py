"""The sampling settings that a checkpoint's generation_config.json suggests."""

from collections.abc import Callable, Mapping
from typing import Any

from samesay.decode.sampling import Sampling
from samesay.errors import CheckpointError, InputError

_APPLIED = "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"
_NEUTRAL_IF_UNSUPPORTED = {"no_repeat_ngram_size": 0, "num_beams": 1}


def suggested_settings(config: Mapping[str, Any], warn: Callable[[str], object]) -> dict[str, Any]:
    """The checkpoint's own settings, as arguments of `Sampling`. `warn` is told of each that is not applied."""
    for name, neutral in _NEUTRAL_IF_UNSUPPORTED.items():
        if config.get(name) not in (None, neutral):
            warn(f"the checkpoint suggests {name}={config[name]}, which is not applied")
    settings = {name: config[name] for name in _APPLIED if config.get(name) is not None}
    if config.get("do_sample") is False:
        settings["temperature"] = 0
    try:
        Sampling(**settings)
    except InputError as error:
        raise CheckpointError(f"generation_config.json: {error}") from error
    return settings
