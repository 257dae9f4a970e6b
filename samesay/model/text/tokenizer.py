"""Text and chats to token ids, and back."""

import datetime
import functools
import json
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tokenizers
import xxhash

from samesay import checks, json_text
from samesay.errors import CheckpointError, InputError
from samesay.model.files.fields import Fields, read_bytes, read_text
from samesay.model.files.folder import Files
from samesay.model.text import chat
from samesay.model.text.control import AddedToken, ControlTokens
from samesay.model.text.encoding import PART, Encoding, Excerpt
from samesay.model.text.messages import Message, check_messages
from samesay.model.text.pieces import Pieces
from samesay.model.text.tools import TAGS

_DEFINITIONS = "tokenizer.json", "tokenizer.model", "spiece.model"  # the first that a checkpoint has counts
_THINKING_MARKERS = ("<think>", "</think>"), ("[THINK]", "[/THINK]")
_MOST_REACH = 256  # with longer tokens, finding where to cut a text would cost more than it saves
# With these, what a token adds to a text does not depend on which token came before it.
_PLAIN_DECODERS = tokenizers.decoders.ByteLevel, tokenizers.decoders.Metaspace, tokenizers.decoders.Sequence
_UNPRINTABLE = [*range(33), *range(127, 161), 173]


class _Whole:
    """A tokenizer.json, in the tokenizers library."""

    def __init__(self, definition: bytes, special: dict[str, str], settings: Fields) -> None:
        self.definition, self.special = definition, special
        self._inner = tokenizers.Tokenizer.from_buffer(definition)
        # Some files were saved with a trainer's settings still on.
        self._inner.no_truncation()
        self._inner.no_padding()
        if str(settings.get("tokenizer_class")).startswith("LlamaTokenizer") and self._always_adds_a_space():
            # As transformers reads the files of Llama 2's time: the settings say where a space goes, not the file.
            scheme = "always" if settings.flag("legacy", False) else "first"
            scheme = scheme if settings.flag("add_prefix_space", True) else "never"
            self._inner.normalizer = None
            self._inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
            self.definition += scheme.encode()
        self.id_of, self.is_bpe = self._inner.token_to_id, isinstance(self._inner.model, tokenizers.models.BPE)
        self.decode = functools.partial(self._inner.decode, skip_special_tokens=False)
        self.joins_plainly = isinstance(self._inner.decoder, _PLAIN_DECODERS)

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._inner.get_vocab()

    @property
    def special_tokens(self) -> set[int]:
        return {token for token, added in self._inner.get_added_tokens_decoder().items() if added.special}

    @property
    def added_tokens(self) -> dict[str, AddedToken]:
        added, named = self._inner.get_added_tokens_decoder(), self.special.values()
        return {x.content: AddedToken(token, x.special or x.content in named) for token, x in added.items()}

    def with_aliases(self, aliases: Mapping[str, str]) -> Callable[[str], list[int]]:
        """An encoder that knows these tokens by their aliases alone, and adds none."""
        model, added = self._inner.model, self._inner.get_added_tokens_decoder()
        other = tokenizers.Tokenizer(model)  # which is shared, not copied
        other.normalizer, other.pre_tokenizer = self._inner.normalizer, self._inner.pre_tokenizer
        renamed = {
            token: tokenizers.AddedToken(aliases[x.content], lstrip=x.lstrip, rstrip=x.rstrip, normalized=False)
            for token, x in added.items()
            if x.content in aliases
        }
        other.add_tokens(list((added := added | renamed).values()))
        # A model that has a name in its own vocabulary may still arrive at it, and then it is spelled out.
        unknown = getattr(model, "unk_token", None) or self.special.get("unk_token", "<unk>")
        meant = {
            token: [piece.id for character in name for piece in model.tokenize(character)]
            for name in aliases.keys() - {unknown}
            if (token := model.token_to_id(name)) is not None
        }
        meant |= {other.token_to_id(x.content): [token] for token, x in added.items()}

        def encode(text: str) -> list[int]:
            [encoding] = other.encode_batch([text], add_special_tokens=False)
            return [token for found in encoding.ids for token in meant.get(found, (found,))]

        return encode

    def token_bytes(self, count: int) -> list[bytes]:
        """Each token's bytes: what it adds after another. Only part of a character has to be read off its name."""
        before = self.decode(anchor := self.encode("a", add_start=False))
        texts = self._inner.decode_batch([[*anchor, token] for token in range(count)], skip_special_tokens=False)
        return [
            _named_bytes(self._inner.id_to_token(token) or "")
            if "\ufffd" in text
            else text.removeprefix(before).encode()
            for token, text in enumerate(texts)
        ]

    def encode(self, text: str, *, add_start: bool) -> list[int]:
        # Unlike encode(), this lets go of the GIL, so a long prompt does not stall the engine.
        [encoding] = self._inner.encode_batch([text], add_special_tokens=add_start)
        ids = encoding.ids
        return ids[1:] if len(ids) > 1 and ids[0] == ids[1] and encoding.sequence_ids[0] is None else ids

    def _always_adds_a_space(self) -> bool:
        normalizer = self._inner.normalizer
        return (
            self._inner.pre_tokenizer is None and normalizer is not None and normalizer.normalize_str("a b") == "▁a▁b"
        )


def _named_bytes(name: str) -> bytes:
    """The bytes in a token's name. SentencePiece uses hex, and GPT-2 a byte's own character or one from U+0100 on."""
    if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
        return bytes.fromhex(name[3:5])
    if all(ord(character) < 256 + len(_UNPRINTABLE) for character in name):
        return bytes(code if code < 256 else _UNPRINTABLE[code - 256] for code in map(ord, name))
    return name.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()


class Tokenizer:
    """A checkpoint's tokenizer and chat template. Safe to share between threads."""

    def __init__(self, inner: _Whole | Pieces, templates: tuple[str | None, str | None, str], source: str) -> None:
        (template, for_tools, file), self._inner = templates, inner
        self._template = None if template is None else chat.Template(template, for_tools, inner.special, file)
        self.source = source  # the file's name
        self.fingerprint = f"xxh3:{xxhash.xxh3_128_hexdigest(inner.definition)}"
        chatting = json.dumps([template, inner.special, *filter(None, [for_tools])], sort_keys=True).encode()
        self.chat_fingerprint = None if template is None else f"xxh3:{xxhash.xxh3_128_hexdigest(chatting)}"
        self.shows_date = "strftime_now" in (template or "")
        self.start_token: int | None = inner.id_of(inner.special.get("bos_token", ""))
        self.end_token: int | None = inner.id_of(inner.special.get("eos_token", ""))
        self.special_tokens = frozenset(inner.special_tokens)
        self.id_of, self.token_bytes = inner.id_of, inner.token_bytes
        self._whole_texts: dict[int, tuple[str, str] | None] = {}
        known = (pair for pair in _THINKING_MARKERS if pair[1] in (template or "") or inner.id_of(pair[1]) is not None)
        self.thinking_markers: tuple[str, str] | None = next(known, None)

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
        if (path := next(filter(None, map(files.find, _DEFINITIONS)), None)) is None:
            raise files.lacks("tokenizer.json, and no SentencePiece tokenizer.model")
        settings = files.fields("tokenizer_config.json")
        special = _special_tokens(files.fields("special_tokens_map.json")) | _special_tokens(settings)
        template = _templates(files, settings)
        try:
            if path.suffix == ".json":
                return cls(_Whole(read_text(path).encode(), special, settings), template, path.name)
            return cls(
                Pieces(read_bytes(path), settings, files.fields("added_tokens.json"), special), template, path.name
            )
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
            tool_format,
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


def _special_tokens(fields: Fields) -> dict[str, str]:
    named = {name: value for name, value in fields.values.items() if name.endswith("_token")}
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _templates(files: Files, settings: Fields) -> tuple[str | None, str | None, str]:
    """The usual chat template, the one for chats with tools, and the file that they are in."""
    if path := files.find("chat_template.jinja"):
        return read_text(path), None, str(path)
    named = {"default": (given := settings.get("chat_template"))}
    if isinstance(given, list):
        named = {str(entry.get("name")): entry.get("template") for entry in given if isinstance(entry, dict)}
    if not all(isinstance(named.get(name), str | None) for name in ("default", "tool_use")):
        raise CheckpointError(f"{settings.source}: chat_template must be a string or a list of named templates")
    return named.get("default"), named.get("tool_use"), settings.source
