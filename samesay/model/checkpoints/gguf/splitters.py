"""How a byte-level vocabulary cuts a text into words. A GGUF file has only a name for that."""

from typing import NamedTuple

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _BLANKS = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",  # Chinese characters and kana
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _BLANKS,
)


def _by_words(digits: str, *, marks: bool = False) -> str:
    letters, word = (r"\p{L}\p{M}", r"[\p{L}\p{M}]+") if marks else (r"\p{L}", r"\p{L}+")
    return "|".join([_ENDINGS, _LEAD + word, digits, rf" ?[^\s{letters}\p{{N}}]+[\r\n]*", _BLANKS])


def _by_case(digits: str, ending: str = "", *, han: bool = False) -> str:
    """With `han`, as Kimi has it, Chinese characters are words apart, and no slash joins the line before it."""
    upper, lower = (rf"[{x}&&[^\p{{Han}}]]" if han else x for x in (_UPPER, _LOWER))
    words = f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"
    signs = r" ?[^\s\p{L}\p{N}]+" + (r"[\r\n]*" if han else r"[\r\n/]*")
    return "|".join([*[r"\p{Han}+"] * han, *words, digits, signs, _BLANKS])


class Splitter(NamedTuple):
    """What a value of `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]  # each cuts what the last has left
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges would make of it
    adds_start: bool = False  # unless the file says


SPLITTERS = {
    name: splitter
    for names, splitter in {
        ("gpt-2", "mpt", "olmo", "phi-2"): Splitter((_GPT2,)),
        ("refact", "smollm", "starcoder"): Splitter((r"\p{N}", _GPT2)),
        ("dbrx", "smaug-bpe"): Splitter((_by_words(r"\p{N}{1,3}"),)),
        ("falcon3", "llama-bpe", "llama-v3", "llama3"): Splitter((_by_words(r"\p{N}{1,3}"),), True, True),
        ("deepseek-r1-qwen", "qwen2"): Splitter((_by_words(r"\p{N}"),)),
        ("qwen35",): Splitter((_by_words(r"\p{N}", marks=True),)),
        ("pixtral", "tekken"): Splitter((_by_case(r"\p{N}"),), True, True),
        ("gpt-4o",): Splitter((_by_case(r"\p{N}{1,3}", f"{_ENDINGS}?"),)),
        ("kimi-k2",): Splitter((_by_case(r"\p{N}{1,3}", f"{_ENDINGS}?", han=True),)),
        ("deepseek-v3",): Splitter(_DEEPSEEK),
    }.items()
    for name in names
}
