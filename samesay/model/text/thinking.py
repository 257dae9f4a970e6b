"""How models mark their reasoning off from their answer. Records depend on these."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Thinking(NamedTuple):
    """A way to mark reasoning. With `headers`, a reply is a series of messages, and the closing marker parts them."""

    markers: tuple[str, ...]
    sign: str = ""  # a token of the model's, or a part of its template, by which it is known
    headers: tuple[str, ...] = ()  # one of which comes before the answer
    asides: tuple[str, ...] = ()  # the headers of other words for the user, as before a call
    field: str = "reasoning_content"  # of a message, in which the template looks for reasoning
    padding: str = ""  # what the template itself puts around that

    @property
    def tokens(self) -> list[str]:
        """The names of the control tokens that it is written with. None are known of a user's own markers."""
        return names_in("".join([*self.markers, *self.headers])) if self.sign else []


HARMONY = Thinking(
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    "<|channel|>",
    tuple(f"<|channel|>final{kind}<|message|>" for kind in ("", " <|constrain|>json", " <|constrain|>JSON")),
    ("<|channel|>commentary<|message|>",),
    field="thinking",
)
KNOWN = (
    HARMONY,
    Thinking(("<think>", "</think>"), "</think>"),
    Thinking(("[THINK]", "[/THINK]"), "[/THINK]"),
    Thinking(("<|channel>thought", "<channel|>"), "<channel|>", padding="\n"),  # Gemma 4
)


def of_markers(markers: Sequence[str]) -> Thinking:
    return next((known for known in KNOWN if known.markers == tuple(markers)), Thinking(tuple(markers)))


def markers_of_model(template: str, id_of: Callable[[str], int | None]) -> tuple[str, ...] | None:
    return next((x.markers for x in KNOWN if x.sign in template or id_of(x.sign) is not None), None)


def names_in(text: str) -> list[str]:
    """The parts of a text that look like a control token's name."""
    return re.findall(r"<[^<>]+>|\[/?[A-Z_]+\]", text)
