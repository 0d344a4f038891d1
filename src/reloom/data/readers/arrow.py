"""The records of Parquet and Arrow files, a few rows at a time, as JSON would hold them."""

import collections
import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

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
_WHOLE_SECONDS = re.compile(r"\.0+(?!\d)")
_UNPACKED = "save it as JSON Lines"
_BYTES = Unreadable("holds bytes that are not UTF-8 text", "Choose other columns with -columns")


class _Plain(NamedTuple):
    """How values of one type become plain ones: Arrow casts them, and Python does the rest."""

    type: pa.DataType
    fix: Callable[[Any], Any] | None = None

    def fixed(self, value: Any) -> Any:
        return self.fix(value) if self.fix and value is not None else value


def parquet_records(path: Path, name: str, advance: Callable[[int], None]) -> Iterator[Record]:
    """`name` is for messages. `advance` is told of each further number of the file's bytes."""
    return _records(lambda file: _parquet_batches(file, name), path, name, advance)


def arrow_records(path: Path, name: str, advance: Callable[[int], None]) -> Iterator[Record]:
    """Of the file form, which is also Feather, or of the stream form, which `datasets` saves."""
    return _records(_arrow_batches, path, name, advance)


def _records(
    read: Callable[[BinaryIO], _Batches], path: Path, name: str, advance: Callable[[int], None]
) -> Iterator[Record]:
    size, done = path.stat().st_size, 0

    def decoded(file: BinaryIO) -> Iterator[tuple[pa.Array, _Plain, int]]:
        produced, plain = 0, None
        for batch, position in read(file):
            plain = plain or _plain_struct(batch.schema, name)
            rows = batch.to_struct_array().cast(plain.type)
            produced += max(rows.nbytes, 8 * len(rows))
            require_modest_expansion(name, size, produced, _UNPACKED)
            yield rows, plain, position

    with path.open("rb") as file, _explaining(name):
        if size <= _SMALL_FILE_BYTES:  # Decoding is quick, so the limit is reached before any time goes into records.
            collections.deque(decoded(file), 0)
            file.seek(0)
        for rows, plain, position in decoded(file):
            yield from map(plain.fix, rows.to_pylist()) if plain.fix else rows.to_pylist()
            advance(position - done)
            done = position


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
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


def _plain_struct(fields: pa.Schema | pa.StructType, name: str) -> _Plain:
    members = {field.name: _plain(field.type, name) for field in fields}
    if len(members) < len(fields):
        [(twice, _)] = collections.Counter(field.name for field in fields).most_common(1)
        raise UserError(f"{name} has several columns named {twice!r}. Save it with a name for each.")
    fixed = {key: member for key, member in members.items() if member.fix}

    def fix(record: Record) -> Record:
        return record | {key: member.fixed(record[key]) for key, member in fixed.items()}

    return _Plain(pa.struct({key: member.type for key, member in members.items()}), fix if fixed else None)


def _plain(kind: pa.DataType, name: str) -> _Plain:
    if types.is_struct(kind):
        return _plain_struct(kind, name)
    if types.is_map(kind):
        key, item = _plain(kind.key_type, name), _plain(kind.item_type, name)
        return _Plain(pa.map_(key.type, item.type), lambda pairs: {str(key.fixed(k)): item.fixed(v) for k, v in pairs})
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        item = _plain(kind.value_type, name)
        return _Plain(pa.large_list(item.type), (lambda items: list(map(item.fixed, items))) if item.fix else None)
    if types.is_dictionary(kind):
        return _plain(kind.value_type, name)
    if isinstance(kind, pa.JsonType):
        return _Plain(pa.large_string(), json.loads)
    if isinstance(kind, pa.UuidType):
        return _Plain(kind, str)
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(kind.storage_type, name)
    return _plain_scalar(kind)


def _plain_scalar(kind: pa.DataType) -> _Plain:
    if types.is_duration(kind):
        return _Plain(pa.string(), lambda count: f"{count} {kind.unit}")
    if types.is_decimal(kind) or types.is_date(kind):
        return _Plain(pa.string())
    if types.is_timestamp(kind) or types.is_time(kind):  # Python's own types would lose nanoseconds and far years.
        return _Plain(pa.string(), lambda text: _WHOLE_SECONDS.sub("", text))
    if types.is_floating(kind):  # Through text, a float32 0.1 stays 0.1. Pandas writes NaN for a missing number.
        return _Plain(pa.string(), lambda text: None if math.isnan(number := float(text)) else number)
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or types.is_fixed_size_binary(kind):
        return _Plain(kind, _text)
    return _Plain(kind)


def _text(data: bytes) -> str:
    """Some writers store text as bytes."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return _BYTES
