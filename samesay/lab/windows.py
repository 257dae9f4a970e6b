"""Cuts a text into windows of tokens, for calibration and evaluation."""

import warnings

import numpy as np

from samesay.errors import InputError
from samesay.model import Tokenizer
from samesay.model.config import Config


def cut_windows(tokenizer: Tokenizer, config: Config, text: str, length: int, most: int, *, spread: bool) -> np.ndarray:
    """A text's tokens as `[windows, length]`, not overlapping: the first windows, or ones spread evenly over it.

    If the tokenizer starts a text with a start token, every window has one.
    """
    check_window(config, length)
    tokens = np.array(tokenizer.encode(text), np.int32)
    start = tokens[:1][tokens[:1] == tokenizer.start_token]
    tokens, size = tokens[len(start) :], length - len(start)
    if (available := len(tokens) // size) == 0:
        raise InputError(f"the text has {len(tokens)} tokens, too few for a window of {length}; lower window")
    if (largest := tokens.max()) >= config.vocabulary:
        raise InputError(f"the text has the token id {largest}, but the model's ids end at {config.vocabulary - 1}")
    if available < most:
        warnings.warn(f"the text fills only {available} of the {most} windows asked for", stacklevel=3)
    count = min(most, available)
    chosen = np.arange(count) * available // count if spread else np.arange(count)
    return np.stack([np.concatenate([start, tokens[i * size : (i + 1) * size]]) for i in chosen])


def check_window(config: Config, length: int) -> None:
    if length > config.context:
        raise InputError(f"window is {length} tokens, but the model's context is {config.context}")
