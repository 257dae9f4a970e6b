"""Turns tokens into text as they come. Streamed and whole replies both take their text from here."""

from collections.abc import Sequence

from samesay.model import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
# Of tokens that never add up to whole characters. The first few decide whether a run of bytes is spoilt, and the last
# few what the next token completes. Twelve others hold whole characters, whatever their one length.
_MOST_PENDING, _MIDDLE = 24, slice(4, 16)


class Detokenizer:
    """Decodes each token after the few before it, since its text depends on them.

    A SentencePiece token loses its leading space when it comes first, and a character may take several tokens.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._decode, self._whole_text = tokenizer.decode, tokenizer.whole_text
        self._context: list[int] = []
        self._context_text = ""
        self._pending: list[int] = []
        self._sent = 0  # characters of the pending tokens' text
        self._owed = 0  # the U+FFFD that were still to come of tokens that have been dropped from those
        for count in range(1, min(len(prompt), 8) + 1):
            if (text := self._decode(prompt[-count:])) and _UNFINISHED not in text:
                self._context, self._context_text = list(prompt[-count:]), text
                break

    def push(self, token: int) -> str:
        """The whole characters that this token completes."""
        if self._context and not self._pending and (known := self._whole_text(token)):
            self._context, self._context_text = [token], known[0]
            return known[1]
        self._pending.append(token)
        text = self._pending_text()
        settled = text.rstrip(_UNFINISHED)
        new = settled[self._sent :]
        self._sent += len(new)
        if new and self._owed:
            new, self._owed = _UNFINISHED * self._owed + new, 0
        if settled == text and (alone := self._decode(self._pending)):
            self._context, self._context_text, self._pending, self._sent = self._pending, alone, [], 0
        elif len(self._pending) > _MOST_PENDING:
            del self._pending[_MIDDLE]
            unsent, text = len(text) - self._sent, self._pending_text()
            self._sent = max(len(text.rstrip(_UNFINISHED)), len(text) - unsent)
            self._owed += unsent - (len(text) - self._sent)
        return new

    def flush(self) -> str:
        """What is left at the end: U+FFFD for a character that was cut short."""
        return _UNFINISHED * self._owed + self._pending_text()[self._sent :]

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._decode(self._pending)  # a byte-fallback decoder spoils a whole run of bytes for one bad one


class StopFilter:
    """Passes text on up to the first stop string, holding back whatever might be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._longest = stops, max(map(len, stops), default=0)
        self._held = ""
        self.stopped = False

    def push(self, new: str) -> str:
        if self.stopped:
            return ""
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        ends = range(max(0, len(text) - self._longest), len(text))
        cut = next((at for at in ends if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        return self._held
