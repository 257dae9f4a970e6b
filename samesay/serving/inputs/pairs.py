"""Pairs of a context and a continuation, checked and turned into tokens."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from samesay import json_text
from samesay.errors import InputError
from samesay.model import Tokenizer
from samesay.model.text.encoding import Excerpt
from samesay.serving.inputs.processor import InputProcessor
from samesay.serving.inputs.prompts import check_each, check_not_a_table, plain_prompt

Continuation = str | Sequence[int] | np.ndarray | jax.Array


class Pair(NamedTuple):
    """The tokens of a context and of its continuation. Neither is empty."""

    context: tuple[int, ...]
    continuation: tuple[int, ...]


def check_pairs(inputs: InputProcessor, pairs: Any, kv_budget: int | None) -> list[Pair]:
    """Checks all the pairs before any starts. Those with the same context hold one copy of its tokens."""
    check_not_a_table(pairs, "pairs", "two columns, as in zip(table[first], table[second])")
    if isinstance(pairs, str | bytes | Mapping | set | frozenset) or not isinstance(pairs, Iterable):
        json_text.check_depth(pairs, "pairs")
        raise InputError(f"pairs must be a list of (context, continuation), but is {pairs!r:.80}")
    return check_each(_Reader(inputs, kv_budget).pair, list(pairs), name="pairs")


class _Reader:
    def __init__(self, inputs: InputProcessor, kv_budget: int | None) -> None:
        self._inputs, self._kv_budget = inputs, kv_budget
        self._contexts: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._tokens_of = functools.partial(inputs.as_written, left_open=True)
        self._tokens_of_text = functools.lru_cache(1)(self._tokens_of)  # a context's pairs mostly come together

    def pair(self, given: Any) -> Pair:
        given = given.tolist() if isinstance(given, np.ndarray) else given
        if not isinstance(given, tuple | list) or len(given) != 2:
            json_text.check_depth(given, "a pair")
            raise InputError(f"each pair must be (context, continuation), but one is {given!r:.80}")
        if isinstance(given[0], str) and isinstance(given[1], str):
            whole = self._tokens_of(given[0] + given[1])
            cut = len(os.path.commonprefix([self._tokens_of_text(given[0]).tokens, whole.tokens]))  # noqa: RUF071
        else:
            first, second = self._tokens_of(given[0]), self._continuation(given[1])
            whole, cut = Excerpt(first.tokens + second.tokens, first.total + second.total), len(first.tokens)
        self._check(whole, cut)
        context = tuple(whole.tokens[:cut])
        return Pair(self._contexts.setdefault(context, context), tuple(whole.tokens[cut:]))

    def _continuation(self, given: Any) -> Excerpt:
        try:
            plain = plain_prompt(given)
        except InputError as error:
            raise InputError(f"a continuation is text or a list of token ids: {error}") from None
        if isinstance(plain, str):
            found = _following(self._inputs.tokenizer, plain, self._inputs.config.max_context)
        elif plain and isinstance(plain[0], Mapping):
            raise InputError("a continuation is text or a list of token ids, not a chat; give the message's content")
        else:
            found = Excerpt(plain, len(plain))
        self._inputs.check_ids(found.tokens)
        return found

    def _check(self, whole: Excerpt, cut: int) -> None:
        # The last token is only scored, so it needs no place in the context.
        if (count := len(whole.tokens)) - 1 > (most := self._inputs.config.max_context):
            raise InputError(
                f"the context and the continuation have {whole.amount} tokens, and a max_context of {most} takes "
                f"{most + 1}; leave out the start of the context"
            )
        if cut == count:
            raise InputError("the continuation has no tokens, so there is nothing to score")
        if not cut:
            raise InputError(
                "the context has no token of its own for the continuation to follow; "
                "to score a text from its start, give [engine.tokenizer.end_token] as the context"
            )
        self._inputs.check_pool(count - 1, self._kv_budget, f"a context and a continuation of {count} tokens")


def _following(tokenizer: Tokenizer, text: str, most: int) -> Excerpt:
    """A text's tokens where it follows others. Alone, SentencePiece would put a space before it."""
    alone, anchor = tokenizer.encoding(text, add_start=False).first(most), tokenizer.encode_plainly("\n")
    if len(alone.tokens) > most or tokenizer.decode(anchor + alone.tokens) == tokenizer.decode(anchor) + text:
        return alone
    after = tokenizer.encode_plainly("\n" + text)
    return Excerpt(after[len(anchor) :], len(after) - len(anchor)) if after[: len(anchor)] == anchor else alone
