"""Text files as editors and shells save them."""

import codecs

_MARKS = {
    "utf-8-sig": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def decode_text(data: bytes) -> str:
    """UTF-8, or whatever a byte-order mark says, with CRLF read as a newline. Raises UnicodeDecodeError."""
    return data.decode(marked_encoding(data) or "utf-8").replace("\r\n", "\n")


def marked_encoding(start: bytes) -> str | None:
    """What a file's byte-order mark says, if it has one."""
    return next((name for name, marks in _MARKS.items() if start.startswith(marks)), None)
