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
from samesay.serving.batches.source import Shard, Source
from samesay.storage import local_path

STYLES = "plain", "few-shot", "chain-of-thought"
_THINK = 'Think step by step, and end with "The answer is" and the answer.'
_NUMBER = r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+|/\d+)?"
_ANNOUNCED = re.compile(r"answer\**(?: is\b|:)[\s:*]*", re.IGNORECASE)
_BOXED = re.compile(r"\\(?:boxed|text)\{([^{}]*)\}")


@dataclasses.dataclass(frozen=True)
class Question:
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


def read_questions(path: str | os.PathLike[str], *, encoding: str | None = None) -> list[Question]:
    """From JSON Lines, CSV or TSV, with a `question` and an `answer` in each row."""
    questions = []
    for entry in Source(local_path(path, "a task"), None, encoding, Shard(), prompt_column="question").entries():
        try:
            if entry.error:
                raise InputError(entry.error)
            questions.append(Question(_field(entry.fields, "question", "prompt"), _field(entry.fields, "answer")))
        except InputError as error:
            raise InputError(f"{path}, line {entry.line}: {error}") from None
    return questions


def as_prompt(question: Question, style: str, examples: Sequence[Question], *, chat: bool) -> Any:
    asked = f"{question.question}\n{_THINK}" if style == "chain-of-thought" else question.question
    shown = examples if style == "few-shot" else ()
    if not chat:
        return "".join(f"Q: {x.question}\nA: {x.answer}\n\n" for x in shown) + f"Q: {asked}\nA:"
    turns = [turn for x in shown for turn in (("user", x.question), ("assistant", x.answer))]
    return [{"role": role, "content": content} for role, content in (*turns, ("user", asked))]


def answer_in(text: str, *, numeric: bool) -> str | None:
    """What follows the last "answer is" or "answer:". Failing that, the last number, or else the last line."""
    text = _BOXED.sub(r"\1", text.replace("\N{MINUS SIGN}", "-"))
    announced = [part.splitlines()[0] for part in _ANNOUNCED.split(text)[1:] if part][-1:]
    if not numeric:
        return next(iter(announced + text.strip().splitlines()[-1:]), None)
    worked = re.sub(r"^[^A-Za-wyz]*=", "", "".join(announced))  # as in "6 x 7 = 42"
    return next(iter(re.findall(_NUMBER, worked)[:1] + re.findall(_NUMBER, text)[-1:]), None)


def is_numeric(answer: str) -> bool:
    return re.fullmatch(_NUMBER, _bare(answer)) is not None


def canonical(answer: str) -> str:
    """The same for answers that differ only in case, spacing, the marks around them, or how a number is written."""
    if not is_numeric(answer):
        return _bare(answer)
    number, _, divisor = re.sub("[,$]", "", _bare(answer)).partition("/")
    context = decimal.Context(prec=len(number) + 30, traps=[])
    return f"{context.divide(decimal.Decimal(number), decimal.Decimal(divisor or 1)).normalize(context):f}"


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
