"""Checked reads of a GGUF file's metadata, none of which may pass unread."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from samesay.errors import CheckpointError
from samesay.model.files.fields import Fields


@dataclasses.dataclass(frozen=True)
class Metadata(Fields):
    """The keys under one prefix, which are asked for without it."""

    prefix: str = ""
    asked: set[str] = dataclasses.field(default_factory=set)

    @classmethod
    def under(cls, prefix: str, values: Mapping[str, Any], file: str) -> "Metadata":
        own = {key.removeprefix(f"{prefix}."): x for key, x in values.items() if key.startswith(f"{prefix}.")}
        return cls(own, f"{prefix}.* in {file}", prefix)

    def get(self, name: str) -> Any:
        self.asked.add(name)
        value = self.values.get(name)
        return value.tolist() if isinstance(value, np.ndarray) else value

    def has(self, name: str) -> bool:
        """Whether a key is set. llama.cpp reads a zero as "none"."""
        return bool(self.get(name))

    def items(self, name: str, kinds: tuple[type, ...], count: int | None = None) -> list[Any]:
        """An array of one of these types, with `count` items if that is given."""
        values = self.get(name)
        if values is None:
            raise CheckpointError(f"{self.source}: {name} is missing")
        if not isinstance(values, list) or (values and type(values[0]) not in kinds):
            raise CheckpointError(f"{self.source}: {name} must be an array of {kinds[0].__name__}")
        if count not in (None, len(values)):
            raise CheckpointError(f"{self.source}: {name} has {len(values)} values, and should have {count}")
        return values

    def refuse_the_rest(self, neutral: Mapping[str, tuple[object, ...]]) -> None:
        """Refuses a key that nothing has asked for, unless it has a value that changes nothing."""
        for name in sorted(self.values.keys() - self.asked):
            if (value := self.get(name)) not in neutral.get(name, ()):
                raise CheckpointError(f"{self.source}: {name:.80} is {value!r:.80}, which is not supported")
