import datetime
import zipfile
from pathlib import Path

import openpyxl
import pytest

from reloom.data.readers.workbook import workbook_sheets
from reloom.errors import UserError

SHEET = "xl/worksheets/sheet1.xml"


def save(name="a.xlsx", **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for number, row in enumerate(rows, 1):
            for column, value in enumerate(row, 1):
                cell = sheet.cell(number, column, value[0] if isinstance(value, tuple) else value)
                if isinstance(value, tuple):
                    cell.number_format = value[1]
    book.save(name)
    return name


def edit(old, new, name="a.xlsx"):
    with zipfile.ZipFile(name) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    assert old in members[SHEET]
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members.items():
            archive.writestr(member, content.replace(old, new) if member == SHEET else content)


def rows():
    return [row for sheet in workbook_sheets(Path("a.xlsx"), "a.xlsx") for row in sheet.rows]


def test_cells_read_as_they_are_shown():
    shown = {
        (120.0, "General"): "120",
        (0.1 + 0.2, "General"): "0.3",
        (1e-7, "General"): "0.0000001",
        (4111111111111111, "General"): "4111111111111111",
        (0.15, "0%"): "15%",
        (0.1255, "0.0%"): "12.6%",
        (1.5, "0.00"): "1.50",
        (1.5, "0.0##"): "1.5",
        (501, "00000"): "00501",
        (-1200, '"$"#,##0.00'): "-$1,200.00",
        (-1200, '"$"#,##0_);[Red]\\("$"#,##0\\)'): "($1,200)",
        (3, "#,##0.00\\ [$€-407]"): "3.00 €",
        (7, '0" %"'): "7 %",
        (True, "General"): "TRUE",
        (" two_x000D_\nlines ", "@"): " two\nlines ",
    }
    save(one=[[cell] for cell in shown])
    assert [(row.cells, row.remarks) for row in rows()] == [([text], {}) for text in shown.values()]


def test_what_is_not_read_as_shown_is_remarked_on():
    day = datetime.datetime(2024, 3, 1)
    written = {
        (day, "d/m/yy"): "2024-03-01",
        (day.replace(hour=7), "d/m/yy h:mm"): "2024-03-01 07:00",
        (datetime.time(7, 10), "h:mm"): "07:10",
        (datetime.time(7, 10, 5), "h:mm"): "07:10:05",
        (datetime.timedelta(hours=30), "[h]:mm:ss"): "30:00:00",
        (0.75, "# ?/?"): "0.75",
        (12345, "0.00E+00"): "12345",
        (5551234, "000-0000"): "5551234",
    }
    save(one=[[cell] for cell in written])
    assert [(row.cells, list(row.remarks)) for row in rows()] == [([text], [0]) for text in written.values()]


def test_a_formula_gives_its_saved_result_or_a_fault():
    save(one=[["plain"], ["sum", "=1+1"], [], ["blank", '=""'], ["unsaved", "=2+2"], ["failed", "#N/A"]])
    edit(b"<f>1+1</f><v></v>", b"<f>1+1</f><v>2</v>")
    edit(b'<c r="B4">', b'<c r="B4" t="str">')
    found = rows()
    assert [row.cells for row in found[:4]] == [["plain"], ["sum", "2"], [], ["blank"]]
    assert not any(row.faults for row in found[:4])
    assert "B5 is a formula with no saved result" in found[4].faults[1]
    assert found[5].faults == {1: "cell B6 holds the error #N/A"}


def test_a_wrong_stated_size_loses_no_row():
    save(one=[["a", "b"], ["c", "d"]])
    edit(b'ref="A1:B2"', b'ref="A1:A1"')
    assert [row.cells for row in rows()] == [["a", "b"], ["c", "d"]]


def test_damage_and_expansion_are_refused():
    save(one=[["a", "b"]])
    edit(b"</sheetData>", b"<row>")
    with pytest.raises(UserError, match=r"a\.xlsx is damaged"):
        rows()
    edit(b"<row>", b" " * (33 << 20))
    with pytest.raises(UserError, match="expands more than 200 times"):
        rows()
    Path("a.xlsx").write_bytes(Path("a.xlsx").read_bytes()[:900])
    with pytest.raises(UserError, match=r"a\.xlsx is damaged"):
        rows()
