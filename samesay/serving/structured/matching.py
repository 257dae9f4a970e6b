"""Compiled grammars, and a sample's way through one."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from samesay.errors import InputError
from samesay.serving.answer import Answer
from samesay.serving.structured.vocabulary import Mask, Vocabulary

# The compiler recurses along every chain of references, and one of the largest size allowed overflows a usual stack.
_STACK_BYTES = 512 << 20
_STACK_SIZE_LOCK = threading.Lock()  # the size is a setting of the process
_MOST_KEPT = 64
_MOST_FAILURES = 4


class Stuck(Exception):
    """A constraint cannot say what may come next."""


class Grammar:
    """Its matches share one lexer, which learns as it goes, and which fails for all of them if it passes its limits."""

    def __init__(self, vocabulary: Vocabulary, text: str) -> None:
        self._vocabulary, self._text = vocabulary, text
        self.spoiled, self.failures = False, 0
        self.start = self.compiled()

    def compiled(self) -> Any:
        """With a lexer of its own."""
        import llguidance

        def compile_and_try() -> Any:
            limits = llguidance.LLParserLimits(verbose_errors=False)
            matcher = llguidance.LLMatcher(self._vocabulary.guided, self._text, log_level=0, limits=limits)
            trial = matcher.deep_copy()
            trial.compute_bitmask()
            if complaint := trial.get_error() or "; ".join(matcher.get_grammar_warnings()):
                raise Stuck(_briefly(complaint))
            return matcher

        return _on_a_deep_stack(compile_and_try)


class Grammars:
    """Compiles on the caller's time, and keeps those last used."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._lock = vocabulary, threading.Lock()
        self._kept: OrderedDict[str, Grammar] = OrderedDict()

    def get(self, what: str, text: str) -> Grammar:
        with self._lock:
            grammar = self._kept.get(text)
        if grammar is None or grammar.spoiled:
            try:
                grammar = Grammar(self._vocabulary, text)
            except Stuck as error:
                raise InputError(f"the {what} cannot be used: {error}") from None
        with self._lock:
            self._kept[text] = grammar
            self._kept.move_to_end(text)
            if len(self._kept) > _MOST_KEPT:
                self._kept.popitem(last=False)
        return grammar


class Match:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._matcher = grammar, grammar.start.deep_copy()
        self._tokens: list[int] = []
        self._is_shared = True

    def __copy__(self) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _matcher=self._matcher.deep_copy(), _tokens=list(self._tokens))
        return copy

    def add(self, token: int) -> None:
        self._tokens.append(token)
        self._matcher.consume_token(token)

    def takes(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) > 0 or self._matcher.is_error()  # `allowed` sees to an error

    def allowed(self) -> tuple[Mask, bool]:
        """The tokens that may come next, and whether it may end here."""
        bits, grammar = self._matcher.compute_bitmask(), self._grammar
        if self._matcher.is_error() and self._is_shared and grammar.failures < _MOST_FAILURES:
            # It may have been another sample's doing. This holds the engine up, so a grammar gets few such chances.
            grammar.spoiled, self._is_shared, self._matcher = True, False, grammar.compiled()
            self._matcher.consume_tokens(self._tokens)
            bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            grammar.failures += 1
            raise Stuck(_briefly(self._matcher.get_error()))
        return np.frombuffer(bits, np.uint32), self._matcher.is_accepting()

    def forced(self) -> list[int]:
        """The tokens that have to come next."""
        return self._matcher.deep_copy().compute_ff_tokens()


def _briefly(complaint: str) -> str:
    if complaint.startswith("NoExtensionBias"):
        return "no token can continue it"
    return " ".join(complaint.partition("<backtrace>")[0].partition("<non-verbose")[0].split())[:400]


def _on_a_deep_stack(work: Callable[[], Any]) -> Any:
    answer: Answer[Any] = Answer()

    def run() -> None:
        try:
            answer.set(work())
        except BaseException as error:  # a panic in the library is not an Exception
            answer.set(error if isinstance(error, Stuck) else Stuck(_briefly(str(error))))

    with _STACK_SIZE_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="samesay-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return answer.wait()
