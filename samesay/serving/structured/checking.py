"""The last check of a finished reply, against its whole schema and any Pydantic model.

It changes no token, and no step waits for it: each request has a thread for it, and each schema a worker process.
"""

import contextlib
import json
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from samesay import json_text
from samesay.decode.constraints import allowing_null, functions_of, model_of, parameters_of
from samesay.decode.sampling import Sampling
from samesay.errors import Error, InputError
from samesay.serving.structured.matching import Grammars, Stuck
from samesay.serving.structured.schemas.validation import described


class Checker:
    """Checks one request's replies, one after another."""

    def __init__(self, sampling: Sampling, workers: Grammars) -> None:
        self._sampling, self._workers = sampling, workers
        self._lock = threading.Lock()
        self._tasks: deque[Callable[[], None]] = deque()  # the first is running

    def in_turn(self, task: Callable[[], None], *, is_slow: bool) -> None:
        """Runs a task after those before it, and never beside one. The caller does not wait for any that is slow."""
        with self._lock:
            if not self._tasks and not is_slow:
                return task()
            if not self._tasks:
                threading.Thread(target=self._work, name="samesay-check", daemon=True).start()
            self._tasks.append(task)
        return None

    def flaw_in_answer(self, text: str) -> str | None:
        """Why an answer is not valid, if it is not."""
        if (schema := self._sampling.json_schema) is None:
            return None
        whole = json.dumps(allowing_null(json.loads(schema)))
        return flaw_in(self._sampling, text) or self._flaw("the answer", text, whole, model_of(schema))

    def valid_calls(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> tuple[int, str | None]:
        """How many of the calls come before the first whose arguments are not valid, and why that one is not."""
        functions = functions_of(tools := self._sampling.tools)
        models = dict(zip(functions, map(model_of, tools), strict=True))
        for count, (name, arguments) in enumerate(calls):
            schema = json.dumps(parameters_of(functions[name]))
            if flaw := self._flaw(f"the call of {name}", json.dumps(arguments), schema, models[name]):
                return count, flaw
        return len(calls), None

    def _flaw(self, what: str, text: str, schema: str, model: Any) -> str | None:
        try:
            if flaw := self._workers.validate(schema, text):
                return f"{what} does not fit its schema: {flaw}"
        except (Stuck, Error) as error:
            return f"{what} could not be checked against its schema: {error}"
        try:
            if model is not None:
                model.model_validate_json(text)
        except BaseException as error:  # a validator is the user's code, and nobody else is on this thread
            return f"{what} does not load as {model.__name__}: {_cause(error)}"
        return None

    def _work(self) -> None:
        with self._lock:
            task: Callable[[], None] | None = self._tasks[0]
        while task:
            with contextlib.suppress(Exception):  # only waking its caller can raise, and the reply is there
                task()
            with self._lock:
                self._tasks.popleft()
                task = self._tasks[0] if self._tasks else None


def strict_decoder(sampling: Sampling, text: str) -> json.JSONDecoder:
    """A decoder that refuses infinity, and a repeated key where keys are counted or an escape may have hidden it."""
    counted = any('"minProperties"' in schema for schema in (sampling.json_schema or "", *sampling.tools))
    return json.JSONDecoder(parse_float=_finite, object_pairs_hook=_unique if counted or "\\u" in text else None)


def flaw_in(sampling: Sampling, answer: str) -> str | None:
    """Why an answer cannot be read as JSON, if it cannot."""
    try:
        json_text.loads(answer, "the answer", strict_decoder(sampling, answer))
    except InputError as error:
        return str(error)
    return None


def _cause(error: BaseException) -> str:
    if type(error).__module__.startswith("pydantic") and hasattr(error, "errors"):
        first = error.errors()[0]
        return described(first["loc"], first["msg"])
    return described((), f"{type(error).__name__}: {error}")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is too large for a float")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return fields
