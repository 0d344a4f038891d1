import datetime
import decimal
import random
import uuid
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from reloom.data.readers import arrow
from reloom.data.readers.files import UNDECODABLE
from reloom.errors import UserError

TALKS = [
    {"id": n, "messages": [{"role": "user", "content": f"Café {n}?\r\n"}, {"role": "assistant", "content": " Yes. "}]}
    for n in range(2500)
]


def write_stream(table, name):
    with pa.ipc.new_stream(name, table.schema) as writer:
        writer.write_table(table, 1000)


FORMS = {
    "parquet": (lambda table, name: parquet.write_table(table, name, row_group_size=2000), "Parquet"),
    "file": (lambda table, name: feather.write_feather(table, name, compression="zstd"), "Arrow"),
    "stream": (write_stream, "Arrow"),
}


def records(form, table=None, advance=lambda _: None):
    write, container = FORMS[form]
    if table is not None:
        write(table, "a")
    return list(arrow.records(Path("a"), "a", container, advance))


@pytest.mark.parametrize("form", FORMS)
def test_records_come_back_as_they_were(form):
    steps = []
    assert records(form, pa.Table.from_pylist(TALKS), steps.append) == TALKS
    assert 0.9 < sum(steps) / Path("a").stat().st_size <= 1
    assert records(form, pa.Table.from_pylist(TALKS)[:0]) == []


@pytest.mark.parametrize("form", FORMS)
def test_bytes_are_refused_only_where_they_are_used(form, read):
    FORMS[form][0](pa.table({"question": ["a"], "answer": [b"b"], "image": [b"\x89PNG"]}), "a")
    assert read("a") == [("a", "b")] and "'image' is ignored" in read.notes
    with pytest.raises(UserError, match="a, row 1: 'image' holds bytes that are not UTF-8"):
        read("a", columns="question,image")


@pytest.mark.parametrize("form", FORMS)
def test_other_types_become_plain_values(form):
    noon, key = datetime.datetime(2024, 3, 1, 12), uuid.UUID(int=7)
    cases = {
        "date": (noon.date(), pa.date32(), "2024-03-01"),
        "moment": (noon, pa.timestamp("us"), "2024-03-01 12:00:00"),
        "fine": (1, pa.timestamp("ns"), "1970-01-01 00:00:00.000000001"),
        "time": (noon.time(), pa.time64("us"), "12:00:00"),
        "wait": (90, pa.duration("s"), "90 s"),
        "price": (decimal.Decimal("1.50"), pa.decimal128(5, 2), "1.50"),
        "narrow": (0.1, pa.float32(), 0.1),
        "wide": (0.1 + 0.2, pa.float64(), 0.1 + 0.2),
        "missing": (float("nan"), pa.float64(), None),
        "large": (2**63 - 1, pa.int64(), 2**63 - 1),
        "bytes": ("é".encode(), pa.binary(), "é"),
        "image": ({"bytes": b"\x89PNG"}, pa.struct({"bytes": pa.binary()}), {"bytes": UNDECODABLE}),
        "label": ("yes", pa.dictionary(pa.int8(), pa.string()), "yes"),
        "map": ([("k", b"v")], pa.map_(pa.string(), pa.binary()), {"k": "v"}),
        "dates": ([noon.date(), None], pa.list_(pa.date32()), ["2024-03-01", None]),
        "json": (['{"role": "user"}'], pa.list_(pa.string()), [{"role": "user"}]),
        "uuid": (key.bytes, pa.uuid(), str(key)),
        "nothing": (None, pa.null(), None),
    }
    columns = {name: pa.array([value, None], kind) for name, (value, kind, _) in cases.items()}
    columns["json"] = columns["json"].cast(pa.list_(pa.json_()))
    expected = {name: plain for name, (_, _, plain) in cases.items()}
    assert records(form, pa.table(columns)) == [expected, dict.fromkeys(cases)]


@pytest.mark.parametrize("form", FORMS)
def test_a_column_is_not_lost_to_its_namesake(form):
    with pytest.raises(UserError, match="several columns named 'text'"):
        records(form, pa.table([["a"], ["b"]], names=["text", "text"]))


@pytest.mark.parametrize("form", FORMS)
def test_damage_is_refused_and_never_crashes(form):
    records(form, pa.Table.from_pylist(TALKS[:20]))
    whole, draw = Path("a").read_bytes(), random.Random(0)
    Path("a").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UserError, match="a is damaged or cut short"):
        records(form)
    for _ in range(60):
        place = draw.randrange(len(whole))
        Path("a").write_bytes(whole[:place] + draw.randbytes(1) + whole[place + 1 :])
        try:
            assert len(records(form)) <= 20
        except UserError as error:
            assert str(error).startswith("a ")


@pytest.mark.parametrize("form", FORMS)
def test_a_repeated_value_counts_each_time_towards_the_limit(form):
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 5000, pa.int8()), ["a" * 20_000])
    FORMS[form][0](pa.table({"text": column}), "a")
    with pytest.raises(UserError, match="expands more than 200 times"):
        next(arrow.records(Path("a"), "a", FORMS[form][1], print))
