import datetime
import zipfile
from pathlib import Path

import openpyxl
import pytest

from reloom.errors import UserError

SHEET = "xl/worksheets/sheet1.xml"
HEADER = ["Question", "Answer"]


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


def test_cells_read_as_they_are_shown(read):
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
    save(one=[HEADER, *(["q", cell] for cell in shown)])
    assert [answer for _, answer in read("a.xlsx")] == list(shown.values())
    assert "read as plain" not in read.notes


def test_what_is_not_read_as_shown_is_remarked_on(read):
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
    save(one=[HEADER, *(["q", cell] for cell in written)])
    assert [answer for _, answer in read("a.xlsx")] == list(written.values())
    assert "ISO form" in read.notes and "read as plain numbers" in read.notes


def test_a_formula_gives_its_saved_result(read):
    save(one=[[*HEADER, "Check"], ["plain", "1"], ["sum", "=1+1", "=2+2"], [], ['=""', "3", "#N/A"]])
    edit(b"<f>1+1</f><v></v>", b"<f>1+1</f><v>2</v>")
    edit(b'<c r="A5">', b'<c r="A5" t="str">')
    assert read("a.xlsx") == [("plain", "1"), ("sum", "2"), ("", "3")]


@pytest.mark.parametrize(
    ("cell", "problem"), [("=2+2", "is a formula with no saved"), ("#N/A", "holds the error #N/A")]
)
def test_a_cell_without_text_is_a_bad_row(cell, problem, read):
    save(one=[HEADER, ["a", "b"], [cell, "c"]])
    with pytest.raises(UserError, match=f"a.xlsx, sheet 'one', row 3: 'Question' {problem}"):
        read("a.xlsx")
    assert read("a.xlsx", skip_bad_lines=True) == [("a", "b")]


def test_each_sheet_is_read_or_named(read):
    save(
        "book",
        cover=[["Our answers"], ["Kept by the office"]],
        one=[["Ferries"], [], HEADER, ["a", "b"]],
        empty=[],
        hidden=[HEADER, ["no", "no"]],
        two=[[None, "Answer", "Question"], [None, "d", "c"]],
    )
    assert read("book") == [("a", "b"), ("c", "d")]
    assert "sheet 'cover' is left out" in read.notes and "hidden sheet 'hidden' is left out" in read.notes


def test_a_wrong_stated_size_loses_no_row(read):
    save(one=[HEADER, ["c", "d"]])
    edit(b'ref="A1:B2"', b'ref="A1:A1"')
    assert read("a.xlsx") == [("c", "d")]


def test_damage_and_expansion_are_refused(read):
    save(one=[["a", "b"]])
    edit(b"</sheetData>", b"<row>")
    with pytest.raises(UserError, match=r"a\.xlsx is damaged"):
        read("a.xlsx")
    edit(b"<row>", b" " * (33 << 20))
    with pytest.raises(UserError, match="expands more than 200 times"):
        read("a.xlsx")
    Path("a.xlsx").write_bytes(Path("a.xlsx").read_bytes()[:900])
    with pytest.raises(UserError, match=r"a\.xlsx is damaged"):
        read("a.xlsx")


def test_a_test_sheet_beside_a_train_sheet_is_left_out(read):
    save(**{title: [HEADER, [title, "a"]] for title in ("Train", "Test set", "Blood test")})
    assert read("a.xlsx") == [("Train", "a"), ("Blood test", "a")] and "'Test set' is left out" in read.notes
    assert read(save(Test=[HEADER, ["q", "a"]])) == [("q", "a")]
