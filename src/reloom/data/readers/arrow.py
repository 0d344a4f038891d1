"""The records of Parquet and Arrow files, a few rows at a time, as JSON would hold them."""

import collections
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import parquet, types

from reloom.data.readers.files import require_modest_expansion
from reloom.data.readers.values import Record, Unreadable
from reloom.errors import UserError

_Batches = Iterator[tuple[pa.RecordBatch, int]]  # Each with about how many of the file's bytes are read by its end.

_MOST_ROWS = 1024
_BATCH_BYTES = 2 << 20  # Of rows of the mean size.
_WORST_BATCH_BYTES = 256 << 20  # If each row were as large as a dictionary of repeated values.
_SMALL_FILE_BYTES = 4 << 20
_UNPACKED = "save it as JSON Lines"


def records(path: Path, name: str, form: str, advance: Callable[[int], None]) -> Iterator[Record]:
    """`form` is 'Parquet' or 'Arrow', and `name` is for messages. `advance` is told of the bytes that are done."""
    size, done = path.stat().st_size, 0

    def decoded() -> Iterator[tuple[pa.Array, Any, int]]:
        with path.open("rb") as file:
            produced, plain = 0, None
            for batch, position in _parquet_batches(file, name) if form == "Parquet" else _arrow_batches(file):
                kind, fix = plain = plain or _plain(pa.struct(batch.schema), name)
                rows = batch.to_struct_array().cast(kind)
                produced += max(rows.nbytes, 8 * len(rows))
                require_modest_expansion(name, size, produced, _UNPACKED)
                yield rows, fix, position

    try:
        if size <= _SMALL_FILE_BYTES:  # Decoding is quick, so the limit is reached before any time goes into records.
            collections.deque(decoded(), 0)
        for rows, fix, position in decoded():
            yield from (_fixed(fix, row) for row in rows.to_pylist())
            advance(position - done)
            done = position
    except (pa.ArrowException, OSError, ValueError, RecursionError) as error:
        cause = str(error).strip().partition("\n")[0][:200]
        if isinstance(error, NotImplementedError):
            raise UserError(f"{name} uses something that cannot be read ({cause}). Save it as JSON Lines.") from None
        raise UserError(f"{name} is damaged or cut short ({cause}). Copy or download it again.") from None


def _parquet_batches(file: BinaryIO, name: str) -> _Batches:
    # With a buffer, pages are read one by one, however large a row group is.
    table = parquet.ParquetFile(file, buffer_size=1 << 18, pre_buffer=False, page_checksum_verification=True)
    size, total, rows = file.seek(0, 2), table.metadata.num_rows, 0
    groups = list(map(table.metadata.row_group, range(table.num_row_groups)))
    require_modest_expansion(name, size, sum(group.total_byte_size for group in groups), _UNPACKED)
    for number, group in enumerate(groups):
        for batch in table.iter_batches(_rows_at_once(group), [number], use_threads=False):
            rows += len(batch)
            yield batch, size * rows // max(rows, total, 1)
    if rows != total:
        raise ValueError(f"it has {rows:,} of its {total:,} rows")


def _rows_at_once(group: parquet.RowGroupMetaData) -> int:
    """The sizes that a file states count a repeated value once, so they alone do not bound a batch."""
    worst = 1
    for chunk in map(group.column, range(group.num_columns)):
        if chunk.has_dictionary_page and chunk.total_compressed_size:
            stored = chunk.data_page_offset - chunk.dictionary_page_offset
            worst += max(0, stored * chunk.total_uncompressed_size // chunk.total_compressed_size)
    usual = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
    return max(1, min(_MOST_ROWS, usual, _WORST_BATCH_BYTES // worst))


def _arrow_batches(file: BinaryIO) -> _Batches:
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
    for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        batch.validate(full=True)  # Arrow itself trusts the offsets that it reads.
        step = max(1, min(_MOST_ROWS, _BATCH_BYTES * len(batch) // max(1, batch.nbytes)))
        for start in range(0, len(batch), step):
            yield batch.slice(start, step), file.tell()


def _plain(kind: pa.DataType, name: str) -> tuple[pa.DataType, Any]:
    """The type to cast to, and the function, if one is needed, that then makes a value plain."""
    if types.is_struct(kind):
        if twice := [key for key, count in collections.Counter(field.name for field in kind).items() if count > 1]:
            raise UserError(f"{name} has several columns named {twice[0]!r}. Save it with a name for each.")
        members = {field.name: _plain(field.type, name) for field in kind}
        fixes = {key: fix for key, (_, fix) in members.items() if fix}
        cast = pa.struct({key: member for key, (member, _) in members.items()})
        return cast, fixes and (lambda record: record | {key: _fixed(fix, record[key]) for key, fix in fixes.items()})
    if types.is_map(kind):
        item, fix = _plain(kind.item_type, name)
        return pa.map_(pa.string(), item), lambda pairs: {key: _fixed(fix, value) for key, value in pairs}
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        item, fix = _plain(kind.value_type, name)
        return pa.large_list(item), fix and (lambda items: [_fixed(fix, value) for value in items])
    if isinstance(kind, pa.JsonType):
        return pa.large_string(), json.loads
    if isinstance(kind, pa.UuidType):
        return kind, str
    if types.is_dictionary(kind) or isinstance(kind, pa.BaseExtensionType):
        return _plain(kind.value_type if types.is_dictionary(kind) else kind.storage_type, name)
    if types.is_duration(kind):
        return pa.string(), lambda count: f"{count} {kind.unit}"
    if types.is_temporal(kind):  # Python's own types would lose nanoseconds and far years.
        return pa.string(), lambda text: re.sub(r"\.0+(?!\d)", "", text)
    if types.is_floating(kind):  # Through text, a float32 0.1 stays 0.1. Pandas writes NaN for a missing number.
        return pa.string(), lambda text: None if math.isnan(number := float(text)) else number
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or types.is_fixed_size_binary(kind):
        return kind, _text
    return pa.string() if types.is_decimal(kind) else kind, None


def _fixed(fix: Any, value: Any) -> Any:
    return fix(value) if fix and value is not None else value


def _text(data: bytes) -> str:
    """Some writers store text as bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return Unreadable("holds bytes that are not UTF-8 text", "Choose other columns with -columns")
