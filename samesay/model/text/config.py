"""What the files beside a tokenizer's vocabulary say of it: its class, its special and added tokens, its templates.

They overlap and often disagree. Which one counts is as in transformers.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from samesay.errors import CheckpointError
from samesay.model.files.fields import Fields, read_text
from samesay.model.files.folder import Files

FIRST_TYPE = "samesay_model_type"  # in an export of one part of a model: the type that the whole had
TEMPLATES = "additional_chat_templates"  # a folder with a NAME.jinja for each
_ROLES = "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"
_END_OF_TEXT = "<|endoftext|>"
_DEFAULT_TOKENS = {  # by class, for the roles that no file mentions
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Gemma": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
    **dict.fromkeys(("Qwen2", "Qwen3_5"), dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT)),
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT),
    "GPTNeoX": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT) | {"pad_token": "<|padding|>"},
}
_CLASS_OF_TYPE = {"gpt2": "GPT2", "gpt_neox": "GPTNeoX"}  # if the files name none
_CLASS_OF_TYPE |= dict.fromkeys(("qwen2_5_vl", "qwen2_vl", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl"), "Qwen2")
_CLASS_OF_TYPE |= dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "Gemma")
_FIXED_CLASS = {"qwen2": "Qwen2"}  # whichever the files name
_FIXED_CLASS |= dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5")
# The checkpoints of these types name a class that is not theirs, so transformers takes their files as they are.
_CLASSLESS = {"mistral", "mistral3", "mixtral", "ministral", "ministral3", "llava", "llava_next", "smolvlm"}
_CLASSLESS |= {"granite", "granitemoehybrid", "olmo2", "olmo3", "phi3"}


class Entry(NamedTuple):
    """A token that is cut out of a text before the rest is tokenised."""

    content: str
    special: bool
    normalized: bool  # it is looked for in the normalised text
    lstrip: bool = False  # it takes in the white space before it
    rstrip: bool = False
    single_word: bool = False

    @classmethod
    def read(cls, fields: Fields, *, special: bool = False) -> Self:
        special = special or fields.flag("special", False)
        edges = (fields.flag(name, False) for name in ("lstrip", "rstrip", "single_word"))
        return cls(fields.text("content"), special, fields.flag("normalized", not special), *edges)


class Templates(NamedTuple):
    default: str | None
    for_tools: str | None
    file: str


@dataclasses.dataclass(frozen=True)
class TokenizerConfig:
    settings: Fields  # tokenizer_config.json
    kind: str = ""  # the class in transformers, without "Tokenizer"
    has_class: bool = True  # whether that class has a say over a tokenizer.json
    named: Mapping[str, Entry] = dataclasses.field(default_factory=dict)  # special tokens by role, as in "bos_token"
    extra: tuple[Entry, ...] = ()  # special tokens with no role
    listed: Mapping[int, Entry] | None = None  # added_tokens_decoder, which replaces the two older files
    older: Mapping[int, Entry] = dataclasses.field(default_factory=dict)  # added_tokens.json
    defaults: Mapping[str, str] = dataclasses.field(default_factory=dict)  # the class's, for roles that no file has
    former_named: Mapping[str, str] = dataclasses.field(default_factory=dict)  # as samesay 0.1.0 read them

    @classmethod
    def read(cls, files: Files) -> Self:
        settings, model = files.fields("tokenizer_config.json"), files.fields("config.json")
        mapped = files.fields("special_tokens_map.json")
        model_type = str(model.get(FIRST_TYPE) or model.get("model_type"))
        kind = str(settings.get("tokenizer_class") or model.get("tokenizer_class") or "").partition("Tokenizer")[0]
        kind = _FIXED_CLASS.get(model_type) or kind or _CLASS_OF_TYPE.get(model_type, "")

        listed, sources = None, [settings, mapped]
        if settings.get("added_tokens_decoder") is not None:
            listed, sources = _listed(settings.section("added_tokens_decoder")), [settings]
        named = {role: entry for fields in sources for role, entry in _named(fields).items()}
        found = {role: entry for role in (*_ROLES, *named) if (entry := named.get(role))}
        extra = _extra(settings, "extra_special_tokens") or _extra(settings, "additional_special_tokens")
        if listed is None:
            extra = (extra + _extra(mapped, "extra_special_tokens")) or _extra(mapped, "additional_special_tokens")

        special, ids = {x.content for x in (*found.values(), *extra)}, files.fields("added_tokens.json")
        older = {ids.natural(text): Entry(text, text in special, text not in special) for text in ids.values}
        former = {role: x.content for part in (mapped, settings) for role, x in _by_role(part).items() if x}
        has_class = model_type not in _CLASSLESS
        defaults = {role: x for role, x in _DEFAULT_TOKENS.get(kind, {}).items() if has_class and role not in named}
        return cls(settings, kind, has_class, found, extra, listed, older, defaults, former)


def read_templates(files: Files) -> Templates:
    """The usual chat template, and the one for chats with tools. Those in files of their own come first."""
    for_tools = read_text(path) if (path := files.find(f"{TEMPLATES}/tool_use.jinja")) else None
    if path := files.find("chat_template.jinja") or files.find(f"{TEMPLATES}/default.jinja"):
        return Templates(read_text(path), for_tools, str(path))
    fields = files.fields("tokenizer_config.json")
    if fields.get("chat_template") is None:  # a model with an image encoder may have it in its processor's file alone
        fields = files.fields("chat_template.json")
    named = given if isinstance(given := fields.get("chat_template"), dict) else {"default": given}
    if isinstance(given, list):
        named = {str(entry.get("name")): entry.get("template") for entry in given if isinstance(entry, dict)}
    if not all(isinstance(named.get(name), str | None) for name in ("default", "tool_use")):
        raise CheckpointError(f"{fields.source}: chat_template must be a string or a list of named templates")
    return Templates(named.get("default"), for_tools or named.get("tool_use"), fields.source)


def template_files(files: Files) -> list[str]:
    return [name for name in files.sizes(TEMPLATES) if re.fullmatch(rf"{TEMPLATES}/[^/\\]+\.jinja", name)]


def _listed(fields: Fields) -> dict[int, Entry]:
    for number in fields.values:
        if not re.fullmatch(r"[0-9]{1,9}", number):
            raise CheckpointError(f"{fields.source}: each key must be a token id, but one is {number!r:.80}")
    return {int(number): Entry.read(fields.section(number)) for number in fields.values}


def _named(fields: Fields) -> dict[str, Entry | None]:
    """Special tokens by role. None is for a role that the file says has no token."""
    roles = fields.get("extra_special_tokens")
    more = {role: _special(x, fields.source) for role, x in roles.items()} if isinstance(roles, dict) else {}
    return _by_role(fields) | more


def _by_role(fields: Fields) -> dict[str, Entry | None]:
    given = {name: x for name, x in fields.values.items() if name.endswith("_token") and not isinstance(x, bool)}
    return {name: _special(x, f"{name} in {fields.source}") for name, x in given.items()}


def _extra(fields: Fields, name: str) -> tuple[Entry, ...]:
    if not isinstance(given := fields.get(name) or [], list | dict):
        raise CheckpointError(f"{fields.source}: {name} must be a list of tokens, but is {given!r:.80}")
    found = (_special(x, f"{name} in {fields.source}") for x in (given if isinstance(given, list) else ()))
    return tuple(filter(None, found))


def _special(given: Any, source: str) -> Entry | None:
    if isinstance(given, dict) and given.get("content") is not None:
        return Entry.read(Fields(given, source), special=True)
    return Entry(given, True, False) if isinstance(given, str) else None
