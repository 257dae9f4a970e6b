"""Reads a Parquet file a few rows at a time, as the values that JSON has."""

import base64
import contextlib
import importlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from samesay.errors import InputError
from samesay.serving.batches.cells import LITERAL, read_cell
from samesay.serving.batches.columns import SETTINGS, Entry, meaning

MAGIC = b"PAR1"
_MOST_ROWS, _MOST_BYTES = 1024, 4 << 20  # at a time


def arrow() -> Any:
    """pyarrow, with `parquet` in it. It is an extra, and slow to import."""
    try:
        importlib.import_module("pyarrow.parquet")
        return importlib.import_module("pyarrow")
    except ImportError:
        raise InputError("Parquet needs pyarrow; install it with: pip install 'samesay[parquet]'") from None


def schema_of(path: Path) -> Any:
    with _opened(path) as file:
        for name, count in Counter(file.schema_arrow.names).items():
            if count > 1:
                raise InputError(f"it has the column {name!r:.80} {count} times")
        return file.schema_arrow


def batches(path: Path, columns: Sequence[str] | None = None) -> Iterator[Any]:
    """The file's record batches. They are small, however large its row groups are."""
    with _opened(path) as file:
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            size = max(1, min(_MOST_ROWS, _MOST_BYTES * group.num_rows // max(1, group.total_byte_size)))
            for batch in file.iter_batches(size, [index], use_threads=False):
                yield batch if columns is None else batch.select(columns)  # by itself, pyarrow reads a.b as b in a


def rows(path: Path, columns: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
    for batch in batches(path, columns):
        names = batch.schema.names
        yield from (dict(zip(names, x, strict=True)) for x in zip(*map(_values, names, batch.columns), strict=True))


def entries(path: Path, prompt_columns: Collection[str] | None) -> Iterator[Entry]:
    """The rows, whose lines count from 1. Without `prompt_columns`, those that mean something are read as settings."""
    for line, fields in enumerate(rows(path), 1):
        if prompt_columns is not None:
            yield Entry(line, fields | {name: without_nulls(fields[name]) for name in prompt_columns})
            continue
        try:
            entry = Entry(line, {name: _meant(meaning(name), value) for name, value in fields.items()})
        except InputError as error:
            entry = Entry(line, fields, str(error))
        yield entry


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    pa = arrow()
    try:
        # Opened here, since pyarrow would take a name with a colon in it for a URL.
        with path.open("rb") as raw, pa.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(f"it is damaged, or is not Parquet: {str(error).strip():.200}") from None


def _values(name: str, column: Any) -> list[Any]:
    """A column's values. Times and decimals become text, bytes base64, and a float32 the number that it prints as."""
    pa = arrow()
    try:
        spelled = _retyped(column.type, lambda x: pa.string() if _is_spelled(x) else x)
        plain = _retyped(column.type, lambda x: pa.float64() if x == pa.float32() else _retyped_leaf(x))
        values = (column if plain == column.type else column.cast(spelled).cast(plain)).to_pylist()
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise InputError(f"its column {name!r:.80} of type {column.type!s:.80} cannot be read: {error}") from None
    return values if pa.types.is_string(plain) or pa.types.is_integer(plain) else list(map(_plain, values))


def _is_spelled(kind: Any) -> bool:
    types = arrow().types
    return types.is_temporal(kind) or types.is_decimal(kind) or types.is_float32(kind)


def _retyped_leaf(kind: Any) -> Any:
    return arrow().string() if _is_spelled(kind) else kind


def _retyped(kind: Any, leaf: Callable[[Any], Any]) -> Any:
    """A type with each of its leaves replaced."""
    pa = arrow()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_retyped(field.type, leaf)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_retyped(kind.key_type, leaf), _retyped(kind.item_type, leaf))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return kind if (items := _retyped(kind.value_type, leaf)) == kind.value_type else pa.large_list(items)
    return _retyped(kind.value_type, leaf) if pa.types.is_dictionary(kind) else leaf(kind)


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {name: _plain(x) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _meant(name: str | None, value: Any) -> Any:
    """A value of the column that means `name`. Text in place of a list or a number is read as a table's cell is."""
    if name in (None, "id"):
        return value
    if isinstance(value, str) and (name in ("messages", "sampling") or (name in SETTINGS and name not in LITERAL)):
        return read_cell(name, value)
    return None if value == "" or value != value else without_nulls(value)  # the second is a data frame's NaN


def without_nulls(value: Any) -> Any:
    """A nested value without the fields that Parquet gave it only because other rows have them."""
    if isinstance(value, dict):
        return {name: without_nulls(x) for name, x in value.items() if x is not None or name == "content"}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
