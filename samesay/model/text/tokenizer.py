"""Text and chats to token ids, and back."""

import datetime
import functools
import json
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import xxhash

from samesay import checks, json_text
from samesay.errors import CheckpointError, InputError
from samesay.model.files.fields import Fields, read_bytes, read_text
from samesay.model.files.folder import Files
from samesay.model.text import chat, thinking
from samesay.model.text.call_formats import TAGS, check_tool_format
from samesay.model.text.config import Templates, TokenizerConfig, read_templates
from samesay.model.text.control import ControlTokens
from samesay.model.text.encoding import PART, Encoding, Excerpt
from samesay.model.text.messages import Message, check_messages
from samesay.model.text.pieces import Pieces
from samesay.model.text.whole import Whole, from_merges

# The first that a checkpoint has counts.
_DEFINITIONS = ("tokenizer.json",), ("tokenizer.model",), ("spiece.model",), ("vocab.json", "merges.txt")
_MOST_REACH = 256  # with longer tokens, finding where to cut a text would cost more than it saves


class Tokenizer:
    """A checkpoint's tokenizer and chat template. Safe to share between threads."""

    def __init__(self, inner: Whole | Pieces, templates: Templates, sources: Sequence[str]) -> None:
        (template, for_tools, file), self._inner = templates, inner
        self._template = None if template is None else chat.Template(template, for_tools, inner.special, file)
        self.sources = sources  # the names of the files that hold the vocabulary
        self.fingerprint = _hashed(inner.definition)
        self.former_fingerprint = _hashed(inner.former_definition)  # in records before version 3
        chatting = json.dumps([template, inner.special, *filter(None, [for_tools])], sort_keys=True).encode()
        self.chat_fingerprint = None if template is None else _hashed(chatting)
        self.shows_date = any("strftime_now" in (x or "") for x in (template, for_tools))
        self.start_token: int | None = inner.id_of(inner.special.get("bos_token", ""))
        self.end_token: int | None = inner.id_of(inner.special.get("eos_token", ""))
        self.former_end_token: int | None = inner.id_of(inner.former_special.get("eos_token", ""))
        self.special_tokens = frozenset(inner.special_tokens)
        self.id_of, self.token_bytes = inner.id_of, inner.token_bytes
        self._whole_texts: dict[int, tuple[str, str] | None] = {}
        self.thinking_markers = thinking.markers_of_model(template or "", inner.id_of)

    @property
    def tool_format(self) -> str | None:
        return self._template.tool_format if self._template else "hermes"

    @property
    def template(self) -> chat.Template:
        if self._template is None:
            raise InputError("this model has no chat template; send the prompt as raw text (--raw on the command line)")
        return self._template

    @classmethod
    def read(cls, files: Files) -> "Tokenizer":
        if (sources := next((x for x in _DEFINITIONS if all(map(files.find, x))), None)) is None:
            raise files.lacks("tokenizer.json, SentencePiece tokenizer.model, or vocab.json with merges.txt")
        config, templates, path = TokenizerConfig.read(files), read_templates(files), files.folder / sources[0]
        try:
            if path.name == "tokenizer.json":
                return cls(Whole(read_text(path).encode(), config), templates, sources)
            if path.name == "vocab.json":
                merges = read_text(files.folder / "merges.txt")
                return cls(from_merges(Fields.read(path), merges, config), templates, sources)
            return cls(Pieces(read_bytes(path), config), templates, sources)
        except CheckpointError:
            raise
        except Exception as error:  # the libraries raise no narrower class
            raise CheckpointError(f"{path} is not a valid tokenizer: {error}") from error

    def encode(self, text: str) -> list[int]:
        """A raw prompt's tokens, with the start token if the tokenizer adds one and the text lacks it."""
        return self.encoding(text, add_start=True).whole()

    def encode_plainly(self, text: str) -> list[int]:
        """A text's tokens, with none added."""
        return self.encoding(text, add_start=False).whole()

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Any] = (),
        tool_format: str | None = None,
        reply: bool = True,
        now: datetime.datetime | None = None,
        continue_final_message: bool = False,
        template_args: Mapping[str, Any] | str | None = None,
        allow_control_tokens: bool = False,
    ) -> list[int]:
        """A conversation's tokens, ready for the assistant's `reply`. The template alone supplies control tokens.

        `now` is for a template that shows the date. The last three arguments are as in `Sampling`.
        """
        options = chat.ChatOptions(
            now or datetime.datetime.now(),
            json_text.check_depth(tools, "the list of tools"),
            check_tool_format(tool_format),
            reply,
            checks.flag("continue_final_message", continue_final_message),
            json.loads(chat.check_template_args(template_args) or "{}"),
            checks.flag("allow_control_tokens", allow_control_tokens),
            self.thinking_markers or (),
        )
        return self.chat_excerpt(check_messages(messages), options, None).tokens

    def chat_excerpt(self, messages: Sequence[Message], options: chat.ChatOptions, most: int | None) -> Excerpt:
        """The tokens of checked messages. Tokenising stops soon after the `most`."""

        def taken(encoding: Encoding) -> Excerpt:
            return Excerpt(tokens := encoding.whole(), len(tokens)) if most is None else encoding.first(most)

        if options.allow_control_tokens:
            return taken(self.encoding(self.template.render(messages, options), add_start=False))
        control = self._control
        rendered = control.render(messages, options)
        ordinary, own = self.encoding(plain := rendered.plain, add_start=False), control.count(rendered.text)
        if control.count(plain) == own:
            found = taken(ordinary)
            # A normaliser can make a name of what only looks like one.
            if sum(token in control.ids for token in found.tokens) <= own:
                return found
        return taken(self._encoding(control.aliased(rendered), self._encode_aliased))

    def difference(self, other: "Tokenizer") -> str | None:
        """A token to which the two tokenizers give different ids, if there is one."""
        return min(
            (piece for piece, _ in self._inner.vocabulary.items() ^ other._inner.vocabulary.items()), default=None
        )

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of the tokens, special ones included. An id that only pads the model's vocabulary has none."""
        try:
            return self._inner.decode(list(map(operator.index, tokens)))
        except (TypeError, OverflowError) as error:
            raise InputError(f"decode takes token ids, which are integers from 0 up, but got {tokens!r:.80}") from error
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in the library is not an Exception
            raise CheckpointError(f"the tokenizer failed to decode {tokens!r:.80}: {error}") from error

    def whole_text(self, token: int) -> tuple[str, str] | None:
        """A token's text alone, and after other text. None unless it is whole characters wherever it stands."""
        if token not in self._whole_texts:
            alone, twice = self.decode([token]), self.decode([token, token])
            is_whole = self._inner.joins_plainly and alone and "\ufffd" not in alone and twice.startswith(alone)
            self._whole_texts[token] = (alone, twice[len(alone) :]) if is_whole else None
        return self._whole_texts[token]

    def encoding(self, text: str, *, add_start: bool) -> Encoding:
        """A text that is ready to be tokenised, all of it or only one end."""
        if not isinstance(text, str):
            raise InputError(f"encode takes a string, but got {text!r:.80}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode: character {error.start} is a lone surrogate") from error
        return self._encoding(text, functools.partial(self._inner.encode, add_start=add_start))

    def _encoding(self, text: str, encode: Callable[[str], list[int]]) -> Encoding:
        return Encoding(text, encode, self._reach if len(text) > PART else 0)

    @functools.cached_property
    def _control(self) -> ControlTokens:
        return ControlTokens(self._inner.added_tokens, self.template, {*TAGS, *(self.thinking_markers or ())})

    @functools.cached_property
    def _encode_aliased(self) -> Callable[[str], list[int]]:
        return self._inner.with_aliases(self._control.aliases)

    @functools.cached_property
    def _reach(self) -> int:
        longest = max(map(len, self._inner.vocabulary))
        return longest if self._inner.is_bpe and longest <= _MOST_REACH else 0


def _hashed(content: bytes) -> str:
    return f"xxh3:{xxhash.xxh3_128_hexdigest(content)}"
