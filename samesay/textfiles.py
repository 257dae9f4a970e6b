"""Text files as editors and shells save them."""

import codecs
import sys
from pathlib import Path

from samesay.errors import InputError

_MARKS = {
    "utf-8-sig": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: Path | None) -> str:
    """A user's file, or standard input for None."""
    source = path or "standard input"
    try:
        return decode_text(path.read_bytes() if path else sys.stdin.buffer.read())
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not valid {error.encoding} at byte {error.start}; save it as UTF-8") from error


def decode_text(data: bytes) -> str:
    """UTF-8, or whatever a byte-order mark says, with CRLF read as a newline. Raises UnicodeDecodeError."""
    return data.decode(marked_encoding(data) or "utf-8").replace("\r\n", "\n")


def marked_encoding(start: bytes) -> str | None:
    """What a file's byte-order mark says, if it has one."""
    return next((name for name, marks in _MARKS.items() if start.startswith(marks)), None)
