"""Text and chats to token ids, and back."""

import json
import operator
from collections.abc import Iterable, Sequence

import tokenizers
import xxhash

from samesay.errors import CheckpointError, InputError
from samesay.model import chat
from samesay.model.fields import Fields, read_text
from samesay.model.files import Files


class Tokenizer:
    """A checkpoint's tokenizer and chat template. Safe to share between threads."""

    def __init__(self, definition: bytes, special_tokens: dict[str, str], template: str | None) -> None:
        self._inner = tokenizers.Tokenizer.from_buffer(definition)
        # Some files were saved with a trainer's settings still on.
        self._inner.no_truncation()
        self._inner.no_padding()
        self._special_tokens = special_tokens
        self._template = template
        self.fingerprint = f"xxh3:{xxhash.xxh3_128_hexdigest(definition)}"
        chatting = json.dumps([template, special_tokens], sort_keys=True).encode()
        self.chat_fingerprint = None if template is None else f"xxh3:{xxhash.xxh3_128_hexdigest(chatting)}"
        self.start_token: int | None = self._inner.token_to_id(special_tokens.get("bos_token", ""))
        self.end_token: int | None = self._inner.token_to_id(special_tokens.get("eos_token", ""))

    @classmethod
    def read(cls, files: Files) -> "Tokenizer":
        path = files.find("tokenizer.json")
        if path is None:
            raise files.lacks("tokenizer.json")
        settings = files.fields("tokenizer_config.json")
        special_tokens = _special_tokens(files.fields("special_tokens_map.json")) | _special_tokens(settings)
        definition, template = read_text(path).encode(), _template(files, settings)
        try:
            return cls(definition, special_tokens, template)
        except Exception as error:  # the library raises no narrower class
            raise CheckpointError(f"{path} is not a valid tokenizer: {error}") from error

    def encode(self, text: str) -> list[int]:
        """A raw prompt's tokens, with the start token if the tokenizer adds one and the text lacks it."""
        encoding = self._encode(text, add_special_tokens=True)
        ids = encoding.ids
        doubled = len(ids) > 1 and ids[0] == ids[1] and encoding.sequence_ids[0] is None
        return ids[1:] if doubled else ids

    def encode_chat(self, messages: Sequence[chat.Message]) -> list[int]:
        """A conversation's tokens, ready for the assistant's reply. The template alone supplies special tokens."""
        if self._template is None:
            raise InputError("this model has no chat template; send the prompt as raw text (--raw on the command line)")
        return self._encode(chat.render(self._template, messages, self._special_tokens), add_special_tokens=False).ids

    def difference(self, other: "Tokenizer") -> str | None:
        """A token that the two do not give the same id, if there is one."""
        ours, theirs = self._inner.get_vocab(), other._inner.get_vocab()
        return min((piece for piece, _ in ours.items() ^ theirs.items()), default=None)

    def decode(self, tokens: Iterable[int]) -> str:
        """The text, special tokens included. An id that only pads the model's vocabulary has none."""
        try:
            return self._inner.decode(list(map(operator.index, tokens)), skip_special_tokens=False)
        except (TypeError, OverflowError) as error:
            raise InputError(f"decode takes token ids, which are integers from 0 up, but got {tokens!r:.80}") from error
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in the library is not an Exception
            raise CheckpointError(f"the tokenizer failed to decode {tokens!r:.80}: {error}") from error

    def _encode(self, text: str, *, add_special_tokens: bool) -> tokenizers.Encoding:
        if not isinstance(text, str):
            raise InputError(f"encode takes a string, but got {text!r:.80}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: character {error.start} is a lone surrogate") from error
        # Unlike encode(), this lets go of the GIL, so a long prompt does not stall the engine.
        return self._inner.encode_batch([text], add_special_tokens=add_special_tokens)[0]


def _special_tokens(fields: Fields) -> dict[str, str]:
    named = {name: value for name, value in fields.values.items() if name.endswith("_token")}
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _template(files: Files, settings: Fields) -> str | None:
    if path := files.find("chat_template.jinja"):
        return read_text(path)
    template = settings.get("chat_template")
    if isinstance(template, list):
        named = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
        template = named.get("default")
    if not isinstance(template, str | None):
        raise CheckpointError(f"{settings.source}: chat_template must be a string or a list of named templates")
    return template
