"""A schema's regular expressions. People write JavaScript's or POSIX's, and the grammar and the check are stricter."""

import re
from collections.abc import Collection

_ESCAPE = r"\\[pPxu]\{[^}]*\}|\\."
_POSIX = r"\[:\^?[a-z]+:\]"
_PIECES = re.compile(
    rf"{_ESCAPE}|\[\^\]|\[\^?\]?(?:{_POSIX}|\\.|[^\]\\])*\]|\{{\d+(?:,\d*)?\}}|\(\?<?[=!]|.", flags=re.DOTALL
)
_MEMBERS = re.compile(f"{_ESCAPE}|{_POSIX}|.", flags=re.DOTALL)
_SETS = re.compile(r"\\[dDsSwWpP]|.+-.")  # which cannot be an end of a range
_ASSERTION = re.compile(r"[$^]|\\[AbBzZk1-9]|\(\?<?[=!]")
_RESPELLED = {"{": r"\{", "}": r"\}", "[^]": r"[\s\S]", r"\<": "<", r"\>": ">", r"\0": r"\x00"}
_RESPELLED_IN_CLASS = {"[": r"\[", r"\<": "<", r"\>": ">", r"\0": r"\x00", r"\b": r"\x08"}
_RANGES = {"alnum": "0-9A-Za-z", "alpha": "A-Za-z", "ascii": r"\x00-\x7f", "blank": r" \t", "cntrl": r"\x00-\x1f\x7f"}
_RANGES |= {"digit": "0-9", "graph": "!-~", "lower": "a-z", "print": " -~", "punct": r"!-/:-@\[-`\{-~"}
_RANGES |= {"space": r" \t-\r", "upper": "A-Z", "word": "0-9A-Za-z_", "xdigit": "0-9A-Fa-f"}
_RESPELLED_IN_CLASS |= {f"[:{name}:]": ranges for name, ranges in _RANGES.items()}


def respelled(pattern: str) -> str:
    """The same pattern without JavaScript's liberties, such as a bare brace, or the hyphen in `[\\w-.]`."""
    return "".join(
        _class(piece) if piece[0] == "[" and piece not in _RESPELLED else _RESPELLED.get(piece, piece)
        for piece in _PIECES.findall(pattern)
    )


def _class(text: str) -> str:
    members = ["[", *(_RESPELLED_IN_CLASS.get(member, member) for member in _MEMBERS.findall(text[1:]))]
    for at in range(1, len(members) - 1):
        if members[at] == "-" and (_SETS.match(members[at - 1]) or _SETS.match(members[at + 1])):
            members[at] = r"\-"
    return "".join(members)


def without_look_around(pattern: str) -> str:
    """A pattern that matches all that this one does, and asks nothing of what is beside a match."""
    kept, depth = [], 0
    for piece in _PIECES.findall(pattern):
        if piece.startswith("(?") or (depth and piece == "("):
            depth += 1
        elif depth:
            depth -= piece == ")"
            kept += ["(?:)"] * (not depth)  # for any quantifier that follows
        else:
            kept.append("(?:)" if piece in (r"\b", r"\B") else piece)
    return re.sub(r"^(\^?)(?:\(\?:\))+(?![*+?{])", r"\1", "".join(kept))


def anchored(pattern: str) -> str | None:
    """A pattern for all of each string in which this one finds a match. None if that needs anchors or look-around."""
    options: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECES.findall(pattern):
        depth += piece.startswith("(") - (piece == ")")
        if piece == "|" and not depth:
            options.append([])
        else:
            options[-1].append(piece)
    for pieces in options:
        pieces[:] = pieces[1:] if pieces[:1] == ["^"] else ["(?s:.*)", *pieces]
        pieces[:] = pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, "(?s:.*)"]
    if any(_ASSERTION.fullmatch(piece) for pieces in options for piece in pieces):
        return None
    return f"(?:{'|'.join(map(''.join, options))})"


def none_of(words: Collection[str]) -> str:
    """A pattern for every string but these."""
    options = []
    for start in sorted({word[:length] for word in words for length in range(len(word) + 1)}):
        nexts = sorted({word[len(start)] for word in words if word.startswith(start) and word != start})
        other = f"[^{_literal(nexts)}]" if nexts else "(?s:.)"
        options.append(f"{_literal(start)}(?:{other}(?s:.*)){'' if start in words else '?'}")
    return f"^(?:{'|'.join(options)})$"


def _literal(characters: Collection[str]) -> str:
    return "".join(x if x.isalnum() else f"\\x{{{ord(x):x}}}" for x in characters)
