"""A job's lines as Parquet, written a row group at a time."""

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from samesay.serving.batches import parquet
from samesay.serving.batches.results.layout import Kind, Layout, as_text
from samesay.serving.batches.source import Source


class Original(NamedTuple):
    """A Parquet input, from which columns are copied so that they keep their types."""

    source: Source
    names: Mapping[str, str]  # of its columns, by the names that they have in the lines


def write(path: Path, groups: Iterable[Sequence[Mapping[str, Any]]], layout: Layout, original: Original | None) -> None:
    pa, copier = parquet.arrow(), original and _Copier(original, layout)
    made = _own_types() | {column: _typed(kind) for column, kind in layout.kinds.items()}
    copied = copier.types if copier else {}
    schema = pa.schema([(name, copied[name] if name in copied else made[name][0]) for name in layout.columns])
    with path.open("wb") as file, pa.parquet.ParquetWriter(file, schema, write_statistics=["line", "id"]) as writer:
        for lines in groups:
            rows = list(map(layout.cells, lines))
            columns = copier.take([line["line"] for line in lines]) if copier else {}
            for name in made.keys() - columns.keys():
                kind, convert = made[name]
                columns[name] = pa.array([None if row[name] is None else convert(row[name]) for row in rows], kind)
            writer.write_table(pa.Table.from_arrays([columns[name] for name in schema.names], schema=schema))
    if original:
        original.source.check_unchanged()


def _own_types() -> dict[str, tuple[Any, Callable[[Any], Any]]]:
    """The type of each column that every table has, and how a line's value becomes one."""
    pa = parquet.arrow()
    alternatives = pa.list_(pa.list_(pa.struct([("token", pa.int32()), ("logprob", pa.float64())])))
    texts = "text", "reasoning", "tool_calls", "finish_reason", "error", "record"
    return {
        **dict.fromkeys(("line", "sample", "reasoning_tokens", "version"), (pa.int64(), int)),
        **dict.fromkeys(texts, (pa.string(), as_text)),
        **dict.fromkeys(("logprobs", "sampling_logprobs"), (pa.list_(pa.float64()), list)),
        "tokens": (pa.list_(pa.int32()), list),
        "top_logprobs": (alternatives, lambda tops: [[(int(x), y) for x, y in top.items()] for top in tops]),
    }


def _typed(kind: Kind) -> tuple[Any, Callable[[Any], Any]]:
    pa = parquet.arrow()
    if kind.name == "list" and kind.items:
        items, convert = _typed(kind.items)
        return pa.list_(items), lambda values: [None if x is None else convert(x) for x in values]
    if kind.name in ("string", "json"):
        return pa.string(), as_text
    return pa.type_for_alias(kind.name), float if kind.name == "float64" else lambda value: value


class _Copier:
    """Reads the input in step with the lines."""

    def __init__(self, original: Original, layout: Layout) -> None:
        wanted = {"id": "id", **layout.carried}
        self._names = {column: original.names[name] for column, name in wanted.items() if name in original.names}
        schema = parquet.schema_of(original.source.path)
        self.types = {column: schema.field(name).type for column, name in self._names.items()}
        self._batches = parquet.batches(original.source.path, list(self._names.values()))
        self._batch: Any = None
        self._start = self._end = 1  # the lines of that batch

    def take(self, lines: list[int]) -> dict[str, Any]:
        """The columns at these lines, which never go back."""
        pa, parts, at = parquet.arrow(), [], 0
        while at < len(lines) and self._names:
            while lines[at] >= self._end:
                self._batch = next(self._batches)
                self._start, self._end = self._end, self._end + self._batch.num_rows
            start, at = at, bisect.bisect_left(lines, self._end, at)
            rows = [line - self._start for line in lines[start:at]]
            # Array.take would do, but it refuses some types, such as string_view.
            parts.append([pa.concat_arrays([x.slice(row, 1) for row in rows]) for x in self._batch.columns])
        return dict(zip(self._names, map(pa.chunked_array, zip(*parts, strict=True)), strict=True))
