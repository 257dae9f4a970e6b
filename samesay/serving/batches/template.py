"""Prompts that are made from a row's columns, all of which are then data."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import Any, Self

from samesay.errors import InputError
from samesay.serving.batches.columns import find_column

_PART = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
_BRACES = "for a brace itself, write {{ or }}"


@dataclasses.dataclass(frozen=True)
class Template:
    """Text with columns to fill in, or a single column that is the whole prompt."""

    columns: tuple[str, ...]
    texts: tuple[str, ...] = ()  # around the columns. With none, the value stays as it is: a chat, or token ids.

    @classmethod
    def of_column(cls, name: str) -> Self:
        if not name.strip():
            raise InputError("--prompt-column needs a column's name")
        return cls((name,))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads "Label this: {subject}". All that is between the braces is a name, so nothing is ever evaluated."""
        columns, texts, at = [], [""], 0
        for part in _PART.finditer(text):
            texts[-1], at = texts[-1] + text[at : part.start()], part.end()
            if part[0] in ("{{", "}}"):
                texts[-1] += part[0][0]
            elif part[1] is None or not part[1].strip() or part[1].lstrip()[0] in "\"'":
                raise InputError(
                    f"the template has {part[0]!r:.60} at character {part.start() + 1}, where a column is written "
                    f"like {{subject}}; {_BRACES}"
                )
            else:
                columns.append(part[1])
                texts.append("")
        if not columns:
            raise InputError("the template names no column, so all rows would get one prompt; write one like {subject}")
        texts[-1] += text[at:]
        return cls(tuple(columns), tuple(texts))

    def fill(self, fields: Mapping[str, Any]) -> Any:
        """A row's prompt. A value that is null counts as empty text, as it does once it is saved in a CSV file."""
        values = [fields[find_column(name, fields)] for name in self.columns]
        if not self.texts and isinstance(values[0], list):
            return values[0]
        if not self.texts and isinstance(values[0], dict):
            raise InputError(f"{self.columns[0]} must be text or a list of messages, but is {values[0]!r:.80}")
        if not any(text.strip() for text in map(_as_text, values)):
            names = list(dict.fromkeys(self.columns))
            raise InputError(f"{' and '.join(names):.200} {'is' if len(names) == 1 else 'are'} empty")
        texts = self.texts or ("", "")
        return texts[0] + "".join(_as_text(value) + after for value, after in zip(values, texts[1:], strict=True))


def _as_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
