"""The forms in which callers give one prompt or several. Nothing here needs a model, so a client uses it too."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from samesay import checks, json_text
from samesay.errors import InputError
from samesay.model.text.messages import Message

Prompt = str | Sequence[Message] | Sequence[int] | np.ndarray | jax.Array
Checked = TypeVar("Checked")


def as_prompts(prompts: Any) -> list[Any]:
    """A list of prompts, given several or a single one. A string is never taken for a list of letters."""
    if isinstance(prompts, np.ndarray | jax.Array):
        prompts = prompts.tolist()
    if isinstance(prompts, str):
        return [prompts]
    check_not_a_table(prompts, "prompts", "a column, as in table[name]")
    if isinstance(prompts, Mapping):
        json_text.check_depth(prompts, "prompts")
    if isinstance(prompts, bytes | Mapping | set | frozenset) or not isinstance(prompts, Iterable):
        raise InputError(f"prompts must be a list of texts, chats or lists of token ids, but is {prompts!r:.80}")
    listed = list(prompts)
    return [listed] if listed and isinstance(listed[0], Mapping | int | np.integer) else listed


def check_not_a_table(given: Any, name: str, cure: str) -> None:
    """Refuses a data frame, an Arrow table or a data set. Iterating over one gives its columns' names, or its rows."""
    for attribute in ("column_names", "columns"):
        if hasattr(type(given), attribute):
            names = getattr(given, attribute)
            columns = f", with the columns {list(names)!r:.200}" if isinstance(names, Iterable) else ""
            raise InputError(f"{name} is a whole {type(given).__name__}{columns}; pass {cure}")


def with_settings(prompts: Any, sampling: Any) -> tuple[list[Any], list[Any]]:
    """The prompts, and a Sampling for each."""
    listed = as_prompts(prompts)
    settings = list(sampling) if isinstance(sampling, list | tuple) else [sampling] * len(listed)
    if len(settings) != len(listed):
        raise InputError(f"there are {len(listed)} prompts but {len(settings)} Sampling objects")
    return listed, settings


def check_each(check: Callable[..., Checked], *columns: list[Any], name: str = "prompts") -> list[Checked]:
    """Checks all the prompts before any starts, and says which one was refused."""
    checked = []
    for index, arguments in enumerate(zip(*columns, strict=True)):
        try:
            checked.append(check(*arguments))
        except InputError as error:
            if len(columns[0]) > 1:
                error.args = (f"{name}[{index}]: {error}",)  # its class says what kind of refusal it is
            raise
    return checked


def plain_prompt(prompt: Any) -> Any:
    """One prompt as text, a list of messages or a list of ints."""
    if isinstance(prompt, np.ndarray | jax.Array):
        prompt = prompt.tolist()
    json_text.check_depth(prompt, "the prompt")
    if isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Sequence):
        raise InputError(f"a prompt is text, a list of chat messages or a list of token ids, not {prompt!r:.80}")
    if isinstance(prompt, str) or (prompt and isinstance(prompt[0], Mapping)):
        return prompt
    return [token if type(token) is int else checks.integer("a token id", token, 0) for token in prompt]
