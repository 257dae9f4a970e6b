"""Questions with known answers: reading them, asking them, and marking a reply."""

import dataclasses
import decimal
import math
import os
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from samesay.errors import InputError
from samesay.lab import numerals
from samesay.serving.batches.source import Shard, Source
from samesay.storage import local_path

STYLES = "plain", "few-shot", "chain-of-thought"
_THINK = 'Think step by step, and end with "The answer is" and the answer.'
_MISSING = re.compile(r"NaN|nan|NA|<NA>|#N/A|#(?:DIV/0|VALUE|REF|NUM|NULL)!|#NAME\?")  # from pandas, R and spreadsheets
_ANNOUNCED = re.compile(r"answer\**(?: is\b|:)[\s:*]*", re.IGNORECASE)
_BOXED = re.compile(r"\\(?:boxed|text)\{([^{}]*)\}")


@dataclasses.dataclass(frozen=True)
class Question:
    """A question and its known answer, which may be given as a number."""

    question: str
    answer: str

    def __post_init__(self) -> None:
        if isinstance(self.answer, bool):
            object.__setattr__(self, "answer", str(self.answer))
        elif isinstance(self.answer, int) or (isinstance(self.answer, float) and math.isfinite(self.answer)):
            object.__setattr__(self, "answer", f"{decimal.Decimal(str(self.answer)):f}")
        for name, value in vars(self).items():
            if not isinstance(value, str) or not value.strip():
                raise InputError(f"the {name} must be text, but is {value!r:.80}")
        if _MISSING.fullmatch(answer := self.answer.strip()):
            raise InputError(f"the answer is {answer}, which marks a missing value; for that text, write '{answer}'")
        if answer.endswith("-") and (number := _number(answer[:-1])) and number[0][0] not in "+-":
            raise InputError(f"the answer is {answer:.80}, which is ambiguous; if it is negative, put the minus first")
        if _is_bracketed(answer) and (number := _number(answer)) and number[0][0] not in "+-":
            raise InputError(
                f"the answer is {answer:.80}, which is ambiguous; write {number[0]:.80}, or -{number[0]:.80} if the "
                "brackets mean that it is negative"
            )


def read_questions(path: str | os.PathLike[str], *, encoding: str | None = None) -> list[Question]:
    """Reads a file of JSON Lines, CSV or TSV, with a `question` and an `answer` in each row."""
    source = Source(local_path(path, "a task"), None, encoding, Shard(), columns=("question", "answer"))
    questions: dict[int, Question] = {}  # by line
    for entry in source.entries():
        try:
            if entry.error:
                raise InputError(entry.error)
            questions[entry.line] = Question(_field(entry.fields, "question", "prompt"), _field(entry.fields, "answer"))
        except InputError as error:
            raise InputError(f"{path}, line {entry.line}: {error}") from None
    if source.is_table:
        _check_separators(source, questions)
    return list(questions.values())


def as_prompt(question: Question, style: str, examples: Sequence[Question], *, chat: bool) -> Any:
    asked = f"{question.question}\n{_THINK}" if style == "chain-of-thought" else question.question
    shown = examples if style == "few-shot" else ()
    if not chat:
        return "".join(f"Q: {x.question}\nA: {x.answer}\n\n" for x in shown) + f"Q: {asked}\nA:"
    turns = [turn for x in shown for turn in (("user", x.question), ("assistant", x.answer))]
    return [{"role": role, "content": content} for role, content in (*turns, ("user", asked))]


def answer_in(text: str, *, numeric: bool) -> str | None:
    """The answer in a reply: what follows the last "answer is" or "answer:", or else the last number or line."""
    text = _BOXED.sub(r"\1", text.replace("\N{MINUS SIGN}", "-"))
    announced = [part.splitlines()[0] for part in _ANNOUNCED.split(text)[1:] if part][-1:]
    if not numeric:
        return next(iter(announced + text.strip().splitlines()[-1:]), None)
    worked = re.sub(r"^(?:[^A-Za-wyz]|(?<=\d)[eE])*=", "", "".join(announced))  # as in "6 x 7 = 42"
    found = [*numerals.NUMBER.finditer(worked)][:1] + [*numerals.NUMBER.finditer(text)][-1:]
    return found[0][0] if found else None


def is_numeric(answer: str) -> bool:
    return _number(answer) is not None


def canonical(answer: str) -> str:
    """One spelling for answers that differ only in case, spacing, the marks around them, or how a number is written."""
    return numerals.plain(number) if (number := _number(answer)) else _bare(answer)


def _number(answer: str) -> re.Match[str] | None:
    """The number that an answer is, if it is one. (2,5) is a pair."""
    if _is_bracketed(answer) and re.fullmatch(r"[-+]?\d+,\d{1,2}", _bare(answer)):
        return None
    return numerals.NUMBER.fullmatch(_bare(answer).strip("€£ "))


def _is_bracketed(answer: str) -> bool:
    inside = answer.strip(" *`$.!")
    return inside.startswith("(") and inside.endswith(")")


def _check_separators(table: Source, questions: dict[int, Question]) -> None:
    """Refuses 1.200 and 1,200 in a table that may come from a country where the comma is the decimal mark."""
    numbers = {line: number for line, question in questions.items() if (number := _number(question.answer))}
    signs = (f"line {line} has a decimal comma" for line, x in numbers.items() if numerals.has_decimal_comma(x))
    if sign := "semicolons separate the cells" if table.delimiter == ";" else next(signs, None):
        for line, number in numbers.items():
            if values := numerals.readings(number):
                raise InputError(
                    f"{table.path}, line {line}: the answer {number[0]} is ambiguous, since {sign}; "
                    f"write {values[0]} or {values[1]}"
                )


def _bare(answer: str) -> str:
    plain = " ".join(unicodedata.normalize("NFKC", answer).replace("\N{MINUS SIGN}", "-").casefold().split())
    return plain.lstrip(" *`'\"($").rstrip(" *`'\")$.!") or plain


def _field(fields: dict[str, Any], *names: str) -> Any:
    for name in names:
        if len(found := [value for key, value in fields.items() if key.strip().casefold() == name]) > 1:
            raise InputError(f"it has the {name} twice")
        if found:
            return found[0].strip() if isinstance(found[0], str) else found[0]
    raise InputError(f"it has no {names[0]}; it has {', '.join(map(repr, fields)) or 'nothing':.200}")
