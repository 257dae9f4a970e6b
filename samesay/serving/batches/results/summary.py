"""Counts a job's rows, finish reasons and commonest answers, in memory that does not grow with the job."""

import dataclasses
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import xxhash

_MOST_KEPT = 2000  # different answers, for each field
_MOST_FIELDS, _MOST_SHOWN, _LONGEST = 8, 5, 40
_WHOLE = None  # in place of a field's name


@dataclasses.dataclass(frozen=True)
class Summary:
    rows: int
    failed: int
    tokens: int
    remarks: list[str]  # a sentence for the finish reasons, and one for each kind of answer


class _Commonest:
    """Misra and Gries's count: it is exact until there are too many values, and never loses one that is common."""

    def __init__(self) -> None:
        self._counts, self._exact = Counter[tuple[str, int]](), True

    def add(self, value: Any) -> None:
        text = json.dumps(value, ensure_ascii=False)
        shown = text if len(text) <= _LONGEST else f"{text[: _LONGEST - 3]}..."
        self._counts[shown, xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))] += 1
        if len(self._counts) > _MOST_KEPT:
            self._counts, self._exact = Counter({x: n - 1 for x, n in self._counts.items() if n > 1}), False

    def describe(self) -> str | None:
        """The commonest values and their counts, or None if no value is known to repeat."""
        if not (top := self._counts.most_common(_MOST_SHOWN)) or top[0][1] < 2:
            return None
        listed = ", ".join(f"{shown} {'' if self._exact else 'at least '}{count}" for (shown, _), count in top)
        others = len(self._counts) - len(top)
        return f"{listed}, and {others} more" if others and self._exact else listed


class Tally:
    """Takes a job's lines in order."""

    def __init__(self) -> None:
        self.rows = self.last_line = 0
        self._failed = self._tokens = self._last_failed = 0
        self._reasons, self._answers = Counter[str](), dict[str | None, _Commonest]()

    def add(self, line: Mapping[str, Any]) -> None:
        self.rows, self.last_line = self.rows + (line["line"] > self.last_line), line["line"]
        self._tokens += len(line.get("tokens", ()))
        if "finish_reason" in line:
            self._reasons[line["finish_reason"]] += 1
        if "error" in line:
            self._failed, self._last_failed = self._failed + (self._last_failed < self.last_line), self.last_line
        elif "text" in line and not line.get("tool_calls"):
            for name, value in (answer_fields(line) or {_WHOLE: line["text"].strip()}).items():
                if name in self._answers or len(self._answers) < _MOST_FIELDS:
                    self._answers.setdefault(name, _Commonest()).add(value)

    def summary(self) -> Summary:
        reasons = ", ".join(f"{reason} {count}" for reason, count in self._reasons.most_common())
        remarks = [f"Finish reasons: {reasons}."] if reasons else []
        for name, answers in self._answers.items():
            if described := answers.describe():
                remarks.append(f"Commonest {'answers' if name is _WHOLE else name[:_LONGEST]}: {described}.")
        return Summary(self.rows, self._failed, self._tokens, remarks)


def answer_fields(line: Mapping[str, Any]) -> dict[Any, Any]:
    """The object that a line's answer is, if a schema made it one and it did not fail."""
    if "error" in line or "json_schema" not in line.get("record", {}).get("sampling", {}):
        return {}
    try:
        return answer if isinstance(answer := json.loads(line["text"]), dict) else {}
    except ValueError:  # it called a tool, or was cut short in a release that did not call that a failure
        return {}
